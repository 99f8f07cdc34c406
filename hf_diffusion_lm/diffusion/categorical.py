"""Categorical sampling that reaches rare tokens, and a fast argmax.

No function here synchronizes with the device. A row with no finite, positive mass gives `INVALID_TOKEN_ID`, which the
caller checks for at its next synchronization.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..devices import get_float64_device, to_float64

INVALID_TOKEN_ID = -1

_BLOCK_SIZE = 256


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the index that each uniform number selects, its relative offset in that entry, and a validity mask."""
    cumulative_weights = weights.cumsum(-1)
    total = cumulative_weights[:, -1:]
    target = torch.minimum(uniforms[:, None] * total, total.nextafter(torch.zeros_like(total)))
    index = torch.searchsorted(cumulative_weights, target, right=True)
    is_valid = index < weights.shape[-1]
    index = index.clamp(max=weights.shape[-1] - 1)
    offset = 1 - (cumulative_weights.gather(-1, index) - target) / weights.gather(-1, index)
    return index[:, 0], offset[:, 0].clamp(min=0), is_valid[:, 0]


def _gather_block(values: Tensor, block_index: Tensor, padding_value: float) -> Tensor:
    """Return block `block_index[i]` of each row `i`, with shape `[n, _BLOCK_SIZE]`."""
    size = values.shape[-1]
    columns = block_index.to(values.device)[:, None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE, device=values.device)
    return values.gather(-1, columns.clamp(max=size - 1)).masked_fill_(columns >= size, padding_value)


def _reduce_blocks(values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    full_block_count = (values.shape[-1] - 1) // _BLOCK_SIZE
    boundary = full_block_count * _BLOCK_SIZE
    full_blocks = values[:, :boundary].unflatten(-1, (full_block_count, _BLOCK_SIZE))
    last_block = values[:, None, boundary:]
    return torch.cat([reduce(full_blocks, -1), reduce(last_block, -1)], -1)


def blockwise_argmax(logits: Tensor) -> Tensor:
    """Return the argmax of each row. It reduces by block first, because torch vectorizes `amax` but not `argmax`.

    Args:
        logits (`Tensor` of shape `[n, vocab_size]`): The logits.

    Returns:
        `Tensor` of shape `[n]`: Token ids, or `INVALID_TOKEN_ID` where the maximum is not finite.
    """
    maximum, block_index = _reduce_blocks(logits, torch.amax).max(-1)
    token_ids = block_index * _BLOCK_SIZE + _gather_block(logits, block_index, -torch.inf).argmax(-1)
    return token_ids.where(maximum.isfinite(), INVALID_TOKEN_ID).to(get_float64_device(logits.device))


def sample_categorical(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Sample from each row by inverting its CDF.

    Cumulative sums are float64, so a token of probability 1e-12 is sampled at its true rate. A long row is searched by
    block and then within the block, which avoids converting all of it.

    Args:
        weights (`Tensor` of shape `[n, vocab_size]`): Unnormalized probabilities.
        uniforms (`Tensor` of shape `[n]`): One uniform number for each row.

    Returns:
        `Tensor` of shape `[n]`: Token ids, or `INVALID_TOKEN_ID` where a row has no finite, positive mass.
    """
    vocab_size = weights.shape[-1]
    if vocab_size <= 4 * _BLOCK_SIZE:
        token_ids, _, is_valid = _invert_cdf(to_float64(weights), uniforms)
    else:
        block_index, offset, is_valid = _invert_cdf(to_float64(_reduce_blocks(weights, torch.sum)), uniforms)
        index_in_block, _, _ = _invert_cdf(to_float64(_gather_block(weights, block_index, 0)), offset)
        token_ids = (block_index * _BLOCK_SIZE + index_in_block).clamp(max=vocab_size - 1)
    return token_ids.where(is_valid, INVALID_TOKEN_ID)
