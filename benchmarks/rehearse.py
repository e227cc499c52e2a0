"""Rehearsals of 8B and 72B jobs at 8192 tokens, with only a config and a tokenizer on disk.

The floor is what any run of the job pays before its first line of work: importing its framework.
"""

import json
import os
import shlex
import tempfile
from pathlib import Path
from unittest import mock

import dryfit
from benchmarks import harness
from tests.support import envs
from tests.support.rehearsal import COMMANDS, LLAMA_8B, QWEN_72B, write_job

MODELS = {"Llama-3.1-8B": (LLAMA_8B, "llama"), "Qwen2.5-72B": (QWEN_72B, "qwen2")}
IMPORTS = {"trl": "from trl import SFTTrainer", "swift": "from swift.pipelines import sft_main"}


def main():
    jobs = {"script": COMMANDS["script"]} if harness.QUICK else COMMANDS
    environments = {name: "swift" if name.startswith("swift") else "trl" for name in jobs}
    floors = {name: harness.command([envs.python(name), "-c", IMPORTS[name]]) for name in set(environments.values())}
    harness.table("dryfit rehearse, 8192 tokens", "Model", "Job", "Time, peak memory", "Verdict", "Imports alone")
    for model, (config, model_type) in list(MODELS.items())[: 1 if harness.QUICK else None]:
        with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, {"HF_HUB_OFFLINE": "1"}):
            folder = write_job(Path(name), config)
            for job, command in jobs.items():
                options = ["--format", "json", "--python", envs.python(environments[job])]
                words = shlex.split(command.format(model_type=model_type))
                timing = harness.command([*harness.DRYFIT, "rehearse", *options, "--", *words], cwd=folder)
                harness.row(model, job, timing, json.loads(timing.output)["verdict"], floors[environments[job]])
            if config is LLAMA_8B:
                _through_python(model, folder, floors["trl"])


def _through_python(model, folder, floor):
    reports = []
    timing = harness.call(lambda: reports.append(dryfit.rehearse("train.py", cwd=folder, python=envs.python("trl"))))
    harness.row(model, "script, by dryfit.rehearse()", timing, reports[0].verdict, floor)


if __name__ == "__main__":
    main()
