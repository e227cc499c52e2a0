"""Compares the tokenizer, and the ids in the data, with the model's embedding."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dryfit.core.edits import SetOption
from dryfit.core.errors import Unreadable
from dryfit.core.remedy import REHEARSE
from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome, Skipped, doubted, unreadable
from dryfit.core.text import Text
from dryfit.readers.context import Context
from dryfit.readers.model.model import Model, Table

if TYPE_CHECKING:
    from dryfit.readers.scan import Fault
    from dryfit.readers.tokenizer.tokenizer import Tokenizer
    from dryfit.rules.data.scanned import Scanned

TOKENIZER = Text("whether the tokenizer fits the embedding")
IDS = Text("whether the data's ids fit the embedding")

ON_A_GPU = Text('On a GPU it shows as "device-side assert triggered", often at a later line.')
_RESIZE = Text(
    "resize the embedding to the tokenizer, with `model.resize_token_embeddings(len(tokenizer))`, and train it"
)
_OWN_TOKENIZER = Text("use the tokenizer that the model was trained with")
_EMBEDDING_MODULE = re.compile(r"embed|wte|trainable_token")
# Model types that hand the config's pad id to nn.Embedding, which asserts on it.
_HAS_PADDING_INDEX = re.compile(r"llama|mistral|mixtral|qwen[23]|gemma|phi3|opt$|olmo|bert$")


def check(context: Context) -> list[Outcome]:
    spec = context.job.model
    return doubted(_check(context), *(s.origin.doubt for s in (spec.source, spec.tokenizer, spec.added_tokens)))


def _check(context: Context) -> Iterator[Outcome]:
    model = context.model
    if model is None or not (context.job.data or model.files.only is None):
        return
    if model.embedding is None:
        yield Skipped(TOKENIZER, Text("the model's vocabulary size is not known"))
        return
    found = list(_ids(context, model.embedding))
    yield from found
    yield from _config_pad(model, model.embedding)
    tokenizer = context.opened_tokenizer
    if isinstance(tokenizer, Unreadable):
        named = context.job.model.tokenizer
        yield unreadable(TOKENIZER, tokenizer, *([Evidence.of(named)] if named.value else []))
        return
    if not context.job.model.resizes_embedding or context.job.lora or context.job.sequences.padding != "none":
        yield Checked(TOKENIZER)
    yield from _pad_missing(context, tokenizer)
    if any(isinstance(outcome, Finding) for outcome in found):  # do not report the same tokens twice
        return
    past = [] if context.job.model.resizes_embedding else list(_past_the_end(context, tokenizer, model.embedding))
    yield from past or _frozen(context, tokenizer, model.embedding)


def _rows(table: Table) -> Evidence:
    return Evidence(Text("{name}: {rows} rows", name=table.name, rows=table.rows), table.file)


def _scanned(context: Context) -> list[Scanned]:
    from dryfit.rules.data.scanned import encoded_data

    return encoded_data(context)


def _ids(context: Context, table: Table) -> Iterator[Outcome]:
    """One finding for ids and one for labels, whichever datasets hold them."""
    found: dict[Fault, Finding] = {}
    spec = context.job.model
    for data in _scanned(context):
        if spec.resized_rows.value and _resized_rows(context) < min(table.rows, _possible_ids(data, table)):
            yield Skipped(IDS, Text("the job makes the embedding smaller"), "rows", REHEARSE)
        elif data.scan.pretokenized or not spec.resizes_embedding:
            yield Checked(IDS)
        for fault, bad in data.scan.bad_ids.items():
            if not spec.resized_rows.known and bad.value >= 0:
                reason = Text("only running the job would tell how far it resizes the embedding")
                yield Skipped(IDS, reason, "rows", REHEARSE)
                continue
            follows_tokenizer = not (data.scan.pretokenized or spec.resized_rows.value)
            fits_resized = follows_tokenizer or 0 <= bad.value <= bad.largest < _resized_rows(context)
            if not (spec.resizes_embedding and fits_resized):
                found.setdefault(fault, _bad_ids(data, fault, table))
    yield from found.values()


def _possible_ids(data: Scanned, table: Table) -> int:
    tokenizer = data.context.tokenizer
    return tokenizer.size if tokenizer and not data.scan.pretokenized else table.rows


def _resized_rows(context: Context) -> int:
    spec = context.job.model
    rows = spec.resized_rows.value or (context.tokenizer.size if context.tokenizer else 0)
    return -(-rows // spec.resize_multiple) * spec.resize_multiple


def _bad_ids(data: Scanned, fault: Fault, table: Table) -> Finding:
    bad, tokenizer, share = data.scan.bad_ids[fault], data.context.tokenizer, data.share(data.count(fault))
    if fault.cause == "label-out-of-range":
        noun, counted = Text("label"), Text("{count:label(s)}", count=bad.count)
    else:
        noun, counted = Text("id"), Text("{count:id(s)}", count=bad.count)
    added = tokenizer.widest.vocabulary.added.get(bad.value) if tokenizer else None
    name = f" ({added.content})" if added else ""
    if data.scan.pretokenized:
        remedy = Text("tokenize the data again, with this model's tokenizer")
    else:
        remedy = _RESIZE if added else _OWN_TOKENIZER
    return data.finding(
        [fault],
        Text(
            "the data holds the {noun} {bad}{name}, but the embedding has {rows} rows",
            noun=noun,
            bad=bad.value,
            name=name,
            rows=table.rows,
        ),
        explanation=Text(
            "{counted} outside 0..{rows} in {share}; the largest is {largest}. {on_a_gpu}",
            counted=counted,
            rows=table.rows - 1,
            share=share,
            largest=bad.largest,
            on_a_gpu=ON_A_GPU,
        ),
        facts={"value": bad.value, "limit": table.rows, "largest": bad.largest, "count": bad.count},
        evidence=[_rows(table)],
        fixes=[Fix(remedy), *data.set_aside(fault)],
    )


def _config_pad(model: Model, table: Table) -> Iterator[Finding]:
    pad = model.text_config.get("pad_token_id")
    if type(pad) is int and pad >= table.rows and _HAS_PADDING_INDEX.match(str(model.text_config.get("model_type"))):
        yield Finding(
            cause="token-id-out-of-range",
            message=Text(
                "the config's pad_token_id is {pad}, but the embedding has {rows} rows", pad=pad, rows=table.rows
            ),
            explanation=Text('Building the model stops with "Padding_idx must be within num_embeddings".'),
            facts={"value": pad, "limit": table.rows},
            evidence=(Evidence(f"pad_token_id: {pad}", model.config_file), _rows(table)),
            fixes=(Fix(Text("set pad_token_id to the id of an existing token")),),
        )


def _pads(context: Context) -> bool | None:
    """Whether a batch will hold the pad token. None if the batch size is not known."""
    job = context.job
    if job.sequences.padding != "longest":
        return job.sequences.padding == "max_length"
    if job.task in ("preference", "reward", "kto", "online"):
        return True
    lengths = {length for data in _scanned(context) for length in data.scan.kept}
    if len(lengths) == 1 or job.sequences.packing.value:
        return False
    return None if job.training.batch_size.value is None else job.training.batch_size.value > 1


def _pad_missing(context: Context, tokenizer: Tokenizer) -> Iterator[Finding]:
    """transformers asks for a pad token whenever it is told to pad, even a batch of one."""
    spec = context.job.model
    if tokenizer.pad or spec.pad_token.value or (spec.pads_with_eos and tokenizer.eos) or spec.pad_token.given:
        return
    if any(data.temporary for data in context.job.data):  # its batches were seen, so it has padded them somehow
        return
    if context.job.sequences.padding == "none" or not (tokenizer.eos or tokenizer.config):
        return
    advice = Text("give it one that the model already has")
    fix = Fix(advice)
    if spare := tokenizer.unk or tokenizer.eos:
        edits = (SetOption(spec.pad_token, spare),) if spec.pad_token.name else ()
        fix = Fix(Text("set the pad token to {spare}", spare=spare), edits)
    yield Finding(
        cause="pad-token-missing",
        confidence="likely",
        message=Text("the job pads its batches, but the tokenizer has no pad token"),
        evidence=(Evidence(Text("no pad_token"), tokenizer.file), Evidence.of(spec.source)),
        fixes=(fix,),
    )


def _past_the_end(context: Context, tokenizer: Tokenizer, table: Table) -> Iterator[Finding]:
    """Report tokens that have no embedding row, and that were not found in the data."""
    chosen = context.job.model.pad_token
    pad = chosen.value if chosen.given or chosen.value else tokenizer.pad
    pad_id = tokenizer.with_special(pad=pad).token_id(pad)
    if pad_id is not None and pad_id >= table.rows:
        pads = _pads(context)
        yield Finding(
            cause="token-id-out-of-range",
            severity="warning" if pads is False else "error",
            confidence="certain" if pads else "likely",
            message=Text(
                "the pad token {pad} has the id {pad_id}, but the embedding has {rows} rows",
                pad=pad,
                pad_id=pad_id,
                rows=table.rows,
            ),
            explanation=Text("The first padded batch crashes. {on_a_gpu}", on_a_gpu=ON_A_GPU),
            facts={"value": pad_id, "limit": table.rows, "token": pad},
            evidence=(
                Evidence.of(chosen) if chosen.given else Evidence(f"pad_token: {pad}", tokenizer.file),
                _rows(table),
                *(Evidence.of(batch) for batch in [context.job.training.batch_size] if pads and batch.origin.doubt),
            ),
            fixes=(
                Fix(Text("pad with a token that the model already has")),
                Fix(_RESIZE),
            ),
        )
    elif tokenizer.size > table.rows:
        yield _larger_tokenizer(context, tokenizer, table)


def _larger_tokenizer(context: Context, tokenizer: Tokenizer, table: Table) -> Finding:
    beyond = tokenizer.size - table.rows
    only_added = beyond <= sum(token >= table.rows for token in tokenizer.vocabulary.added)
    whole = [part for data in _scanned(context) for part in data.parts if not part.scan.sampled]
    all_read = 0 < len(whole) == len(context.job.data)
    return Finding(
        cause="token-id-out-of-range" if only_added else "tokenizer-mismatch",
        severity="warning" if all_read or (only_added and not tokenizer.new_tokens) else "error",
        confidence="possible" if all_read else "likely",
        message=Text(
            "the tokenizer has {size} tokens, but the embedding has {rows} rows", size=tokenizer.size, rows=table.rows
        ),
        explanation=Text("No record of this data uses the others; one that does will crash.")
        if all_read
        else Text("A text with one of the others crashes. {on_a_gpu}", on_a_gpu=ON_A_GPU),
        facts={"value": tokenizer.size - 1, "limit": table.rows, "count": beyond},
        evidence=(
            Evidence(f"{tokenizer.size - 1}: {tokenizer.piece(tokenizer.size - 1)}", tokenizer.file),
            _rows(table),
        ),
        fixes=(Fix(_RESIZE if only_added else _OWN_TOKENIZER),),
    )


def _frozen(context: Context, tokenizer: Tokenizer, table: Table) -> Iterator[Finding]:
    lora, spec = context.job.lora, context.job.model
    if lora is None or not lora.modules_to_save.known or context.job.task == "generate":
        return
    new = [text for text in tokenizer.new_tokens if text not in (tokenizer.pad, spec.pad_token.value)]
    if spec.resizes_embedding:  # tokens that came with the tokenizer count once the data uses them
        used = (bad.value for data in _scanned(context) for bad in data.scan.bad_ids.values())
        new = new or [piece for token in used if (piece := tokenizer.piece(token))]
    saved = lora.modules_to_save.value or ()
    if not new or _EMBEDDING_MODULE.search(f"{saved} {lora.targets.value}"):
        return
    listed = " ".join(new[:4]) + " …" * (len(new) > 4)
    module = table.name.split(".")[-2] if "." in table.name else "embed_tokens"
    modules = tuple(dict.fromkeys((*saved, module, "embed_out" if module == "embed_in" else "lm_head")))
    yield Finding(
        cause="new-tokens-frozen",
        message=Text("the job adds {listed} to the model, but LoRA leaves the embedding frozen", listed=listed),
        explanation=Text(
            "Their rows keep the values they start with, so the model learns neither to read nor to write them."
        ),
        facts={"count": len(new), "tokens": new[:20]},
        evidence=(
            Evidence.of(spec.added_tokens) if spec.added_tokens.value else _rows(table),
            Evidence.of(lora.modules_to_save),
        ),
        fixes=(
            Fix(
                Text("set {name} to {modules}", name=lora.modules_to_save.name, modules=" ".join(modules)),
                (SetOption(lora.modules_to_save, modules),),
                Text("both tables are trained in full, which needs more memory"),
            ),
        ),
    )
