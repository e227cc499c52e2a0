"""What dryfit says: findings, their evidence and fixes, and the report that holds them.

Every sentence here may be a `Text`, which carries its Chinese.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dryfit.edits import Edit, SetOption
from dryfit.errors import Unreadable
from dryfit.setting import Setting
from dryfit.text import Text

Severity = Literal["error", "warning", "note"]
Confidence = Literal["certain", "likely", "possible"]
Verdict = Literal["pass", "fail", "unknown"]

SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
CONFIDENCES: tuple[Confidence, ...] = ("certain", "likely", "possible")


@dataclass(frozen=True)
class Evidence:
    detail: str
    file: str | None = None
    line: int | None = None
    record: int | None = None
    rank: int | None = None
    step: int | None = None
    module: str | None = None
    quote: str | None = None  # the user's training text goes here and nowhere else: shared formats leave it out

    @classmethod
    def of(cls, setting: Setting[object]) -> Evidence:
        """Point at a setting: where the user wrote it, or whose default it is."""
        origin = setting.origin
        name, value = origin.spelling or setting.name, _spell(setting.value)
        detail = {
            "flag": f"{name} {value}",
            "env": f"{name}={value}",
            "python": f"{name}={value}",
            "default": Text(f"{name} = {value} (default)", f"{name} = {value}（默认值）"),
            "assumed": Text(f"{name} = {value} (assumed default)", f"{name} = {value}（假定的默认值）"),
        }.get(origin.syntax, f"{name}: {value}")
        return cls(detail, origin.file, origin.line)


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return " ".join(map(_spell, value))
    return str(value)


@dataclass(frozen=True)
class Fix:
    summary: str
    edits: tuple[Edit, ...] = ()
    consequence: str = ""  # how it changes what is trained, if it does

    @classmethod
    def setting(cls, setting: Setting[object], value: object, consequence: str = "") -> Fix:
        """Give one option another value."""
        summary = Text(f"set {setting.name} to {_spell(value)}", f"将 {setting.name} 设为 {_spell(value)}")
        return cls(summary, (SetOption(setting, value),), consequence)

    @property
    def automatic(self) -> bool:
        return bool(self.edits)


@dataclass(frozen=True, kw_only=True)
class Finding:
    cause: str
    message: str  # one line that names the two things that disagree
    severity: Severity = "error"
    confidence: Confidence = "certain"
    explanation: str = ""  # the arithmetic, and how it shows when the job runs
    facts: Mapping[str, object] = field(default_factory=dict)
    evidence: tuple[Evidence, ...] = ()
    fixes: tuple[Fix, ...] = ()  # alternatives, best first; each mends the job as a whole


@dataclass(frozen=True)
class Checked:
    """A check that ran, whatever it found."""

    check: str


@dataclass(frozen=True)
class Skipped:
    check: str
    reason: str  # says what would enable it


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The busiest GPU at its peak."""

    allocated_bytes: int
    needed_bytes: int
    verdict: Literal["fits", "tight", "does-not-fit"] | None
    parts: Mapping[str, int]
    phase: str = ""
    gpu: str | None = None
    capacity_bytes: int | None = None
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lengths:
    """Tokens in each row before any cut, as (from, up to and including, rows)."""

    bins: tuple[tuple[int, int, int], ...]
    limit: int | None = None


@dataclass(frozen=True)
class RankState:
    rank: int
    state: Literal["finished", "failed", "echo", "behind", "waiting", "unguarded"]
    detail: str = ""


Outcome = Finding | Checked | Skipped | Memory | Lengths


def unreadable(check: str, error: Unreadable, *evidence: Evidence) -> Finding | Skipped:
    """What a file that cannot be used means for `check`."""
    if error.cause is None:
        return Skipped(check, error.message)
    exists = error.file and not (evidence and error.cause.endswith("not-found"))
    place = (Evidence("", error.file, record=error.record),) if exists else ()
    return Finding(cause=error.cause, message=error.message, evidence=(*evidence, *place))


@dataclass(frozen=True)
class JobSummary:
    framework: str | None = None
    world_size: int | None = None
    command: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Report:
    job: JobSummary = field(default_factory=JobSummary)
    findings: tuple[Finding, ...] = ()  # root cause first
    checked: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    memory: Memory | None = None
    lengths: Lengths | None = None
    ranks: tuple[RankState, ...] = ()
    echoes: tuple[str, ...] = ()  # errors in a log that only follow from the cause
    substitutions: tuple[str, ...] = ()  # what a rehearsal replaced
    changes: tuple[str, ...] = ()  # what `fix` did
    diff: str = ""

    @classmethod
    def of(cls, outcomes: Iterable[Outcome], **fields: Any) -> Report:
        """Gather what rules yielded. Findings keep their order within one severity."""
        gathered = list(outcomes)
        findings = [o for i, o in enumerate(gathered) if isinstance(o, Finding) and o not in gathered[:i]]
        return cls(
            findings=tuple(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))),
            checked=tuple(dict.fromkeys(o.check for o in gathered if isinstance(o, Checked))),
            skipped=tuple(dict.fromkeys(o for o in gathered if isinstance(o, Skipped))),
            memory=next((o for o in gathered if isinstance(o, Memory)), None),
            lengths=next((o for o in gathered if isinstance(o, Lengths)), None),
            **fields,
        )

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.errors else "pass" if self.checked else "unknown"

    def ignoring(self, causes: Iterable[str]) -> Report:
        ignored = set(causes)
        return replace(self, findings=tuple(finding for finding in self.findings if finding.cause not in ignored))
