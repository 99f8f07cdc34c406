"""The training loss in nats per predicted token."""

import torch
from torch import Tensor

from .. import distributed


class LossMeter:
    """Accumulates `sum(loss) / sum(loss_weight)` over batches and ranks, without synchronizing until it is read."""

    def __init__(self) -> None:
        self._interval_sums: Tensor | None = None
        self._run_sums = torch.zeros(2, dtype=torch.float64)

    def add_batch(self, loss: Tensor, loss_weight: Tensor) -> None:
        """Add the `loss` and `loss_weight` of a model output."""
        values = torch.stack([loss.detach(), loss_weight.detach().to(loss, non_blocking=True)])
        self._interval_sums = values if self._interval_sums is None else self._interval_sums + values

    def pop_interval_mean(self) -> float | None:
        """Return the mean since the last call, or None if no token was predicted. Every rank must call this."""
        sums = torch.zeros(2) if self._interval_sums is None else self._interval_sums.cpu()
        sums = distributed.all_reduce_sum(sums.double())
        self._interval_sums = None
        self._run_sums += sums
        return _compute_ratio(sums)

    def compute_run_mean(self) -> float | None:
        """Return the mean over all batches, or None if no token was predicted. Every rank must call this."""
        self.pop_interval_mean()
        return _compute_ratio(self._run_sums)


def _compute_ratio(sums: Tensor) -> float | None:
    loss_sum, weight_sum = sums.tolist()
    return loss_sum / weight_sum if weight_sum else None
