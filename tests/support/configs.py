"""The dimensions of public models, one for each model type that dryfit describes."""


def config_of(model_type, layers, hidden, intermediate, heads, kv_heads, vocab, **more):
    numbers = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "vocab_size": vocab}
    optional = {"intermediate_size": intermediate, "num_key_value_heads": kv_heads}
    return {"model_type": model_type, **numbers, **{key: n for key, n in optional.items() if n}, **more}


_TIED = {"tie_word_embeddings": True}
_NO_PAD = {"pad_token_id": None}

CONFIGS = {
    "llama": config_of("llama", 32, 4096, 14336, 32, 8, 128256),
    "llama-tied": config_of("llama", 16, 2048, 8192, 32, 8, 128256, **_TIED),
    "granite": config_of("granite", 40, 2048, 8192, 32, 8, 49155, **_TIED),
    "smollm3": config_of("smollm3", 36, 2048, 11008, 16, 4, 128256, **_NO_PAD),
    "mistral": config_of("mistral", 32, 4096, 14336, 32, 8, 32000),
    "mixtral": config_of("mixtral", 32, 4096, 14336, 32, 8, 32000, num_local_experts=8, num_experts_per_tok=2),
    "qwen2": config_of("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "qwen2_moe": config_of("qwen2_moe", 24, 2048, 5632, 16, 16, 151936, num_experts_per_tok=4),
    "qwen3": config_of("qwen3", 28, 1024, 3072, 16, 8, 151936, **_TIED),
    "qwen3_moe": config_of("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, head_dim=128, num_experts_per_tok=8),
    "gemma": config_of("gemma", 18, 2048, 16384, 8, 1, 256000),
    "gemma2": config_of("gemma2", 26, 2304, 9216, 8, 4, 256000),
    "gemma3_text": config_of("gemma3_text", 26, 1152, 6912, 4, 1, 262144, sliding_window=512),
    "olmo2": config_of("olmo2", 16, 2048, 8192, 16, 16, 100352),
    "olmo3": config_of("olmo3", 32, 4096, 11008, 32, 32, 100278),
    "olmoe": config_of("olmoe", 16, 2048, 1024, 16, 16, 50304, num_experts_per_tok=8),
    "glm": config_of("glm", 40, 4096, 13696, 32, 2, 151552, **_NO_PAD),
    "glm4": config_of("glm4", 40, 4096, 13696, 32, 2, 151552, **_NO_PAD),
    "phi": config_of("phi", 32, 2560, 10240, 32, 32, 51200, partial_rotary_factor=0.4, resid_pdrop=0.1),
    "phi3": config_of("phi3", 32, 3072, 8192, 32, 32, 32064, **_NO_PAD),
    "starcoder2": config_of("starcoder2", 30, 3072, 12288, 24, 2, 49152, residual_dropout=0.1, attention_dropout=0.1),
    "gpt2": config_of("gpt2", 12, 768, None, 12, None, 50257, n_positions=1024),
    "gpt_bigcode": config_of("gpt_bigcode", 24, 2048, None, 16, None, 49280, n_positions=2048),
    "gpt_neox": config_of("gpt_neox", 24, 2048, 8192, 16, None, 50304),
    "opt": config_of("opt", 24, 2048, None, 32, None, 50272, ffn_dim=8192),
    "opt-350m": config_of(
        "opt", 24, 1024, None, 16, None, 50272, ffn_dim=4096, word_embed_proj_dim=512, do_layer_norm_before=False
    ),
    "ministral": config_of("ministral", 36, 4096, 12288, 32, 8, 131072, head_dim=128, sliding_window=1024),
    "ministral3": config_of("ministral3", 26, 3072, 9216, 32, 8, 131072, **_TIED),
    "cohere": config_of("cohere", 32, 4096, 14336, 32, 8, 256000),
    "bloom": config_of("bloom", 24, 2048, None, 16, None, 250880),
    "falcon": config_of("falcon", 32, 4544, None, 71, None, 65024),
    "falcon-40b": config_of("falcon", 60, 8192, None, 128, None, 65024, new_decoder_architecture=True, num_kv_heads=8),
    "gptj": config_of("gptj", 28, 4096, None, 16, None, 50400),
    "codegen": config_of("codegen", 32, 2560, None, 32, None, 51200),
    "gpt_oss": config_of("gpt_oss", 24, 2880, 2880, 64, 8, 201088, num_local_experts=32, num_experts_per_tok=4),
    "glm4_moe": config_of("glm4_moe", 46, 4096, 10944, 96, 8, 151552, head_dim=128, num_experts_per_tok=8),
}

# Its config lists the kind of each layer, so it is cut to two here.
GPT_NEO = {"model_type": "gpt_neo", "num_layers": 2, "hidden_size": 2048, "num_heads": 16, "vocab_size": 50257}
GPT_NEO["attention_types"] = [[["global", "local"], 1]]

GEMMA3 = {
    "model_type": "gemma3",
    "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024},
    "vision_config": {
        "hidden_size": 1152,
        "image_size": 896,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "num_hidden_layers": 27,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
_QWEN_VL = {key: value for key, value in CONFIGS["qwen2"].items() if key != "model_type"}
WITH_TOWER = {
    "gemma3": GEMMA3,
    "qwen2_vl": {**_QWEN_VL, "model_type": "qwen2_vl", "vision_config": {"embed_dim": 1280, "hidden_size": 3584}},
    "qwen2_5_vl": {
        **_QWEN_VL,
        "model_type": "qwen2_5_vl",
        "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
    },
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": config_of("qwen3_vl_text", 28, 2048, 6144, 16, 8, 151936, head_dim=128),
        "vision_config": {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "out_hidden_size": 2048,
            "patch_size": 16,
            "deepstack_visual_indexes": [5, 11, 17],
        },
    },
}
WITH_TOWER["qwen3_vl_moe"] = {
    "model_type": "qwen3_vl_moe",
    "text_config": {**CONFIGS["qwen3_moe"], "model_type": "qwen3_vl_moe_text", "tie_word_embeddings": False}
    | {"num_experts": 128, "moe_intermediate_size": 768},
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 2048},
}
WITH_TOWER["llava"] = {
    "model_type": "llava",
    "text_config": {"model_type": "llama", "vocab_size": 32064},
    "vision_config": config_of("clip_vision_model", 24, 1024, 4096, 16, None, 32000, image_size=336, patch_size=14),
}
WITH_TOWER["mistral3"] = {
    "model_type": "mistral3",
    "tie_word_embeddings": False,
    "text_config": config_of("mistral", 40, 5120, 32768, 32, 8, 131072, head_dim=128, sliding_window=None),
    "vision_config": {"model_type": "pixtral", "patch_size": 14, "image_size": 1540},
}

# Models that bring their own code, with the keys of their published configs.
OWN_CODE = {
    "chatglm3-6b": {"model_type": "chatglm", "num_layers": 28, "hidden_size": 4096, "ffn_hidden_size": 13696}
    | {"num_attention_heads": 32, "kv_channels": 128, "multi_query_attention": True, "multi_query_group_num": 2}
    | {
        "padded_vocab_size": 65024,
        "add_qkv_bias": True,
        "add_bias_linear": False,
        "seq_length": 8192,
        "vocab_size": 65024,
    },
    "Qwen-72B": config_of("qwen", 80, 8192, 49152, 64, None, 152064, kv_channels=128, no_bias=True),
    "internlm2-7b": config_of("internlm2", 32, 4096, 14336, 32, 8, 92544, bias=False),
    "MiniCPM-2B": config_of("minicpm", 40, 2304, 5760, 36, 36, 122753),
}
