"""Attention, rotary embeddings, the activation and the convolution, each in its fastest eager form."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .attention_metadata import AttentionMask

_MAX_EAGER_ATTENTION_LENGTH = 512


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has hardware support for bfloat16 matmuls."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def supports_flex_attention(device: torch.device, head_size: int) -> bool:
    """Return whether compiled code can train with FlexAttention, which has no backward pass on CPUs."""
    return device.type == "cuda" and head_size in (16, 32, 64, 128)


def to_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean attention mask to 0 where attention is allowed and the minimum of `dtype` elsewhere."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, use_eager: bool = False) -> Any:
    """Compute attention on tensors of shape `[batch_size, num_heads, length, head_size]`."""
    if isinstance(mask, BlockMask):
        return flex_attention(query, key, value, block_mask=mask)
    # On CPUs, SDPA's bfloat16 backward pass takes five times as long as that of the explicit formula.
    has_slow_backward = query.is_cpu and query.requires_grad and query.dtype == torch.bfloat16
    if use_eager or (has_slow_backward and key.shape[-2] <= _MAX_EAGER_ATTENTION_LENGTH):
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        if mask is not None:
            scores = scores + to_additive_mask(mask, scores.dtype)
        return scores.softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask)


def _rotate_pairs(states: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half = sin.shape[-1]
    rotated = states * cos
    rotated[..., :half].addcmul_(states[..., half:], sin, value=-direction)
    rotated[..., half:].addcmul_(states[..., :half], sin, value=direction)
    return rotated


class _RotaryEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate_pairs(states, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate_pairs(grad_output, cos, sin, -1), None, None


def apply_rotary_pos_emb(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotate-half rotary embeddings (Su et al.). `sin` is half as wide as `states` and `cos`."""
    if torch.compiler.is_compiling():
        return states * cos + states.roll(sin.shape[-1], -1) * torch.cat([-sin, sin], -1)
    return _RotaryEmbedding.apply(states, cos, sin) if states.requires_grad else _rotate_pairs(states, cos, sin, 1)


class _SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        outputs = inputs.relu().square_()
        ctx.save_for_backward(outputs)  # the next layer saves it too, so this costs no memory
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        inverse_inputs = ctx.saved_tensors[0].rsqrt()  # on CPUs, several times as fast as `sqrt`
        return torch.div(grad_output, inverse_inputs, out=inverse_inputs).mul_(2)


def squared_relu_(inputs: Tensor) -> Tensor:
    """Return `relu(inputs)^2` (So et al., 2021). Without gradients, this overwrites `inputs`."""
    if torch.compiler.is_compiling():  # the compiler fuses the plain formula
        return inputs.relu().square()
    return _SquaredRelu.apply(inputs) if inputs.requires_grad else inputs.relu_().square_()


def apply_depthwise_conv(states: Tensor, weight: Tensor, padding: int) -> Tensor:
    """Convolve `[batch_size, num_segments, length, width]` along its length with `weight` of shape `[width, size]`."""
    # As a channels-last image, the input needs no transposed copy.
    image = states.permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, None, None], padding=(0, padding), groups=len(weight)).permute(0, 2, 3, 1)
