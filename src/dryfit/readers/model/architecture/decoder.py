"""Reads a stack of transformer layers from a config."""

from __future__ import annotations

from dryfit.catalog.models import model_facts
from dryfit.readers.model.architecture.layout import Architecture, Experts
from dryfit.readers.model.architecture.values import Config, Incomplete

# Each of these adds or removes modules in a way that `Family` does not describe.
_VARIANTS = {"add_cross_attention": True, "qk_layernorm": True, "layer_norm_elementwise_affine": False}
_EXPERT_KEYS = ("num_local_experts", "num_experts")
_MOST_LAYERS = _MOST_EXPERTS = 1024


def decoder_of(model_type: str, config: Config) -> Architecture:
    family = config.family
    is_variant = any(config.given.get(key) is value for key, value in _VARIANTS.items())
    if is_variant or any(map(config.says, family.refuses)):
        raise Incomplete
    hidden = config.count("hidden_size", "n_embd")
    heads = config.count("num_attention_heads", "n_head")
    layers = config.count("num_hidden_layers", "n_layer")
    if layers > _MOST_LAYERS or heads > hidden or config.count(*_EXPERT_KEYS, otherwise=0) > _MOST_EXPERTS:
        raise Incomplete
    width = config.count("word_embed_proj_dim", otherwise=hidden)
    norm_first = config.get("do_layer_norm_before") is not False
    absent = {
        "project_in": width == hidden,
        "project_out": width == hidden,
        "final_norm": not norm_first or config.says("_remove_final_layer_norm"),
    }
    positions = config.count("n_positions", "max_position_embeddings") if "positions" in family.names else 0
    window = None if config.get("use_sliding_window") is False else config.count("sliding_window", otherwise=0) or None
    return Architecture(
        model_type=model_type,
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=config.count("num_key_value_heads", otherwise=1 if config.says("multi_query") else heads),
        head_dim=config.count("head_dim", otherwise=hidden // heads),
        intermediate=config.count(
            "intermediate_size",
            "ffn_dim",
            "n_inner",
            otherwise=hidden * config.count("mlp_ratio") if "mlp_ratio" in family.defaults else None,
        )
        // (2 if family.halves_intermediate else 1),
        vocab=config.count("vocab_size"),
        embedding_width=width,
        positions=positions + (2 if model_type == "opt" else 0),
        tied=config.says("tie_word_embeddings"),
        biased=frozenset(role for role, switch in family.biases.items() if config.says(switch)),
        absent=frozenset(role for role, missing in absent.items() if missing),
        activation=str(config.get("hidden_activation", "hidden_act", "activation_function") or "silu"),
        parallel=config.says(family.parallel),
        norm_first=norm_first,
        partial_rotary=family.partial_rotary,
        attention_dropout=config.share("attention_dropout", "attn_pdrop"),
        residual_dropout=config.share("resid_pdrop", "hidden_dropout", "residual_dropout", "dropout"),
        embedding_dropout=config.share("embd_pdrop", "hidden_dropout", "embedding_dropout"),
        attention_softcap=config.says("attn_logit_softcapping"),
        logit_softcap=config.says("final_logit_softcapping"),
        window=window,
        sliding_layers=_sliding_layers(model_type, config, layers) if window else frozenset(),
        experts=_experts(config, layers) if "num_experts_per_tok" in family.defaults else None,
    )


def _sliding_layers(model_type: str, config: Config, layers: int) -> frozenset[int]:
    if isinstance(kinds := config.get("layer_types"), list):
        return frozenset(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    period = config.count(
        "sliding_window_pattern", otherwise=model_facts("model_types")["sliding_window_pattern"].get(model_type, 0)
    )
    first = config.count("max_window_layers", otherwise=0)
    return frozenset(index for index in range(first, layers) if not period or (index + 1) % period)


def _experts(config: Config, layers: int) -> Experts:
    step = config.count("decoder_sparse_step", otherwise=1)
    listed = config.get("mlp_only_layers")
    dense = listed if isinstance(listed, list) else []
    first = config.count("first_k_dense_replace", otherwise=0)
    width = config.count("moe_intermediate_size", otherwise=0) or config.count("intermediate_size")
    shared = 0 if config.family.shared_router else width * config.count("n_shared_experts", otherwise=0)
    return Experts(
        count=config.count(*_EXPERT_KEYS),
        per_token=config.count("num_experts_per_tok"),
        intermediate=width,
        shared_intermediate=config.count("shared_expert_intermediate_size", otherwise=shared),
        dense_layers=frozenset(
            index for index in range(layers) if index < first or index in dense or (index + 1) % step
        ),
    )
