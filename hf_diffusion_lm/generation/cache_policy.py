"""Cache policies: which tokens each forward pass recomputes. The `KVCache` itself only stores states."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..devices import to_device
from ..models.attention_metadata import AttentionMetadata
from ..models.base import DiffusionPreTrainedModel
from ..models.cache import KVCache
from ..models.configuration import DiffusionLMConfig
from .configuration import DiffusionGenerationConfig

# Padding below this many tokens costs less than a separate forward pass.
_TOLERATED_PADDING = 64
# The extra cache positions of an approximate policy. One is needed; 16 keep attention kernels aligned.
_SCRATCH_POSITIONS = 16


@dataclass(frozen=True)
class BlockSpans:
    """Where the current block is in each sequence that the network reads. All tensors have shape `[b]`.

    Attributes:
        slots (`Tensor`): Each sequence's row in the KV cache, in increasing order.
        first (`Tensor`): The first position whose logits may be needed.
        last (`Tensor`): The last such position.
        lengths (`Tensor`): The number of tokens in the sequence.
    """

    slots: Tensor
    first: Tensor
    last: Tensor
    lengths: Tensor


@dataclass(frozen=True)
class ForwardPlan:
    """The tokens of one forward pass over `b` sequences and `n` columns.

    Attributes:
        slots (`Tensor` of shape `[b]`): Each sequence's row in the KV cache.
        offsets (`Tensor` of shape `[b]`): The position in the sequence that has position id 0.
        position_ids (`Tensor` of shape `[b, n]`): The position id of each column.
        key_lengths (`Tensor` of shape `[b, n]`): How many keys each column attends to. A column whose position id is
            not below this is padding.
        num_keys (`int`): The number of keys that attention reads.
        num_skipped_queries (`int`): The number of leading columns whose outputs are not needed.
        is_dense (`bool`): Whether no column is padding, and the columns are the last `n` keys of every sequence.
    """

    slots: Tensor
    offsets: Tensor
    position_ids: Tensor
    key_lengths: Tensor
    num_keys: int
    num_skipped_queries: int
    is_dense: bool

    def select(self, indices: Tensor) -> Self:
        """Return the plan for the sequences at `indices`."""
        return replace(
            self,
            slots=self.slots[indices],
            offsets=self.offsets[indices],
            position_ids=self.position_ids[indices],
            key_lengths=self.key_lengths[indices],
        )

    def to(self, device: torch.device) -> Self:
        """Return the plan with the tensors that attention reads on `device`."""
        return replace(
            self, position_ids=to_device(self.position_ids, device), key_lengths=to_device(self.key_lengths, device)
        )

    def build_metadata(self, cache: KVCache | None, block_size: int | None, device: torch.device) -> AttentionMetadata:
        """Return the `attention_metadata` argument of this pass."""
        position_ids = to_device(self.position_ids, device)
        key_lengths = to_device(self.key_lengths, device)
        if cache is None:
            padding_mask = None if self.is_dense else position_ids < key_lengths
            return AttentionMetadata.for_batch(position_ids.shape[1], padding_mask, block_size, device)
        has_all_slots = len(position_ids) == cache.batch_size
        return AttentionMetadata.for_cache(
            position_ids,
            key_lengths,
            self.num_keys,
            block_size,
            cache_slots=None if has_all_slots else to_device(self.slots, device),
            num_skipped_queries=self.num_skipped_queries,
            is_aligned=has_all_slots and self.is_dense,
        )


@dataclass(frozen=True)
class BlockPlan:
    """The forward passes of one block.

    Attributes:
        step (`ForwardPlan`): The pass of an ordinary step.
        first_step (`ForwardPlan`, *optional*): Replaces `step` once, and also writes states that later steps reuse.
        prefills (`Sequence[ForwardPlan]`): Passes that run before the first step and only write states.
    """

    step: ForwardPlan
    first_step: ForwardPlan | None = None
    prefills: Sequence[ForwardPlan] = ()


class CachePolicy(ABC):
    """Plans the forward passes of each block.

    Args:
        config (`DiffusionLMConfig`): The model's config.
        num_slots (`int`): The number of sequences that the network can read at once.
        static_width (`int`, *optional*): The bucketed length of the sequences, which makes every step's shape static.

    Attributes:
        cache (`KVCache`, *optional*): The store for the planned passes.
    """

    def __init__(self, config: DiffusionLMConfig, num_slots: int, static_width: int | None = None) -> None:
        self.config = config
        self.num_slots = num_slots
        self.static_width = static_width
        self.cache: KVCache | None = None

    @abstractmethod
    def plan_block(self, spans: BlockSpans) -> BlockPlan:
        """Return the passes for `spans`. The caller must run its prefills and first step, or call `invalidate`."""

    def invalidate(self, slots: Tensor | slice) -> None:  # noqa: B027  (only one policy keeps states between blocks)
        """Discard the states of `slots`."""

    def get_block_bounds(self, spans: BlockSpans) -> tuple[Tensor, Tensor, Tensor]:
        """For a model with blocks: the offsets, and the position ids at which the spans' whole blocks begin and end."""
        size = self.config.block_size or 1
        context = self.config.max_position_embeddings
        ends = (spans.last // size + 1) * size
        # Past the context, half a context is dropped at a time. The rest is recomputed from position 0, so the model
        # only sees states that it saw in training.
        stride = max(context // size // 2, 1) * size
        offsets = -((context - ends.minimum(spans.lengths)).clamp(max=0) // stride) * stride
        if (spans.first < offsets).any():
            raise ValueError(f"The requested positions are too far apart for the model's context of {context} tokens.")
        return offsets, spans.first // size * size - offsets, ends - offsets

    def _build_plan(
        self, spans: BlockSpans, offsets: Tensor, position_ids: Tensor, num_keys: int, num_skipped_queries: int
    ) -> ForwardPlan:
        key_lengths = (spans.lengths - offsets)[:, None].expand_as(position_ids)
        if (size := self.config.block_size) is not None:
            key_lengths = key_lengths.minimum((position_ids // size + 1) * size)
        is_dense = bool(((position_ids[:, -1] == num_keys - 1) & (key_lengths[:, -1] == num_keys)).all())
        if self.static_width is not None:
            # These vary from block to block, and each value would be a separate graph.
            num_skipped_queries = 0
            is_dense &= self.cache is None
        return ForwardPlan(
            spans.slots,
            offsets,
            position_ids.contiguous(),
            key_lengths.contiguous(),
            num_keys,
            num_skipped_queries,
            is_dense,
        )

    def _plan_from_start(self, spans: BlockSpans, offsets: Tensor, ends: Tensor, skipped_count: int) -> ForwardPlan:
        width = self.static_width or int(ends.max())
        return self._build_plan(spans, offsets, torch.arange(width).expand(len(ends), -1), width, skipped_count)


class NoCachePolicy(CachePolicy):
    """Recomputes the whole sequence, or for a model with blocks everything up to the current block, at every step."""

    def plan_block(self, spans: BlockSpans) -> BlockPlan:
        if self.config.block_size is None:
            return BlockPlan(self._plan_from_start(spans, torch.zeros_like(spans.lengths), spans.lengths, 0))
        offsets, _, ends = self.get_block_bounds(spans)
        return BlockPlan(self._plan_from_start(spans, offsets, ends, 0))


class ExactCachePolicy(CachePolicy):
    """For a model with a `block_size`, whose earlier blocks do not depend on later ones (Arriola et al., BD3-LM).

    A step recomputes the current block. The first step of a block also writes the states of the block before it.

    Attributes:
        offsets (`Tensor` of shape `[num_slots]`): The position in each sequence at which its cached states start.
        cached_lengths (`Tensor` of shape `[num_slots]`): The number of valid states.
    """

    def __init__(self, config: DiffusionLMConfig, num_slots: int, static_width: int | None = None) -> None:
        super().__init__(config, num_slots, static_width)
        self.cache = KVCache(num_slots, static_width)
        self.offsets = torch.zeros(num_slots, dtype=torch.long)
        self.cached_lengths = torch.zeros_like(self.offsets)

    def invalidate(self, slots: Tensor | slice) -> None:
        self.cached_lengths[slots] = 0

    def plan_block(self, spans: BlockSpans) -> BlockPlan:
        offsets, begins, ends = self.get_block_bounds(spans)
        cached_lengths = (self.cached_lengths[spans.slots] * (self.offsets[spans.slots] == offsets)).minimum(begins)
        self.offsets[spans.slots] = offsets
        self.cached_lengths[spans.slots] = begins

        # Sequences that are several blocks behind get their own passes, or every sequence would be padded to them.
        missing_counts = begins - cached_lengths
        behind = (missing_counts > (self.config.block_size or 1)).nonzero()[:, 0]
        groups = [behind[group] for group in group_by_length(missing_counts[behind].tolist())]
        prefills = []
        if self.static_width is not None or len(groups) > 1 or len(behind) < len(begins):
            for group in groups:
                group_spans = BlockSpans(*(values[group] for values in vars(spans).values()))
                prefills.append(self._plan_range(group_spans, offsets[group], cached_lengths[group], begins[group]))
            cached_lengths[behind] = begins[behind]
        first_step = None
        if (cached_lengths < begins).any():
            first_step = self._plan_range(spans, offsets, cached_lengths, ends, begins)
        return BlockPlan(self._plan_range(spans, offsets, begins, ends, begins), first_step, prefills)

    def _plan_range(
        self, spans: BlockSpans, offsets: Tensor, begins: Tensor, ends: Tensor, output_begins: Tensor | None = None
    ) -> ForwardPlan:
        # A shorter range is extended over cached blocks, or over later ones, which no needed output attends to.
        width = int((ends - begins).max())
        begins = (ends - width).clamp(min=0)
        skipped_count = width - (self.config.block_size or 1)
        if output_begins is not None:
            skipped_count = min(skipped_count, int((output_begins - begins).min()))
        num_keys = self.static_width or int(ends.max())
        return self._build_plan(spans, offsets, begins[:, None] + torch.arange(width), num_keys, skipped_count)


class CausalContextPolicy(CachePolicy):
    """For `config.causal_context`: only the current block is bidirectional, and it may start at any position.

    Every step recomputes all tokens. The cache only holds the states of that pass.
    """

    def __init__(self, config: DiffusionLMConfig, num_slots: int, static_width: int | None = None) -> None:
        super().__init__(config, num_slots, static_width)
        self.cache = KVCache(num_slots)

    def plan_block(self, spans: BlockSpans) -> BlockPlan:
        return BlockPlan(self._plan_range(spans, torch.zeros_like(spans.first)))

    def _plan_range(self, spans: BlockSpans, begins: Tensor) -> ForwardPlan:
        ends = spans.last + 1
        position_ids = begins[:, None] + torch.arange(int((ends - begins).max()))
        key_lengths = torch.where(position_ids < spans.first[:, None], position_ids + 1, ends[:, None])
        num_keys = int(position_ids.max()) + 1
        return ForwardPlan(spans.slots, torch.zeros_like(begins), position_ids, key_lengths, num_keys, 0, False)


class CachedCausalContextPolicy(CausalContextPolicy):
    """The exact cache of such a model. The first step of a block recomputes the block before it causally."""

    def __init__(self, config: DiffusionLMConfig, num_slots: int, static_width: int | None = None) -> None:
        super().__init__(config, num_slots, static_width)
        self.cached_lengths = torch.zeros(num_slots, dtype=torch.long)

    def invalidate(self, slots: Tensor | slice) -> None:
        self.cached_lengths[slots] = 0

    def plan_block(self, spans: BlockSpans) -> BlockPlan:
        begins = (spans.first - 1).clamp(min=0)  # first_token_autoregressive reads the token before the block
        first_step = self._plan_range(spans, self.cached_lengths[spans.slots].minimum(begins))
        self.cached_lengths[spans.slots] = spans.first
        return BlockPlan(self._plan_range(spans, begins), first_step)


class PrefixCachePolicy(CachePolicy):
    """An approximate cache for full attention (Wu et al., Fast-dLLM).

    The first step of each block recomputes everything. Later steps reuse the states of the tokens before the block,
    although those attend to tokens that have since changed.
    """

    def __init__(self, config: DiffusionLMConfig, num_slots: int, static_width: int | None = None) -> None:
        super().__init__(config, num_slots, static_width)
        self.cache = KVCache(num_slots, static_width and static_width + _SCRATCH_POSITIONS)

    def get_recomputed_ends(self, spans: BlockSpans) -> Tensor:
        """Return the position `[b]` after the last token that an ordinary step recomputes."""
        return spans.lengths

    def plan_block(self, spans: BlockSpans) -> BlockPlan:
        offsets = torch.zeros_like(spans.lengths)
        # With shifted logits, a position reads the output of the token before it.
        begins = (spans.first - (1 if self.config.shift_logits else 0)).clamp(min=0)
        ends = self.get_recomputed_ends(spans)
        refresh = self._plan_from_start(spans, offsets, spans.lengths, int(begins.min()))

        width = int((ends - begins).max())
        position_ids = begins[:, None] + torch.arange(width if self.static_width is None else round_up_to_bucket(width))
        # Surplus columns are written to a scratch position. Recomputing real tokens there would make a sequence's
        # output depend on the other sequences in its batch.
        is_surplus = position_ids >= ends[:, None]
        num_keys = refresh.num_keys + _SCRATCH_POSITIONS * bool(self.static_width or is_surplus.any())
        step = self._build_plan(spans, offsets, position_ids.masked_fill(is_surplus, num_keys - 1), num_keys, 0)
        return BlockPlan(step, refresh)


class DualCachePolicy(PrefixCachePolicy):
    """Also reuses the states of the tokens after the block, so an ordinary step recomputes only the block."""

    def get_recomputed_ends(self, spans: BlockSpans) -> Tensor:
        return spans.last + 1


def select_cache_policy(
    model: DiffusionPreTrainedModel, generation_config: DiffusionGenerationConfig, is_edit: bool
) -> type[CachePolicy]:
    """Return the policy that `use_cache` and `cache_policy` ask for, or raise a `ValueError` if it does not apply."""
    name = None if is_edit else generation_config.cache_policy
    block_size = model.config.block_size
    if name is None and model.config.has_causal_context:
        return CausalContextPolicy if generation_config.use_cache is False else CachedCausalContextPolicy
    if name is None:
        uses_cache = block_size is not None and generation_config.use_cache is not False and model.trunk.supports_cache
        return ExactCachePolicy if uses_cache else NoCachePolicy
    if block_size is not None:
        raise ValueError(
            f"cache_policy={name!r} approximates full attention. A model with block_size={block_size} already has an "
            "exact KV cache: remove cache_policy."
        )
    if generation_config.block_length is None:
        raise ValueError(f"cache_policy={name!r} needs block_length, since the cache is refreshed at each block.")
    if not model.trunk.supports_cache:
        raise ValueError(
            f"cache_policy={name!r} needs a network with a KV cache, which masked language model backbones lack."
        )
    return PrefixCachePolicy if name == "prefix" else DualCachePolicy


def round_up_to_bucket(size: int) -> int:
    """Return the smallest of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... that is at least `size`."""
    granularity = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // granularity) * granularity


def group_by_length(lengths: Sequence[int]) -> list[list[int]]:
    """Split the indices of `lengths` into groups, longest first, within which padding roughly doubles a length at most.

    Each group lists its indices in increasing order.
    """
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not groups or lengths[groups[-1][0]] > 2 * lengths[index] + _TOLERATED_PADDING:
            groups.append([])
        groups[-1].append(index)
    return [sorted(group) for group in groups]
