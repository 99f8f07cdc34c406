"""The diffusion transformer (DiT) of MDLM and Duo (Sahoo et al.), UDLM (Schiff et al.) and BD3-LM (Arriola et al.).

Their configs name no process, mask token or tokenizer. Those follow from the model type and the vocabulary size.
"""

from typing import Any

from ..tokenizer_files import QM9_TOKENIZER

# The sequences that the authors' data loaders build: packed text for OpenWebText, padded records for LM1B and QM9.
_GPT2_FIELDS = {
    "tokenizer_name": "openai-community/gpt2",
    "bos_token_id": 50256,
    "eos_token_id": 50256,
    "prefix_token_ids": [50256],
    "suffix_token_ids": [50256],
}
_FIELDS_BY_VOCAB_SIZE: dict[int, dict[str, Any]] = {
    50258: _GPT2_FIELDS,
    50257: _GPT2_FIELDS,
    30522: {
        "tokenizer_name": "google-bert/bert-base-uncased",
        "prefix_token_ids": [101],
        "eos_token_id": 102,
        "records": True,
        "record_padding_token_id": 0,
    },
    40: {
        "tokenizer_name": QM9_TOKENIZER,
        "prefix_token_ids": [0],
        "eos_token_id": 1,
        "records": True,
        "record_padding_token_id": 3,
    },
}
# Absorbing models use their tokenizer's mask token. If it has none, they add one as the last id.
_MASK_TOKEN_IDS_BY_VOCAB_SIZE = {30522: 103, 40: 2}
_LAYER = r"^backbone\.blocks\.(\d+)\."
KEY_MAPPING = {
    r"^backbone\.vocab_embed\.embedding$": "trunk.embedding.weight",
    r"^backbone\.sigma_map\.mlp\.": "conditioning.time.",
    r"^backbone\.cond_map\.embedding_table\.": "conditioning.classes.",
    r"^backbone\.output_layer\.adaLN_modulation\.": "trunk.modulation.",
    r"^backbone\.output_layer\.norm_final\.": "trunk.norm.",
    r"^backbone\.output_layer\.linear\.": "lm_head.",
    _LAYER + r"adaLN_modulation\.": r"trunk.layers.\1.modulation.",
    _LAYER + r"norm1\.": r"trunk.layers.\1.attention_norm.",
    _LAYER + r"norm2\.": r"trunk.layers.\1.mlp_norm.",
    _LAYER + r"attn_qkv\.": r"trunk.layers.\1.qkv.",
    _LAYER + r"attn_out\.": r"trunk.layers.\1.out.",
    _LAYER + r"mlp\.0\.": r"trunk.layers.\1.up.",
    _LAYER + r"mlp\.2\.": r"trunk.layers.\1.down.",
}


def translate_config(source: dict[str, Any]) -> dict[str, Any]:
    """Translate the config.json of a published checkpoint to the fields of `DiffusionLMConfig`."""
    if source.get("causal") or not source.get("adaln", True):
        raise ValueError("This checkpoint is its authors' autoregressive baseline, and not a diffusion model.")
    is_absorbing = source["model_type"] != "udlm"
    has_blocks = source["model_type"] == "bd3lm" and source.get("cross_attn", True)
    return {
        "process": "absorbing" if is_absorbing else "uniform",
        "vocab_size": source["vocab_size"],
        "mask_token_id": _MASK_TOKEN_IDS_BY_VOCAB_SIZE.get(source["vocab_size"]) if is_absorbing else None,
        "hidden_size": source["hidden_dim"],
        "num_hidden_layers": source["n_blocks"],
        "num_attention_heads": source["n_heads"],
        "max_position_embeddings": source["model_length"],
        "adaln_size": source["cond_dim"],
        "time_conditioning": source["time_conditioning"],
        "num_classes": source["cfg_num_classes"] if source.get("cfg") else None,
        "dropout": source.get("dropout", 0.0),
        "hidden_act": "gelu_tanh",
        "local_mixing": 0,
        "block_size": source["block_size"] if has_blocks else None,
        **_FIELDS_BY_VOCAB_SIZE.get(source["vocab_size"], {}),
    }


def translate_duo_config(source: dict[str, Any]) -> dict[str, Any]:
    """Translate Duo, which is UDLM's network. Its config has no `time_conditioning`, but it always reads the time."""
    return translate_config(source | {"model_type": "udlm", "time_conditioning": True})
