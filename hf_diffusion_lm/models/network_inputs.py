"""Converts a `NoisedBatch` to the arguments of a forward pass, with exact or bucketed shapes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import to_device
from ..losses.corruption import NoisedBatch
from ..padding import RightPadding
from .attention_metadata import AttentionMetadata
from .configuration import DiffusionLMConfig

# The overhead of one more forward and backward pass, as a number of tokens.
_CPU_FORWARD_COST_TOKENS = 160
_ACCELERATOR_FORWARD_COST_TOKENS = 8192
_MIN_LENGTH_BUCKET = 16
# Stratified noise masks close to half of the tokens, so no bucket boundary is at one half.
_POSITION_BUCKET_FRACTIONS = (5 / 16, 9 / 16, 1)


class NetworkInputs(NamedTuple):
    """Keyword arguments for `DiffusionLM.forward`, on the model's device."""

    input_ids: Tensor
    noise_levels: Tensor | None
    class_labels: Tensor | None
    attention_metadata: AttentionMetadata
    logits_to_keep: Tensor


def group_by_length(lengths: Tensor, device: torch.device) -> list[Tensor]:
    """Split a batch into groups that each get a forward pass, so that little compute is spent on padding.

    A group is split in two where that saves the most padding, if it saves more than an extra pass costs.

    Returns:
        `list[Tensor]`: The sorted sequence indices of each group.
    """
    min_saving = _CPU_FORWARD_COST_TOKENS if device.type == "cpu" else _ACCELERATOR_FORWARD_COST_TOKENS
    lengths = lengths.cpu()

    def split(order: Tensor) -> list[Tensor]:
        savings = (lengths[order[-1]] - lengths[order]) * torch.arange(1, len(order) + 1)
        if savings.max() < min_saving:
            return [order.sort().values]
        boundary = int(savings.argmax()) + 1
        return split(order[:boundary]) + split(order[boundary:])

    return split(lengths.argsort(stable=True))


def pad_indices_to_bucket(indices: Tensor, token_count: int) -> Tensor:
    """Repeat the last of `indices` up to the smallest bucket that holds them all. The largest holds every token."""
    capacities = (math.ceil(fraction * token_count) for fraction in _POSITION_BUCKET_FRACTIONS)
    capacity = next(capacity for capacity in capacities if capacity >= len(indices))
    return torch.cat([indices, indices[-1:].expand(capacity - len(indices), -1)])


def get_bucket_length(config: DiffusionLMConfig, length: int) -> int:
    """Round `length` up to one of two lengths per octave, or to the training length, in whole blocks."""
    step = max(2 ** (length - 1).bit_length() // 4, _MIN_LENGTH_BUCKET)
    max_length = config.sequence_length if length <= config.sequence_length else config.max_position_embeddings
    bucket_length = max(min(math.ceil(length / step) * step, max_length), length)
    return bucket_length + -bucket_length % (config.block_size or 1)


def build_network_inputs(
    config: DiffusionLMConfig,
    batch: NoisedBatch,
    indices: Tensor,
    device: torch.device,
    *,
    static_length: int | None = None,
    use_flex_attention: bool = False,
) -> NetworkInputs:
    """Plan the forward pass that gives the hidden states of `batch` at `indices`.

    A block model reads a clean copy of each sequence followed by the noised copy, so that every noised block attends
    to clean earlier blocks.

    Args:
        config (`DiffusionLMConfig`): The model's config.
        batch (`NoisedBatch`): The noised batch.
        indices (`Tensor` of shape `[n, 2]`): Pairs of sequence index and position.
        device (`torch.device`): The model's device.
        static_length (`int`, *optional*): Pad to this length, and let no shape depend on the noise.
        use_flex_attention (`bool`): Build a sparse mask for a block model.

    Returns:
        `NetworkInputs`: The arguments.
    """
    padding = RightPadding(batch.attention_mask, batch.noisy_ids, static_length or config.block_size)
    input_ids = padding.apply(batch.noisy_ids)
    padding_mask = padding.padding_mask
    sequence_indices, positions = indices.unbind(1)
    positions = padding.map_positions(sequence_indices, positions)
    levels = batch.token_noise_levels.float() if config.time_conditioning else None
    if levels is not None and (levels.shape[1] > 1 or static_length or config.block_size):
        levels = padding.apply(levels.expand_as(batch.noisy_ids))

    block_size = config.block_size
    if block_size is None:
        padding_mask = None if padding_mask is None else to_device(padding_mask, device)
        metadata = AttentionMetadata.for_batch(padding.length, padding_mask, None, device)
    else:
        # Noised blocks outside the selected range are dropped, and so is the last block of the clean copy.
        start = 0
        end = padding.length
        if static_length is None and len(positions):
            start = int(positions.min()) // block_size * block_size
            end = (int(positions.max()) // block_size + 1) * block_size
        clean_length = end - block_size
        position_ids = torch.cat([torch.arange(clean_length), torch.arange(start, end)])
        input_ids = torch.cat([padding.apply(batch.clean_ids)[:, :clean_length], input_ids[:, start:end]], 1)
        levels = None if levels is None else F.pad(levels[:, start:end], (clean_length, 0))
        positions = positions - start + clean_length
        padding_mask = None if padding_mask is None else to_device(padding_mask[:, position_ids], device)
        metadata = AttentionMetadata.for_blocks(
            to_device(position_ids, device),
            clean_length,
            padding_mask,
            block_size,
            use_flex_attention=use_flex_attention,
        )
    return NetworkInputs(
        input_ids=to_device(input_ids, device),
        noise_levels=None if levels is None else to_device(levels, device),
        class_labels=None if batch.class_labels is None else to_device(batch.class_labels, device),
        attention_metadata=metadata,
        logits_to_keep=to_device(torch.stack([sequence_indices, positions], 1), device),
    )
