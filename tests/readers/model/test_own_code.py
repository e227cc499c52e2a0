"""Models that bring their own code, against their published sizes and module names."""

import pytest

from dryfit.readers.model.architecture import describe
from dryfit.readers.model.architecture.families import families
from tests.support.configs import OWN_CODE

# The parameters, the modules outside the layers, the layers' prefix, and a layer's modules.
PUBLISHED = {
    "chatglm3-6b": (
        6_243_584_000,
        "transformer.embedding.word_embeddings transformer.encoder.final_layernorm transformer.output_layer",
        "transformer.encoder.layers",
        "input_layernorm self_attention.query_key_value self_attention.dense post_attention_layernorm"
        " mlp.dense_h_to_4h mlp.dense_4h_to_h",
    ),
    "Qwen-72B": (
        72_287_920_128,
        "transformer.wte transformer.ln_f lm_head",
        "transformer.h",
        "ln_1 attn.c_attn attn.c_proj ln_2 mlp.w1 mlp.w2 mlp.c_proj",
    ),
    "internlm2-7b": (
        7_737_708_544,
        "model.tok_embeddings model.norm output",
        "model.layers",
        "attention.wqkv attention.wo feed_forward.w1 feed_forward.w2 feed_forward.w3 attention_norm ffn_norm",
    ),
    "MiniCPM-2B": (
        2_724_880_896,
        "model.embed_tokens model.norm lm_head",
        "model.layers",
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj mlp.gate_proj mlp.up_proj mlp.down_proj"
        " input_layernorm post_attention_layernorm",
    ),
}
CHATGLM = OWN_CODE["chatglm3-6b"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_modules_and_parameters_are_the_published_ones(name):
    (parameters, outer, prefix, inner), architecture = PUBLISHED[name], describe(OWN_CODE[name])
    layers = {f"{prefix}.{index}.{module}" for index in range(architecture.layers) for module in inner.split()}
    assert dict(architecture.modules()).keys() == {*outer.split(), *layers}
    assert architecture.parameters == parameters


def test_every_family_with_its_own_code_is_compared():
    own = {name for name, family in families().items() if family.own_code}
    assert {OWN_CODE[name]["model_type"] for name in PUBLISHED} == own


@pytest.mark.parametrize(
    "config",
    [
        {
            "model_type": "chatglm",
            "num_layers": 28,
            "hidden_size": 4096,
            "num_attention_heads": 32,
            "vocab_size": 130528,
        },
        {**CHATGLM, "vision_config": {"hidden_size": 1792}},
        {**CHATGLM, "quantization_bit": 4},
        {**CHATGLM, "pre_seq_len": 128},
        {**OWN_CODE["Qwen-72B"], "visual": {"width": 1664}},
        {**OWN_CODE["MiniCPM-2B"], "num_experts": 8},
    ],
)
def test_other_models_of_the_same_type_are_not_described(config):
    assert describe(config) is None
