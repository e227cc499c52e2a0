"""Says what `fix` did."""

from __future__ import annotations

import difflib
import os
import shlex
from pathlib import Path

from dryfit import launch
from dryfit.fix.draft import LAUNCH, REQUIREMENTS, Draft, Folder
from dryfit.report import Finding, Fix
from dryfit.text import Text, join, zh


def change(finding: Finding, fix: Fix) -> Text:
    effect = fix.consequence and Text(
        f"This changes the job: {fix.consequence}.", f"这会改变任务：{zh(fix.consequence)}。"
    )
    done = Text(
        f"[{finding.cause}] {finding.message}. Fixed: {fix.summary}.",
        f"[{finding.cause}] {zh(finding.message)}。已修复：{zh(fix.summary)}。",
    )
    return join([done, effect])


def changes(draft: Draft, folder: Folder, out: Path) -> tuple[str, ...]:
    done = (Text(folder.final(line), folder.final(zh(line))) for line in draft.changes)
    return *_notices(draft, out), *done, *_whereabouts(draft, folder, out)


def _notices(draft: Draft, out: Path) -> list[str]:
    if not draft.requirements:
        return []
    needed, file = " ".join(draft.requirements.values()), out / REQUIREMENTS
    return [
        Text(
            f"These must be installed first: {needed} (pip install -r {file}). The job was checked against them.",
            f"必须先安装：{needed}（pip install -r {file}）。以下检查以这些版本为准。",
        )
    ]


def _whereabouts(draft: Draft, folder: Folder, out: Path) -> list[str]:
    aside = [out / path.relative_to(folder.path) for path in draft.written if path.name.endswith(".reasons.txt")]
    lines: list[str] = [
        Text(
            f"Records set aside are in {str(path).removesuffix('.reasons.txt')}, with the reasons in {path.name}.",
            f"移出的记录在 {str(path).removesuffix('.reasons.txt')}，原因见 {path.name}。",
        )
        for path in aside
    ]
    start = f"bash {shlex.quote(str(out / LAUNCH))}"
    if draft.changes:
        return [*lines, Text(f"Start the corrected job with: {start}", f"启动修正后的任务：{start}")]
    return [
        Text(f"Nothing was changed; {out / LAUNCH} is the job as it was.", f"未做任何修改；{out / LAUNCH} 即原任务。")
    ]


def diff(script: launch.Script, draft: Draft, folder: Folder, out: Path) -> str:
    pairs = [(script.file or "command", script.text, out / LAUNCH, draft.script)]
    pairs += [
        (os.path.relpath(copy.original, script.cwd), copy.before, out / place.relative_to(folder.path), copy.text)
        for place, copy in draft.copies.items()
    ]
    return "\n".join(
        line
        for name, before, place, after in pairs
        for line in difflib.unified_diff(
            before.splitlines(), folder.final(after).splitlines(), name, str(place), n=1, lineterm=""
        )
    )
