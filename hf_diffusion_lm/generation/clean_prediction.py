"""`PredictingSampler`: runs any sampler, and predicts the whole clean block from the same forward pass.

An automaton needs that prediction to prove that a match remains possible, and reward steering needs it to score.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from ..devices import to_device
from ..diffusion.categorical import sample_categorical
from ..diffusion.rng import bits_to_uniform, splitmix64
from .sampler_context import LogitsChunk, Step
from .samplers import Sampler, SamplerOutput
from .step import convert_sampler_output

PredictedChunk = tuple[Tensor, Tensor, Tensor, Tensor]
"""Sequence indices `[n]`, columns `[n]`, the sampler's logits `[n, vocab_size]`, and tokens `[n, num_samples]`."""


class CleanPredictor(Protocol):
    """Samples the clean tokens at all noisy positions of some sequences.

    Attributes:
        is_binding (`bool`): Whether the sampler may unmask a position only to its predicted token.
        num_samples (`int`): The number of predictions of each sequence.
    """

    is_binding: bool
    num_samples: int

    def __call__(
        self, step: Step, noisy_mask: Tensor, chunks: Iterator[LogitsChunk], needs_marginals: bool
    ) -> Iterator[PredictedChunk]:
        """Sample from the logits `chunks` at `noisy_mask`. With `needs_marginals`, yield the samples' own logits."""


@dataclass
class IndependentPredictor:
    """A `CleanPredictor` that samples each position by itself, `num_samples` times."""

    num_samples: int
    is_binding: bool = False

    def __call__(
        self, step: Step, noisy_mask: Tensor, chunks: Iterator[LogitsChunk], needs_marginals: bool
    ) -> Iterator[PredictedChunk]:
        for rows, columns, logits in chunks:
            clean_logits = logits.clone()
            if not step.denoiser_logits:
                noisy_ids = step.sample[step.to_device(rows, columns)]
                (level,) = step.to_device(step.level[rows])
                clean_logits = step.process.convert_logits(clean_logits, noisy_ids, level, True)
            probs = step.logits_filter(clean_logits).softmax(-1)
            keys = step.noise[rows, columns, 2].view(torch.int64)
            uniforms = step.to_device(*(bits_to_uniform(splitmix64(keys, index)) for index in range(self.num_samples)))
            yield rows, columns, logits, torch.stack([sample_categorical(probs, values) for values in uniforms], 1)


@dataclass(frozen=True)
class _PredictingStep(Step):
    """A `Step` whose `read` also predicts every noisy position of the sequences that it reads."""

    owner: "PredictingSampler" = field(kw_only=True)

    def read(self, positions: Tensor) -> Iterator[LogitsChunk]:
        owner = self.owner
        is_read = positions.any(1, keepdim=True)
        noisy_mask = self.editable & to_device(self.process.get_noisy_mask(self.sample), positions.device) & is_read
        (is_replaced,) = self.to_device(is_read[..., None])
        owner.prediction = torch.where(is_replaced, self.sample[..., None], owner.prediction)
        owner.has_prediction |= is_read[:, 0].cpu()
        needs_marginals = not owner.sampler.selects_positions_from_rng
        for rows, columns, logits, token_ids in owner.predictor(
            self, noisy_mask, super().read(noisy_mask), needs_marginals
        ):
            owner.prediction[self.to_device(rows, columns)] = token_ids
            is_requested = positions[rows, columns]
            if is_requested.all():
                yield rows, columns, logits
            elif is_requested.any():
                yield rows[is_requested], columns[is_requested], logits[to_device(is_requested, logits.device)]
        if (positions & ~noisy_mask).any():
            yield from super().read(positions & ~noisy_mask)

    def draw(self, rows: Tensor, columns: Tensor, logits: Tensor, probs: Tensor | None = None) -> Tensor:
        if self.owner.predictor.is_binding:
            return self.owner.prediction[self.to_device(rows, columns)][:, 0]
        return super().draw(rows, columns, logits, probs)


class PredictingSampler(Sampler):
    """Lets `sampler` choose which positions change. With a binding predictor, they take the predicted tokens.

    Args:
        sampler (`Sampler`): Any sampler.
        predictor (`CleanPredictor`): Predicts the clean tokens.

    Attributes:
        prediction (`Tensor` of shape `[batch_size, width, num_samples]`): The clean tokens from the last step.
        has_prediction (`Tensor` of shape `[batch_size]`): The sequences for which it did, on the CPU.
    """

    def __init__(self, sampler: Sampler, predictor: CleanPredictor) -> None:
        self.sampler = sampler
        self.predictor = predictor
        self.prediction: Tensor
        self.has_prediction: Tensor

    def get_next_change_level(self, step: Step) -> Tensor | None:
        return self.sampler.get_next_change_level(step)

    def __call__(self, step: Step) -> SamplerOutput:
        self.prediction = step.sample[..., None].repeat(1, 1, self.predictor.num_samples)
        self.has_prediction = torch.zeros(len(step.sample), dtype=torch.bool)
        predicting_step = _PredictingStep(**vars(step), owner=self)
        output = convert_sampler_output(self.sampler(predicting_step), step)
        # A sampler that calls the denoiser itself, as for guidance_rule="step", needs a second forward pass.
        is_masked = (output.sample == step.process.prior.argmax()) & step.process.is_absorbing
        is_unpredicted = (output.sample != step.sample) & ~is_masked & step.editable
        is_unpredicted &= ~step.to_device(self.has_prediction)[0][:, None]
        if is_unpredicted.any():
            for _ in predicting_step.read(is_unpredicted):
                pass
        if self.predictor.is_binding:
            return replace(output, sample=torch.where(is_masked, output.sample, self.prediction[..., 0]))
        if step.process.is_absorbing:
            self.prediction = torch.where(is_masked[..., None], self.prediction, output.sample[..., None])
        return output
