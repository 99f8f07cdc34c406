"""`DenoisingStep`: the function `step(state) -> state` that every kind of generation repeats."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..devices import to_device
from ..diffusion.categorical import INVALID_TOKEN_ID
from ..diffusion.process import Process
from ..diffusion.rng import bits_to_uniform, sample_uniforms, splitmix64
from ..validation import validate_ids, validate_shape
from .filters import LogitsFilter
from .sampler_context import Constraint, Denoiser, EosCoupling, PositionSelector, Step
from .samplers import Sampler, SamplerOutput
from .state import GenerationState

# Above this many tokens, a synchronization costs less than drawing the step's random numbers on the CPU.
MAX_CPU_SELECTION_TOKENS = 2**17
# On an accelerator, the loop reads the tokens at least this often, to finish the sequences that have ended.
MAX_STEPS_PER_CHECK = 16
_EOS_RNG_COUNTER = -2  # the tokens of a step use non-negative counters


@dataclass(frozen=True)
class DenoisingStep:
    """Advances each sequence of a `GenerationState` by one reverse step.

    Args:
        process (`Process`): The noising process, on the device of the state's `sample`.
        sampler (`Sampler`): Maps z_t to z_s.
        denoiser (`Denoiser`): Computes logits.
        logits_filter (`LogitsFilter`): Temperature and filtering.
        constraint (`Constraint`, *optional*): Forbids tokens.
        denoiser_logits (`bool`): Whether the model's `logits_kind` is "denoiser".
        skip_empty (`bool`): Whether to skip steps that change nothing, which is exact without time conditioning.
        selector (`PositionSelector`): With a `capacity`, every shape in the step is static. A sequence whose positions
            do not fit is left unchanged, counters included, so it repeats the same step later.
        first_token_autoregressive (`bool`): See `Step`.
        coupled_eos_id (`int`, *optional*): The token of each step's `EosCoupling`.
    """

    process: Process
    sampler: Sampler
    denoiser: Denoiser
    logits_filter: LogitsFilter
    constraint: Constraint | None
    denoiser_logits: bool
    skip_empty: bool
    selector: PositionSelector = PositionSelector()  # noqa: RUF009  (immutable)
    first_token_autoregressive: bool = False
    coupled_eos_id: int | None = None

    def __call__(self, state: GenerationState) -> GenerationState:
        """Return the state after one step. `state` is not modified."""
        context, remaining_steps = self.build_context(state)
        is_advancing = state.remaining_steps > 0
        if self.selector.capacity is not None:
            is_advancing &= self.sampler.select_positions(context).sum(1).cumsum(0) <= self.selector.capacity
        update_mask = state.editable_mask & is_advancing[:, None]

        output = convert_sampler_output(self.sampler(context), context)
        sample = torch.where(to_device(update_mask, state.sample.device), output.sample, state.sample)
        invalid_mask = state.invalid_mask | (sample == INVALID_TOKEN_ID).any(1)
        sample = sample.clamp_(min=0)
        noisy_mask = self.process.get_noisy_mask(sample) if output.noisy_mask is None else output.noisy_mask
        if output.noise_level is not None:
            # The tolerance keeps a level that equals a table entry up to rounding on that entry.
            remaining_steps = remaining_steps.minimum(state.get_remaining_steps(output.noise_level * (1 - 1e-12)))
        return replace(
            state,
            sample=sample,
            noisy_mask=torch.where(update_mask, to_device(noisy_mask, update_mask.device), state.noisy_mask),
            remaining_steps=torch.where(is_advancing, remaining_steps, state.remaining_steps),
            rng_counter=state.rng_counter + is_advancing,
            invalid_mask=invalid_mask,
        )

    def build_context(self, state: GenerationState) -> tuple[Step, Tensor]:
        """Return the sampler's inputs, and the remaining steps `[batch_size]` at the level that it steps to."""
        device = state.sample.device
        if self.sampler.selects_positions_from_rng and state.sample.numel() <= MAX_CPU_SELECTION_TOKENS:
            device = state.editable_mask.device
        remaining_steps = (state.remaining_steps - 1).clamp(min=0)
        editable_mask = state.editable_mask & (state.remaining_steps > 0)[:, None]
        eos_coupling = None
        if self.coupled_eos_id is not None:
            bits = splitmix64(splitmix64(state.rng_keys, state.rng_counter), _EOS_RNG_COUNTER)
            eos_coupling = EosCoupling(self.coupled_eos_id, to_device(bits_to_uniform(bits), device))
        context = Step(
            process=self.process,
            sample=state.sample,
            editable=to_device(editable_mask, device),
            noisy=to_device(editable_mask & state.noisy_mask, device),
            level=to_device(state.get_noise_level(state.remaining_steps), device),
            previous=to_device(state.get_noise_level(remaining_steps), device),
            noise=sample_uniforms(state.rng_keys, state.rng_counter, to_device(state.editable_mask, device), 3),
            denoiser=self.denoiser,
            selector=self.selector,
            constraint=self.constraint,
            logits_filter=self.logits_filter,
            denoiser_logits=self.denoiser_logits,
            first_token_autoregressive=self.first_token_autoregressive,
            eos_coupling=eos_coupling,
        )
        change_level = self.sampler.get_next_change_level(context) if self.skip_empty else None
        if change_level is not None:
            remaining_steps = remaining_steps.minimum(state.get_remaining_steps(change_level) - 1).clamp(min=0)
            context = replace(context, previous=to_device(state.get_noise_level(remaining_steps), device))
        return context, remaining_steps


def convert_sampler_output(output: object, step: Step) -> SamplerOutput:
    """Return a sampler's result as a `SamplerOutput`. A plain tensor is validated."""
    if isinstance(output, SamplerOutput):
        return output
    if not isinstance(output, Tensor):
        raise ValueError(f"A sampler must return a tensor or a SamplerOutput, got {type(output).__name__}.")
    validate_shape("The sampler's result", output, step.sample)
    validate_ids("The sampler's result", output.masked_fill(output == INVALID_TOKEN_ID, 0), step.process.vocab_size)
    return SamplerOutput(output)
