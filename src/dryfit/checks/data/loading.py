"""Files that dryfit reads, and the job's own loader would refuse."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.version import Version

from dryfit.artifacts.records.batch import Quirk
from dryfit.checks.data.scanned import Scanned, at
from dryfit.edits import SetAside
from dryfit.job.fields import kind_name
from dryfit.report import Checked, Evidence, Finding, Fix, Outcome, Severity
from dryfit.scan.result import Column, Sighting
from dryfit.text import Text, zh

CHECK = Text("the data files against the job's loader", "数据文件与任务的加载方式")

TAKES_MIXED_TYPES = Version("4.7")  # datasets then stores such a field as JSON
TAKES_ARRAY_BOM = Version("5.0")
REFUSES_NAN = Version("27")
_SAVE_PLAIN = Text("save it as UTF-8 without a byte order mark", "另存为不带 BOM 的 UTF-8")
_BOM = Text("starts with a byte order mark", "以 BOM 开头")
_QUIRKS: dict[Quirk, tuple[Text, Text]] = {
    "bom": (_BOM, _SAVE_PLAIN),
    "bom-array": (_BOM, _SAVE_PLAIN),
    "blank": (Text("has a blank line", "含有空行"), Text("delete the blank lines", "删除空行")),
    "not-lines": (
        Text("does not hold one record on each line", "并非每行一条记录"),
        Text("write it as JSON Lines", "改写为 JSON Lines 格式"),
    ),
    "nan": (Text("holds NaN or Infinity", "含有 NaN 或 Infinity"), Text("write null in their place", "改用 null")),
}


def check(data: Scanned) -> Iterator[Outcome]:
    yield Checked(CHECK)
    if data.spec.reader == "json-lines":
        for quirk in ("bom", "not-lines", "blank"):
            yield from _refused(data, quirk, Text("the job, which parses each line as JSON,", "逐行解析 JSON 的该任务"))
        return
    release, arrow = map(data.context.site.environment.version, ("datasets", "pyarrow"))
    if release is None:
        yield from _refused(data, "bom-array", Text("datasets before 5", "5 之前的 datasets"), "warning")
    elif release < TAKES_ARRAY_BOM:
        yield from _refused(data, "bom-array", f"datasets {release}")
    if arrow is None:
        yield from _refused(data, "nan", f"pyarrow {REFUSES_NAN}", "warning")
    elif arrow >= REFUSES_NAN:
        yield from _refused(data, "nan", f"pyarrow {arrow}")
    # A hub's card gives the schema. Where an encoder trips over a field, it has said more about it.
    if data.spec.files and not any(fault.fatal for fault in data.scan.faults):
        yield from _mixed_types(data, release)
        yield from _late_fields(data, release)


def _refused(data: Scanned, quirk: Quirk, loader: str, severity: Severity = "error") -> Iterator[Finding]:
    if place := data.scan.quirks.get(quirk):
        (problem, remedy), name = _QUIRKS[quirk], place.file.name
        # The copy that is left after setting records aside, even none, has neither.
        edits = (SetAside(place.file, "dataset-corrupt"),) if data.spec.files and quirk in ("bom", "blank") else ()
        yield Finding(
            cause="dataset-corrupt",
            severity=severity,
            confidence="certain" if severity == "error" else "possible",
            message=Text(f"{name} {problem}, and {loader} refuses that", f"{name} {problem.zh}，{zh(loader)} 无法读取"),
            evidence=(at(place, problem), Evidence.of(data.spec.source)),
            fixes=(Fix(remedy, edits),),
        )


def _mixed_types(data: Scanned, release: Version | None) -> Iterator[Finding]:
    first: dict[str, tuple[Column, Sighting]] = {}
    for column, sighting in data.scan.columns.items():
        usual, seen = first.setdefault(column.path, (column, sighting))
        is_old = release is not None and release < TAKES_MIXED_TYPES
        if usual is column or not (is_old or release is None or sighting.late):
            continue
        was, now = kind_name(usual.kind), kind_name(column.kind)
        # In a later stretch, numbers and strings may be cast to one another.
        fails = (is_old and not sighting.late) or (sighting.late and (usual.kind, column.kind) != (str, int))
        yield Finding(
            cause="dataset-schema",
            severity="error" if fails else "warning",
            confidence="certain" if is_old and not sighting.late else "likely",
            message=Text(
                f"`{column.path}` is {was} in one record and {now} in another",
                f"`{column.path}` 在一条记录中是{was.zh}，在另一条中却是{now.zh}",
            ),
            explanation=Text(
                f"datasets gives each field one type, even a field that the job does not use. From {TAKES_MIXED_TYPES} "
                "it takes a mixture, but only one that shows in the first 10 MiB of the first file.",
                f"datasets 要求每个字段只有一种类型，任务不使用的字段也不例外。自 {TAKES_MIXED_TYPES} 起允许混合类型，"
                "但必须出现在第一个文件的前 10 MiB 中。",
            ),
            facts={"field": column.path},
            evidence=(at(sighting.place, now), at(seen.place, was), Evidence.of(data.spec.source)),
            fixes=(Fix(Text("give the field one type, or remove it", "统一该字段的类型，或将其删除")),),
        )
        return


def _late_fields(data: Scanned, release: Version | None) -> Iterator[Finding]:
    early = {column.path for column, sighting in data.scan.columns.items() if not sighting.late}
    for column, sighting in data.scan.columns.items():
        if column.path in early or not early:
            continue
        # Newer releases store an object as JSON once its keys have been seen to vary.
        fails = "." not in column.path or (release is not None and release < TAKES_MIXED_TYPES)
        yield Finding(
            cause="dataset-schema",
            severity="error" if fails else "warning",
            confidence="likely",
            message=Text(
                f"`{column.path}` first has a value after datasets has fixed the schema without it",
                f"`{column.path}` 首次出现取值时，datasets 已经确定了不含它的表结构",
            ),
            explanation=Text(
                'The schema comes from the first 10 MiB of the first file. Loading stops with "Couldn\'t cast".',
                "表结构由第一个文件的前 10 MiB 推断。加载时会报 “Couldn't cast”。",
            ),
            facts={"field": column.path},
            evidence=(at(sighting.place, column.path), Evidence.of(data.spec.source)),
            fixes=(Fix(Text("move this record to the top of the first file", "把这条记录移到第一个文件的开头")),),
        )
        return
