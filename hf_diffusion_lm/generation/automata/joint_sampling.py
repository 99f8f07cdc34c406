"""Samples all masked tokens of a block jointly, from the model's factorized prediction restricted to an automaton."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...devices import to_device, to_float64
from ...diffusion.categorical import INVALID_TOKEN_ID, blockwise_argmax, sample_categorical
from ..clean_prediction import PredictedChunk
from ..sampler_context import LogitsChunk, Step
from .lattice import Lattice

# A group of sequences holds all its logits and its lattice at once.
_MAX_GROUP_LOGITS = 2**24
_MAX_GROUP_EDGES = 2**24


class BlockChain(NamedTuple):
    """The `length` positions that the automaton reads in the current block of each slot.

    Attributes:
        columns (`np.ndarray` of shape `[num_slots, length]`): Each position's column in the sample, or -1 for padding.
        contexts (`np.ndarray` of shape `[num_slots, length]`): Its `TokenContext`.
        support_indices (`np.ndarray` of shape `[num_slots, length]`): The index of the classes that it may take.
        start_states (`np.ndarray` of shape `[num_slots]`): The state after the earlier blocks.
        viable_indices (`np.ndarray` of shape `[num_slots]`): See `Lattice`.
    """

    columns: np.ndarray
    contexts: np.ndarray
    support_indices: np.ndarray
    start_states: np.ndarray
    viable_indices: np.ndarray


def _group_sequences(chunks: Iterator[LogitsChunk], counts: list[int], max_sequences: int) -> Iterator[LogitsChunk]:
    """Regroup `chunks` into whole sequences, which have `counts` positions each."""
    pending: list[LogitsChunk] = []
    pending_count = 0
    for chunk in chunks:
        pending.append(chunk)
        pending_count += len(chunk[0])
        while counts:
            sequence_count = min(max_sequences, max(_MAX_GROUP_LOGITS // (max(counts) * chunk[2].shape[-1]), 1))
            size = sum(counts[:sequence_count])
            if size > pending_count:
                break
            rows, columns, logits = pending[0] if len(pending) == 1 else map(torch.cat, zip(*pending, strict=True))
            yield rows[:size], columns[:size], logits[:size]
            pending_count -= size
            pending = [(rows[size:], columns[size:], logits[size:])] if pending_count else []
            counts = counts[sequence_count:]


class JointPredictor:
    """A `CleanPredictor` that samples x with probability proportional to prod_i p_i(x_i)^(1 / temperature) if accepted.

    Temperature 0 gives the most probable accepted x (Viterbi). Top-k, top-p and min-p filter each conditional of the
    forward pass, so they cannot remove every completion.

    Args:
        transitions (`np.ndarray`): See `Lattice`. The last class is padding.
        token_classes (`Tensor` of shape `[vocab_size]`): The class of each token.
        edge_count (`int`): The number of transitions.
        supports (`np.ndarray` of shape `[n, num_classes]`): The sets of classes. Set `c` is class `c` alone.
        viable_masks (`np.ndarray`): See `Lattice`.
        chain (`BlockChain`): The positions.
    """

    is_binding = True
    num_samples = 1

    def __init__(
        self,
        transitions: np.ndarray,
        token_classes: Tensor,
        edge_count: int,
        supports: np.ndarray,
        viable_masks: np.ndarray,
        chain: BlockChain,
    ) -> None:
        self.transitions = transitions
        self.token_classes = token_classes
        self.supports = supports
        self.viable_masks = viable_masks
        self.chain = chain
        self.max_sequences = max(_MAX_GROUP_EDGES // (edge_count * chain.columns.shape[1]), 1)
        self.class_count = transitions.shape[2]
        self.largest_class = int(token_classes.bincount().argmax())
        self.other_token_ids = (token_classes != self.largest_class).nonzero()[:, 0]

    def __call__(
        self, step: Step, noisy_mask: Tensor, chunks: Iterator[LogitsChunk], needs_marginals: bool
    ) -> Iterator[PredictedChunk]:
        counts = [count for count in noisy_mask.sum(1).tolist() if count]
        for rows, columns, logits in _group_sequences(chunks, counts, self.max_sequences):
            sampler_logits, token_ids = self._sample_group(step, rows, columns, logits, needs_marginals)
            yield rows, columns, sampler_logits, token_ids[:, None]

    def _reduce_by_class(self, logits: Tensor, use_max: bool) -> np.ndarray:
        """Return the logsumexp or the maximum `[n, num_classes]` of each class. No class underflows."""
        # Scattering is slow, and one class usually holds nearly all tokens.
        token_ids = to_device(self.other_token_ids, logits.device)
        largest_class_logits = logits.index_fill(1, token_ids, -torch.inf)
        largest_maxima = largest_class_logits.amax(1, keepdim=True)
        other_logits = logits[:, token_ids]
        classes = to_device(self.token_classes[self.other_token_ids], logits.device).expand_as(other_logits)
        results = logits.new_full((len(logits), self.class_count), -torch.inf)
        results.scatter_reduce_(1, classes, other_logits, "amax")
        results[:, self.largest_class] = largest_maxima[:, 0]
        if not use_max:
            shifts = results.clamp(min=torch.finfo(logits.dtype).min)
            sums = torch.zeros_like(results).scatter_add_(1, classes, (other_logits - shifts.gather(1, classes)).exp_())
            sums[:, self.largest_class] = largest_class_logits.sub_(shifts[:, self.largest_class, None]).exp_().sum(1)
            results = shifts + sums.log_()
        return to_float64(results).cpu().numpy()

    def _sample_group(
        self, step: Step, rows: Tensor, columns: Tensor, logits: Tensor, needs_marginals: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the logits for the sampler and the sampled token at all masked positions of whole sequences."""
        slots, sequences = np.unique(rows.cpu().numpy(), return_inverse=True)
        chain = BlockChain(*(values[slots] for values in self.chain))
        logit_rows = np.full((len(slots), step.sample.shape[1] + 1), -1)
        logit_rows[sequences, columns.cpu().numpy()] = np.arange(len(rows))
        logit_rows = np.take_along_axis(logit_rows, chain.columns, 1)
        is_masked = logit_rows >= 0
        sample_classes = self.token_classes[step.sample.cpu()].numpy()[slots[:, None], chain.columns]
        support = self.supports[np.where(is_masked | (chain.columns < 0), chain.support_indices, sample_classes)]
        lattice = Lattice(
            self.transitions, chain.start_states, chain.contexts, support, self.viable_masks, chain.viable_indices
        )

        def compute_log_weights(values: Tensor, use_max: bool) -> np.ndarray:
            log_weights = np.zeros(support.shape)
            log_weights[is_masked] = self._reduce_by_class(values, use_max)
            return log_weights

        temperature = step.logits_filter.temperature
        tempered_logits = logits if temperature in (0, 1) else logits / temperature
        log_weights = compute_log_weights(tempered_logits, temperature == 0)
        backward = lattice.compute_backward(log_weights, temperature == 0)
        uniforms = step.noise[rows, columns]
        if temperature == 0 or replace(step.logits_filter, temperature=1).is_identity:
            class_uniforms = uniforms[:, 1].cpu().numpy()[logit_rows]
            classes = _sample_classes(lattice, backward, log_weights, class_uniforms if temperature else None)
            token_ids = self._sample_in_classes(step, tempered_logits, classes[is_masked], uniforms[:, 2])
        else:
            token_ids = self._sample_filtered(step, lattice, backward, tempered_logits, logit_rows, uniforms[:, 2])
        has_path = torch.from_numpy(np.isfinite(backward[0])[sequences])
        token_ids = token_ids.where(to_device(has_path, token_ids.device), INVALID_TOKEN_ID)

        if needs_marginals:
            # As without a constraint, confidence is measured at temperature 1.
            if temperature != 1:
                log_weights = compute_log_weights(logits, False)
                backward = lattice.compute_backward(log_weights)
            log_marginals = lattice.compute_log_marginals(log_weights, backward)[is_masked]
            log_ratios = log_marginals - np.maximum(log_weights[is_masked], -1e300)
            logits += self._expand_to_tokens(log_ratios, logits)
        return logits, token_ids

    def _expand_to_tokens(self, class_values: np.ndarray, logits: Tensor) -> Tensor:
        values = torch.from_numpy(class_values).to(logits.dtype).to(logits.device)
        token_values = values[:, self.largest_class, None].repeat(1, logits.shape[1])
        other_classes = to_device(self.token_classes[self.other_token_ids], logits.device)
        return token_values.index_copy_(1, to_device(self.other_token_ids, logits.device), values[:, other_classes])

    def _sample_in_classes(self, step: Step, logits: Tensor, classes: np.ndarray, uniforms: Tensor) -> Tensor:
        offsets = np.where(classes[:, None] == np.arange(self.class_count), 0, -np.inf)
        logits = self._expand_to_tokens(offsets, logits).add_(logits)
        if step.logits_filter.temperature == 0:
            return blockwise_argmax(logits)
        return sample_categorical(logits.softmax(-1), *step.to_device(uniforms))

    def _sample_filtered(
        self,
        step: Step,
        lattice: Lattice,
        backward: list[np.ndarray],
        logits: Tensor,
        logit_rows: np.ndarray,
        uniforms: Tensor,
    ) -> Tensor:
        logits_filter = replace(step.logits_filter, temperature=1)
        (uniforms,) = step.to_device(uniforms)
        token_ids = torch.full((len(logits),), INVALID_TOKEN_ID)

        def choose_class(position: int, completion_weights: np.ndarray) -> np.ndarray:
            classes = completion_weights.argmax(1)  # a fixed token has only one class
            is_masked = logit_rows[:, position] >= 0
            if is_masked.any():
                indices = torch.from_numpy(logit_rows[is_masked, position])
                weights = completion_weights[is_masked]
                weights -= np.maximum(weights.max(1, keepdims=True), -1e300)
                conditional_logits = logits[indices] + self._expand_to_tokens(weights, logits)
                probs = logits_filter(conditional_logits).softmax(-1)
                token_ids[indices] = sample_categorical(probs, uniforms[indices]).cpu()
                classes[is_masked] = self.token_classes[token_ids[indices]].numpy()
            return classes

        lattice.sample_path(backward, choose_class)
        return step.to_device(token_ids)[0]


@np.errstate(invalid="ignore")
def _sample_classes(
    lattice: Lattice, backward: list[np.ndarray], log_weights: np.ndarray, uniforms: np.ndarray | None
) -> np.ndarray:
    """Sample a path by inverting each conditional's CDF at `uniforms`, or without them take the best path."""

    def choose_class(position: int, completion_weights: np.ndarray) -> np.ndarray:
        scores = completion_weights + log_weights[:, position]
        if uniforms is None:
            return scores.argmax(1)
        cumulative_weights = np.exp(scores - scores.max(1, keepdims=True)).cumsum(1)
        return (cumulative_weights >= uniforms[:, position, None] * cumulative_weights[:, -1:]).argmax(1)

    return lattice.sample_path(backward, choose_class)
