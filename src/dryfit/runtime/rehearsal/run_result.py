"""Runs a launch plan in a confinement, and holds what the run recorded."""

from __future__ import annotations

import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dryfit.core.report import Evidence, Report
from dryfit.runtime.rehearsal.confinement import confinement
from dryfit.runtime.rehearsal.launch_plan import CannotRehearse, LaunchPlan
from dryfit.runtime.supervisor import Run, supervise

Record = Mapping[str, Any]

HANG_SECONDS = 60  # no step of a miniature takes this long
_LOST_A_RANK = re.compile(r"Connection (closed|reset) by peer")
_SLOW = ("collective-timeout", "job-stalled")


@dataclass(frozen=True)
class RunResult:
    launch: LaunchPlan
    run: Run
    observation: Path  # the job's settings and rows. It holds training text, and is deleted with this object.

    def of(self, kind: str) -> list[Record]:
        return [record for record in self.run.records if record["kind"] == kind]

    def first(self, kind: str) -> Record | None:
        return next(iter(self.of(kind)), None)

    def substituted(self, what: str) -> list[Record]:
        return [record for record in self.of("substituted") if record["what"] == what]

    @property
    def failed(self) -> bool:
        """Whether it failed. The records count too, as a script may catch the exit with which the probe ends it."""
        if self.run.timed_out or self.first("fault") or self.first("gave-up"):
            return True
        # The rehearsal stops each rank by its own clock, and a later one then loses the earlier.
        errors = [failure["chain"][0] for failure in self.of("failed")]
        return self.run.code != 0 and not (self.first("stopped") and errors and all(map(_LOST_A_RANK.search, errors)))

    @property
    def world(self) -> int | None:
        """The world size of the real job."""
        launched = self.first("launched")
        return launched["world"] if launched else self.launch.plan.world

    @property
    def ranks(self) -> int:
        return self.launch.plan._replace(world=self.world).ranks


def run_confined(launch: LaunchPlan, timeout: float) -> RunResult:
    with confinement(launch.named_paths()) as confined:
        observed = confined.shared / "observation"
        observed.mkdir(0o700)
        run = supervise(
            launch.argv(),
            confined.shared,
            env=replace(launch, plan=launch.plan._replace(observation=str(observed))).environment(),
            cwd=launch.command.cwd,
            wrapper=confined.wrap([]),
            plugins=["rehearsal"],
            hang_timeout=HANG_SECONDS,
            end_on_stall=True,
            timeout=timeout,
        )
        if refusal := confined.refusal():
            raise CannotRehearse(refusal)
        kept = Path(tempfile.mkdtemp(prefix="dryfit-observation-")).resolve()
        result = RunResult(launch, replace(run, report=_cleaned(run.report, confined.folder)), kept)
        weakref.finalize(result, shutil.rmtree, kept, ignore_errors=True)
        with suppress(OSError):  # the job may have removed it
            observed.replace(kept)
    return result


def _cleaned(report: Report, scratch: Path) -> Report:
    """The report without references to the scratch folder, and without warnings that a step on the CPU was slow."""

    def kept(evidence: Evidence) -> Evidence:
        return replace(evidence, file=None, line=None) if scratch.name in (evidence.file or "") else evidence

    findings = [each for each in report.findings if each.severity == "error" or each.cause not in _SLOW]
    return replace(report, findings=tuple(replace(each, evidence=tuple(map(kept, each.evidence))) for each in findings))
