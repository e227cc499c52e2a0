"""Names the options that a program refused, and what its release calls them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import partial

from dryfit.catalog import manifests, plugins
from dryfit.catalog.releases import ReleaseTable, describe_edits, table_of
from dryfit.core.report import Finding, Fix
from dryfit.core.setting import Origin, Setting
from dryfit.core.text import Text, join
from dryfit.logs.case import Case
from dryfit.logs.frames import spell
from dryfit.logs.programs import named_in

_REFUSED = re.compile(r"(?:unrecognized arguments|not used by the \w+|remaining_argv):(.*)")
_EXTRA_KEY = re.compile(r"(?m)^([\w.]{1,80})\n +(?:Extra inputs are|extra fields) not permitted")
_FLAG = re.compile(r"(?<![\w-])--([A-Za-z][\w-]{0,60})")
_KEY = re.compile(r"['\"]([A-Za-z]\w{0,60})['\"]")
_PROGRAM = re.compile(r"[\w./\\-]{1,200}\.(?:py|sh|ya?ml)\b")
_CHOICE = re.compile(r"argument (--[\w-]+)\S*: invalid choice: ['\"]?(\S{1,60}?)['\"]? \(choose from ([^)]{1,2000})\)")
_MAX_FLAGS = 5


def refused_flags(finding: Finding, case: Case) -> Finding:
    headline = case.root.event.headline
    if choice := _CHOICE.search(headline):
        return _with_choice(finding, *choice.groups())
    if "validation error" in headline and (keys := _EXTRA_KEY.findall(case.root.event.message)):
        return _with_extra_keys(finding, keys, headline.rpartition(" ")[2])
    if not (refused := _REFUSED.search(headline)):
        return finding
    are_keys = "Some keys" in headline
    names = list(dict.fromkeys((_KEY if are_keys else _FLAG).findall(refused[1])))
    if not names:
        stray = _PROGRAM.search(refused[1])
        return _with_stray(finding, stray[0]) if stray else finding
    spelled = [name if are_keys else f"--{name}" for name in names[:_MAX_FLAGS]]
    message = Text("the program does not take {listed}", listed=", ".join(spelled))
    fixes = tuple(dict.fromkeys(_fixes(names, case)))[:2]
    facts = {**finding.facts, "flag": spelled[0]}
    return replace(finding, message=message, facts=facts, fixes=(*fixes, *finding.fixes))


def _with_extra_keys(finding: Finding, keys: list[str], section: str) -> Finding:
    """For the keys that pydantic refuses in a section of a config."""
    listed = ", ".join(dict.fromkeys(keys[:_MAX_FLAGS]))
    message = Text("{section} does not take {listed}", section=section, listed=listed)
    remove = Text("remove {listed} from the config, or install the release that it was written for", listed=listed)
    return replace(finding, message=message, facts={**finding.facts, "flag": keys[0]}, fixes=(Fix(remove),))


def _fixes(names: list[str], case: Case) -> Iterator[Fix]:
    frames, text = spell(case.frames), case.reading.text
    packages = [m for m in manifests.frameworks() if m.package and (m.is_marked_in(text) or f"/{m.module}/" in frames)]
    named = [each.package for each in named_in(case)[:1] if not (packages or frames)]
    packages += [m for m in manifests.frameworks() if m.package and m.package in named]
    packages += [m for m in manifests.libraries() if m.tables and "HfArgumentParser" in case.root.event.headline]
    if names in (["local-rank"], ["local_rank"]):
        yield Fix(Text("start it with torchrun and read LOCAL_RANK from the environment, or declare both spellings"))
    if "output_dir" in names and len(names) > 1 and re.search(r"(?:infer|eval|export)_args", frames):
        yield Fix(Text("these are training options: give the config to the subcommand that trains"))
    names = [name.replace("-", "_") for name in names] if any(m.engine for m in packages) else names
    for find in (_renamed, _too_new, _misspelt):
        for m in packages:
            if fix := plugins.load(m.plugin, partial(find, table_of(m.package or ""), names, case)):
                yield fix
    is_library_flag = any(name in table_of(m.package or "").flags for m in packages if not m.plugin for name in names)
    is_script = all(m in manifests.libraries() for m in packages) and "HfArgumentParser" in case.root.event.headline
    if is_script and not is_library_flag:
        yield Fix(Text("update the script to the version that the command was written for, or remove the option"))


def _renamed(table: ReleaseTable, names: list[str], case: Case) -> Fix | None:
    """Return the fix for each of the releases that may have run and that refuse these flags."""
    flags = {name: Setting[object](name, None, Origin("flag")) for name in names if name in table.flags}
    if getattr(manifests.of_package(table.package), "engine", False):  # most of their flags move, and are not dropped
        flags = {rename.old: flags[rename.old] for rename in table.renames if rename.old in flags}
    possible = table.possible(case.mentions.by_package) if flags else ()
    refusing = [release for release in possible if not any(table.takes(release, name) for name in flags)]
    edits = {
        release: describe_edits(list(table.flag_edits(flags, release)))
        for release in refusing
        if not any(table.added_after(release, name) and not table.spelling(name, None, release) for name in flags)
    }
    if not refusing or refusing[-1] not in edits:
        return None
    if len(set(edits.values())) > 1 and case.frames:
        from dryfit.logs.releases.running import RunningReleases

        if fitting := RunningReleases(case.frames, case.reading).fitting(table.package)[0]:
            ran = max((release for release in edits if release <= fitting[-1]), default=min(edits))
            return Fix(edits[ran])
    if len(set(edits.values())) > 1 and refusing[-1] != possible[-1]:  # a newer name, whose old ones vary
        return None
    firsts = {edit: release for release, edit in reversed(edits.items())}
    each = (
        Text("{fix} from {title} {release} on", fix=edit, title=table.title, release=release)
        for edit, release in reversed(firsts.items())
    )
    return Fix(join(each, Text(", ")) if len(firsts) > 1 else edits[refusing[-1]])


def _too_new(table: ReleaseTable, names: list[str], _: Case) -> Fix | None:
    """Return the upgrade, if the newest release takes every flag, and some came after the table's first."""
    if not table.releases or not all(name in table.flags and table.takes(table.latest, name) for name in names):
        return None
    if not (added := [release for name in names if (release := table.added_after(table.releases[0], name))]):
        return None
    summary = Text("upgrade {title} to {release} or later, or remove the option", title=table.title, release=max(added))
    return Fix(summary)


def _misspelt(table: ReleaseTable, names: list[str], _: Case) -> Fix | None:
    known = {*table.flags, *(table_of(table.base).flags if table.base else ())}
    for name in names:
        if name not in known and (near := get_close_matches(name.replace("-", "_"), sorted(known), 1, 0.88)):
            return Fix(Text("change {old} to {new}", old=name, new=near[0]))
    return None


def _with_choice(finding: Finding, flag: str, value: str, listed: str) -> Finding:
    choices = [choice.strip(" '\"") for choice in listed.split(",")]
    message = Text("{flag} does not take the value {value}", flag=flag, value=value)
    if (bare := value.strip("\u201c\u201d\u2018\u2019")) != value and bare in choices:
        fix = Text("write {value} without the curly quotes", value=bare)
    elif larger := [each for each in choices if value.isdecimal() and each.isdecimal() and int(each) > int(value)]:
        fix = Text("set {flag} {value}", flag=flag, value=min(larger, key=int))
    elif near := get_close_matches(value.lower(), choices, 1, 0.75):
        fix = Text("set {flag} {value}", flag=flag, value=near[0])
    else:
        fix = Text("set {flag} to one of {choices}", flag=flag, choices=", ".join(choices[:12]))
    return replace(finding, message=message, facts={**finding.facts, "flag": flag}, fixes=(Fix(fix), *finding.fixes))


def legal_rank(finding: Finding, case: Case) -> Finding:
    """Round an adapter's rank up to a limit that the engine can be set to."""
    rank = finding.facts.get("value")
    if not (isinstance(rank, int) and "greater than max_lora_rank" in case.root.event.flat):
        return finding
    for table in (table_of(m.package or "") for m in manifests.engines()):
        release = case.mentions.by_package.get(table.package)
        if row := table.entries("adapter limits", [release] if release else None).get("ranks"):
            legal = min((each for each in json.loads(row) if each >= rank), default=None)
            merge = Text("merge the adapter into its base model, and serve the merged model")
            fix = Text("set {name} to {value}", name="max_lora_rank", value=legal) if legal else merge
            return replace(finding, fixes=(Fix(fix),))
    return finding


def _with_stray(finding: Finding, word: str) -> Finding:
    message = Text("the program got the file name {word} as an argument that it does not expect", word=word)
    fix = Text("name the script once, after the launcher's own options, and put the script's options after it")
    return replace(finding, message=message, fixes=(Fix(fix), *finding.fixes))
