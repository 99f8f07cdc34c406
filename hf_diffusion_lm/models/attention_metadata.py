"""The positions of a forward pass's tokens, and the keys that each may attend to.

With blocks (Arriola et al., BD3-LM), a token attends to its own block and to the clean tokens of earlier blocks.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

AttentionMask = Tensor | BlockMask | None


@dataclass
class AttentionMetadata:
    """Describes one forward pass over `n` right-padded columns. All tensors are on the model's device.

    Args:
        position_ids (`Tensor` of shape `[1 or batch_size, n]`): Each token's position in its sequence.
        padding_mask (`Tensor` of shape `[batch_size, n]`, *optional*): `False` at padding.
        attention_mask (`Tensor` of shape `[1 or batch_size, 1, 1 or n, num_keys]`, or `BlockMask`, *optional*): `True`
            where a query may attend to a key.
        block_size (`int`, *optional*): The model's block size.
        num_skipped_queries (`int`): The number of leading columns whose outputs are not selected. The last layer
            computes only their keys and values.
        last_layer_mask (*optional*): `attention_mask` without those queries.
        num_keys (`int`): With a KV cache, the number of cached positions that are read.
        key_lengths (`Tensor` of shape `[batch_size, n]`, *optional*): With a KV cache, the number of cached positions
            that each query attends to.
        cache_slots (`Tensor` of shape `[batch_size]`, *optional*): Each sequence's slot in the cache. `None` means
            that the batch has all slots, in order.
        is_aligned (`bool`): Whether every slot is written at the last `n` of the `num_keys` positions.
    """

    position_ids: Tensor
    padding_mask: Tensor | None
    attention_mask: AttentionMask
    block_size: int | None = None
    num_skipped_queries: int = 0
    last_layer_mask: AttentionMask = None
    num_keys: int = 0
    key_lengths: Tensor | None = None
    cache_slots: Tensor | None = None
    is_aligned: bool = False

    @classmethod
    def for_batch(cls, length: int, padding_mask: Tensor | None, block_size: int | None, device: torch.device) -> Self:
        """Describe a forward pass over whole sequences, without a KV cache."""
        position_ids = torch.arange(length, device=device)
        if block_size is not None:
            return cls.for_blocks(position_ids, 0, padding_mask, block_size)
        return cls(position_ids[None], padding_mask, None if padding_mask is None else padding_mask[:, None, None])

    @classmethod
    def for_blocks(
        cls,
        position_ids: Tensor,
        clean_length: int,
        padding_mask: Tensor | None,
        block_size: int,
        *,
        use_flex_attention: bool = False,
    ) -> Self:
        """Describe a block model's forward pass over a clean copy of each sequence followed by a noised copy.

        Args:
            position_ids (`Tensor` of shape `[n]`): The positions of both copies.
            clean_length (`int`): The number of columns in the clean copy. With 0, there is one copy, whose blocks
                attend to its own earlier blocks.
            padding_mask (`Tensor` of shape `[batch_size, n]`, *optional*): `False` at padding.
            block_size (`int`): The model's block size.
            use_flex_attention (`bool`): Build a `BlockMask`, with which FlexAttention skips fully masked tiles.
        """
        device = position_ids.device
        num_keys = len(position_ids)
        columns = torch.arange(num_keys, device=device)
        block_indices = position_ids // block_size
        is_clean = columns < clean_length
        is_context = is_clean | (clean_length == 0)
        batch_size = 1 if padding_mask is None else len(padding_mask)

        def build_mask(first_query: int) -> Tensor | BlockMask:
            query_blocks = block_indices[first_query:]
            query_is_clean = is_clean[first_query:]

            def can_attend(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                in_same_block = (query_blocks[query] == block_indices[key]) & (query_is_clean[query] == is_clean[key])
                is_visible = in_same_block | ((query_blocks[query] > block_indices[key]) & is_context[key])
                return is_visible if padding_mask is None else is_visible & padding_mask[sequence, key]

            num_queries = num_keys - first_query
            if use_flex_attention:
                return create_block_mask(can_attend, batch_size, None, num_queries, num_keys, device)
            sequences = torch.arange(batch_size, device=device).view(-1, 1, 1, 1)
            return can_attend(sequences, sequences, columns[:num_queries].view(1, 1, -1, 1), columns)

        mask = build_mask(0)
        last_layer_mask = mask[:, :, clean_length:] if isinstance(mask, Tensor) else build_mask(clean_length)
        return cls(position_ids[None], padding_mask, mask, block_size, clean_length, last_layer_mask)

    @classmethod
    def for_cache(
        cls,
        position_ids: Tensor,
        key_lengths: Tensor,
        num_keys: int,
        block_size: int | None,
        *,
        cache_slots: Tensor | None = None,
        num_skipped_queries: int = 0,
        is_aligned: bool = False,
    ) -> Self:
        """Describe a forward pass that writes a window of each sequence to a KV cache and attends to the cache.

        `position_ids` are consecutive in each sequence and less than `num_keys`, and are whole blocks for a block
        model. A token at or beyond its `key_lengths` is padding.
        """
        mask = torch.arange(num_keys, device=key_lengths.device) < key_lengths.clamp(min=1)[:, None, :, None]
        return cls(
            position_ids=position_ids,
            padding_mask=position_ids < key_lengths,
            attention_mask=mask,
            block_size=block_size,
            num_skipped_queries=num_skipped_queries,
            last_layer_mask=mask[:, :, num_skipped_queries:],
            num_keys=num_keys,
            key_lengths=key_lengths,
            cache_slots=cache_slots,
            is_aligned=is_aligned,
        )

    def prepend_clean_copy(self) -> Self:
        """For a block model's `for_batch`, describe the pass that first reads a copy of all blocks but the last."""
        assert self.block_size is not None
        position_ids = self.position_ids[0]
        clean_length = len(position_ids) - self.block_size
        position_ids = torch.cat([position_ids[:clean_length], position_ids])
        padding_mask = None if self.padding_mask is None else self.padding_mask[:, position_ids]
        return self.for_blocks(position_ids, clean_length, padding_mask, self.block_size)

    def get_slots(self, batch_size: int) -> Tensor:
        """Return each sequence's index in the cache, or in the batch if there is no cache."""
        if self.cache_slots is not None:
            return self.cache_slots
        return torch.arange(batch_size, device=self.position_ids.device)
