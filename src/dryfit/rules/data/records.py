"""Records that cannot be parsed, or that the framework cannot use."""

from __future__ import annotations

from collections.abc import Iterator

from dryfit.catalog.causes import CATALOGUE
from dryfit.core.causes import Cause
from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome
from dryfit.core.text import Text, join
from dryfit.readers.scan import Fault
from dryfit.readers.scan.empty_answers import EMPTY_ANSWER, EMPTY_IN_BLOCK
from dryfit.readers.scan.result import EXAMPLES
from dryfit.readers.scan.symptoms import SYMPTOMS
from dryfit.readers.tokenizer.formats import ChatFormat
from dryfit.rules.data.answers import OPENS_ANOTHER, WITHOUT_PROMPT
from dryfit.rules.data.given_rows import is_blocks
from dryfit.rules.data.scanned import Scanned

CHECK = Text("every record of the data")
_MAX_FIELDS = 12


def check(data: Scanned) -> Iterator[Outcome]:
    if not data.scan.sampled:
        yield Checked(CHECK)
    if not data.scan.records and not data.scan.sampled:
        name = data.spec.source.value
        yield Finding(
            cause="dataset-empty",
            message=Text("{name} holds no records", name=name),
            facts={"count": 0},
            evidence=(
                *(Evidence(Text("no records"), str(file)) for file in data.spec.files[:1]),
                Evidence.of(data.spec.source),
            ),
            fixes=(Fix(Text("check the step that wrote it")),),
        )
    groups: dict[tuple[str, bool], list[Fault]] = {}
    for fault in sorted(data.scan.faults, key=lambda fault: (not fault.fatal, -data.count(fault))):
        # A block may end anywhere, also just after an answer's header.
        if fault not in (*SYMPTOMS, EMPTY_IN_BLOCK) and not (fault == EMPTY_ANSWER and is_blocks(data.scan)):
            groups.setdefault((fault.cause, fault.fatal), []).append(fault)
    for faults in groups.values():
        yield (
            _with_generation_prompt(data)
            if faults == [EMPTY_ANSWER] and _answers_twice(data)
            else _rejected(data, faults)
        )
    if (count := data.count(EMPTY_IN_BLOCK)) and is_blocks(data.scan):
        yield data.finding(
            [EMPTY_IN_BLOCK],
            Text("the packed blocks hold empty answers, in {share}", share=data.share(count)),
            severity="warning",
            explanation=Text("The model learns to end its turn without answering."),
            fixes=[Fix(Text("remove the records whose answer is empty before packing"))],
        )


def _answers_twice(data: Scanned) -> bool:
    """Whether the empty answer of each sampled row follows another answer, with no question between them."""
    own = ChatFormat.of(data.context.tokenizer) if data.context.tokenizer else None
    return bool(own and data.texts) and all(own and own.opens_answer_twice(text) for text in data.texts)


def _with_generation_prompt(data: Scanned) -> Finding:
    return data.finding(
        [EMPTY_ANSWER],
        Text("a second, empty answer follows the real one in {share}", share=data.share(data.count(EMPTY_ANSWER))),
        severity="warning",
        explanation=OPENS_ANOTHER,
        fixes=[WITHOUT_PROMPT],
    )


def _rejected(data: Scanned, faults: list[Fault]) -> Finding:
    """One finding for `faults`, which have the same cause and are sorted by count."""
    main, count = faults[0], data.count(*faults)
    share = data.share(count)
    counts = [Text("In {data:,}, {reason}.", data=data.count(f), reason=f.reason) for f in faults[:5]]
    effect = (
        Text("The job stops when it meets such a record.")
        if main.fatal
        else Text("The job goes on, but leaves such a record out or trains on it wrongly.")
    )
    names = ", ".join(name[:40] for name in data.scan.fields[:_MAX_FIELDS])
    shows_fields = names and main.cause == "dataset-schema" and count == data.scan.records and not data.spec.temporary
    # As a quote: where a CSV file has no header, these are training text.
    fields = [Evidence(Text("the first record's fields"), quote=names)] if shows_fields else []
    others = Text(", among other faults") if len(faults) > 1 else ""
    return data.finding(
        faults,
        Text("in {share}, {reason}{others}", share=share, reason=main.reason, others=others),
        confidence="certain" if main.cause == "dataset-corrupt" else None,
        explanation=join([*(counts if len(faults) > 1 and count > EXAMPLES else ()), effect], "\n"),
        evidence=fields,
        fixes=[*data.set_aside(*faults), Fix(_remedy(data, main.cause))],
    )


def _remedy(data: Scanned, cause: Cause) -> Text:
    """The advice for `cause`. A CSV file that was saved with semicolons or tabs has its own."""
    if len(data.scan.fields) == 1 and not {";", "\t"}.isdisjoint(data.scan.fields[0]):
        return Text("save the file with commas between its columns")
    return CATALOGUE[cause].record_remedy or _CORRECT


_CORRECT = Text("correct the records, or the options that name their fields")
