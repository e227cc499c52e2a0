"""A seeded grid of architectures and settings, each as a case for the oracle and as a `Job`."""

import random
from dataclasses import replace
from pathlib import Path

from dryfit.core.job import Job, Lora, ModelSpec, Parallel, Sequences, Training
from dryfit.core.setting import Setting
from dryfit.readers.environment.packages import from_interpreter
from dryfit.readers.model.architecture import describe
from dryfit.rules.memory.batches import Rows
from dryfit.rules.memory.planning import StepInputs, plan_of
from dryfit.rules.memory.step import peak
from tests.support import envs, oracle
from tests.support.configs import CONFIGS

DENSE = [name for name, config in CONFIGS.items() if "num_experts_per_tok" not in config]


def draw(seed, name, layers=2, base=None, **fixed):
    """With few layers, a layer's own tensors are a far larger share of the peak than in a whole model."""
    chance = random.Random(f"{seed} {name}")
    config = {**(base or CONFIGS[name]), "num_hidden_layers": layers}
    config["vocab_size"] = chance.choice([config["vocab_size"], 8000])
    lora = {"r": chance.choice([8, 64]), "lora_dropout": chance.choice([0.0, 0.1])}
    lora["target_modules"] = chance.choice(["all-linear", [describe(config).family.names["o"]]])
    autocast, batch = chance.random() < 0.6, chance.choice([1, 2, 8])
    case = {
        "config": config,
        "dtype": chance.choice(["bfloat16", "bfloat16", "float32"]),
        "autocast": autocast,
        "lora": chance.choice([None, lora, lora]),
        "attention": "eager" if name in ("gemma2", "bloom", "gpt_oss") else chance.choice(["sdpa", "sdpa", "eager"]),
        "checkpointing": chance.random() < 0.6,
        "reentrant": chance.random() < 0.5,
        "loss": chance.choice(["full", "full", "chunked"]),
        "optimizer": chance.choice(["adamw_torch", "adamw_torch_fused"]),
        "accumulation": chance.choice([1, 4]),
        "batch": batch,
        "length": chance.choice([1024] if "n_positions" in config else [512, 1024, 2048]),
        "padded": batch > 1 and chance.random() < 0.5,
    }
    if name not in DENSE:  # what grouped products and PEFT's adapters for stacked experts take
        case["dtype"], lora["lora_dropout"] = "bfloat16", 0.0
    return case | fixed


def small(**settings):
    """A case for real tensors."""
    config = {**CONFIGS["llama"], "num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 448}
    case = draw(0, "llama") | {
        "config": {**config, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 500}
    }
    case |= {"dtype": "bfloat16", "autocast": False, "lora": None, "attention": "sdpa", "loss": "full", "padded": False}
    case |= {"checkpointing": True, "reentrant": False, "optimizer": "adamw_torch", "accumulation": 1}
    return case | {"batch": 2, "length": 256, "engine": None} | settings


def with_images(model_type, **settings):
    """A case for real tensors, in which the vision tower takes most of the memory."""
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 200, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"hidden_size": 64, "intermediate_size": 256, "patch_size": 4}
    if model_type == "gemma3":
        vision |= {"num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 128, "vision_use_head": False}
        config = {"image_token_index": 9, "mm_tokens_per_image": 64}
    elif model_type.startswith(("llava", "mistral3")):
        model_type, _, encoder = model_type.partition(" ")
        encoder = encoder or ("pixtral" if model_type == "mistral3" else "clip_vision_model")
        vision |= {"model_type": encoder, "num_hidden_layers": 4, "num_attention_heads": 2}
        vision["image_size"] = 128 if model_type == "mistral3" else 64
        text["model_type"] = "mistral" if model_type == "mistral3" else "qwen2"
        config = {"image_token_index": 9, "tie_word_embeddings": False}
        config |= {} if "clip" in encoder else {"vision_feature_select_strategy": "full"}
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        vision |= {"depth": 4, "num_heads": 4, "out_hidden_size": 32}
        vision |= {"embed_dim": 64, "hidden_size": 32} if model_type == "qwen2_vl" else {}
        vision |= {"deepstack_visual_indexes": [1], "num_position_embeddings": 16} if "qwen3" in model_type else {}
        if model_type.endswith("moe"):
            text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        config = {"image_token_id": 9}
    config |= {"model_type": model_type, "text_config": text, "vision_config": vision}
    tokens = config.get("mm_tokens_per_image", 256)
    return small(config=config, image_tokens=tokens, length=tokens + 16, freezes_tower=False) | settings


def given(**values):
    return {name: Setting(name, value) for name, value in values.items()}


def job_of(case):
    lora = case["lora"]
    if lora:
        targets = lora["target_modules"]
        targets = targets if isinstance(targets, str) else tuple(targets)
        lora = Lora(**given(rank=lora["r"], dropout=lora["lora_dropout"], targets=targets))
    return Job(
        framework="test",
        task="generate" if "new_tokens" in case else "sft",
        command=None,
        model=ModelSpec(
            **given(dtype=case["dtype"], attention=case["attention"], quantization_bits=case.get("bits")),
            double_quantization=case.get("double", False),
            upcast=case.get("upcast", "none"),
        ),
        parallel=Parallel(
            engine=case.get("engine") or "ddp",
            syncs_each_batch=case.get("syncs", False),
            deepspeed=given(**{f"zero_optimization.{key}": value for key, value in case.get("zero", {}).items()}),
            **given(processes=4 if case.get("engine") else 1, nodes=1, stage=case.get("stage")),
            **given(replicas=case.get("replicas")),
        ),
        lora=lora,
        sequences=Sequences(**given(max_length=case["length"], new_tokens=case.get("new_tokens"))),
        training=Training(
            loss=case["loss"],
            freezes_tower=case.get("freezes_tower", False),
            **given(
                batch_size=case["batch"],
                mixed_precision="bf16" if case["autocast"] else "no",
                **{name: case[name] for name in ("accumulation", "optimizer", "checkpointing", "reentrant")},
            ),
        ),
    )


def plan(case, environment="trl"):
    rows = Rows(1000, (case["length"],), 1000 * case["length"], ragged=case["padded"])
    rows = replace(rows, images=(case["image_tokens"],) * 8) if "image_tokens" in case else rows
    packages = from_interpreter(envs.python(environment))
    return plan_of(job_of(case), StepInputs(describe(case["config"]), case["config"], packages, rows))


def errors(cases, script="fake_trace.py", environment="trl"):
    """Of each case's predicted peak, as a share of the traced one."""
    traces = oracle.ask(Path(__file__).with_name(script), cases, environment)
    return [
        peak(plan(case, environment)).bytes / max(trace.values()) - 1 for case, trace in zip(cases, traces, strict=True)
    ]
