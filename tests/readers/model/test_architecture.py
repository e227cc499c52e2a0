import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryfit.readers.model.architecture import describe
from dryfit.readers.model.architecture.families import families
from tests.support import oracle
from tests.support.configs import CONFIGS, GPT_NEO, WITH_TOWER

SHALLOW = {name: {**config, "num_hidden_layers": 2} for name, config in CONFIGS.items()}
CASES = {
    "gpt_neo": GPT_NEO,
    **SHALLOW,
    "llama with biases": {**SHALLOW["llama"], "attention_bias": True, "mlp_bias": True, "head_dim": 64},
    "dense first layer": {**SHALLOW["qwen2_moe"], "mlp_only_layers": [0]},
    "every other layer sparse": {**SHALLOW["qwen3_moe"], "decoder_sparse_step": 2},
    "starcoder2 without biases": {**SHALLOW["starcoder2"], "use_bias": False},
    "gpt2 with its own width": {**SHALLOW["gpt2"], "n_inner": 1000},
    "neox without attention biases": {**SHALLOW["gpt_neox"], "attention_bias": False},
    "falcon with one norm": {**SHALLOW["falcon-40b"], "num_ln_in_parallel_attn": 1, "ffn_hidden_size": 1000},
    "sequential falcon": {**SHALLOW["falcon"], "parallel_attn": False, "multi_query": False, "bias": True},
    "bloom's first config": {**SHALLOW["bloom"], "n_embed": 1024, "n_inner": 1000},
    "glm4_moe with norms": {**SHALLOW["glm4_moe"], "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
}
SIGLIP = {**WITH_TOWER["gemma3"]["vision_config"], "model_type": "siglip_vision_model"}
TOWERS = {
    **WITH_TOWER,
    "llava with siglip": {**WITH_TOWER["llava"], "vision_config": SIGLIP, "text_config": SHALLOW["qwen3"]},
    "siglip with its head": {**WITH_TOWER["llava"], "vision_config": {**SIGLIP, "vision_use_head": True}},
    "llava with phi3": {**WITH_TOWER["llava"], "text_config": SHALLOW["phi3"], "multimodal_projector_bias": False},
    "pixtral": {**WITH_TOWER["mistral3"], "model_type": "llava"},
}
NOT_LISTED = re.compile(r"e_score_correction_bias|\.experts\.(gate_up|down)_proj")  # a buffer, and stacked experts


@pytest.fixture(scope="module")
def real():
    answers = oracle.ask(Path(__file__).with_name("meta_models.py"), [*CASES.values(), *TOWERS.values()])
    return dict(zip([*CASES, *TOWERS], answers, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_tensors_are_those_that_transformers_saves(real, name):
    architecture = describe(CASES[name])
    saved = {name: shape for name, shape in real[name]["shapes"].items() if not NOT_LISTED.search(name)}
    assert {name: list(shape) for name, shape in architecture.tensors().items()} == saved
    assert architecture.parameters == real[name]["parameters"]


@pytest.mark.parametrize("name", TOWERS)
def test_a_vision_tower_is_counted(real, name):
    assert describe(TOWERS[name]).parameters == real[name]["parameters"]


def test_every_family_is_compared_with_transformers():
    assert {config["model_type"] for config in CASES.values()} == {
        name for name, family in families().items() if not family.own_code
    }


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"model_type": "t5", "d_model": 512},
        {"model_type": "llama"},
        {**CONFIGS["gpt2"], "add_cross_attention": True},
        {**CONFIGS["llama"], "hidden_size": "4096"},
        {**CONFIGS["llama"], "num_hidden_layers": 10**9},
        {**CONFIGS["llama"], "model_type": "rwkv"},
        {**CONFIGS["falcon"], "alibi": True},
        {**CONFIGS["cohere"], "use_qk_norm": True},
        {**WITH_TOWER["llava"], "vision_feature_layer": [-2, -5]},
        {**WITH_TOWER["llava"], "vision_config": {"model_type": "dinov2"}},
        {**WITH_TOWER["llava"], "text_config": {"model_type": "mamba"}},
    ],
)
def test_what_is_not_understood_is_not_described(config):
    assert describe(config) is None


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(sorted(SHALLOW)), st.data())
def test_a_damaged_config_never_raises(name, data):
    config = dict(SHALLOW[name])
    keys = sorted({*config, *families()[config["model_type"]].defaults, "layer_types", "mlp_only_layers"})
    config[data.draw(st.sampled_from(keys))] = data.draw(st.sampled_from([None, 0, -1, 1.5, "x", [], [[]], {}, True]))
    architecture = describe(config)
    assert architecture is None or architecture.parameters > 0
