"""Finds rows in another format than the model's chat template, and parts of records that the template leaves out."""

from __future__ import annotations

from collections.abc import Iterator

from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome
from dryfit.core.text import Text, join
from dryfit.readers.scan.result import Place
from dryfit.readers.scan.symptoms import OMITTED
from dryfit.readers.tokenizer.formats import ChatFormat, headings
from dryfit.readers.tokenizer.template import markers
from dryfit.rules.data.scanned import Scanned, at, has_masked_prompt

CHECK = Text("whether the rows use the model's chat format")
_SHOWN = 3  # rows
DROPPED = {
    "tool calls": Text("the tool calls"),
    "tools": Text("the list of tools"),
    "system": Text("the system message"),
    "reasoning": Text("the reasoning"),
}


def check(data: Scanned) -> Iterator[Outcome]:
    tokenizer = data.context.tokenizer
    if tokenizer and (replaced := data.context.job.model.replaced_template):
        tokenizer = tokenizer.with_template(replaced)
    # A model without a template has no chat format. A framework with named templates checks them by name.
    own = ChatFormat.of(tokenizer) if tokenizer and "template" not in data.context.job.options else None
    if own and own.signs and data.scan.samples and data.scan.causal:
        yield Checked(CHECK)
        for part in data.parts:
            found = _other_formats(part, own)
            if 2 * len(found) >= max(len(part.scan.samples), 1):
                yield _mismatch(part, own, found)
                break
    if data.count(*OMITTED.values()):
        yield _dropped(data)


def _other_formats(data: Scanned, own: ChatFormat) -> dict[Place, list[str]]:
    """The sampled rows that have turns in another format, each with what marks them, which may be nothing."""
    found = {}
    for sample, text in zip(data.scan.samples, data.texts, strict=True):
        if own.is_used_in(text):
            continue
        foreign = sorted(marker for marker in markers(text) - own.markers if own.tokenizer.token_id(marker) is None)
        if len(foreign) > 1:  # one alone may be quoted in the text
            found[sample.place] = foreign
        elif not data.has_labels or markers(text) - own.markers - {
            own.tokenizer.eos,
            own.tokenizer.bos,
            "<|endoftext|>",
        }:
            continue  # the job may have given the model a new template, with tokens of its own
        elif (listed := headings(text)) or (data.scan.chooses_labels and has_masked_prompt(sample)):
            found[sample.place] = listed
    return found


def _mismatch(data: Scanned, own: ChatFormat, found: dict[Place, list[str]]) -> Finding:
    used, theirs = max(found.values(), key=len), " ".join(own.signs[:6])
    message = (
        Text("the rows mark their turns with {listed}, which this model does not use", listed=" ".join(used))
        if used
        else Text("the rows hold a prompt and an answer without the model's chat template")
    )
    is_base = own.is_of_base_model(data.context.job.model.source.value or "")
    effect = Text("The model is trained on a format that its own chat template will not produce when it is served.")
    seen = Text("Of the first {total:row(s)}, this holds for {count}.", count=len(found), total=len(data.scan.samples))
    return Finding(
        cause="template-mismatch",
        severity="note" if is_base else "warning",
        confidence="likely",
        message=message,
        explanation=join([seen, effect, Text("It is a base model, so this may be intended.") if is_base else ""]),
        facts={"markers": used},
        evidence=(
            *(at(place, Text("it is not in the model's chat format")) for place in list(found)[:_SHOWN]),
            Evidence(Text("its chat template uses {theirs}", theirs=theirs), own.tokenizer.file),
            Evidence.of(data.spec.source),
        ),
        fixes=(
            Fix(Text("give the records as messages, with the model's own template")),
            Fix(Text("serve the model with the format that it is trained on")),
        ),
    )


def _dropped(data: Scanned) -> Finding:
    lost = sorted((name for name in OMITTED if data.count(OMITTED[name])), key=lambda name: -data.count(OMITTED[name]))
    faults = [OMITTED[name] for name in lost]
    return data.finding(
        faults,
        Text(
            "the template leaves out {part} of {share}",
            part=DROPPED[lost[0]] if len(lost) == 1 else Text("a part"),
            share=data.share(data.count(*faults)),
        ),
        severity="warning",
        explanation=join(
            [
                Text("The model never sees what is left out."),
                Text("A turn that holds only a call teaches it to answer with nothing.")
                if "tool calls" in lost
                else "",
            ]
        ),
        facts={"parts": lost},
        fixes=[Fix(Text("use a template or a data format that writes it, or move it into the messages' text"))],
    )
