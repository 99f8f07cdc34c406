"""Random stock models, written in the layouts of LLaDA, Dream, SDAR and the other published families."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers.factories import build_bpe_tokenizer, write_file

VOCAB_SIZE = 304
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
MASK_TOKEN_ID = 301
EOS_TOKEN_ID = 300
END_OF_TURN_TOKEN_ID = 302
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
}
_QWEN3_SIZES = _SIZES | {"head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.1,
}
_NEMOTRON_SIZES = {name: value for name, value in _QWEN3_SIZES.items() if name != "rope_theta"}
_LLADA2_SIZES = _SIZES | _EXPERTS | {"head_dim": 8, "partial_rotary_factor": 0.5, "n_group": 2, "topk_group": 1}


@dataclass
class Layout:
    """A stock class and its config, the published config, and the options that loading the latter needs."""

    stock_type: str
    stock_fields: dict
    published_fields: dict
    loading_options: dict = field(default_factory=dict)
    renamings: dict = field(default_factory=dict)
    block_size: int | None = None
    is_shifted: bool = False


LAYOUTS = {
    "llada": Layout(
        "llama",
        _SIZES,
        {
            "model_type": "llada",
            "d_model": 32,
            "n_layers": 2,
            "n_heads": 4,
            "n_kv_heads": 2,
            "mlp_hidden_size": 48,
            "embedding_size": VOCAB_SIZE,
            "vocab_size": VOCAB_SIZE - 1,
            "max_sequence_length": 64,
            "weight_tying": False,
            "rope_theta": 5000.0,
            "rms_norm_eps": 1e-5,
            "mask_token_id": MASK_TOKEN_ID,
        },
        renamings={
            r"^model\.embed_tokens": "model.wte",
            r"^model\.norm": "model.ln_f",
            r"^lm_head": "model.ff_out",
            r"^model\.": "model.transformer.",
            "layers": "blocks",
            "input_layernorm": "attn_norm",
            "post_attention_layernorm": "ff_norm",
            r"self_attn\.|mlp\.": "",
            "o_proj": "attn_out",
            "gate_proj": "ff_proj",
            "down_proj": "ff_out",
        },
    ),
    "llada-moe": Layout(
        "qwen3_moe",
        _SIZES | _EXPERTS | {"num_experts": 4},
        _SIZES
        | {"model_type": "llada", "num_experts": 4, "num_experts_per_tok": 2, "expert_intermediate_size": 16}
        | {"norm_topk_prob": None, "router_aux_loss_coef": 0.01},
    ),
    "llada2": Layout(
        "glm4_moe",
        _LLADA2_SIZES | {"n_routed_experts": 8, "use_qk_norm": True},
        _LLADA2_SIZES | {"model_type": "llada2_moe", "num_experts": 8, "num_shared_experts": 1, "sliding_window": 2},
        {"block_size": 4},
        {
            "embed_tokens": "word_embeddings",
            "self_attn": "attention",
            "o_proj": "dense",
            "q_norm": "query_layernorm",
            "k_norm": "key_layernorm",
            "e_score_correction_bias": "expert_bias",
        },
        block_size=4,
    ),
    "dream": Layout("qwen2", _SIZES, _SIZES | {"model_type": "Dream", "mask_token_id": MASK_TOKEN_ID}, is_shifted=True),
    "sdar": Layout(
        "qwen3",
        _QWEN3_SIZES,
        _QWEN3_SIZES | {"model_type": "sdar", "attn_implementation": "flex_attention"},
        {"block_size": 4},
        block_size=4,
    ),
    "sdar-moe": Layout(
        "qwen3_moe",
        _QWEN3_SIZES | _EXPERTS | {"num_experts": 4},
        _QWEN3_SIZES | _EXPERTS | {"model_type": "sdar_moe", "num_experts": 4},
        {"block_size": 4},
        block_size=4,
    ),
    "fast-dllm-v2": Layout(
        "qwen2", _SIZES, _SIZES | {"model_type": "Fast_dLLM_Qwen", "bd_size": 8}, block_size=8, is_shifted=True
    ),
    "a2d-mdlm": Layout(
        "qwen3",
        _QWEN3_SIZES | {"tie_word_embeddings": True},
        _QWEN3_SIZES | {"model_type": "a2d-qwen3", "tie_word_embeddings": True},
        {"block_size": None},
    ),
    "nemotron": Layout(
        "ministral3",
        _NEMOTRON_SIZES | {"rope_parameters": _YARN},
        _NEMOTRON_SIZES
        | {"model_type": "nemotron_labs_diffusion", "rope_parameters": _YARN}
        | {"block_size": 4, "mask_token_id": MASK_TOKEN_ID},
        renamings={r"^model\.": "encoder.", "^lm_head": "diffusion_head"},
        block_size=4,
    ),
}
_MASK_TOKENS = {"llada": "<|mdm_mask|>", "fast-dllm-v2": "|<MASK>|"}


def _write_tokenizer(directory, name):
    """Write a Qwen2 tokenizer. As in the published files, some name no `mask_token`, and Dream's is remote code."""
    bpe = json.loads(build_bpe_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = [token for token in sorted(bpe["vocab"], key=bpe["vocab"].get) if token != "<|endoftext|>"]
    tokens += [f"<unused{index}>" for index in range(len(tokens), EOS_TOKEN_ID)] + ["<|endoftext|>"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[tuple(pair) for pair in bpe["merges"]])
    tokenizer.add_tokens([_MASK_TOKENS.get(name, "<|mask|>"), "<|im_end|>"], special_tokens=True)
    if name not in _MASK_TOKENS:
        tokenizer.mask_token = "<|mask|>"
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    if name == "dream":
        Path(directory, "tokenizer.json").unlink()
        write_file(f"{directory}/vocab.json", json.dumps(vocabulary))
        write_file(f"{directory}/merges.txt", "\n".join(["#version: 0.2", *map(" ".join, bpe["merges"])]))
        added_tokens = {token_id: token.__getstate__() for token_id, token in tokenizer.added_tokens_decoder.items()}
        remote_fields = {"tokenizer_class": "DreamTokenizer", "auto_map": {"AutoTokenizer": ["remote.Tokenizer", None]}}
        update_json(f"{directory}/tokenizer_config.json", added_tokens_decoder=added_tokens, **remote_fields)


def update_json(path, **values):
    write_file(path, json.dumps(json.loads(Path(path).read_text()) | values))


def write_layout(directory, name, *, has_tokenizer=True, dtype=torch.float32, is_sharded=False):
    """Write a random checkpoint in the layout `name`, and return the stock model that has its weights.

    The checkpoint's remote code exits when imported, so a test fails if loading executes it.
    """
    layout = LAYOUTS[name]
    config = transformers.AutoConfig.for_model(layout.stock_type, **layout.stock_fields, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn_like(tensor)
    model.lm_head.weight[[MASK_TOKEN_ID, EOS_TOKEN_ID, END_OF_TURN_TOKEN_ID]] *= 0.01  # so that they are not generated
    model.save_pretrained("stock")  # writes one tensor for each expert, as the published checkpoints have
    weights = {key: weight.to(dtype) for key, weight in load_file("stock/model.safetensors").items()}
    if name == "llada2":
        for key in [key for key in weights if "q_proj" in key]:
            parts = [weights.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            weights[key.replace("q_proj", "query_key_value")] = torch.cat(parts)
    for pattern, replacement in layout.renamings.items():
        weights = {re.sub(pattern, replacement, key): weight for key, weight in weights.items()}

    auto_map = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}
    common_fields = {"eos_token_id": EOS_TOKEN_ID, "pad_token_id": EOS_TOKEN_ID, "auto_map": auto_map}
    common_fields["torch_dtype"] = str(dtype).removeprefix("torch.")
    write_file(f"{directory}/config.json", json.dumps(layout.published_fields | common_fields))
    write_file(f"{directory}/remote.py", "raise SystemExit")
    file_names = ["shard-0.safetensors", "shard-1.safetensors"] if is_sharded else ["model.safetensors"]
    weight_map = {key: file_names[index % len(file_names)] for index, key in enumerate(weights)}
    for file_name in file_names:
        shard = {key: weight.clone() for key, weight in weights.items() if weight_map[key] == file_name}
        save_file(shard, f"{directory}/{file_name}", {"format": "pt"})
    if is_sharded:
        write_file(f"{directory}/model.safetensors.index.json", json.dumps({"metadata": {}, "weight_map": weight_map}))
    if has_tokenizer:
        _write_tokenizer(directory, name)
    return model


def load_layout(name, directory="published", **options):
    """Write and load a checkpoint in the layout `name`. Returns the loaded model and the stock one."""
    stock_model = write_layout(directory, name)
    return transformers.AutoModel.from_pretrained(directory, **LAYOUTS[name].loading_options | options), stock_model


def run_stock_model(stock_model, input_ids, block_indices):
    """Return unshifted logits when each position attends to those whose entry of `block_indices` is not greater."""
    mask = torch.zeros(len(block_indices), len(block_indices))
    mask.masked_fill_(block_indices > block_indices[:, None], -torch.inf)
    return stock_model(input_ids, attention_mask=mask[None, None]).logits


def compute_reference_logits(name, stock_model, input_ids):
    """Return the logits that the authors' code gives, under the layout's attention pattern and shift."""
    layout = LAYOUTS[name]
    positions = torch.arange(input_ids.shape[1])
    block_size = layout.block_size or len(positions)
    if name == "nemotron":
        blocks = []
        for start in positions[::block_size].tolist():
            end = start + block_size
            blocks.append(run_stock_model(stock_model, input_ids[:, :end], positions[:end].clamp(max=start))[:, start:])
        return torch.cat(blocks, 1)
    logits = run_stock_model(stock_model, input_ids, positions // block_size)
    return logits[:, (positions - 1).clamp(min=0)] if layout.is_shifted else logits
