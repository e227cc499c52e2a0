"""The job that one of TRL's own scripts runs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from dryfit.core.command import Command
from dryfit.core.errors import Unreadable
from dryfit.core.job import DataSpec, Job
from dryfit.core.remedy import REHEARSE
from dryfit.core.report import Evidence, Finding, Outcome, Part, Skipped
from dryfit.core.setting import Origin, Setting
from dryfit.core.text import Text
from dryfit.frameworks.shared.findings import not_set
from dryfit.frameworks.shared.memory import with_zero3
from dryfit.frameworks.shared.releases import table_flags
from dryfit.frameworks.shared.tested import release_doubt
from dryfit.frameworks.shared.trl_trainers import parser
from dryfit.frameworks.shared.trl_trainers.job import TrainerInputs, build
from dryfit.frameworks.shared.trl_trainers.methods import METHODS, TABLE, Method, with_transformers
from dryfit.frameworks.shared.trl_trainers.model import (
    ignored_options,
    read_lora,
    read_model,
    savings,
    script_tokenizer,
)
from dryfit.frameworks.trl.data import read_data
from dryfit.readers.context import Target
from dryfit.readers.hub.settings import Hub
from dryfit.readers.options import Parsed

_COLUMNS = {"dpo": {"chosen"}, "kto": {"label", "completion"}}


def read_script(
    method: Method, command: Command, target: Target, own_launcher: bool
) -> tuple[Job, tuple[Outcome, ...]]:
    options, release, command = parser.parse(method, command.args[own_launcher:], command, target, own_launcher)
    model = read_model(method.name, release, options, with_transformers(target.environment, release))
    model, tokenizer = script_tokenizer(method.name, release, model, Hub.of(command))
    data = list(read_data(options, command.cwd))
    inputs = TrainerInputs(
        method=method,
        release=release,
        options=options,
        model=model,
        lora=read_lora(options, release),
        data=tuple(spec for spec in data if isinstance(spec, DataSpec)),
        tokenizer=tokenizer,
    )
    job, outcomes = build(inputs, command, target.environment)
    doubt = release_doubt(target.environment, "trl")
    outcomes += [*ignored_options(method.name, release, options, doubt), *_required_options(options, command, doubt)]
    config = options.text("config").value
    home = Origin("yaml", str(command.cwd / config)) if config else job.home
    offered = {**savings(method.name, options, release), "sharding": with_zero3(options, job.parallel)}
    job = replace(job, savings=offered, home=home)
    if (resume := options.get("resume_from_checkpoint")).value:
        job = _resuming(job, resume, release, (*outcomes, *data))
    return job, (*options.outcomes, *outcomes, *(found for found in data if isinstance(found, Finding)))


def _resuming(job: Job, option: Setting[object], release: Version, outcomes: Iterable[object]) -> Job:
    from dryfit.frameworks.shared.trainer.resume import Resume, resuming

    ignored = Text("the scripts of TRL {release} do not use it; those of 1.15 do", release=release)
    return resuming(job, outcomes, Resume(option, ignored=ignored if release < Version("1.15") else ""))


def _required_options(options: Parsed, command: Command, doubt: str) -> Iterator[Outcome]:
    required: dict[Part, tuple[str, ...]] = {"model": ("model_name_or_path",), "rows": ("dataset_name", "datasets")}
    place = Evidence(command.program.raw, command.program.file, command.program.line)
    for part, names in required.items():
        if options.get(*names).given:
            continue
        finding = not_set(names[0], "model-not-found" if part == "model" else "dataset-not-found", place, doubt)
        if any(word.text is None for word in options.positionals):  # such as "$@"
            reason = Text("it may come with the script's own arguments")
            yield Skipped(finding.message, reason, part, REHEARSE)
        else:
            yield finding


def method_of(config: Mapping[str, object], path: str) -> Method:
    """Guess the method of a YAML file: from its keys, then its name, then its data."""
    names = re.split(r"[^a-z]+", f"{Path(path).name} {config.get('output_dir', '')}".lower())
    keys, columns = config.keys() & TABLE.flags, _columns(config)

    def fit(method: Method) -> tuple[int, bool, bool]:
        taken = keys & table_flags(TABLE, method.classes).keys()
        return len(taken), method.name in names, columns == _COLUMNS.get(method.name)

    return max(METHODS.values(), key=fit)


def _columns(config: Mapping[str, object]) -> set[str]:
    from dryfit.readers.data.datasets import local_files
    from dryfit.readers.data.records import read_records

    options = Parsed({name: Setting(name, value, Origin("yaml")) for name, value in config.items()})
    local = [spec.files[0] for spec in read_data(options, Path()) if isinstance(spec, DataSpec) and spec.files]
    try:
        first = next(iter(read_records(local_files(local[0])[0])), {}) if local else {}
    except Unreadable:
        return set()  # the check reports it
    return first.keys() & {"chosen", "label", "completion"} if isinstance(first, dict) else set()
