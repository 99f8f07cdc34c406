"""Products `v exp(tau G)` with a different `tau` for each vector, in time quadratic in the size of `G`."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

MAX_ELAPSED = 60.0  # exp(-60) of the slowest mode remains, which is below the precision of float64

_MAX_CONDITION_NUMBER = 1e5
_TAYLOR_ORDER = 18  # 1 / 19! is below the precision of float64


class MatrixExponential(Protocol):
    def multiply(self, vectors: Tensor, elapsed: Tensor, transpose: bool) -> Tensor:
        """Return `vectors[i] @ exp(elapsed[i] G)` for each `i`, or the product with the transposed exponential."""


@dataclass
class SpectralExponential:
    """Uses `G = left diag(eigenvalues) right`: two matmuls for any number of distinct times."""

    left: Tensor
    eigenvalues: Tensor
    right: Tensor

    def multiply(self, vectors: Tensor, elapsed: Tensor, transpose: bool) -> Tensor:
        left = self.right.T if transpose else self.left
        right = self.left.T if transpose else self.right
        # With expm1 the rounding error is proportional to the elapsed time, so rare early jumps stay accurate.
        change = (vectors.to(left.dtype) @ left * torch.expm1(elapsed[:, None] * self.eigenvalues)) @ right
        return vectors + change.real


class SquaringExponential:
    """For a `G` with no well-conditioned eigenbasis: stores `exp(2^k h G)`, and multiplies by the bits of `tau / h`."""

    def __init__(self, generator: Tensor) -> None:
        self.generator = generator
        self.step = 0.5 / float(generator.diagonal().abs().max())  # the norm of `step * generator` is 1
        self.powers = [torch.linalg.matrix_exp(self.step * generator).clamp(min=0)]
        for _ in range(math.ceil(math.log2(MAX_ELAPSED / self.step))):
            self.powers.append(self.powers[-1] @ self.powers[-1])

    def multiply(self, vectors: Tensor, elapsed: Tensor, transpose: bool) -> Tensor:
        step_counts = (elapsed / self.step).long()
        remainder = (elapsed - step_counts * elapsed.new_tensor(self.step))[:, None]
        generator = self.generator.T if transpose else self.generator
        product = vectors
        for order in range(_TAYLOR_ORDER, 0, -1):
            product = vectors + remainder / order * (product @ generator)
        for bit, power in enumerate(self.powers):
            is_set = ((step_counts >> bit) & 1).bool()
            product = torch.where(is_set[:, None], product @ (power.T if transpose else power), product)
        return product


def build_matrix_exponential(rates: Tensor) -> tuple[MatrixExponential, float]:
    """Factorize a rate matrix.

    Args:
        rates (`Tensor` of shape `[vocab_size, vocab_size]`): The float64 rate matrix.

    Returns:
        `tuple[MatrixExponential, float]`: The exponential of `G = rates / gap`, and the spectral gap: the slowest
        nonzero rate of decay.
    """
    is_transient = rates.any(1)
    transient_rates = rates[is_transient][:, is_transient]
    is_symmetric = torch.equal(transient_rates, transient_rates.T)
    eigenvalues, eigenvectors = torch.linalg.eigh(transient_rates) if is_symmetric else torch.linalg.eig(rates)
    is_stationary = eigenvalues.abs() < 1e-10 * rates.diagonal().abs().max()
    gap = float(-eigenvalues[~is_stationary].real.max())
    if is_symmetric:
        # A general solver returns nearly parallel eigenvectors for the repeated eigenvalues that such matrices have.
        eigenvalues = eigenvalues[~is_stationary]
        left = rates.new_zeros(len(rates), len(eigenvalues))
        left[is_transient] = eigenvectors[:, ~is_stationary]
        right = left.T.clone()
        right[:, ~is_transient] = left.T @ rates[:, ~is_transient] / eigenvalues[:, None]
        return SpectralExponential(left, eigenvalues / gap, right), gap
    if torch.linalg.cond(eigenvectors) < _MAX_CONDITION_NUMBER:
        eigenvalues = eigenvalues.masked_fill(is_stationary, 0)
        return SpectralExponential(eigenvectors, eigenvalues / gap, torch.linalg.inv(eigenvectors)), gap
    return SquaringExponential(rates / gap), gap
