"""A plan as labelled lines, a table and bars, which the text, Markdown and HTML reports share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dryfit.cli.formats.document import Document
from dryfit.cli.formats.wording import word
from dryfit.core.text import Language, Text, join, localise, size


class GpuTable(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    changes: list[str]  # that the rows refer to by their numbers
    fields: list[str]  # of the JSON report, for each column


def lines(plan: Document, language: Language) -> list[tuple[str, str]]:
    return [(localise(label, language), localise(line, language)) for label, line in _lines(plan) if line]


def _lines(plan: Document) -> Iterator[tuple[Text, str]]:
    def line(field: str, *known: Any) -> str:
        why = plan["unknown"].get(field)
        return join([Text("unknown: {why}", why=why) if why else "", *known], Text("; "))

    def number(field: str) -> str:
        written = f"{plan[field]:,}"
        return Text("about {number}", number=written) if field in plan["estimated"] else written

    records = plan["records"] and Text(
        "{kept} of {all} are trained on", kept=number("records_kept"), all=number("records")
    )
    packs = plan["rows"] != plan["records_kept"] and Text("they make {rows} rows", rows=number("rows"))
    yield Text("Records"), line("records", records, packs)
    batch = plan["effective_batch"] and Text(
        "{effective_batch:row(s)} = {batch_size} on each rank × {accumulation:accumulation step(s)} × {ranks:rank(s)}",
        effective_batch=plan["effective_batch"],
        batch_size=plan["batch_size"],
        accumulation=plan["accumulation"],
        ranks=plan["ranks"],
    )
    yield Text("Effective batch"), line("effective_batch", batch)
    steps = [
        plan["steps"] and number("steps"),
        plan["steps_per_epoch"] and Text("{number} in an epoch", number=number("steps_per_epoch")),
        plan["warmup_steps"] is not None and Text("{number} warm up", number=number("warmup_steps")),
    ]
    yield Text("Optimizer steps"), line("steps", *steps)
    share = (plan["trained_tokens"] or 0) / (plan["tokens"] or 1)
    tokens = [
        plan["tokens"] and number("tokens"),
        plan["trained_tokens"] is not None
        and Text("{number} are trained ({share:.0%})", number=number("trained_tokens"), share=share),
        not plan["tokens"]
        and plan["tokens_per_epoch"]
        and Text("{number} in an epoch", number=number("tokens_per_epoch")),
        plan["padding_share"] is not None
        and Text("padding fills {share:.0%} of the batches", share=plan["padding_share"]),
    ]
    yield Text("Tokens"), line("tokens", *tokens)
    yield Text("Checkpoints"), line("checkpoints", *(_checkpoints(plan["checkpoints"]) if plan["checkpoints"] else ()))
    yield Text("GPU memory"), line("gpus")
    yield Text("Time and cost"), line("hours")


def _checkpoints(saved: Document) -> Iterator[str]:
    each, disk = size(saved["weight_bytes"] + saved["state_bytes"]), size(saved["disk_bytes"])
    if saved["saved"] is None:
        yield Text("{each} each; their number is unknown", each=each)
        yield Text("at least {disk} of disk", disk=disk)
        return
    counts = Text("{saved:,} saved and {kept:,} kept, {each} each", saved=saved["saved"], kept=saved["kept"], each=each)
    yield counts if saved["saved"] else Text("none")
    yield Text("the output needs {disk} of disk", disk=disk)


def table(plan: Document, language: Language) -> GpuTable:
    """A column is left out if no GPU has a value for it."""
    gpus = plan["gpus"]
    changes = list(dict.fromkeys(gpu["change"] for gpu in gpus if gpu["change"]))
    is_served = not plan["batch_size"] and not plan["unknown"].keys() - {"gpus"}
    columns: dict[str, tuple[Text, Callable[[Any], str]]] = {
        "needed_bytes": (Text("Needs"), size),
        "verdict": (Text("Verdict"), lambda verdict: word(verdict, language)),
        "largest_batch": (Text("Sequences at once") if is_served else Text("Largest batch"), "{:,}".format),
        "steps": (Text("Steps"), "{:,}".format),
        "hours": (Text("Time (estimate)"), lambda hours: localise(duration(hours), language)),
        "cost": (Text("Cost (estimate)"), _range),
        "change": (Text("To fit"), lambda change: f"[{changes.index(change) + 1}]"),
    }
    shown = {field: column for field, column in columns.items() if any(gpu[field] is not None for gpu in gpus)}
    rows = [
        [f"{gpu['count']} × {gpu['gpu']}", *("" if gpu[f] is None else cell(gpu[f]) for f, (_, cell) in shown.items())]
        for gpu in (gpus if shown.keys() - {"steps"} else ())
    ]
    headings = [localise(heading, language) for heading in (Text("GPU"), *(heading for heading, _ in shown.values()))]
    return GpuTable(headings, rows, changes, ["gpu", *shown])


def duration(hours: Sequence[float]) -> Text:
    if hours[1] >= 72:
        return Text("{range} days", range=_range([each / 24 for each in hours]))
    if hours[1] >= 2:
        return Text("{range} h", range=_range(hours))
    if hours[1] * 60 >= 1:
        return Text("{range} min", range=_range([each * 60 for each in hours]))
    return Text("under a minute")


def _range(ends: Sequence[float]) -> str:
    """Two digits, since it is an estimate."""
    return "–".join(f"{float(f'{end:.2g}'):,.10g}" if end >= 0.01 else "0" for end in ends)


def footnote(plan: Document, language: Language) -> str:
    if not plan["utilisation"]:
        return ""
    low, high = plan["utilisation"]
    said = Text(
        "Times assume {low:.0%} to {high:.0%} of the GPU's peak rate, and leave out loading, evaluation and saving. "
        "Small models, short batches and offloading are slower.",
        low=low,
        high=high,
    )
    return localise(said, language)


def token_bars(plan: Document, language: Language) -> list[tuple[str, int, str]]:
    """Each bar as (label, value, caption)."""
    if not plan["tokens"] or plan["trained_tokens"] is None:
        return []
    parts = {
        Text("trained"): plan["trained_tokens"],
        Text("masked"): plan["tokens"] - plan["trained_tokens"],
        Text("padding"): round(plan["tokens"] * plan["padding_share"] / (1 - plan["padding_share"] or 1)),
    }
    return [(localise(label, language), count, f"{count:,}") for label, count in parts.items()]
