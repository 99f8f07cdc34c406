"""`KVCache`: storage for keys, values and other per-position states. A `CachePolicy` decides what is recomputed."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from ..devices import to_device
from .attention_metadata import AttentionMetadata


class KVCache:
    """Stores states at their positions, so that they are not copied as a sequence grows. It holds no gradients.

    Pass it to a model as `past_key_values`: each call then appends its tokens.

    Args:
        batch_size (`int`, *optional*): The number of slots. Defaults to the batch size of the first write.
        capacity (`int`, *optional*): The number of positions to preallocate. The buffers then keep their addresses,
            as CUDA graphs require. By default they grow on demand.
    """

    def __init__(self, batch_size: int | None = None, capacity: int | None = None) -> None:
        self.batch_size = batch_size
        self.capacity = capacity
        self.length = 0  # the number of positions that `forward` has appended
        self.buffers: dict[str, Tensor] = {}  # each has shape `[batch_size, num_heads, capacity, size]`

    def get_seq_length(self) -> int:
        """Return the number of positions that `forward` has appended."""
        return self.length

    def crop(self, max_length: int) -> None:
        """Keep the first `max_length` positions, or drop the last `-max_length` if it is negative."""
        self.length = max(self.length + max_length, 0) if max_length < 0 else min(self.length, max_length)

    def select_slots(self, indices: Tensor, length: int | None = None) -> "KVCache":
        """Copy slots to a new cache, as when several continuations share a context.

        Args:
            indices (`Tensor` of shape `[batch_size]`): The slot to copy to each slot of the new cache.
            length (`int`, *optional*): Copy only the first `length` positions.

        Returns:
            `KVCache`: The new cache.
        """
        selected = KVCache(len(indices))
        selected.length = self.length if length is None else length
        for name, buffer in self.buffers.items():
            selected.buffers[name] = buffer[to_device(indices, buffer.device), :, :length]
        return selected

    def _get_buffer(self, name: str, states: Tensor, num_keys: int) -> Tensor:
        buffer = self.buffers.get(name)
        if buffer is not None and buffer.shape[2] >= num_keys:
            return buffer
        if self.capacity is not None and num_keys > self.capacity:
            raise ValueError(f"The KV cache has a capacity of {self.capacity} positions, but {num_keys} are needed.")
        if self.batch_size is None:
            self.batch_size = len(states)
        capacity = self.capacity or num_keys * 3 // 2 + 64
        new_buffer = states.new_zeros(self.batch_size, states.shape[1], capacity, states.shape[3])
        if buffer is not None:
            new_buffer[:, :, : buffer.shape[2]] = buffer
        if self.capacity is not None and not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(new_buffer, guard=False)
        self.buffers[name] = new_buffer
        return new_buffer

    def write(self, name: str, states: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Write `states` of shape `[batch_size, num_heads, n, size]` at their positions, and return the buffer."""
        buffer = self._get_buffer(name, states, metadata.num_keys)
        states = states.detach()
        if metadata.is_aligned:
            buffer[:, :, metadata.num_keys - states.shape[2] : metadata.num_keys] = states
        else:
            buffer[metadata.get_slots(len(states))[:, None], :, metadata.position_ids] = states.transpose(1, 2)
        return buffer

    def update(
        self, keys: Tensor, values: Tensor, layer_index: int, metadata: AttentionMetadata
    ) -> tuple[Tensor, Tensor]:
        """Write one layer's keys and values, and return the first `metadata.num_keys` positions of its slots."""
        slots = slice(None) if metadata.cache_slots is None else metadata.cache_slots
        key_buffer = self.write(f"keys.{layer_index}", keys, metadata)
        value_buffer = self.write(f"values.{layer_index}", values, metadata)
        return key_buffer[slots, :, : metadata.num_keys], value_buffer[slots, :, : metadata.num_keys]


class TransformersCacheAdapter(Cache):
    """Presents a `KVCache` to a transformers backbone for one forward pass."""

    def __init__(self, cache: KVCache, metadata: AttentionMetadata) -> None:
        super().__init__(layers=[])
        self.kv_cache = cache
        self.metadata = metadata

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        return self.kv_cache.update(keys, values, layer_idx, self.metadata)


@dataclass
class StateLookup:
    """Reads per-position states, such as the convolution's inputs, at positions outside the current block or window.

    Args:
        positions (`Tensor`): The positions to read, with the batch as the first dimension, clamped to the valid range.
        is_valid (`Tensor`): `False` where a position is outside its sequence, and reads as zeros.
    """

    positions: Tensor
    is_valid: Tensor
    metadata: AttentionMetadata
    cache: KVCache | None

    @classmethod
    def before_blocks(cls, count: int, metadata: AttentionMetadata, cache: KVCache | None) -> Self:
        """Look up the `count` clean positions before each block: `[batch_size, num_blocks, count]`."""
        offsets = torch.arange(-count, 0, device=metadata.position_ids.device)
        positions = metadata.position_ids[:, :: metadata.block_size, None] + offsets
        return cls(positions.clamp(min=0), (positions >= 0)[..., None], metadata, cache)

    @classmethod
    def around_window(cls, count: int, metadata: AttentionMetadata, cache: KVCache) -> Self:
        """Look up the window and `count` positions on each side of it: `[batch_size, 1, n + 2 * count]`."""
        assert metadata.key_lengths is not None
        length = metadata.position_ids.shape[1]
        offsets = torch.arange(-count, length + count, device=metadata.position_ids.device)
        positions = metadata.position_ids[:, :1, None] + offsets
        is_valid = (positions >= 0) & (positions < metadata.key_lengths.amax(1)[:, None, None])
        return cls(positions.clamp(0, metadata.num_keys - 1), is_valid[..., None], metadata, cache)

    def __call__(self, states: Tensor, layer_index: int) -> Tensor:
        """Write `states` of shape `[batch_size, n, width]` to the cache, if any, and return those at `positions`."""
        slots = self.metadata.get_slots(len(states))
        if self.cache is not None:
            states = self.cache.write(f"states.{layer_index}", states[:, None], self.metadata)[:, 0]
        flat_indices = slots[:, None, None] * states.shape[1] + self.positions
        return F.embedding(flat_indices, states.flatten(0, 1)) * self.is_valid
