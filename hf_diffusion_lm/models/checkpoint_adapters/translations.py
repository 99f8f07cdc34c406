"""Translations of published configs to those of stock transformers classes, and of their weights' names."""

from collections.abc import Mapping

from .adapter import ConfigDict

_LLADA_CONFIG_NAMES = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "max_sequence_length": "max_position_embeddings",
    "weight_tying": "tie_word_embeddings",
}
# The remote code of each family has further options. Only with these values does it equal the stock class.
_LLADA_REQUIREMENTS = {
    "activation_type": "silu",
    "alibi": False,
    "attention_layer_norm": False,
    "block_group_size": 1,
    "block_type": "llama",
    "clip_qkv": None,
    "include_bias": False,
    "include_qkv_bias": False,
    "input_emb_norm": False,
    "layer_norm_type": "rms",
    "multi_query_attention": False,
    "rope": True,
    "scale_logits": False,
}
_LLADA_MOE_REQUIREMENTS = {
    "clip_qkv": None,
    "moe_router_enable_expert_bias": False,
    "moe_router_score_function": "softmax",
    "norm_topk_prob": False,
    "partial_rotary_factor": 1,
    "qk_layernorm": True,
    "routed_scaling_factor": 1,
    "router_num_group": None,
    "shared_expert_intermediate_size": None,
}
_LLADA2_REQUIREMENTS = {
    "moe_router_enable_expert_bias": True,
    "norm_head": False,
    "norm_softmax": False,
    "score_function": "sigmoid",
    "use_bias": False,
    "use_qkv_bias": False,
    "use_rmsnorm": True,
    "use_sliding_window": False,
}

_LLADA_BLOCK = r"^model\.transformer\.blocks\.(\d+)\."
LLADA_KEY_MAPPING = {
    r"^model\.transformer\.wte\.": "model.embed_tokens.",
    r"^model\.transformer\.ln_f\.": "model.norm.",
    r"^model\.transformer\.ff_out\.": "lm_head.",
    _LLADA_BLOCK + r"attn_norm\.": r"model.layers.\1.input_layernorm.",
    _LLADA_BLOCK + r"q_proj\.": r"model.layers.\1.self_attn.q_proj.",
    _LLADA_BLOCK + r"k_proj\.": r"model.layers.\1.self_attn.k_proj.",
    _LLADA_BLOCK + r"v_proj\.": r"model.layers.\1.self_attn.v_proj.",
    _LLADA_BLOCK + r"attn_out\.": r"model.layers.\1.self_attn.o_proj.",
    _LLADA_BLOCK + r"ff_norm\.": r"model.layers.\1.post_attention_layernorm.",
    _LLADA_BLOCK + r"ff_proj\.": r"model.layers.\1.mlp.gate_proj.",
    _LLADA_BLOCK + r"up_proj\.": r"model.layers.\1.mlp.up_proj.",
    _LLADA_BLOCK + r"ff_out\.": r"model.layers.\1.mlp.down_proj.",
}
LLADA2_KEY_MAPPING = {
    r"^model\.word_embeddings\.": "model.embed_tokens.",
    r"\.attention\.query_key_value\.": ".self_attn.fused_qkv.",
    r"\.attention\.dense\.": ".self_attn.o_proj.",
    r"\.attention\.query_layernorm\.": ".self_attn.q_norm.",
    r"\.attention\.key_layernorm\.": ".self_attn.k_norm.",
    r"\.gate\.expert_bias$": ".gate.e_score_correction_bias",
}
NEMOTRON_KEY_MAPPING = {r"^encoder\.": "model.", r"^diffusion_head\.": "lm_head."}


def _validate_variant(family: str, source: ConfigDict, requirements: Mapping[str, object]) -> None:
    for name, expected in requirements.items():
        if source.get(name) not in (None, expected):
            raise ValueError(
                f"This variant of {family} is unsupported: its config has {name}={source[name]!r}, expected "
                f"{expected!r}. Use one of the authors' released checkpoints, or the authors' own code."
            )


def translate_stock_config(model_type: str, source: ConfigDict, **config_fields: object) -> ConfigDict:
    """Translate a config whose keys are those of the stock class `model_type`."""
    if source.get("block_size") is not None:
        config_fields = {"block_size": source["block_size"]} | config_fields
    return {"backbone": source | {"model_type": model_type}} | config_fields


def translate_llada_config(source: ConfigDict) -> ConfigDict:
    """Translate LLaDA to Llama, or LLaDA-MoE, which has the same `model_type`, to Qwen3-MoE."""
    if source.get("num_experts") or "LLaDAMoE" in str(source.get("architectures")):
        return _translate_llada_moe_config(source)
    _validate_variant("LLaDA", source, _LLADA_REQUIREMENTS)
    backbone = source | {name: source[source_name] for source_name, name in _LLADA_CONFIG_NAMES.items()}
    backbone |= {
        "model_type": "llama",
        "vocab_size": source.get("embedding_size") or source["vocab_size"],
        "num_key_value_heads": source.get("n_kv_heads"),
        "intermediate_size": source.get("mlp_hidden_size") or source["mlp_ratio"] * source["d_model"],
        "rms_norm_eps": source["rms_norm_eps"],
    }
    return {"backbone": backbone}


def _translate_llada_moe_config(source: ConfigDict) -> ConfigDict:
    requirements = _LLADA_MOE_REQUIREMENTS | {"moe_layer_freq": [1] * source["num_hidden_layers"]}
    _validate_variant("LLaDA-MoE", source, requirements)
    overrides = {"moe_intermediate_size": source["expert_intermediate_size"], "norm_topk_prob": False}
    return {"backbone": source | overrides | {"model_type": "qwen3_moe"}}


def translate_llada2_config(source: ConfigDict) -> ConfigDict:
    """Translate LLaDA2.0 or LLaDA2.1 to GLM-4 MoE."""
    if source.get("expert_capacity") is not None:
        raise ValueError(
            f"LLaDA2.2's block routing (expert_capacity={source['expert_capacity']}) is unsupported. "
            "Use inclusionAI/LLaDA2.1-mini or inclusionAI/LLaDA2.0-mini."
        )
    _validate_variant("LLaDA2", source, _LLADA2_REQUIREMENTS)
    overrides = {
        "n_routed_experts": source["num_experts"],
        "n_shared_experts": source["num_shared_experts"],
        "use_qk_norm": source.get("use_qk_norm", True),
        "eos_token_id": source.get("eos_token_id", source["pad_token_id"]),
    }
    return translate_stock_config("glm4_moe", source | overrides)


def translate_fast_dllm_config(source: ConfigDict) -> ConfigDict:
    """Translate Fast-dLLM v2 to Qwen2."""
    return translate_stock_config("qwen2", source | {"block_size": source.get("bd_size")}, shift_logits=True)
