"""`GenerationLoop`: the one loop behind `generate` and `generate_batch`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..devices import CPU, get_float64_device, to_device
from .arguments import GenerationArguments, PromptBatch
from .automata.constraint import AutomatonConstraint
from .cache_policy import round_up_to_bucket
from .clean_prediction import PredictingSampler
from .constraints import TokenConstraints
from .denoisers import ModelDenoiser, NetworkSequences
from .guidance import (
    ClassifierFreeGuidance,
    ClassifierGuidance,
    GuidedStepSampler,
    add_contrasts,
    resolve_classifier_method,
)
from .inputs import get_trailing_mask
from .outputs import GenerationStep
from .sampler_context import Denoiser
from .samplers import ConfidenceSampler
from .sequences import BlockWindow, SequenceBuffer
from .state import GenerationState
from .static_shapes import StaticStepRunner, get_static_width, supports_static_shapes
from .step import MAX_STEPS_PER_CHECK, DenoisingStep
from .stopping_criteria import StopChecker

if TYPE_CHECKING:
    from ..models.modeling import DiffusionLM


class GenerationLoop:
    """Generates the sequences of a `PromptBatch`, `num_slots` at a time.

    The loop alternates between steps and checks. A check reads the tokens from the device, finishes sequences, starts
    blocks and fills free slots. A sequence's end may be noticed late, since the steps in between change only tokens
    that are dropped. The constructor validates its arguments and runs no forward pass.

    Args:
        model (`DiffusionLM`): The model.
        arguments (`GenerationArguments`): The arguments that all sequences share.
        prompts (`PromptBatch`): The sequences, in the order in which they take slots.
        num_slots (`int`): The maximum number of sequences in a step.
    """

    def __init__(
        self, model: "DiffusionLM", arguments: GenerationArguments, prompts: PromptBatch, num_slots: int
    ) -> None:
        generation_config = arguments.generation_config
        self.model = model
        self.arguments = arguments
        self.prompts = prompts
        self.num_slots = min(num_slots, len(prompts.inputs))
        self.num_steps = 0
        self.device = get_float64_device(model.device)
        self.guidance_scale = 1.0 if generation_config.guidance_scale is None else generation_config.guidance_scale
        self.uses_contrasts = arguments.classifier is None and self.guidance_scale != 1 and prompts.has_condition(model)
        is_guided = (self.uses_contrasts or arguments.classifier is not None) and self.guidance_scale != 0
        guides_step = is_guided and generation_config.guidance_rule == "step"
        self.sampler = GuidedStepSampler() if guides_step else arguments.sampler
        self.logits_filter = generation_config.build_filter()
        self.first_token_autoregressive = bool(
            generation_config.first_token_autoregressive
            and model.config.block_size is not None
            and isinstance(self.sampler, ConfidenceSampler)
        )
        self.is_static = supports_static_shapes(model, arguments, self.sampler)

        self.buffer = self._build_buffer()
        self._validate_labels()
        self.constraints = None
        has_constraints = generation_config.suppress_tokens is not None or generation_config.min_new_tokens
        has_constraints = has_constraints or arguments.automaton is not None
        if has_constraints or arguments.logits_processors or any(item is not None for item in prompts.allowed_tokens):
            self.constraints = TokenConstraints(
                self.buffer, generation_config, prompts.allowed_tokens, arguments.logits_processors, self.device
            )
        violation_mask = None
        if self.constraints is not None and arguments.strength:
            violation_mask = self.constraints.get_violation_mask()
        self.buffer.add_initial_noise(violation_mask)
        self.automaton = None
        if arguments.automaton is not None and self.constraints is not None:
            self.automaton = AutomatonConstraint(
                arguments.automaton, self.buffer, generation_config, self.constraints, prompts.token_contexts
            )
            self.automaton.validate()
        tokenizer = (
            model.tokenizer if arguments.tokenizer is None and any(prompts.stop_strings) else arguments.tokenizer
        )
        self.stop_checker = StopChecker(
            self.buffer, generation_config.end_markers, prompts.stop_strings, arguments.stopping_criteria, tokenizer
        )

    def _build_buffer(self) -> SequenceBuffer:
        config = self.model.config
        generation_config = self.arguments.generation_config
        block_length = generation_config.block_length if self.arguments.strength is None else None
        tokens_per_block = min(filter(None, (block_length, config.block_size, config.sequence_length)))
        default_steps = config.num_train_timesteps or self.sampler.get_default_num_steps(
            config.get_process(), config.time_conditioning, tokens_per_block
        )
        width = max(int(self.prompts.inputs.attention_mask.sum(1).max()), 1)
        if config.block_size is not None:
            # With a causal context, the last block may start at any position.
            width += -width % config.block_size + config.block_size * config.causal_context
        elif self.is_static:
            width = get_static_width(config, width)
        return SequenceBuffer(
            config,
            self.prompts.inputs.to_right_padded(width),
            self.prompts.rng,
            block_length,
            generation_config.num_inference_steps,
            default_steps,
            self.arguments.strength,
            aligns_to_prompt=generation_config.block_alignment != "sequence_start",
        )

    def _validate_labels(self) -> None:
        classifier = self.arguments.classifier
        if classifier is not None:
            classifier.validate_compatibility(self.model, self.prompts.class_labels, int(self.buffer.lengths.max()))
            method = self.arguments.generation_config.classifier_method
            self.classifier_method = resolve_classifier_method(method, self.model.config.vocab_size)
        elif self.prompts.class_labels is not None:
            self.model.validate_inputs(self.buffer.input_ids[:, :1], None, self.prompts.class_labels)

    def run(self, checks_every_step: bool = False) -> Iterator[Tensor]:
        """Generate all sequences.

        Args:
            checks_every_step (`bool`): Whether to check after every step, which on an accelerator synchronizes.

        Yields:
            After each check, the indices of the sequences that it finished.
        """
        checks_every_step |= bool(self.arguments.stopping_criteria)
        row_count = round_up_to_bucket(self.num_slots) if self.is_static else self.num_slots
        self.denoiser = self._build_denoiser(row_count)
        static_runner = StaticStepRunner(self.model, self.denoiser) if self.is_static else None
        self._next_sequence = 0
        zeros = torch.zeros(row_count, dtype=torch.long)
        self.window = self.buffer.get_window(zeros, zeros, zeros.bool())
        state = None
        step = None
        while True:
            state, finished_indices, has_new_blocks = self._check(state)
            self.state = state
            yield finished_indices
            if not self.window.is_active.any():
                break
            if step is None or has_new_blocks:
                step = self._build_step()
            if static_runner is not None:
                state, step_count = static_runner.run(step, state, 1 if checks_every_step else MAX_STEPS_PER_CHECK)
            else:
                max_steps = 1 if checks_every_step or self.device == CPU else MAX_STEPS_PER_CHECK
                state, step_count = self._run_steps(step, state, max_steps)
            self.num_steps += step_count
        if static_runner is not None:
            static_runner.release_cache()
        self.denoiser.policy.cache = None  # the loop may outlive its run

    def _run_steps(self, step: DenoisingStep, state: GenerationState, max_steps: int) -> tuple[GenerationState, int]:
        if self.device != CPU:
            sample = to_device(state.sample, self.device)
            state = replace(state, sample=sample, invalid_mask=to_device(state.invalid_mask, self.device))
        for step_count in range(1, max_steps):
            state = step(state)
            if not state.get_pending_mask(self.sampler.revises).any():
                return state, step_count
        return step(state), max_steps

    def _check(self, state: GenerationState | None) -> tuple[GenerationState, Tensor, bool]:
        """Return the updated state on the CPU, the sequences that finished, and whether any slot started a block."""
        has_new_blocks = state is None
        if state is None:
            state = self._start_blocks(None, torch.zeros_like(self.window.is_active))
        else:
            state = state if self.device == CPU else state.to(CPU)
            state.validate()
            self.buffer.write_window(self.window, state.sample)
        finished_indices = [self.window.sequence_indices[:0]]
        while True:
            window = self.window
            pending_mask = state.get_pending_mask(self.sampler.revises)
            is_busy = pending_mask.any(1)
            is_last_block = window.block_index + 1 == self.buffer.block_counts[window.sequence_indices]
            is_finished = self.stop_checker.update(window, state.sample, pending_mask)
            is_finished |= window.is_active & is_last_block & ~is_busy
            if is_finished.any():
                finished_indices.append(window.sequence_indices[is_finished])
                self.window = replace(window, is_active=window.is_active & ~is_finished)
                state = replace(state, remaining_steps=state.remaining_steps * ~is_finished)
            is_waiting = self.window.is_active & ~is_busy
            can_admit = (
                self._next_sequence < len(self.prompts.inputs) and not self.window.is_active[: self.num_slots].all()
            )
            # With a KV cache, slots start their blocks together, so that one pass writes the states of all of them.
            must_wait = self.denoiser.policy.cache is not None and bool((self.window.is_active & is_busy).any())
            if must_wait or not (can_admit or is_waiting.any()):
                return state, torch.cat(finished_indices), has_new_blocks
            state = self._start_blocks(state, is_waiting)
            has_new_blocks = True

    def _start_blocks(self, state: GenerationState | None, is_advancing: Tensor) -> GenerationState:
        """Move the slots `is_advancing` to their next block, and give free slots the next waiting sequences."""
        window = self.window
        waiting_count = len(self.prompts.inputs) - self._next_sequence
        free_slots = (~window.is_active[: self.num_slots]).nonzero()[:waiting_count, 0]
        new_indices = self._next_sequence + torch.arange(len(free_slots))
        self._next_sequence += len(free_slots)
        self.denoiser.invalidate(free_slots)
        self.window = self.buffer.get_window(
            window.sequence_indices.index_copy(0, free_slots, new_indices),
            (window.block_index + is_advancing).index_fill_(0, free_slots, 0),
            window.is_active.index_fill(0, free_slots, True),
        )
        new_state = self.buffer.create_state(self.window, self.is_static)
        is_continuing = window.is_active & ~is_advancing
        if state is None or not is_continuing.any():
            return new_state
        return replace(
            new_state,
            editable_mask=torch.where(is_continuing[:, None], state.editable_mask, new_state.editable_mask),
            noisy_mask=torch.where(is_continuing[:, None], state.noisy_mask, new_state.noisy_mask),
            remaining_steps=torch.where(is_continuing, state.remaining_steps, new_state.remaining_steps),
            rng_counter=torch.where(is_continuing, state.rng_counter, new_state.rng_counter),
        )

    def _build_denoiser(self, row_count: int) -> ModelDenoiser:
        prompts = self.prompts
        if self.uses_contrasts:
            sequences = add_contrasts(self.buffer, prompts.class_labels, prompts.negative_inputs)
        else:
            # With a classifier, the labels are the classifier's and the model is unconditional.
            class_labels = prompts.class_labels if self.arguments.classifier is None else None
            sequences = NetworkSequences.from_buffer(self.buffer, class_labels)
        static_width = get_static_width(self.model.config, int(sequences.lengths.max())) if self.is_static else None
        policy = self.arguments.policy_class(self.model.config, row_count * (1 + self.uses_contrasts), static_width)
        shifts_first_column = self.first_token_autoregressive and self.model.config.causal_context
        return ModelDenoiser(self.model, self.buffer, sequences, policy, self.device, shifts_first_column)

    def _build_step(self) -> DenoisingStep:
        config = self.model.config
        window: BlockWindow = self.window
        self.denoiser.start_block(window)
        denoiser: Denoiser = self.denoiser
        classifier = self.arguments.classifier
        labels = self.prompts.class_labels
        if self.uses_contrasts:
            denoiser = ClassifierFreeGuidance(denoiser, self.guidance_scale)
        elif classifier is not None and labels is not None and self.guidance_scale != 0:
            denoiser = ClassifierGuidance(
                denoiser, self.guidance_scale, classifier, self.classifier_method, labels, self.buffer, window
            )
        sampler = self.sampler
        if self.automaton is not None:
            sampler = PredictingSampler(sampler, self.automaton.bind(window))
        # Only padding with EOS makes its probability the CDF of the length.
        is_eos_padded = config.records and config.record_padding_token_id is None
        couples_eos = is_eos_padded and self.arguments.generation_config.couple_eos is not False
        return DenoisingStep(
            process=config.get_process(self.device),
            sampler=sampler,
            denoiser=denoiser,
            logits_filter=self.logits_filter,
            constraint=None if self.constraints is None else self.constraints.bind(window),
            denoiser_logits=config.logits_kind == "denoiser",
            skip_empty=not config.time_conditioning,
            first_token_autoregressive=self.first_token_autoregressive,
            coupled_eos_id=config.eos_token_id if couples_eos else None,
        )

    def reorder_sequences(self, state: GenerationState, indices: Tensor) -> GenerationState:
        """Replace each sequence by a copy of the one at `indices`, which has the same prompt, and return the state.

        Slot i must hold sequence i. The KV cache is discarded, so the caller must build a new step.
        """
        self.prompts = replace(self.prompts.select(indices), rng=self.prompts.rng)
        for component in (self.buffer, self.stop_checker, self.constraints, self.automaton):
            if component is not None:
                component.reorder(indices)
        window = self.window
        self.window = self.buffer.get_window(
            window.sequence_indices, window.block_index[indices], window.is_active[indices]
        )
        num_forward_passes = self.num_forward_passes
        self.denoiser = self._build_denoiser(len(indices))
        self.denoiser.num_forward_passes = num_forward_passes
        tensors = {name: tensor[indices] for name, tensor in vars(state).items() if len(tensor) == len(indices)}
        return replace(state, **tensors | {"rng_keys": self.buffer.rng.keys})

    @property
    def num_forward_passes(self) -> int:
        """How often the network has run."""
        return self.denoiser.num_forward_passes

    def get_running_indices(self) -> Tensor:
        """Return the sequences that are in a slot."""
        return self.window.sequence_indices[self.window.is_active]

    def get_sequences(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return these sequences in the layout of their inputs, and the mask of the positions after their ends."""
        input_ids = self._restore_layout(
            indices, self.buffer.input_ids[indices], self.prompts.inputs.input_ids[indices]
        )
        return input_ids, self._restore_layout(indices, self.stop_checker.get_dropped_mask(indices))

    def _restore_layout(self, indices: Tensor, values: Tensor, padding_values: Tensor | None = None) -> Tensor:
        attention_mask = self.prompts.inputs.attention_mask[indices]
        padding_values = torch.zeros_like(attention_mask) if padding_values is None else padding_values
        return padding_values.masked_scatter(attention_mask, values[self.buffer.inputs.attention_mask[indices]])

    def get_snapshot(self, indices: Tensor) -> GenerationStep:
        """Return what a callback receives for these sequences, each of which is in a slot or finished."""
        buffer = self.buffer
        window = self.window
        active_slots = window.is_active.nonzero()[:, 0]
        slots = torch.full_like(buffer.lengths, -1).index_copy_(0, window.sequence_indices[active_slots], active_slots)
        slots = slots[indices]
        is_running = slots >= 0
        pending_mask = self.state.get_pending_mask(self.sampler.revises)[slots]
        timesteps = torch.where(pending_mask.any(1), self.state.timesteps[slots], buffer.start_timesteps[indices])
        unsettled_mask = buffer.block_ids[indices] > window.block_index[slots, None]
        unsettled_mask &= buffer.process.get_noisy_mask(buffer.input_ids[indices])
        unsettled_mask |= torch.zeros_like(unsettled_mask).scatter_(1, window.positions[slots], pending_mask)
        is_suffix = get_trailing_mask(buffer.inputs.editable_mask[indices] | buffer.prompt_mask[indices])
        input_ids, dropped_mask = self.get_sequences(indices)
        return GenerationStep(
            step=self.num_steps,
            ids=input_ids,
            timesteps=timesteps * is_running,
            editable=self.prompts.inputs.editable_mask[indices],
            unsettled=self._restore_layout(indices, unsettled_mask & is_running[:, None]),
            visible=self._restore_layout(indices, ~is_suffix) & ~dropped_mask,
            sequence_indices=indices,
        )
