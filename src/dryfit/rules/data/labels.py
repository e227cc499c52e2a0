"""Rows that train the wrong thing without any error: wrong or no labels, no EOS, a doubled BOS, padding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome
from dryfit.core.text import Text, join
from dryfit.readers.scan.symptoms import (
    BOS_TWICE,
    EOS_MASKED,
    EOS_MISSING,
    EOS_OTHER,
    FILLED_LABELS,
    NO_LABELS,
    OTHER_LABELS,
    PADDING,
    SHIFTED,
)
from dryfit.readers.tokenizer.formats import ChatFormat, has_turns
from dryfit.readers.tokenizer.template import markers
from dryfit.rules.data import answers
from dryfit.rules.data.given_rows import is_blocks
from dryfit.rules.data.scanned import Scanned, at, has_masked_prompt

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

LABELS = Text("the labels")
SPECIAL = Text("BOS and EOS in each row")
_FEW_PADDED = 0.1  # of the records; the last block of a corpus may be padded, and empty documents look like padding


def check(data: Scanned) -> Iterator[Outcome]:
    found = [*_faults(data), *answers.check(data)]
    yield from found
    if not any(isinstance(outcome, Finding) for outcome in found):  # their fixes change the labels anyway
        yield from _prompt_trained(data)


def _faults(data: Scanned) -> Iterator[Outcome]:
    if data.has_labels:
        yield Checked(LABELS)
        if data.count(SHIFTED, OTHER_LABELS) and not data.context.job.sequences.shifted:
            yield _misaligned(data)
        if data.count(FILLED_LABELS):
            yield _filled(data)
        if data.count(NO_LABELS):
            yield _no_labels(data)
        if data.count(PADDING) > _FEW_PADDED * data.scan.records:
            yield _padding(data)
    if tokenizer := data.context.tokenizer:
        ends = data.context.job.task in ("sft", "pretrain") and data.spec.role == "train" and data.scan.causal
        if tokenizer.bos_id is not None or (ends and tokenizer.stop_ids):
            yield Checked(SPECIAL)
        # Where BOS also pads or ends a row, some rows that come as ids start with two for those reasons.
        has_other_uses = data.scan.pretokenized and tokenizer.bos_id in (tokenizer.pad_id, *tokenizer.stop_ids)
        if data.count(BOS_TWICE) > 0.9 * data.scan.records * has_other_uses:
            yield _bos_twice(data, tokenizer)
        elif data.scan.pretokenized and _answers_start_with_bos(data, tokenizer):
            yield _bos_in_answers(data, tokenizer)
        if ends:
            yield from _endings(data, tokenizer)
        elif data.context.job.task == "preference" and data.spec.role == "train" and data.scan.chooses_labels:
            # A model that is tuned on pairs has learned to stop before.
            yield from (replace(finding, severity="warning") for finding in _endings(data, tokenizer))


def _misaligned(data: Scanned) -> Finding:
    share = data.share(data.count(SHIFTED, OTHER_LABELS))
    if data.count(SHIFTED) >= data.count(OTHER_LABELS):
        message = Text("the labels are already shifted in {share}, and the model shifts them again", share=share)
        effect = Text("Each position is trained to predict the token after the next one.")
        advice = Text("do not shift the labels: give each position its own id, or -100")
    else:
        message = Text("the labels do not line up with the ids in {share}", share=share)
        effect = Text("A causal model needs the prompt and the answer in one sequence, and labels that repeat its ids.")
        advice = Text("join the prompt and the answer, and copy the ids to the labels, with -100 for the prompt")
    return data.finding([SHIFTED, OTHER_LABELS], message, explanation=effect, fixes=[Fix(advice)])


def _filled(data: Scanned) -> Finding:
    share = data.share(data.count(FILLED_LABELS))
    return data.finding(
        [FILLED_LABELS],
        Text("labels are masked with a token's id, and not with -100, in {share}", share=share),
        explanation=Text("The loss ignores only -100, so the model is trained to write that token there."),
        fixes=[Fix(Text("mask the labels with -100, not with the pad token's id"))],
    )


def _padding(data: Scanned) -> Finding:
    return data.finding(
        [PADDING],
        Text("the padding has labels in {share}", share=data.share(data.count(PADDING))),
        severity="warning",
        explanation=Text(
            "Padding is easy to predict, so the loss looks better than it is and the real tokens count less."
        ),
        fixes=[Fix(Text("set the labels of the padding to -100"))],
    )


def _prompt_trained(data: Scanned) -> Iterator[Finding]:
    scan = data.scan
    if data.context.job.task not in ("sft", "pretrain") or data.spec.role != "train":
        return
    if scan.samples and getattr(data.spec.encoder, "unmasked", False):
        yield _unmasked(data)
        return
    if not (scan.chooses_labels and scan.causal) or is_blocks(scan) or any(map(has_masked_prompt, scan.samples)):
        return
    # A row that came as text had a prompt, or its job would not have an option for it.
    trained = (pair for pair in zip(scan.samples, data.texts, strict=True) if any(mark for _, mark in pair[0].parts))
    places = [sample.place for sample, text in trained if not scan.pretokenized or has_turns(text)]
    if 2 * len(places) >= max(len(scan.samples), 1):
        yield Finding(
            cause="prompt-trained",
            severity="note",
            message=Text("the prompt is trained as well as the answer"),
            explanation=Text("This may be intended. Where prompts are long or repeat, they make up most of the loss."),
            evidence=(at(places[0], Text("its prompt has labels")), Evidence.of(data.spec.source)),
            fixes=(Fix(Text("mask the prompt, to train on the answers alone")),),
        )


def _unmasked(data: Scanned) -> Finding:
    return Finding(
        cause="prompt-trained",
        severity="warning",
        message=Text("the dataset masks each prompt, and the collator replaces its labels with a copy of the ids"),
        explanation=Text("So the prompt is trained as well as the answer."),
        evidence=(at(data.scan.samples[0].place, Text("its prompt has labels")), Evidence.of(data.spec.source)),
        fixes=(Fix(Text("use a collator that pads the labels and keeps them, such as DataCollatorForSeq2Seq")),),
    )


def _no_labels(data: Scanned) -> Finding:
    share = data.share(data.count(NO_LABELS))
    advice = Text("give each record an answer, under the role or marker that the job looks for")
    if data.count(PADDING) >= data.count(NO_LABELS):
        advice = Text("pad the labels on the same side as the ids: only the padding has labels")
    return data.finding(
        [NO_LABELS],
        Text("every label is masked in {share}", share=share),
        explanation=Text("Nothing in them is trained. A batch of such rows has a loss of 0 or NaN."),
        fixes=[*data.set_aside(NO_LABELS), Fix(advice)],
    )


def _bos_twice(data: Scanned, tokenizer: Tokenizer) -> Finding:
    share, bos = data.share(data.count(BOS_TWICE)), tokenizer.bos
    return data.finding(
        [BOS_TWICE],
        Text("{bos} appears twice at the start of {share}", bos=bos, share=share),
        explanation=Text(
            "The text or its template already has one, and the tokenizer adds another. The model will be served with "
            "one only."
        ),
        facts={"token": bos},
        evidence=[Evidence(f"bos_token: {bos}", tokenizer.file)],
        fixes=[Fix(Text("remove {bos} from the text or the template", bos=bos))],
    )


def _answers_start_with_bos(data: Scanned, tokenizer: Tokenizer) -> bool:
    """Whether each sampled row has a BOS before its prompt, and another before its answer that no template asks for."""
    bos, own = tokenizer.bos_id, ChatFormat.of(tokenizer)
    if bos in (None, tokenizer.pad_id, *tokenizer.stop_ids) or (own and (tokenizer.bos or "") in own.opener):
        return False
    trained = (next((ids for ids, mark in sample.parts if mark), [None]) for sample in data.scan.samples)
    starts = zip(data.scan.samples, trained, strict=True)
    found = [
        has_masked_prompt(row) and row.ids[0] == bos == answer[0] and not row.parts[0][1] for row, answer in starts
    ]
    return bool(found) and all(found)


def _bos_in_answers(data: Scanned, tokenizer: Tokenizer) -> Finding:
    bos = tokenizer.bos
    return Finding(
        cause="bos-duplicated",
        severity="warning",
        confidence="likely",
        message=Text("{bos} stands before the prompt, and again before the answer", bos=bos),
        explanation=Text(
            "The tokenizer adds one to each text that it gets. The model learns to start answers with it."
        ),
        facts={"token": bos},
        evidence=(
            at(data.scan.samples[0].place, Text("its answer starts with {bos}", bos=bos)),
            Evidence.of(data.spec.source),
        ),
        fixes=(Fix(Text("tokenize the answer with `add_special_tokens=False`")),),
    )


def _foreign_ending(data: Scanned, tokenizer: Tokenizer) -> str | None:
    """The marker with which the template and the rows end an answer, if the tokenizer only spells it out."""
    own = ChatFormat.of(tokenizer)
    for marker in sorted(markers(own.closer)) if own else ():
        if tokenizer.token_id(marker) is None and any(text.rstrip().endswith(marker) for text in data.texts):
            return marker
    return None


def _rows_are_whole(data: Scanned) -> bool:
    """Whether no record is cut into several rows. It may have one for each answer, if each has its prompt."""
    scan, lacking = data.scan, data.scan.faults.get(EOS_MISSING)
    is_rule = bool(lacking and lacking.count >= 0.9 * scan.rows)
    return scan.rows == scan.records or (is_rule and all(map(has_masked_prompt, scan.samples)))


def _only_padded_rows_have_eos(data: Scanned) -> bool:
    """Whether no EOS is trained, and at least the longest row of each batch, which has no padding, has none at all."""
    size = data.context.job.training.batch_size.value or 1
    is_never_trained = data.count(EOS_MISSING, EOS_MASKED) == data.scan.records
    return is_never_trained and 0 < data.count(EOS_MASKED) <= size * data.count(EOS_MISSING)


def _endings(data: Scanned, tokenizer: Tokenizer) -> Iterator[Finding]:
    eos = tokenizer.eos or "EOS"
    saved = [Evidence(f"eos_token: {tokenizer.eos}, pad_token: {tokenizer.pad}", tokenizer.file)]
    effect = Text("The model does not learn to stop, and generates up to its limit.")
    is_pad = tokenizer.pad_id in (None, *tokenizer.stop_ids) or data.context.job.task == "pretrain"
    may_be_documents = data.context.job.task == "pretrain" or data.scan.pretokenized
    # Documents, and the blocks that they are cut into, need no EOS.
    is_pairs = data.context.job.task == "preference"
    needs_eos = is_pairs or not may_be_documents or (data.has_written_turns and _rows_are_whole(data))
    # Where EOS pads the rows and is missing from those without padding, the masked ones are that padding.
    lacking = [EOS_MISSING]
    if needs_eos and is_pad and data.scan.pretokenized and _only_padded_rows_have_eos(data):
        lacking.append(EOS_MASKED)
    elif count := data.count(EOS_MASKED):
        share = data.share(count)
        why = Text(", because it is also the pad token") if is_pad else ""
        advice = (
            Text("set a pad token that is not EOS")
            if is_pad
            else Text("move {eos} inside the template's generation block", eos=eos)
        )
        message = Text("{eos} is masked in {share}{why}", eos=eos, share=share, why=why)
        fixes = [Fix(advice)]
        if is_pad and data.scan.pretokenized:  # ids do not show whether the first pad is the answer's own EOS
            fixes.append(Fix(Text("if that {eos} is only padding, end each answer with one that has a label", eos=eos)))
        yield data.finding([EOS_MASKED], message, explanation=effect, evidence=saved, fixes=fixes)
    if not needs_eos:
        return
    if count := data.count(*lacking):
        share = data.share(count)
        advice = Text("end each text, or each answer in the template, with {eos}", eos=eos)
        message = Text("{eos} is missing from the end of {share}", eos=eos, share=share)
        fixes = [Fix(advice)]
        if foreign := _foreign_ending(data, tokenizer):
            why = Text(": the chat template ends them with {other}, which is no token of this model", other=foreign)
            message = join([message, why], "")
            fixes.insert(0, Fix(Text("use the model's own chat template, not that of another model")))
        if tokenizer.pad_id in tokenizer.stop_ids and data.context.job.sequences.padding == "max_length":
            fixes.append(Fix(Text("if it is there and is masked as padding, set a pad token that is not EOS")))
        if EOS_MASKED in lacking:
            effect = join([Text("Where a row ends in {eos} without a label, that is its padding.", eos=eos), effect])
        yield data.finding(lacking, message, explanation=effect, evidence=saved, fixes=fixes)
    other = tokenizer.piece(data.scan.ending or 0)
    if (count := data.count(EOS_OTHER)) and not (other or "").isalpha():  # a role's name may be a special token
        share = data.share(count)
        advice = Text("make {other} the EOS token, or stop at it when serving", other=other)
        yield data.finding(
            [EOS_OTHER],
            Text("{other} ends {share}, but generation stops at {eos}", other=other, share=share, eos=eos),
            severity="warning",
            confidence="likely",
            evidence=saved,
            fixes=[Fix(advice)],
        )
