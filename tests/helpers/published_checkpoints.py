"""Random checkpoints in the layouts of the published MDLM, UDLM and BD3-LM models, and their reference logits."""

import json
import math

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from helpers.factories import write_file

HIDDEN_SIZE = 24
CONDITION_SIZE = 10
NUM_HEADS = 3
HEAD_SIZE = HIDDEN_SIZE // NUM_HEADS
LAYER_NAMES = ("blocks.0", "blocks.1")


def _get_weight_shapes(vocab_size, num_classes):
    shapes = {"vocab_embed.embedding": (vocab_size, HIDDEN_SIZE), "output_layer.norm_final.weight": (HIDDEN_SIZE,)}
    if num_classes:
        shapes["cond_map.embedding_table.weight"] = (num_classes + 1, CONDITION_SIZE)
    biased_linear_shapes = {
        "sigma_map.mlp.0": (CONDITION_SIZE, 256),
        "sigma_map.mlp.2": (CONDITION_SIZE, CONDITION_SIZE),
        "output_layer.linear": (vocab_size, HIDDEN_SIZE),
        "output_layer.adaLN_modulation": (2 * HIDDEN_SIZE, CONDITION_SIZE),
    }
    for layer in LAYER_NAMES:
        biased_linear_shapes[f"{layer}.mlp.0"] = (4 * HIDDEN_SIZE, HIDDEN_SIZE)
        biased_linear_shapes[f"{layer}.mlp.2"] = (HIDDEN_SIZE, 4 * HIDDEN_SIZE)
        biased_linear_shapes[f"{layer}.adaLN_modulation"] = (6 * HIDDEN_SIZE, CONDITION_SIZE)
        shapes[f"{layer}.attn_qkv.weight"] = (3 * HIDDEN_SIZE, HIDDEN_SIZE)
        shapes[f"{layer}.attn_out.weight"] = (HIDDEN_SIZE, HIDDEN_SIZE)
        shapes[f"{layer}.norm1.weight"] = (HIDDEN_SIZE,)
        shapes[f"{layer}.norm2.weight"] = (HIDDEN_SIZE,)
    for name, shape in biased_linear_shapes.items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[:1]
    return shapes


def write_published_checkpoint(directory, model_type, vocab_size=23, num_classes=0):
    """Write a random "mdlm", "udlm" or "bd3lm" checkpoint with a context of 16 tokens, and return its weights.

    The checkpoint's remote code exits when imported, so a test fails if loading executes it.
    """
    weights = {name: 0.2 * torch.randn(shape) for name, shape in _get_weight_shapes(vocab_size, num_classes).items()}
    state_dict = {f"backbone.{name}": weight for name, weight in weights.items()}
    state_dict["backbone.rotary_emb.inv_freq"] = torch.ones(HEAD_SIZE // 2)
    config = {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "hidden_dim": HIDDEN_SIZE,
        "cond_dim": CONDITION_SIZE,
        "n_blocks": len(LAYER_NAMES),
        "n_heads": NUM_HEADS,
        "model_length": 16,
        "time_conditioning": model_type == "udlm",
        "return_dict": False,
        "auto_map": {"AutoModelForMaskedLM": "remote.Model", "AutoConfig": "remote.Config"},
        "cfg": bool(num_classes),
        "cfg_num_classes": num_classes or -1,
    }
    if model_type == "bd3lm":
        config |= {"block_size": 4, "cross_attn": True, "adaln": True, "causal": False}
        state_dict |= {"sampling_eps_min": torch.ones(()), "sampling_eps_max": torch.ones(())}
    write_file(f"{directory}/config.json", json.dumps(config))
    write_file(f"{directory}/remote.py", "raise SystemExit")
    save_file(state_dict, f"{directory}/model.safetensors")
    return weights


def _apply_rotary_embedding(states):
    frequencies = 1e4 ** -(torch.arange(HEAD_SIZE // 2) / (HEAD_SIZE // 2))
    angles = torch.arange(states.shape[-2])[:, None] * frequencies
    rotated = torch.complex(*states.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
    return torch.cat([rotated.real, rotated.imag], -1)


def _compute_attention(qkv, block_size):
    query, key, value = qkv.unflatten(-1, (3, NUM_HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
    block_indices = torch.arange(qkv.shape[1]) // block_size
    scores = _apply_rotary_embedding(query) @ _apply_rotary_embedding(key).mT / HEAD_SIZE**0.5
    scores = scores.masked_fill(block_indices > block_indices[:, None], -math.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


def compute_published_logits(weights, input_ids, timesteps, class_labels, block_size):
    """Run the papers' network on `weights`, in plain torch operations."""

    def apply_linear(name, states):
        return F.linear(states, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def apply_adaptive_norm(name, states, shift, scale):
        return F.layer_norm(states, (HIDDEN_SIZE,), weights[f"{name}.weight"]) * (1 + scale) + shift

    sigma = -torch.log(1 - 0.999 * timesteps)
    angles = sigma[:, None, None] * torch.exp(-torch.arange(128) * math.log(1e4) / 128)
    condition = F.silu(apply_linear("sigma_map.mlp.0", torch.cat([angles.cos(), angles.sin()], -1)))
    condition = F.silu(apply_linear("sigma_map.mlp.2", condition))
    if class_labels is not None:
        condition = condition + F.silu(weights["cond_map.embedding_table.weight"][class_labels, None])

    hidden = weights["vocab_embed.embedding"][input_ids]
    for layer in LAYER_NAMES:
        modulation = apply_linear(f"{layer}.adaLN_modulation", condition).chunk(6, -1)
        qkv = apply_linear(f"{layer}.attn_qkv", apply_adaptive_norm(f"{layer}.norm1", hidden, *modulation[:2]))
        hidden = hidden + modulation[2] * apply_linear(f"{layer}.attn_out", _compute_attention(qkv, block_size))
        intermediate = apply_linear(f"{layer}.mlp.0", apply_adaptive_norm(f"{layer}.norm2", hidden, *modulation[3:5]))
        hidden = hidden + modulation[5] * apply_linear(f"{layer}.mlp.2", F.gelu(intermediate, approximate="tanh"))
    modulation = apply_linear("output_layer.adaLN_modulation", condition).chunk(2, -1)
    return apply_linear("output_layer.linear", apply_adaptive_norm("output_layer.norm_final", hidden, *modulation))
