"""TRL: its command line, the scripts behind it, and their YAML files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from dryfit.context import Site
from dryfit.errors import Unreadable
from dryfit.frameworks.base import Match
from dryfit.frameworks.trl import cli
from dryfit.frameworks.trl.data import read_data
from dryfit.frameworks.trl.job import Handed, build
from dryfit.frameworks.trl.methods import METHODS, RELEASES, Method, with_transformers
from dryfit.frameworks.trl.model import read_lora, read_model, savings, script_tokenizer
from dryfit.frameworks.trl.rules import check
from dryfit.job.command import Command
from dryfit.job.spec import DataSpec, Job
from dryfit.report import Finding, Outcome
from dryfit.setting import Origin

__all__ = ["NAME", "check", "command_for", "read", "recognise"]

NAME = "trl"


def recognise(command: Command) -> Match:
    return Match.PROGRAM if _method(command) else Match.NO


def _is_cli(command: Command) -> bool:
    program = command.program.text or ""
    return program in ("trl.cli", "trl.cli.main") or (command.kind == "executable" and Path(program).stem == "trl")


def _method(command: Command) -> Method | None:
    if _is_cli(command):
        return METHODS.get(command.args[0].text or "") if command.args else None
    named = re.search(r"(?:^|[/\\])trl[./\\]scripts[./\\](\w+)(?:\.py)?$", command.program.text or "")
    return METHODS.get(named[1]) if named else None


def command_for(config: Mapping[str, object], path: str) -> list[str] | None:
    if "model_name_or_path" not in config or not config.keys() & {"dataset_name", "datasets"}:
        return None
    names = re.split(r"[^a-z]+", f"{Path(path).name} {config.get('output_dir', '')}".lower())
    columns = _columns(config)

    def fit(method: Method) -> tuple[int, bool, bool]:
        """The file does not name its method: its keys tell, then its name, then its data."""
        own_keys = config.keys() & RELEASES.schema(method.classes, None).flags.keys() - _COMMON_KEYS
        return len(own_keys), method.name in names, columns == _COLUMNS.get(method.name)

    return ["trl", max(METHODS.values(), key=fit).name, "--config", path]


# TrainingArguments has these too, so they say nothing of the method.
_COMMON_KEYS = {
    "average_tokens_across_devices",
    "remove_unused_columns",
    "train_sampling_strategy",
    "per_device_train_batch_size",
}
_COLUMNS = {"dpo": {"chosen"}, "kto": {"label", "completion"}}


def _columns(config: Mapping[str, object]) -> set[str]:
    from dryfit.artifacts.datasets import local_files
    from dryfit.artifacts.records import read_records
    from dryfit.options import Parsed
    from dryfit.setting import Setting

    options = Parsed({name: Setting(name, value, Origin("yaml")) for name, value in config.items()})
    try:
        for spec in read_data(options, Path()):
            for file in local_files(spec.files[0], None, "train") if isinstance(spec, DataSpec) and spec.files else ():
                return next(iter(read_records(file)), {}).keys() & {"chosen", "label", "completion"}
    except Unreadable:
        pass  # the check reports it
    return set()


def read(command: Command, site: Site) -> tuple[Job, Iterable[Outcome]]:
    method = _method(command)
    assert method is not None
    own_launcher = _is_cli(command)
    options, release, command = cli.parse(method, command.args[own_launcher:], command, site, own_launcher)
    model = read_model(options, with_transformers(site.environment, release))
    model, tokenizer = script_tokenizer(method.name, release, model, command.cwd)
    data = list(read_data(options, command.cwd))
    handed = Handed(
        method=method,
        release=release,
        options=options,
        model=model,
        lora=read_lora(options, release),
        data=tuple(spec for spec in data if isinstance(spec, DataSpec)),
        tokenizer=tokenizer,
    )
    job, outcomes = build(handed, command, site.environment)
    config = options.text("config").value
    home = Origin("yaml", str(command.cwd / config)) if config else job.home
    job = replace(job, savings=savings(options, release), home=home)
    return job, (*options.outcomes, *outcomes, *(found for found in data if isinstance(found, Finding)))
