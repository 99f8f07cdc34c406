"""Lazy logits for a sampling loop written with `DiscreteDiffusionScheduler`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import to_cpu, to_device, use_cpu_default_device
from ..models.attention_metadata import AttentionMetadata
from ..models.cache import KVCache
from ..models.head import iter_logit_chunks
from ..padding import RightPadding
from .cache_policy import BlockSpans, ExactCachePolicy, ForwardPlan
from .denoisers import get_window_prefix, run_network

if TYPE_CHECKING:
    from ..models.modeling import DiffusionLM

_PADDING = -1
_UNWRITTEN = -2


class TrackedKVCache(KVCache):
    """A `KVCache` that also stores the inputs of its states, so that `predict` can tell which blocks have changed.

    It takes its batch size from its first use, and serves one model.

    Attributes:
        inputs (`Tensor` of shape `[batch_size, n, 3]`, *optional*): The token, noise level and class of each state.
    """

    inputs: Tensor | None = None


@dataclass(frozen=True)
class LazyPrediction:
    """The result of `model.predict`. Calling it runs the network for the requested positions only.

    Attributes:
        model (`DiffusionLM`): The model.
        input_ids (`Tensor` of shape `[batch_size, length]`): The noisy tokens.
        noise_levels (`Tensor` of shape `[batch_size, 1]` or `[batch_size, length]`): Their levels, on the CPU.
        attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): 0 at padding, on the CPU.
        class_labels (`Tensor` of shape `[batch_size]`, *optional*): The classes, on the CPU.
        cache (`TrackedKVCache`, *optional*): States from earlier predictions.
    """

    model: "DiffusionLM"
    input_ids: Tensor
    noise_levels: Tensor
    attention_mask: Tensor | None
    class_labels: Tensor | None
    cache: TrackedKVCache | None

    def __call__(self, positions: Tensor) -> Iterator[Tensor]:
        """Yield the logits `[n, vocab_size]` at the mask `positions` `[batch_size, length]`, in row-major chunks."""
        rows, columns = to_cpu(positions).nonzero(as_tuple=True)
        if len(rows):
            with use_cpu_default_device():
                run = self._run_without_cache if self.cache is None else self._run_with_cache
                hidden_states = run(rows, columns)
            for logits, _ in iter_logit_chunks(self.model, hidden_states):
                yield logits

    def _run_without_cache(self, rows: Tensor, columns: Tensor) -> Tensor:
        kept_rows, rows = rows.unique(return_inverse=True)
        block_size = self.model.config.block_size
        input_ids = self.input_ids[to_device(kept_rows, self.input_ids.device)]
        attention_mask = None if self.attention_mask is None else self.attention_mask[kept_rows]
        padding = RightPadding(attention_mask, input_ids, block_size)
        device = self.model.device
        padding_mask = None if padding.padding_mask is None else to_device(padding.padding_mask, device)
        noise_levels = self.noise_levels[kept_rows]
        output = self.model(
            padding.apply(input_ids),
            class_labels=None if self.class_labels is None else self.class_labels[kept_rows],
            noise_levels=noise_levels if noise_levels.shape[1] == 1 else padding.apply(noise_levels),
            attention_metadata=AttentionMetadata.for_batch(padding.length, padding_mask, block_size, device),
            logits_to_keep=torch.stack([rows, padding.map_positions(rows, columns)], 1),
            output_logits=False,
        )
        return output.last_hidden_state

    @torch.no_grad()
    def _run_with_cache(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Run the network from the first block that differs from the cached inputs."""
        assert self.cache is not None
        config = self.model.config
        input_ids = to_cpu(self.input_ids)
        padding = RightPadding(self.attention_mask, input_ids, config.block_size)
        columns = padding.map_positions(rows, columns)
        slots, pass_rows = rows.unique(return_inverse=True)
        lengths = torch.full_like(slots, padding.length)
        if padding.padding_mask is not None:
            lengths = padding.padding_mask[slots].sum(1)
        first = slots.scatter_reduce(0, pass_rows, columns, "amin", include_self=False)
        last = slots.scatter_reduce(0, pass_rows, columns, "amax", include_self=False)
        spans = BlockSpans(slots, first, last, lengths)
        policy = ExactCachePolicy(config, len(input_ids))
        offsets, _, ends = policy.get_block_bounds(spans)

        inputs = self._gather_inputs(padding, input_ids, spans, offsets, int(ends.max()))
        policy.offsets[slots] = offsets
        policy.cached_lengths[slots] = self._record_inputs(inputs, slots, ends) // config.block_size * config.block_size
        plan = policy.plan_block(spans)
        for prefill in plan.prefills:
            self._run_plan(prefill, inputs[torch.searchsorted(slots, prefill.slots)], None)
        final_plan = plan.first_step or plan.step
        pass_columns = columns - (offsets + final_plan.position_ids[:, 0])[pass_rows]
        return self._run_plan(final_plan, inputs, torch.stack([pass_rows, pass_columns], 1))

    def _gather_inputs(
        self, padding: RightPadding, input_ids: Tensor, spans: BlockSpans, offsets: Tensor, width: int
    ) -> Tensor:
        """Return the token, noise level and class `[b, width, 3]` at each position id."""
        config = self.model.config
        position_ids = torch.arange(width).expand(len(offsets), -1)
        positions = offsets[:, None] + position_ids
        index = spans.slots[:, None], positions.clamp(max=padding.length - 1)
        token_ids = padding.apply(input_ids)[index]
        if config.prefix_token_ids:
            is_prefix, prefix_ids = get_window_prefix(config.prefix_token_ids, offsets, position_ids)
            token_ids = torch.where(is_prefix, prefix_ids, token_ids)
        token_ids = token_ids.masked_fill(positions >= spans.lengths[:, None], _PADDING)
        noise_levels = padding.apply(self.noise_levels.expand_as(input_ids))[index] * config.time_conditioning
        class_labels = torch.full_like(spans.slots, config.num_classes or 0)
        if self.class_labels is not None:
            class_labels = self.class_labels[spans.slots]
        return torch.stack([token_ids, noise_levels, class_labels[:, None].expand_as(token_ids)], -1)

    def _record_inputs(self, inputs: Tensor, slots: Tensor, ends: Tensor) -> Tensor:
        """Store `inputs` up to `ends` in the cache, and return the number `[b]` of leading ones that are unchanged."""
        cache = self.cache
        assert cache is not None
        batch_size = len(self.input_ids)
        if cache.length:
            raise ValueError("This cache was passed as past_key_values. Use a separate one for predict.")
        if cache.inputs is None:
            cache.batch_size = cache.batch_size or batch_size
            cache.inputs = inputs.new_empty(batch_size, 0, 3)
        if cache.batch_size != batch_size:
            raise ValueError(f"This cache holds {cache.batch_size} sequences, got {batch_size}: use one per batch.")
        width = inputs.shape[1]
        cache.inputs = F.pad(cache.inputs, (0, 0, 0, max(width - cache.inputs.shape[1], 0)), value=_UNWRITTEN)
        unchanged_counts = (cache.inputs[slots, :width] == inputs).all(-1).cumprod(1).sum(1)
        cache.inputs[slots] = _UNWRITTEN
        cache.inputs[slots, :width] = inputs.masked_fill((torch.arange(width) >= ends[:, None])[..., None], _UNWRITTEN)
        return unchanged_counts

    def _run_plan(self, plan: ForwardPlan, inputs: Tensor, positions: Tensor | None) -> Tensor:
        token_ids, noise_levels, class_labels = inputs.take_along_dim(plan.position_ids[..., None], 1).unbind(-1)
        labels = None if self.class_labels is None else class_labels[:, 0].long()
        return run_network(self.model, plan, self.cache, token_ids.long().clamp(min=0), noise_levels, labels, positions)
