"""Fix, check, and again, until nothing more can be fixed."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from dryfit import launch
from dryfit.api.check import check_loaded, summarise
from dryfit.api.load import Loaded, load, load_script
from dryfit.api.options import JobSource, Options, StrPath
from dryfit.context import Context
from dryfit.fix import account
from dryfit.fix.choice import Step, findings_of, steps
from dryfit.fix.draft import LAUNCH, REQUIREMENTS, Draft, Folder, staged
from dryfit.fix.editor import Editor, package_of
from dryfit.fix.launch_file import launch_text
from dryfit.fix.splices import Inapplicable
from dryfit.report import Finding, Report

MAX_ROUNDS = 40


@dataclass(frozen=True)
class _Version:
    """A draft, and what checking it showed."""

    draft: Draft
    loaded: Loaded
    findings: list[tuple[Context | None, Finding]]

    @property
    def errors(self) -> int:
        return sum(finding.severity == "error" for _, finding in self.findings)


def fix(job: JobSource, out: StrPath, **options: Any) -> Report:
    """Write a corrected job into the new or empty folder `out`, and check it. The options are those of `check`."""
    chosen = Options(**options)
    with staged(Path(os.path.realpath(out))) as folder:
        loaded = load(job, chosen)
        rounds = _Rounds(loaded, chosen, folder)
        if not loaded.jobs and not rounds.current.findings:
            return check_loaded(loaded)
        rounds.run()
        draft = rounds.current.draft
        rounds.write(draft, final=True)
        folder.write(folder.path / LAUNCH, folder.final(launch_text(rounds.current.loaded.script)))
        (folder.path / LAUNCH).chmod(_permissions(loaded.script))
        folder.publish()
    report = check_loaded(load(folder.out / LAUNCH, _against(chosen, draft, folder.out))).ignoring(chosen.ignore)
    findings = (
        *report.findings,
        *(f for f in rounds.unjudged if f.message not in [g.message for g in report.findings]),
    )
    changes = account.changes(draft, folder, Path(out))
    return replace(
        report, findings=findings, changes=changes, diff=account.diff(loaded.script, draft, folder, Path(out))
    )


class _Rounds:
    def __init__(self, loaded: Loaded, options: Options, folder: Folder) -> None:
        self._options, self._folder = options, folder
        self._versions = summarise(loaded).versions
        self.current = self._checked(Draft(loaded.script.text), loaded)
        self._seen = [] if loaded.script.saved_on_windows else [self.current.draft]
        self._tried: set[tuple[str, str]] = set()
        self.unjudged: list[Finding] = []  # errors that a list of versions can no longer show

    def _checked(self, draft: Draft, loaded: Loaded) -> _Version:
        findings = [found for found in findings_of(loaded) if found[1].cause not in self._options.ignore]
        return _Version(draft, loaded, findings)

    def run(self) -> None:
        for _ in range(MAX_ROUNDS):
            if not any(map(self._attempt, steps(self.current.findings))):
                return

    def _attempt(self, step: Step) -> bool:
        before = self.current
        key = (before.draft.script + str(before.draft.written), repr([fix.edits for _, fix in step.fixes]))
        if key in self._tried:
            return False
        self._tried.add(key)
        editor = Editor(before.draft, before.loaded.script, step.context, self._folder)
        try:
            draft = editor.apply(edit for _, fix in step.fixes for edit in fix.edits)
            if draft in self._seen:
                raise Inapplicable
            self._seen.append(draft)
            after = self._read(
                replace(draft, changes=(*draft.changes, *(account.change(*pair) for pair in step.fixes)))
            )
            # A warning is not worth an error, and no fix is worth a job that can no longer be read.
            worse = after.errors > before.errors and all(finding.severity != "error" for finding, _ in step.fixes)
            if worse or (before.loaded.jobs and not after.loaded.jobs):
                raise Inapplicable
        except Inapplicable:
            self._folder.discard(editor.written)
            self.write(before.draft)
            return False
        if after.draft.requirements and not before.draft.requirements:
            self._remember_unknown_flags(before, after.draft)
        self.current = after
        return True

    def _remember_unknown_flags(self, before: _Version, draft: Draft) -> None:
        self.unjudged = [
            finding
            for context, finding in before.findings
            if finding.cause == "unknown-flag" and finding.severity == "error"
            if context and not draft.requirements.keys() & set(context.job.packages[:1])
        ]

    def _read(self, draft: Draft) -> _Version:
        self.write(draft)
        earlier = self.current.loaded.script
        script = launch.read_script(draft.script, earlier.file, earlier.cwd)
        return self._checked(draft, load_script(script, _against(self._options, draft, self._folder.path)))

    def write(self, draft: Draft, final: bool = False) -> None:
        folder = self._folder
        for place, copy in draft.copies.items():
            folder.write(place, folder.final(copy.text) if final else copy.text)
            place.chmod(copy.original.stat().st_mode & 0o777 | 0o600)
        folder.discard([folder.path / REQUIREMENTS])
        if draft.requirements:
            kept = {
                n: v for n, v in self._versions.items() if n != "python" and package_of(n) not in draft.requirements
            }
            lines = ["# The job needs these.", *draft.requirements.values()]
            lines += ["", "# These stay as they are."] * bool(kept) + [
                f"{n}=={Version(v).public}" for n, v in kept.items()
            ]
            folder.write(folder.path / REQUIREMENTS, "\n".join(lines) + "\n")


def _against(options: Options, draft: Draft, folder: Path) -> Options:
    return replace(options, requirements=folder / REQUIREMENTS, python=None) if draft.requirements else options


def _permissions(script: launch.Script) -> int:
    """The original's, since it may hold a token, and the right to run it for all who may read it."""
    mode = (script.cwd / script.file).stat().st_mode & 0o666 if script.file else 0o644
    return mode | 0o600 | (mode & 0o444) >> 2
