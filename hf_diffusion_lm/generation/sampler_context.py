"""`Step`: the inputs of a sampler, and the interfaces through which it reads logits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..devices import to_at_least_float32, to_device, to_float64
from ..diffusion.categorical import blockwise_argmax, sample_categorical
from ..diffusion.process import Process
from .filters import LogitsFilter

LogitsChunk = tuple[Tensor, Tensor, Tensor]
"""Sequence indices `[n]`, columns `[n]` and logits `[..., n, vocab_size]`."""


class Denoiser(Protocol):
    """Predicts clean tokens at selected positions of a noisy batch."""

    def __call__(self, sample: Tensor, noise_level: Tensor, rows: Tensor, columns: Tensor) -> Iterable[Tensor]:
        """Compute logits lazily.

        Args:
            sample (`Tensor` of shape `[batch_size, width]`): The noisy tokens z_t.
            noise_level (`Tensor` of shape `[batch_size]`): The noise level of each sequence's current block.
            rows (`Tensor` of shape `[n]`): The sequence index of each position. `n` may be 0.
            columns (`Tensor` of shape `[n]`): The column of each position.

        Returns:
            The logits `[n, vocab_size]`, in consecutive chunks that the caller may overwrite.
        """


class Constraint(Protocol):
    """Forbids tokens at positions."""

    def __call__(self, logits: Tensor, sample: Tensor, rows: Tensor, columns: Tensor, /) -> Tensor:
        """Return `logits` `[n, vocab_size]` of the positions `rows`, `columns`, with forbidden tokens at -inf."""


@dataclass(frozen=True)
class PositionSelector:
    """Converts a mask of positions to indices.

    Args:
        capacity (`int`, *optional*): `None` returns exactly the masked positions, which needs a synchronization if the
            mask is on an accelerator. An integer returns that many positions, for compiled graphs: the masked ones
            first, then others, whose results the sampler must discard.
    """

    capacity: int | None = None

    def __call__(self, mask: Tensor) -> tuple[Tensor, ...]:
        """Return the sequence indices and the columns of `mask` `[batch_size, width]`."""
        if self.capacity is None:
            return mask.nonzero(as_tuple=True)
        indices = (~mask).flatten().byte().argsort(stable=True)[: self.capacity]
        return indices // mask.shape[1], indices % mask.shape[1]


@dataclass(frozen=True)
class EosCoupling:
    """Decides with one random number per sequence which of a step's tokens are EOS.

    A record is padded with EOS, so its probability at position i is the CDF of the length at i. Independent draws
    would return the minimum of several lengths. A shared number inverts that CDF, and keeps every token's marginal.

    Args:
        eos_token_id (`int`): The token that ends and pads a record.
        uniforms (`Tensor` of shape `[batch_size]`): The step's number for each sequence.
    """

    eos_token_id: int
    uniforms: Tensor

    def get_rejected_mask(self, rows: Tensor, clean_probs: Tensor) -> Tensor:
        """Return the tokens `[n, vocab_size]` that contradict the decision, given `p(x | z_t)` at `n` positions."""
        eos_probs = to_float64(clean_probs[:, self.eos_token_id])
        is_eos = to_device(self.uniforms[rows], eos_probs.device) < eos_probs
        token_ids = torch.arange(clean_probs.shape[1], device=clean_probs.device)
        return is_eos.to(clean_probs.device)[:, None] != (token_ids == self.eos_token_id)


def attach_positions(chunks: Iterable[Tensor], rows: Tensor, columns: Tensor) -> Iterator[LogitsChunk]:
    """Yield each chunk of logits, in at least float32, with its part of `rows` and `columns`."""
    start = 0
    for logits in chunks:
        end = start + logits.shape[-2]
        yield rows[start:end], columns[start:end], to_at_least_float32(logits)
        start = end


@dataclass(frozen=True)
class Step:
    """The read-only inputs of one reverse step from noise level t to s.

    The columns are the whole sequence, right-padded, or for a model with a `block_size` the current block. All tensors
    share a device, except that for a sampler with `selects_positions_from_rng` only `sample` may leave the CPU. To
    evaluate the network a second time, as a corrector does, call `read` on `dataclasses.replace(step, sample=...,
    level=...)`.

    Attributes:
        process (`Process`): The noising process.
        sample (`Tensor` of shape `[batch_size, width]`): The noisy tokens z_t.
        editable (`Tensor` of shape `[batch_size, width]`): The positions that this step may change.
        noisy (`Tensor` of shape `[batch_size, width]`): The editable positions that may hold noise. Under absorbing
            noise these are the masked ones.
        level (`Tensor` of shape `[batch_size]`): The current noise level, 1 - alpha_t.
        previous (`Tensor` of shape `[batch_size]`): The noise level after this step, 1 - alpha_s.
        noise (`Tensor` of shape `[batch_size, width, 3]`): Uniform random numbers. `draw` uses the last of the three.
        denoiser (`Denoiser`): The source of logits, with guidance applied.
        selector (`PositionSelector`): Converts the mask passed to `read` to indices.
        constraint (`Constraint`, *optional*): Forbids tokens.
        logits_filter (`LogitsFilter`): Temperature and top-k, top-p and min-p filtering.
        denoiser_logits (`bool`): Whether the model's `logits_kind` is "denoiser".
        first_token_autoregressive (`bool`): Whether column 0 is to be unmasked before the others.
        eos_coupling (`EosCoupling`, *optional*): For records, makes `draw` and `draw_reverse` agree on one length.
    """

    process: Process
    sample: Tensor
    editable: Tensor
    noisy: Tensor
    level: Tensor
    previous: Tensor
    noise: Tensor
    denoiser: Denoiser
    selector: PositionSelector
    constraint: Constraint | None
    logits_filter: LogitsFilter
    denoiser_logits: bool
    first_token_autoregressive: bool = False
    eos_coupling: EosCoupling | None = None

    def to_device(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return `tensors` on the device of `sample`."""
        return tuple([to_device(tensor, self.sample.device) for tensor in tensors])

    def read(self, positions: Tensor) -> Iterator[LogitsChunk]:
        """Run the network for the mask `positions` `[batch_size, width]`.

        Yields:
            Chunks of sequence indices `[n]`, columns `[n]` and guided, constrained logits `[n, vocab_size]`.
        """
        rows, columns = self.selector(positions)
        chunks = self.denoiser(self.sample, self.level, rows, columns)
        for chunk_rows, chunk_columns, logits in attach_positions(chunks, rows, columns):
            yield chunk_rows, chunk_columns, self.apply_constraints(chunk_rows, chunk_columns, logits)

    def apply_constraints(self, rows: Tensor, columns: Tensor, logits: Tensor) -> Tensor:
        """Set the logits of excluded and forbidden tokens to -inf, in place."""
        logits = self.process.mask_excluded_logits_(logits)
        return logits if self.constraint is None else self.constraint(logits, self.sample, rows, columns)

    def convert_to_posterior_logits(self, rows: Tensor, columns: Tensor, logits: Tensor) -> Tensor:
        """Return the logits of the x_theta that replaces x in the posterior q(z_s | z_t, x)."""
        if not self.denoiser_logits:
            return logits
        (level,) = self.to_device(self.level[rows])
        return self.process.convert_logits(logits, self.sample[self.to_device(rows, columns)], level, False)

    def draw(self, rows: Tensor, columns: Tensor, logits: Tensor, probs: Tensor | None = None) -> Tensor:
        """Sample clean tokens, after temperature and filtering.

        Args:
            rows, columns, logits: A chunk from `read`. `logits` may be overwritten.
            probs (`Tensor` of shape `[n, vocab_size]`, *optional*): The softmax of `logits`, if already computed.

        Returns:
            `Tensor` of shape `[n]`: Token ids, or -1 where no logit is finite, which generation reports as an error.
        """
        if self.logits_filter.is_greedy:
            return blockwise_argmax(logits)
        if probs is None or not self.logits_filter.is_identity:
            probs = self.logits_filter(logits).softmax(-1)
        if self.eos_coupling is not None:
            probs = probs.masked_fill(self.eos_coupling.get_rejected_mask(rows, probs), 0)
        return sample_categorical(probs, *self.to_device(self.noise[rows, columns, 2]))

    def draw_reverse(self, rows: Tensor, columns: Tensor, logits: Tensor, next_levels: Tensor) -> Tensor:
        """Sample from the posterior q(z_s | z_t, x_theta), after temperature and filtering.

        Args:
            rows, columns, logits: A chunk from `read`, whose first random numbers are below the process's
                `compute_change_bound`. `logits` may be overwritten.
            next_levels (`Tensor` of shape `[n]`): The noise level of z_s at each position.

        Returns:
            `Tensor` of shape `[n]`: Token ids, or -1 where no logit is finite.
        """
        noisy_ids = self.sample[self.to_device(rows, columns)]
        next_levels, levels, uniforms = self.to_device(next_levels, self.level[rows], self.noise[rows, columns])
        logits = self.convert_to_posterior_logits(rows, columns, self.logits_filter(logits))
        if self.eos_coupling is not None:
            # The posterior is a mixture over x ~ p(x | z_t), so restricting x at random leaves it unchanged.
            clean_probs = self.process.convert_logits(logits, noisy_ids, levels, True).softmax(-1)
            logits = logits.masked_fill_(self.eos_coupling.get_rejected_mask(rows, clean_probs), -torch.inf)
        return self.process.sample_reverse(logits, noisy_ids, next_levels, levels, uniforms)
