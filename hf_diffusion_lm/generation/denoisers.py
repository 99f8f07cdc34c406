"""The `Denoiser` that calls the model, and the construction of its inputs for each block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from ..devices import CPU, to_device
from ..models.cache import KVCache
from ..models.head import iter_logit_chunks
from .cache_policy import BlockSpans, CachePolicy, ForwardPlan
from .sequences import BlockWindow, SequenceBuffer

if TYPE_CHECKING:
    from ..models.modeling import DiffusionLM

_NOT_COMPUTED = -1


@dataclass(frozen=True)
class NetworkSequences:
    """The sequences that the network reads: the `N` of the buffer, followed under guidance by their `N` contrasts.

    Attributes:
        source_positions (`Tensor` of shape `[N or 2N, length]`): The position in the buffer from which each token is
            copied, or -1 for a fixed token.
        target_positions (`Tensor` of shape `[N or 2N, buffer_length]`): The inverse map, or -1.
        fixed_ids (`Tensor` of shape `[N or 2N, length]`): The fixed tokens.
        fixed_noise_mask (`Tensor` of shape `[N or 2N, length]`): The fixed tokens that are pure noise.
        lengths (`Tensor` of shape `[N or 2N]`): The number of tokens.
        class_labels (`Tensor` of shape `[N or 2N]`, *optional*): The classes.
    """

    source_positions: Tensor
    target_positions: Tensor
    fixed_ids: Tensor
    fixed_noise_mask: Tensor
    lengths: Tensor
    class_labels: Tensor | None

    @classmethod
    def from_buffer(cls, buffer: SequenceBuffer, class_labels: Tensor | None) -> Self:
        """Return the buffer's own sequences, without contrasts."""
        positions = torch.arange(buffer.input_ids.shape[1]).expand_as(buffer.input_ids)
        no_noise = torch.zeros_like(buffer.tail_mask)
        return cls(positions, positions, buffer.inputs.input_ids, no_noise, buffer.lengths, class_labels)


@dataclass(frozen=True)
class PassInputs:
    """The inputs of one forward pass, except the tokens and the noise level of the current block.

    Attributes:
        plan (`ForwardPlan`): The `b` sequences and `n` columns of the pass.
        input_ids (`Tensor` of shape `[b, n]`): The tokens outside the current block.
        noise_levels (`Tensor` of shape `[b, n]`, *optional*): Their levels. `None` if there are no such tokens, or if
            the model has no time conditioning.
        class_labels (`Tensor` of shape `[b]`, *optional*): The classes.
        block_mask (`Tensor` of shape `[b, n]`): The columns of the current block.
        sample_indices (`Tensor` of shape `[b, n]`): Their flat indices in the state's `sample`.
        state_rows (`Tensor` of shape `[b]`): Each sequence's row in the state.
        output_rows (`Tensor` of shape `[1 or 2, num_slots]`): The inverse map, for sequences and for contrasts.
        output_columns (`Tensor` of shape `[1 or 2, num_slots, width]`): The pass's column for each of the state's.
    """

    plan: ForwardPlan
    input_ids: Tensor
    noise_levels: Tensor | None
    class_labels: Tensor | None
    block_mask: Tensor
    sample_indices: Tensor
    state_rows: Tensor
    output_rows: Tensor
    output_columns: Tensor

    def select(self, is_kept: Tensor, width: int) -> Self:
        """Return the inputs of the sequences in the CPU mask `is_kept` `[b]`, cut to `width` columns."""
        indices = is_kept.nonzero()[:, 0]
        device_indices = to_device(indices, self.input_ids.device)
        plan = self.plan.select(indices)
        return replace(
            self,
            plan=replace(plan, position_ids=plan.position_ids[:, :width], key_lengths=plan.key_lengths[:, :width]),
            input_ids=self.input_ids[device_indices, :width],
            noise_levels=None if self.noise_levels is None else self.noise_levels[device_indices, :width],
            class_labels=None if self.class_labels is None else self.class_labels[device_indices],
            block_mask=self.block_mask[device_indices, :width],
            sample_indices=self.sample_indices[device_indices, :width],
            state_rows=self.state_rows[indices],
            output_rows=(is_kept.cumsum(0) - 1)[self.output_rows],
        )


def run_network(
    model: "DiffusionLM",
    plan: ForwardPlan,
    cache: KVCache | None,
    input_ids: Tensor,
    noise_levels: Tensor | None,
    class_labels: Tensor | None,
    positions: Tensor | None,
) -> Tensor:
    """Run one planned forward pass, and return the hidden states `[m, hidden_size]` at `positions` `[m, 2]`.

    With `positions=None` the pass only writes the cache, and computes a single output.
    """
    if positions is None:
        positions = torch.tensor([[0, input_ids.shape[1] - 1]])
    output = model(
        input_ids,
        class_labels=class_labels,
        noise_levels=noise_levels,
        attention_metadata=plan.build_metadata(cache, model.config.block_size, model.device),
        past_key_values=cache,
        logits_to_keep=positions,
        output_logits=False,
    )
    return output.last_hidden_state


class ModelDenoiser:
    """A `Denoiser` that runs the passes of a `CachePolicy`. Under guidance its logits have shape `[2, n, vocab_size]`.

    Args:
        model (`DiffusionLM`): The model.
        buffer (`SequenceBuffer`): The sequences being generated.
        sequences (`NetworkSequences`): What the network reads for them.
        policy (`CachePolicy`): Plans the passes.
        device (`torch.device`): The device of the state's `sample`.
        shifts_first_column (`bool`): Whether a block's first token is predicted by the output of the token before it.

    Attributes:
        num_forward_passes (`int`): The passes so far. The caller counts those inside a static-shape step.
    """

    def __init__(
        self,
        model: "DiffusionLM",
        buffer: SequenceBuffer,
        sequences: NetworkSequences,
        policy: CachePolicy,
        device: torch.device,
        shifts_first_column: bool = False,
    ) -> None:
        self.model = model
        self.shifts_first_column = shifts_first_column and not model.config.shift_logits
        self.buffer = buffer
        self.sequences = sequences
        self.policy = policy
        self.device = device
        self.is_static = policy.static_width is not None
        self.num_branches = len(sequences.lengths) // len(buffer.lengths)
        self.num_forward_passes = 0
        self._step_inputs: PassInputs
        self._first_step_inputs: PassInputs | None = None

    def invalidate(self, slots: Tensor) -> None:
        """Discard the cached states of the state's rows `slots`, which now hold other sequences."""
        num_slots = self.policy.num_slots // self.num_branches
        self.policy.invalidate((slots + num_slots * torch.arange(self.num_branches)[:, None]).flatten())

    def start_block(self, window: BlockWindow) -> None:
        """Plan the passes for `window`, and run its prefills."""
        if self._first_step_inputs is not None:
            # The sampler read no logits in the previous block, so the planned states were never written.
            self.policy.invalidate(slice(None))
        branch_offsets = len(self.buffer.lengths) * torch.arange(self.num_branches)[:, None]
        sequence_rows = (window.sequence_indices + branch_offsets).flatten()
        positions = window.positions.repeat(self.num_branches, 1)
        targets = self.sequences.target_positions[sequence_rows[:, None], positions]
        block_mask = window.block_mask.repeat(self.num_branches, 1)
        last = targets.masked_fill(~block_mask, 0).amax(1)
        first = torch.where(block_mask, targets, last[:, None]).amin(1)
        lengths = self.sequences.lengths[sequence_rows].clamp(min=1)
        # Static shapes keep the free slots, whose results are discarded.
        slots = (window.is_active | self.is_static).repeat(self.num_branches).nonzero()[:, 0]
        plan = self.policy.plan_block(BlockSpans(slots, first[slots], last[slots], lengths[slots]))

        for prefill in plan.prefills:
            inputs = self._build_inputs(prefill, window, sequence_rows, targets)
            run_network(
                self.model, prefill, self.policy.cache, inputs.input_ids, inputs.noise_levels, inputs.class_labels, None
            )
            self.num_forward_passes += 1
        self._step_inputs = self._build_inputs(plan.step, window, sequence_rows, targets)
        self._first_step_inputs = None
        if plan.first_step is not None:
            self._first_step_inputs = self._build_inputs(plan.first_step, window, sequence_rows, targets)

    def _build_inputs(
        self, plan: ForwardPlan, window: BlockWindow, sequence_rows: Tensor, targets: Tensor
    ) -> PassInputs:
        config = self.model.config
        num_slots, width = window.positions.shape
        state_rows = plan.slots % num_slots
        rows = sequence_rows[plan.slots, None]
        buffer_rows = window.sequence_indices[state_rows, None]
        positions = (plan.offsets[:, None] + plan.position_ids).clamp(max=self.sequences.fixed_ids.shape[1] - 1)
        sources = self.sequences.source_positions[rows, positions]
        is_copied = sources >= 0
        input_ids = self.buffer.input_ids[buffer_rows, sources].where(
            is_copied, self.sequences.fixed_ids[rows, positions]
        )
        block_ids = self.buffer.block_ids[buffer_rows, sources].where(is_copied, -1)
        block_mask = block_ids == window.block_index[state_rows, None]
        if config.prefix_token_ids and plan.offsets.any():
            is_prefix, prefix_ids = get_window_prefix(config.prefix_token_ids, plan.offsets, plan.position_ids)
            input_ids = torch.where(is_prefix, prefix_ids, input_ids)
            block_mask &= ~is_prefix
        noise_levels = None
        if config.time_conditioning and (self.is_static or not block_mask.all()):
            is_later = block_ids > window.block_index[state_rows, None]
            fixed_levels = self.sequences.fixed_noise_mask[rows, positions].double()
            noise_levels = to_device(self.buffer.start_levels[buffer_rows].where(is_later, fixed_levels), self.device)
        sample_columns = (sources - window.positions[state_rows, :1]).clamp(0, width - 1)

        # Slots outside the plan and padding positions get an arbitrary output, which the step discards.
        output_rows = torch.zeros_like(sequence_rows).index_copy_(0, plan.slots, torch.arange(len(plan.slots)))
        output_columns = torch.full_like(targets, plan.num_skipped_queries)
        columns = targets[plan.slots] - plan.offsets[:, None] - plan.position_ids[:, :1]
        column_counts = (plan.position_ids < plan.key_lengths).sum(1, keepdim=True)
        is_computed = (targets[plan.slots] >= 0) & (columns >= plan.num_skipped_queries) & (columns < column_counts)
        is_token = window.positions[state_rows] < self.buffer.lengths[buffer_rows]
        fallback = torch.where(is_token & (not self.is_static), _NOT_COMPUTED, plan.num_skipped_queries)
        output_columns[plan.slots] = columns.where(is_computed, fallback)
        if self.shifts_first_column:
            output_columns[:, 0] -= (output_columns[:, 0] > 0).long()

        index_device = self.device if self.is_static else CPU
        class_labels = self.sequences.class_labels
        return PassInputs(
            plan=plan.to(index_device),
            input_ids=to_device(input_ids, self.device),
            noise_levels=noise_levels,
            class_labels=None if class_labels is None else to_device(class_labels[rows[:, 0]], self.device),
            block_mask=to_device(block_mask, self.device),
            sample_indices=to_device(state_rows[:, None] * width + sample_columns, self.device),
            state_rows=to_device(state_rows, index_device),
            output_rows=to_device(output_rows.view(self.num_branches, num_slots), index_device),
            output_columns=to_device(output_columns.view(self.num_branches, num_slots, width), index_device),
        )

    def __call__(self, sample: Tensor, noise_level: Tensor, rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
        inputs = self._first_step_inputs or self._step_inputs
        if not self.is_static:
            rows = rows.cpu()
            columns = columns.cpu()
            # A first step runs every sequence, so that the cached states do not depend on the selected positions.
            if self._first_step_inputs is None:
                if not len(rows):
                    return
                inputs = self._drop_unselected(inputs, rows)
            self.num_forward_passes += 1
        self._first_step_inputs = None

        output_columns = inputs.output_columns[:, rows, columns]
        if not self.is_static and (output_columns == _NOT_COMPUTED).any():
            raise ValueError(
                "The sampler reads logits outside the current block, which neither a cache_policy nor classifier-free "
                "guidance computes. Pass a subset of step.editable to step.read."
            )
        positions = torch.stack([inputs.output_rows[:, rows], output_columns], -1).flatten(0, 1)
        input_ids = torch.where(inputs.block_mask, sample.flatten()[inputs.sample_indices], inputs.input_ids)
        noise_levels = None
        if self.model.config.time_conditioning:
            noise_levels = to_device(noise_level[to_device(inputs.state_rows, noise_level.device), None], self.device)
            if inputs.noise_levels is not None:
                noise_levels = torch.where(inputs.block_mask, noise_levels, inputs.noise_levels)
        hidden_states = run_network(
            self.model,
            inputs.plan,
            self.policy.cache,
            input_ids,
            noise_levels,
            inputs.class_labels,
            positions if len(rows) else None,
        )
        if len(rows):
            hidden_states = hidden_states.unflatten(0, (2, -1)) if self.num_branches == 2 else hidden_states
            for logits, _ in iter_logit_chunks(self.model, hidden_states):
                yield logits

    def _drop_unselected(self, inputs: PassInputs, rows: Tensor) -> PassInputs:
        """Remove the sequences that have no selected position from the pass."""
        if len(inputs.state_rows) == self.num_branches:
            return inputs
        is_kept = torch.zeros_like(inputs.output_rows[0], dtype=torch.bool).index_fill_(0, rows, True)[
            inputs.state_rows
        ]
        if is_kept.all() or not is_kept.any():
            return inputs
        width = inputs.input_ids.shape[1]
        if self.policy.cache is None and self.model.config.block_size is None:
            width = int(inputs.plan.key_lengths[is_kept, 0].max())
        return inputs.select(is_kept, width)


def get_window_prefix(prefix_token_ids: list[int], offsets: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return where a window past the context starts with the prefix tokens, as in training, and those tokens."""
    is_prefix = (offsets > 0)[:, None] & (position_ids < len(prefix_token_ids))
    return is_prefix, torch.tensor(prefix_token_ids)[position_ids.clamp(max=len(prefix_token_ids) - 1)]
