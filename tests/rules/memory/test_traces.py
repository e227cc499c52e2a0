"""Predictions against what the real libraries allocate."""

import pytest

from tests.rules.memory import commands, grid
from tests.support.configs import CONFIGS, GPT_NEO, WITH_TOWER

LORA = {"r": 8, "lora_dropout": 0.1, "target_modules": ["q_proj", "v_proj"]}
ZERO = {"reduce_bucket_size": 50_000}
ZERO3 = {
    **ZERO,
    "sub_group_size": 100_000,
    "stage3_prefetch_bucket_size": 15_000,
    "stage3_param_persistence_threshold": 1280,
    "stage3_max_live_parameters": 200_000,
    "stage3_max_reuse_distance": 200_000,
}
DEEPSPEED = {"engine": "deepspeed", "autocast": True, "reentrant": True, "length": 32}

GRID = {f"{name} {seed}": grid.draw(seed, name) for name in CONFIGS for seed in range(2)}
GRID["whole llama"] = grid.draw(2, "llama-tied", layers=16)
SMALL = {
    "ddp": grid.small(engine="ddp", accumulation=2, length=32),
    "fsdp": grid.small(engine="fsdp", stage=3, length=16, autocast=True, accumulation=2),
    "fsdp, gradients only": grid.small(engine="fsdp", stage=2, length=16),
    "fsdp2": grid.small(engine="fsdp2", stage=3, length=16, autocast=True),
    "fsdp, syncing": grid.small(engine="fsdp", stage=3, length=16, autocast=True, accumulation=2, syncs=True),
    "fsdp2, syncing": grid.small(engine="fsdp2", stage=3, length=16, autocast=True, accumulation=2, syncs=True),
    "fsdp2, hybrid": grid.small(engine="fsdp2", stage=3, length=16, autocast=True, replicas=2),
    "zero-1": grid.small(**DEEPSPEED, stage=1, zero=ZERO),
    "zero-2": grid.small(**DEEPSPEED, stage=2, zero=ZERO),
    "zero-3": grid.small(**DEEPSPEED, stage=3, zero=ZERO3),
    "4-bit": grid.small(bits=4, double=True, upcast="all", lora=LORA, autocast=True, length=128),
    "8-bit": grid.small(bits=8, double=False, upcast="none", lora=LORA, length=128),
    "generation": grid.small(new_tokens=24, length=8, batch=32),
}
TINY = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 2000}


def errors(cases, *how, **where):
    return dict(zip(cases, grid.errors(list(cases.values()), *how, **where), strict=True))


def beyond(tolerance, found):
    return {name: f"{error:+.1%}" for name, error in found.items() if abs(error) > tolerance}


def test_within_two_percent_of_fake_tensor_traces():
    assert beyond(0.02, errors(GRID)) == {}


@pytest.mark.releases
def test_engines_quantisation_and_generation_on_real_tensors():
    assert beyond(0.04, errors(SMALL, "real_trace.py")) == {}


@pytest.mark.releases
def test_vision_towers_on_real_images():
    everywhere = {**LORA, "target_modules": "all-linear"}
    settings = {
        "trained": {"checkpointing": False},
        "checkpointed": {},
        "frozen": {"freezes_tower": True, "checkpointing": False},
        "adapted": {"lora": everywhere, "checkpointing": False},
        "frozen, checkpointed": {"freezes_tower": True, "dtype": "float32"},
    }
    kinds = (*WITH_TOWER, "llava siglip_vision_model")
    cases = {f"{kind}, {name}": grid.with_images(kind, **own) for kind in kinds for name, own in settings.items()}
    found = errors(cases, "image_trace.py")
    assert beyond(0.08, found) == {}
    # Only a frozen tower's forward pass, which is small beside a real decoder's, is further off.
    assert all(name.endswith("frozen") for name in beyond(0.05, found))


@pytest.mark.releases
def test_gpt_neo():
    cases = {seed: grid.draw(seed, "gptj", base=GPT_NEO, attention="eager") for seed in range(8)}
    assert beyond(0.02, errors(cases)) == {}


@pytest.mark.releases
def test_transformers_4():
    names = ("llama", "llama-tied", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3", "gpt2", "gpt_neox")
    names += ("cohere", "bloom", "gptj", "codegen")
    cases = {f"{name} {seed}": grid.draw(seed, name, loss="full") for name in names for seed in range(3)}
    cases |= {
        name: case | {"attention": "eager"} for name, case in cases.items() if name.startswith(("gptj", "codegen"))
    }
    assert beyond(0.02, errors(cases, environment="swift-3.4.1")) == {}


@pytest.mark.releases
def test_gpt_oss_loops_over_its_experts_under_transformers_4():
    lora = {"r": 8, "lora_dropout": 0.0, "target_modules": "all-linear"}
    experts = {"model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 4, "intermediate_size": 128}
    settings = {
        "full": {},
        "without checkpoints": {"checkpointing": False},
        "adapted": {"lora": lora, "reentrant": True},
    }
    config = grid.small()["config"] | experts | {"head_dim": 32}
    cases = {name: grid.small(config=config, attention="eager", length=128, **own) for name, own in settings.items()}
    assert beyond(0.04, errors(cases, "real_trace.py", "trl-0.24")) == {}


@pytest.mark.releases
def test_fsdp_keeps_the_inputs_of_frozen_layers_under_transformers_4():
    cases = {
        length: grid.small(engine="fsdp", stage=3, reentrant=True, lora=LORA, length=length) for length in (16, 256)
    }
    assert beyond(0.02, errors(cases, "real_trace.py", "swift-3.4.1")) == {}


@pytest.mark.releases
@pytest.mark.parametrize(
    ("environment", "jobs", "tolerance"),
    [
        ("trl", ["sft", "sft --use_peft true --dtype bfloat16", "dpo", "dpo --use_peft true", "reward"], 0.02),
        ("swift", ["sft", "dpo", "dpo --use_peft true --dtype bfloat16 --bf16 false"], 0.1),
        ("swift-3.4.1", ["sft", "dpo", "dpo --use_peft true --torch_dtype bfloat16"], 0.1),
    ],
)
def test_whole_trl_commands(tmp_path, environment, jobs, tolerance):
    pairs = commands.compare(tmp_path, jobs, TINY, 400, environment)
    assert (
        beyond(tolerance, {job: predicted / real - 1 for job, (predicted, real) in zip(jobs, pairs, strict=True)}) == {}
    )
