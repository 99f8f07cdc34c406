"""`SequenceBuffer`: the sequences of one call on the CPU, and their division into blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..diffusion.rng import PerSequenceRNG
from ..models.configuration import DiffusionLMConfig
from ..validation import validate_integer
from .inputs import GenerationInputs, get_trailing_mask
from .samplers import MAX_DEFAULT_STEPS
from .state import GenerationState, compute_level_table

MAX_LEVEL_TABLE_ENTRIES = 2**26


@dataclass(frozen=True)
class BlockWindow:
    """Which part of which sequence each slot, or row of a `GenerationState`, covers.

    Attributes:
        sequence_indices (`Tensor` of shape `[num_slots]`): Indices into the `SequenceBuffer`.
        block_index (`Tensor` of shape `[num_slots]`): The current block.
        is_active (`Tensor` of shape `[num_slots]`): `False` for a free slot, whose other entries are arbitrary.
        positions (`Tensor` of shape `[num_slots, width]`): The position of each column in its sequence.
        block_mask (`Tensor` of shape `[num_slots, width]`): The editable positions of the current block.
    """

    sequence_indices: Tensor
    block_index: Tensor
    is_active: Tensor
    positions: Tensor
    block_mask: Tensor

    def gather(self, values: Tensor) -> Tensor:
        """Return the window `[num_slots, width]` of `values` `[num_sequences, length]`."""
        return values[self.sequence_indices[:, None], self.positions]


class SequenceBuffer:
    """Holds right-padded sequences while they are generated. A step reads and writes only its window of them.

    Editable positions are divided into blocks, which are generated left to right, each from time 1 to time 0. A block
    ends at each multiple of the model's `block_size`, and after `block_length` editable tokens.

    Args:
        config (`DiffusionLMConfig`): The model's config.
        inputs (`GenerationInputs`): Right-padded inputs, whose width is a multiple of `block_size`.
        rng (`PerSequenceRNG`): One stream for each sequence.
        block_length (`int`, *optional*): The maximum number of editable tokens in a block.
        total_steps (`int`, *optional*): The number of steps that a sequence's blocks share.
        default_steps (`int`): The number of steps in each block if `total_steps` is `None`.
        strength (`float`, *optional*): The fraction of each block's steps that an edit runs.
        aligns_to_prompt (`bool`): `False` also ends a block at each multiple of `block_length`. With `True` and a
            causal context, multiples of `block_size` are counted from the first editable position.
    """

    def __init__(
        self,
        config: DiffusionLMConfig,
        inputs: GenerationInputs,
        rng: PerSequenceRNG,
        block_length: int | None,
        total_steps: int | None,
        default_steps: int,
        strength: float | None,
        aligns_to_prompt: bool = True,
    ) -> None:
        self.config = config
        self.process = config.get_process()
        self.inputs = inputs
        self.rng = rng
        self.input_ids = inputs.input_ids.clone()
        self.lengths = inputs.attention_mask.sum(1)
        self.prompt_mask = inputs.get_prompt_mask(config)
        # Only the editable positions that no prompt follows can end a sequence. An edit is cut only at a record's end.
        self.tail_mask = inputs.editable_mask & get_trailing_mask(self.prompt_mask)
        self.tail_mask &= config.records or not inputs.is_edit
        self._divide_into_blocks(block_length, aligns_to_prompt)
        self._distribute_steps(block_length, total_steps, default_steps, strength)

    def _divide_into_blocks(self, block_length: int | None, aligns_to_prompt: bool) -> None:
        editable_mask = self.inputs.editable_mask
        width = editable_mask.shape[1]
        positions = torch.arange(width)
        ranks = editable_mask.cumsum(1) - editable_mask.long()
        self._origins = torch.zeros_like(self.lengths)
        if aligns_to_prompt and self.config.has_causal_context:
            self._origins = editable_mask.long().argmax(1)
        is_boundary = (positions - self._origins[:, None]) % (self.config.block_size or width) == 0
        if not aligns_to_prompt and block_length is not None:
            is_boundary |= positions % block_length == 0
        ranks_since_boundary = ranks - (ranks * is_boundary).cummax(1).values
        is_first = editable_mask & (ranks_since_boundary % (block_length or width) == 0)
        self.block_ids = torch.where(editable_mask, is_first.cumsum(1) - 1, -1)
        self.block_counts = is_first.sum(1).clamp(min=1)
        rows, columns = is_first.nonzero(as_tuple=True)
        self._block_starts = rows.new_zeros(len(editable_mask), int(self.block_counts.max()))
        self._block_starts[rows, self.block_ids[rows, columns]] = columns

    def _distribute_steps(
        self, block_length: int | None, total_steps: int | None, default_steps: int, strength: float | None
    ) -> None:
        max_block_count = self._block_starts.shape[1]
        if total_steps is not None and total_steps < max_block_count:
            cause = f"block_length={block_length}" if block_length else f"block_size={self.config.block_size}"
            raise ValueError(
                f"num_inference_steps is the total for all blocks, and {total_steps} is too few: "
                f"{cause} makes {max_block_count} blocks."
            )
        totals = self.block_counts * default_steps if total_steps is None else total_steps
        self._steps_per_block = totals // self.block_counts
        # The first blocks take the remainder, except in an edit, whose blocks must all start at the same time.
        self._num_longer_blocks = totals % self.block_counts * (strength is None)
        step_counts = torch.cat([self._steps_per_block, self._steps_per_block + (self._num_longer_blocks > 0)])
        for step_count in set(step_counts.tolist()):
            self.process.validate_num_steps(step_count)

        self._strength = 1.0 if strength is None else strength
        start_steps = self._get_start_steps(self._steps_per_block)
        if self._strength and not start_steps.all():
            raise ValueError(
                f"strength={strength} is less than one of {int(self._steps_per_block.min())} steps: "
                "increase it, or num_inference_steps."
            )
        self.start_timesteps = start_steps.double() / self._steps_per_block
        self.start_levels = self.config.apply_schedule(self.start_timesteps)

    def _get_start_steps(self, num_steps: Tensor) -> Tensor:
        # Rounded down as in diffusers. The tolerance keeps 0.3 * 10 at 3.
        return (num_steps.double() * self._strength + 1e-9).long()

    def add_initial_noise(self, violation_mask: Tensor | None) -> None:
        """Replace editable tokens by pure noise, or in an edit noise them to the start time.

        Args:
            violation_mask (`Tensor`, *optional*): Tokens of an edit that a constraint forbids. They become pure noise.
        """
        prior_mask = self.inputs.editable_mask
        if self.inputs.is_edit:
            uniforms = self.rng.sample_per_token(prior_mask, 2)[prior_mask]
            levels = self.start_levels[:, None].expand_as(prior_mask)[prior_mask]
            self.input_ids[prior_mask] = self.process.sample_forward(self.input_ids[prior_mask], levels, uniforms)
            if violation_mask is None or not self._strength:
                violation_mask = torch.zeros_like(prior_mask)
            prior_mask = violation_mask
        prior_ids = self.process.sample_prior(self.rng.sample_per_token(prior_mask, 1)[..., 0])
        self.input_ids = torch.where(prior_mask, prior_ids, self.input_ids)

    def get_window(self, sequence_indices: Tensor, block_index: Tensor, is_active: Tensor) -> BlockWindow:
        """Return the window of each slot: its whole sequence, or the model's block that contains `block_index`."""
        width = self.config.block_size or self.input_ids.shape[1]
        starts = self._block_starts[sequence_indices, block_index]
        starts = starts - (starts - self._origins[sequence_indices]) % width
        positions = starts[:, None] + torch.arange(width)
        block_mask = self.block_ids[sequence_indices[:, None], positions] == block_index[:, None]
        return BlockWindow(sequence_indices, block_index, is_active, positions, block_mask)

    def create_state(self, window: BlockWindow, static_shapes: bool) -> GenerationState:
        """Return the state in which every active slot of `window` starts its block."""
        sequence_indices = window.sequence_indices
        sample = window.gather(self.input_ids)
        # An edit under absorbing noise keeps the tokens that it did not mask.
        editable_mask = window.block_mask & self.process.get_noisy_mask(sample)
        is_longer = window.block_index < self._num_longer_blocks[sequence_indices]
        num_steps = self._steps_per_block[sequence_indices] + is_longer
        # Each block has its own range of counters, so its random numbers do not depend on earlier blocks' step counts.
        rng_counter = torch.where(window.block_index == 0, self.rng.counter, window.block_index << 32) + 1
        return GenerationState(
            sample=sample,
            editable_mask=editable_mask,
            noisy_mask=editable_mask.clone(),
            block_index=window.block_index,
            num_steps=num_steps,
            remaining_steps=self._get_start_steps(num_steps) * window.is_active,
            noise_levels=self._compute_noise_levels(num_steps, static_shapes),
            rng_keys=self.rng.keys[sequence_indices],
            rng_counter=rng_counter,
            invalid_mask=torch.zeros_like(window.is_active),
        )

    def _compute_noise_levels(self, num_steps: Tensor, static_shapes: bool) -> Tensor:
        min_steps, max_steps = torch.stack(num_steps.aminmax()).tolist()
        if static_shapes:
            max_steps = max(MAX_DEFAULT_STEPS, 1 << (max_steps - 1).bit_length())
        elif min_steps == max_steps:
            return compute_level_table(self.config, num_steps[:1], max_steps + 1)
        entry_count = max_steps * len(num_steps)
        validate_integer("The steps per block times the batch size", entry_count, maximum=MAX_LEVEL_TABLE_ENTRIES)
        return compute_level_table(self.config, num_steps, max_steps + 1)

    def reorder(self, indices: Tensor) -> None:
        """Replace each sequence by a copy of the one at `indices`. It keeps its own random stream."""
        self.inputs = self.inputs.select(indices)
        vars(self).update({name: value[indices] for name, value in vars(self).items() if isinstance(value, Tensor)})

    def write_window(self, window: BlockWindow, sample: Tensor) -> None:
        """Store the tokens `sample` `[num_slots, width]` of the active slots."""
        slots = window.is_active.nonzero()[:, 0]
        self.input_ids[window.sequence_indices[slots, None], window.positions[slots]] = sample[slots]
