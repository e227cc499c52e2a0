"""No false alarm on what transformers saves, whether dryfit describes the architecture or not."""

import json
from pathlib import Path

import pytest

from dryfit.core.command import unread_program
from dryfit.core.job import Job, ModelSpec
from dryfit.core.report import Finding
from dryfit.core.setting import Setting
from dryfit.readers.context import Context, Target
from dryfit.readers.model.architecture.families import families
from dryfit.rules.model import check_adapters, files, keys, weights
from tests.support import oracle
from tests.support.configs import WITH_TOWER
from tests.support.models import write_safetensors
from tests.support.saved import write_json

OTHERS = ["deepseek_v3", "mamba", "qwen3_5_text", "stablelm"]
DESCRIBED = [name for name, family in families().items() if not family.own_code]


def causes(folder, adapter=None):
    """By the headers. The files are sparse, and as large as the real ones."""
    model = ModelSpec(
        source=Setting("model", str(folder)), adapters=(Setting("adapter", str(adapter)),) if adapter else ()
    )
    context = Context(
        Job(framework="transformers", task="saved", command=unread_program(folder), model=model), Target()
    )
    found = (each for rule in (files.check, keys.check, weights.check, check_adapters) for each in rule(context))
    return [(finding.cause, finding.message) for finding in found if isinstance(finding, Finding)]


def judge(folder, model):
    """What is wrongly said of the model and of an adapter on all its linear modules, and which fault is missed."""
    adapter = folder / "adapter"
    adapter.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(model["config"]))
    write_safetensors(folder / "model.safetensors", model["tensors"])
    write_json(
        adapter / "adapter_config.json", peft_type="LORA", task_type="CAUSAL_LM", r=2, target_modules="all-linear"
    )
    factors = {
        f"base_model.model.{name}.lora_{side}.weight": shape
        for name, (outputs, inputs) in model["linear"].items()
        for side, shape in (("A", (2, inputs)), ("B", (outputs, 2)))
    }
    write_safetensors(adapter / "adapter_model.safetensors", factors)
    wrong = causes(folder, adapter if factors else None)
    write_safetensors(folder / "model.safetensors", {f"_orig_mod.{n}": shape for n, shape in model["tensors"].items()})
    missed = "weights-not-loaded" not in dict(causes(folder))
    (folder / "model.safetensors").unlink()
    return wrong + ["missed"] * missed


@pytest.mark.parametrize(
    ("environment", "types", "least"),
    [
        ("trl", [*DESCRIBED, *WITH_TOWER, *OTHERS], 42),
        pytest.param("trl", ["*"], 150, marks=pytest.mark.releases),
        pytest.param("trl-0.24", ["*", *WITH_TOWER], 110, marks=pytest.mark.releases),
    ],
)
def test_every_architecture_passes_and_fails_when_compiled(tmp_path, environment, types, least):
    models = oracle.ask(Path(__file__).with_name("real_architectures.py"), types, environment)
    print(len(models), "architectures")
    assert len(models) >= least
    assert {model["type"]: wrong for model in models if (wrong := judge(tmp_path / model["type"], model))} == {}
