"""D3PM's general processes: from a rate matrix, or from one transition matrix per step. Rows are source states."""

import math
from abc import abstractmethod
from functools import reduce

import torch
from torch import Tensor

from .matrix_exponential import MAX_ELAPSED, build_matrix_exponential
from .process import Process


class MatrixProcess(Process):
    """A process defined by products with dense transition matrices `Q_{t|s}`."""

    def __init__(self, vocab_size: int, excluded_token_ids: Tensor, prior: Tensor | None) -> None:
        if prior is None:
            # The final marginal of a uniformly distributed x. It is the stationary distribution if the chain has mixed,
            # and keeps the prior term finite if it has not.
            uniform = torch.ones(vocab_size, dtype=torch.float64, device=excluded_token_ids.device)
            uniform[excluded_token_ids] = 0
            prior = self.compute_marginal(uniform[None], uniform.new_ones(1))[0]
            prior = torch.where(prior > 1e-13 * prior.sum(), prior, 0)
        super().__init__(prior / prior.sum(), excluded_token_ids)

    @abstractmethod
    def _multiply(self, vectors: Tensor, start_level: Tensor, end_level: Tensor, transpose: bool) -> Tensor:
        """Multiply each of `vectors` by its own `Q_{end|start}`, or by that matrix's transpose."""

    def compute_marginal(self, clean_probs: Tensor, level: Tensor) -> Tensor:
        return self._multiply(clean_probs, torch.zeros_like(level), level, transpose=False)

    def compute_likelihood(self, z: Tensor, next_level: Tensor, level: Tensor) -> Tensor:
        return self._multiply(self.to_one_hot(z), next_level, level, transpose=True)


class RateMatrixProcess(MatrixProcess):
    """The process `Q_t = exp(sigma_t G)`, with `sigma_t = -log(1 - c m_t) / gap`.

    `gap` is the slowest rate of decay of `G`, so `alpha_t` is the remaining fraction of the slowest mode, as under
    uniform noise. `c` is 1, or smaller if `sigma` stops at `max_sigma`.

    Args:
        rates (`Tensor` of shape `[vocab_size, vocab_size]`): The rate matrix `G`.
        excluded_token_ids (`Tensor`): The ids that never occur in clean text.
        prior (`Tensor` of shape `[vocab_size]`, *optional*): The distribution that sampling starts from.
        max_sigma (`float`, *optional*): The value of `sigma` at `t = 1`. Infinite by default.
    """

    def __init__(
        self, rates: Tensor, excluded_token_ids: Tensor, prior: Tensor | None, max_sigma: float | None
    ) -> None:
        self.exponential, gap = build_matrix_exponential(rates)
        self.generator = rates / gap
        self.stiffness = max(1.0, float(-rates.diagonal().min()) / gap)
        self.level_scale = 1.0 if max_sigma is None else -math.expm1(-gap * max_sigma)
        self.reachability = _compute_reachability(rates)
        super().__init__(len(rates), excluded_token_ids, prior)

    def _compute_elapsed(self, level: Tensor) -> Tensor:
        return (-torch.log1p(-self.level_scale * level)).clamp(max=MAX_ELAPSED)

    def _multiply(self, vectors: Tensor, start_level: Tensor, end_level: Tensor, transpose: bool) -> Tensor:
        elapsed = self._compute_elapsed(end_level) - self._compute_elapsed(start_level)
        return self.exponential.multiply(vectors, elapsed, transpose).clamp(min=0)

    def compute_likelihood(self, z: Tensor, next_level: Tensor, level: Tensor) -> Tensor:
        # Rounding error must not give probability to a transition that G cannot make.
        return super().compute_likelihood(z, next_level, level) * self.reachability.T[z]

    def compute_rates(self, z: Tensor, level: Tensor) -> Tensor:
        return self.generator.T[z] * (self.level_scale / (1 - self.level_scale * level))[:, None]


def _compute_reachability(rates: Tensor) -> Tensor:
    """Return the transitive closure of the jumps in `rates`, indexed by `[source, target]`."""
    reachability = (rates > 0).fill_diagonal_(True)
    while True:
        extended = reachability.float() @ reachability.float() > 0
        if torch.equal(extended, reachability):
            return reachability
        reachability = extended


class StepMatrixProcess(MatrixProcess):
    """A discrete-time process: step `i` of `T` applies `matrices[i - 1]`, and ends at noise level `i / T`.

    Args:
        matrices (`Tensor` of shape `[T, vocab_size, vocab_size]`): The transition matrices.
        excluded_token_ids (`Tensor`): The ids that never occur in clean text.
        prior (`Tensor` of shape `[vocab_size]`, *optional*): The distribution that sampling starts from.
    """

    def __init__(self, matrices: Tensor, excluded_token_ids: Tensor, prior: Tensor | None) -> None:
        self.matrices = matrices
        self.cumulative_products = [torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)]
        for matrix in matrices:
            self.cumulative_products.append(self.cumulative_products[-1] @ matrix)
        super().__init__(matrices.shape[-1], excluded_token_ids, prior)

    def validate_num_steps(self, num_steps: int | None) -> None:
        count = len(self.matrices)
        if num_steps is None or count % num_steps:
            requested = "continuous time" if num_steps is None else f"{num_steps} steps"
            raise ValueError(
                f"This process has {count} transition matrices. Use a divisor of {count}, not {requested}."
            )

    def _compute_transition(self, start_level: float, end_level: float) -> Tensor:
        start = round(start_level * len(self.matrices))
        end = round(end_level * len(self.matrices))
        if start in (0, end):
            return self.cumulative_products[end - start]
        return reduce(torch.matmul, self.matrices[start:end])

    def _multiply(self, vectors: Tensor, start_level: Tensor, end_level: Tensor, transpose: bool) -> Tensor:
        intervals, interval_indices = torch.stack([start_level, end_level], -1).unique(dim=0, return_inverse=True)
        order = interval_indices.argsort(stable=True)
        groups = vectors[order].split(interval_indices.bincount().tolist())
        products = [vectors[:0]]
        for group, interval in zip(groups, intervals.tolist(), strict=False):
            transition = self._compute_transition(*interval)
            products.append(group @ (transition.T if transpose else transition))
        return torch.cat(products)[order.argsort()]

    def compute_rates(self, z: Tensor, level: Tensor) -> Tensor:
        raise ValueError("transition_matrices define no rates, and therefore no continuous-time bound.")
