"""Self-distillation through time (SDTT; Deschenaux and Gulcehre, 2025), for absorbing noise."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ..devices import to_at_least_float32, to_device, to_float64
from ..diffusion.categorical import sample_categorical
from ..diffusion.process import Process, split_into_chunks
from ..diffusion.rng import GeneratorLike, create_rng
from ..validation import validate_integer
from .corruption import CorruptionConfig, NoisedBatch
from .objectives import DiffusionLoss, LossTargets, get_output_mask, register_loss


class Teacher(Protocol):
    """The part of `DiffusionLM` that distillation calls."""

    def compute_noised_hidden_states(self, noised_batch: NoisedBatch) -> tuple[Tensor, Tensor]: ...

    def __call__(self, *, head_inputs: Tensor) -> Any: ...


@dataclass
class DistillationTargets(LossTargets):
    """`LossTargets` with `teacher_states` `[n, hidden_size]`, from which the teacher's head computes the targets."""

    teacher_states: Tensor


class SelfDistillationLoss(DiffusionLoss):
    """`KL(student, teacher)`, where the teacher takes several ancestral steps for each of the student's.

    A token's target is the teacher's prediction at the step that unmasked it, or at the last step if it stays masked.
    The reverse KL's optimum is the geometric mean of those predictions. It avoids the tokens that conflict with what
    the same step may unmask elsewhere. The forward KL's optimum would be the teacher's own one-step prediction.

    Args:
        config (`DiffusionLMConfig`): The student's config.
        teacher (`DiffusionLM`): A model in evaluation mode, with the same vocabulary and process.
        num_inference_steps (`int`, defaults to 8): The student's step count. A step lowers the noise level by its
            reciprocal.
        num_teacher_steps (`int`, defaults to 2): The teacher's steps for each of the student's.
        generator (`torch.Generator`, *optional*): The source of the teacher's random numbers.
    """

    def __init__(
        self,
        config: CorruptionConfig,
        teacher: Teacher | None = None,
        *,
        num_inference_steps: int = 8,
        num_teacher_steps: int = 2,
        generator: GeneratorLike = None,
    ) -> None:
        super().__init__(config)
        if teacher is None:
            raise ValueError("The loss 'sdtt' needs a teacher: use diffusion-lm distill, or DistillationTrainer.")
        if not config.get_process().is_absorbing:
            raise ValueError(
                "Self-distillation through time needs absorbing noise, and this model has another process."
            )
        validate_integer("num_inference_steps", num_inference_steps)
        validate_integer("num_teacher_steps", num_teacher_steps, minimum=2)
        self.teacher = teacher
        self.num_inference_steps = num_inference_steps
        self.num_teacher_steps = num_teacher_steps
        self.generator = generator

    @torch.no_grad()
    def extend_targets(self, targets: LossTargets, batch: NoisedBatch, indices: Tensor) -> DistillationTargets:
        """Run the teacher from `batch`. It keeps hidden states, so that no logits are stored."""
        rng = create_rng(self.generator, len(batch.noisy_ids), batch.noisy_ids.device)
        step_size = 1 / (self.num_inference_steps * self.num_teacher_steps)
        states = None
        for step_index in range(self.num_teacher_steps):
            hidden_states, masked_indices = self.teacher.compute_noised_hidden_states(batch)
            if states is None:
                states = hidden_states.new_zeros(*batch.noisy_ids.shape, hidden_states.shape[1])
            # An unmasked token is not written again, so it keeps the states of the step that unmasked it.
            states[to_device(masked_indices, states.device).unbind(1)] = hidden_states
            if step_index + 1 < self.num_teacher_steps:
                uniforms = rng.sample_per_token(batch.loss_mask, 2)
                batch = self._take_teacher_step(batch, states, targets.process, step_size, uniforms)
        assert states is not None
        return DistillationTargets(**vars(targets), teacher_states=states[to_device(indices, states.device).unbind(1)])

    def _take_teacher_step(
        self, batch: NoisedBatch, states: Tensor, process: Process, step_size: float, uniforms: Tensor
    ) -> NoisedBatch:
        is_unmasked = get_output_mask(self.config, batch) & (uniforms[..., 0] * batch.token_noise_levels < step_size)
        indices = is_unmasked.nonzero()
        noisy_ids = batch.noisy_ids.clone()
        for chunk in split_into_chunks(len(indices), process.vocab_size, states.device):
            rows, columns = indices[chunk].unbind(1)
            logits = self._compute_teacher_logits(states[to_device(indices[chunk], states.device).unbind(1)], process)
            token_ids = sample_categorical(
                logits.softmax(-1), to_device(uniforms[rows, columns, 1], process.prior.device)
            )
            noisy_ids[rows, columns] = token_ids.clamp(min=0).to(noisy_ids.device)
        return replace(batch, noisy_ids=noisy_ids, noise_levels=(batch.noise_levels - step_size).clamp(min=0))

    def _compute_teacher_logits(self, states: Tensor, process: Process) -> Tensor:
        return process.mask_excluded_logits_(to_at_least_float32(self.teacher(head_inputs=states).logits))

    def __call__(self, logits: Tensor, targets: LossTargets) -> Tensor:
        assert isinstance(targets, DistillationTargets)
        with torch.no_grad():
            teacher_log_probs = self._compute_teacher_logits(targets.teacher_states, targets.process).log_softmax(-1)
        log_probs = logits.log_softmax(-1)
        excluded_ids = targets.process.excluded_token_ids.to(logits.device)
        log_ratios = (log_probs - teacher_log_probs).index_fill_(-1, excluded_ids, 0)
        return targets.weights * to_float64((log_probs.exp() * log_ratios).sum(-1))


register_loss("sdtt", SelfDistillationLoss)
