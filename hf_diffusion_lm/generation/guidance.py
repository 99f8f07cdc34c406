"""Classifier-free and classifier-based guidance (Schiff et al., "Simple Guidance Mechanisms", 2025).

A guided denoiser modifies the logits of the clean token, which suits every sampler. `GuidedStepSampler` is the paper's
rule, which modifies the whole reverse step.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import to_float64
from ..diffusion.categorical import sample_categorical
from ..diffusion.process import EPSILON
from ..diffusion.rng import PerSequenceRNG, splitmix64
from ..models.classifier import DiffusionClassifier
from .denoisers import NetworkSequences
from .inputs import GenerationInputs
from .sampler_context import Denoiser, Step, attach_positions
from .samplers import Sampler
from .sequences import BlockWindow, SequenceBuffer

MAX_EXACT_VOCAB_SIZE = 4096
_MAX_DEFAULT_EXACT_VOCAB_SIZE = 256

GuidanceChunk = tuple[Tensor, Tensor, Tensor, Tensor]
"""Sequence indices, columns, unguided logits `[n, vocab_size]` and log-weights on z_s `[n, vocab_size]`."""


class GuidedDenoiser(ABC):
    """A `Denoiser` whose logits are guided, and which can guide a whole reverse step instead."""

    @abstractmethod
    def __call__(self, sample: Tensor, noise_level: Tensor, rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
        """Yield the guided logits; see `Denoiser`."""

    @abstractmethod
    def iter_step_weights(self, step: Step, rows: Tensor, columns: Tensor) -> Iterator[GuidanceChunk]:
        """Yield the weights by which `GuidedStepSampler` multiplies the reverse step."""


@dataclass(frozen=True)
class ClassifierFreeGuidance(GuidedDenoiser):
    """p(x | y)^scale p(x)^(1 - scale).

    Args:
        denoiser (`Denoiser`): Yields logits `[2, n, vocab_size]`, with and without the condition y.
        scale (`float`): The guidance scale.
    """

    denoiser: Denoiser
    scale: float

    def __call__(self, sample: Tensor, noise_level: Tensor, rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
        for logits in self.denoiser(sample, noise_level, rows, columns):
            yield logits[1].lerp_(logits[0], self.scale)

    def iter_step_weights(self, step: Step, rows: Tensor, columns: Tensor) -> Iterator[GuidanceChunk]:
        chunks = self.denoiser(step.sample, step.level, rows, columns)
        for chunk_rows, chunk_columns, logits in attach_positions(chunks, rows, columns):
            # The two posteriors have the same likelihood term, which leaves the ratio of their marginals at s.
            log_marginals = []
            for branch_logits in step.process.mask_excluded_logits_(logits):
                clean_probs = to_float64(step.convert_to_posterior_logits(chunk_rows, chunk_columns, branch_logits))
                marginal = step.process.compute_marginal(clean_probs.softmax(-1), step.previous[chunk_rows])
                log_marginals.append(marginal.clamp(min=EPSILON).log())
            yield chunk_rows, chunk_columns, logits[0], (self.scale - 1) * (log_marginals[0] - log_marginals[1])


def add_contrasts(
    buffer: SequenceBuffer, class_labels: Tensor | None, negative: GenerationInputs | None
) -> NetworkSequences:
    """Return the buffer's sequences followed by their contrasts for classifier-free guidance.

    A contrast has no label, and has the negative prompt if there is one. For a sequence with neither, the prompt is
    replaced by pure noise, which carries no information and moves no position. A model with blocks never saw noise in
    an earlier block, so it drops as many whole blocks of the prompt as it can.
    """
    config = buffer.config
    null_label = config.num_classes or 0
    contrast = negative or buffer.inputs
    noise_mask = torch.zeros_like(contrast.attention_mask)
    if negative is None:
        noise_mask = buffer.prompt_mask
        if class_labels is not None:
            noise_mask = noise_mask & (class_labels == null_label)[:, None]
    uniforms = PerSequenceRNG(splitmix64(buffer.rng.keys, -1)).sample_per_token(noise_mask, 1)[..., 0]
    contrast_ids = torch.where(noise_mask, buffer.process.sample_prior(uniforms), contrast.input_ids)
    attention_mask = contrast.attention_mask
    if config.block_size is not None:
        dropped_counts = noise_mask.sum(1, keepdim=True) // config.block_size * config.block_size
        attention_mask = attention_mask & ~(noise_mask & (noise_mask.cumsum(1) <= dropped_counts))

    buffer_width = buffer.input_ids.shape[1]
    width = max(buffer_width, attention_mask.shape[1])
    contrast = GenerationInputs(contrast_ids, attention_mask, contrast.editable_mask).to_right_padded(width)
    noise_mask = contrast.attention_mask.masked_scatter(contrast.attention_mask, noise_mask[attention_mask])
    # The editable positions of a sequence and of its contrast correspond in order.
    editable_mask = buffer.inputs.editable_mask
    sources = torch.full_like(contrast.input_ids, -1).masked_scatter(
        contrast.editable_mask, editable_mask.nonzero()[:, 1]
    )
    targets = torch.full_like(buffer.input_ids, -1).masked_scatter(
        editable_mask, contrast.editable_mask.nonzero()[:, 1]
    )
    main = NetworkSequences.from_buffer(buffer, class_labels)
    return NetworkSequences(
        source_positions=torch.cat([F.pad(main.source_positions, (0, width - buffer_width), value=-1), sources]),
        target_positions=torch.cat([main.target_positions, targets]),
        fixed_ids=contrast.input_ids.repeat(2, 1),
        fixed_noise_mask=torch.cat([torch.zeros_like(noise_mask), noise_mask]),
        lengths=torch.cat([main.lengths, contrast.attention_mask.sum(1)]),
        class_labels=None if class_labels is None else F.pad(class_labels, (0, len(class_labels)), value=null_label),
    )


@dataclass(frozen=True)
class ClassifierGuidance(GuidedDenoiser):
    """p(x) p(y | z_t with x at this position)^scale.

    Args:
        denoiser (`Denoiser`): The unconditional model.
        scale (`float`): The guidance scale.
        classifier (`DiffusionClassifier`): Predicts y from the whole noisy sequence.
        method (`str`): "exact" or "first_order".
        class_labels (`Tensor` of shape `[num_sequences]`): The y of each sequence in `buffer`.
        buffer (`SequenceBuffer`): The sequences.
        window (`BlockWindow`): The part of them that the sample covers.
    """

    denoiser: Denoiser
    scale: float
    classifier: DiffusionClassifier
    method: str
    class_labels: Tensor
    buffer: SequenceBuffer
    window: BlockWindow

    def __call__(self, sample: Tensor, noise_level: Tensor, rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
        for _, _, logits, log_weights in self._iter_chunks(sample, noise_level, rows, columns):
            yield logits + log_weights.to(logits)

    def iter_step_weights(self, step: Step, rows: Tensor, columns: Tensor) -> Iterator[GuidanceChunk]:
        return self._iter_chunks(step.sample, step.level, rows, columns)

    def _iter_chunks(
        self, sample: Tensor, noise_level: Tensor, rows: Tensor, columns: Tensor
    ) -> Iterator[GuidanceChunk]:
        compute_log_probs = None
        chunks = self.denoiser(sample, noise_level, rows, columns)
        for chunk_rows, chunk_columns, logits in attach_positions(chunks, rows, columns):
            if compute_log_probs is None:
                inputs = self._build_classifier_inputs(sample.cpu(), noise_level.cpu(), rows.cpu(), columns.cpu())
                if self.method == "exact":
                    compute_log_probs = self.classifier.compute_exact_log_probs(*inputs)
                else:
                    compute_log_probs = self.classifier.compute_first_order_log_probs(*inputs)
            positions = self.window.positions[chunk_rows.cpu(), chunk_columns.cpu()]
            yield chunk_rows, chunk_columns, logits, self.scale * compute_log_probs(chunk_rows.cpu(), positions)

    def _build_classifier_inputs(
        self, sample: Tensor, noise_level: Tensor, rows: Tensor, columns: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return the whole sequences, their attention mask, noise levels and labels, and the selected positions."""
        indices = self.window.sequence_indices
        width = int(self.buffer.lengths[indices].max())
        input_ids = self.buffer.input_ids[indices].scatter(1, self.window.positions, sample)[:, :width]
        attention_mask = self.buffer.inputs.attention_mask[indices, :width]
        noise_levels = noise_level[:, None]
        if self.buffer.config.time_conditioning:
            block_distances = self.buffer.block_ids[indices, :width] - self.window.block_index[:, None]
            later_levels = (block_distances > 0) * self.buffer.start_levels[indices, None]
            noise_levels = torch.where(block_distances == 0, noise_levels, later_levels)
        selected_mask = torch.zeros_like(attention_mask)
        selected_mask[rows, self.window.positions[rows, columns]] = True
        return input_ids, attention_mask, noise_levels, self.class_labels[indices], selected_mask


def resolve_classifier_method(method: str | None, vocab_size: int) -> str:
    """Return `classifier_method` or its default, and refuse "exact" for a vocabulary that is too large."""
    if method == "exact" and vocab_size > MAX_EXACT_VOCAB_SIZE:
        raise ValueError(
            f"classifier_method='exact' runs the classifier once for each token of the vocabulary, and supports at "
            f"most {MAX_EXACT_VOCAB_SIZE:,}, got vocab_size={vocab_size:,}. Use 'first_order'."
        )
    return method or ("exact" if vocab_size <= _MAX_DEFAULT_EXACT_VOCAB_SIZE else "first_order")


class GuidedStepSampler(Sampler):
    """Ancestral sampling from the guided reverse step. Guidance changes jump probabilities, so no step is skipped."""

    revises = False

    def __call__(self, step: Step) -> Tensor:
        if not isinstance(step.denoiser, GuidedDenoiser):
            raise ValueError("guidance_rule='step' needs a guided denoiser.")
        sample = step.sample.clone()
        for rows, columns, logits, log_weights in step.denoiser.iter_step_weights(step, *step.selector(step.noisy)):
            logits = step.logits_filter(step.apply_constraints(rows, columns, logits))
            logits = step.convert_to_posterior_logits(rows, columns, logits)
            noisy_ids = step.sample[rows, columns]
            unguided_probs = step.process.compute_reverse_probs(
                logits, noisy_ids, step.previous[rows], step.level[rows]
            )
            guided_probs = (unguided_probs.log() + to_float64(log_weights)).softmax(-1)
            sample[rows, columns] = sample_categorical(guided_probs, step.noise[rows, columns, 2])
        return sample
