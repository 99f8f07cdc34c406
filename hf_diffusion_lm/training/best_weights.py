"""Protection against overfitting: a run that repeats its data ends on the weights with the best validation loss."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState

from .arguments import DiffusionTrainingArguments as Arguments
from .ema import EMACallback
from .sharding import get_local_shard
from .time_budget import TimeBudgetCallback

MIN_EPOCHS = 2
MAX_PARAMETERS = 2**28
_FIRST_STEP = 100
_STEP_GROWTH = 1.25


def _get_interval_index(step: int) -> int:
    return math.floor(math.log(max(step, 1) / _FIRST_STEP, _STEP_GROWTH))


class BestWeightsCallback(TrainerCallback):
    """Evaluates whenever the step count has grown by a quarter, and restores the best weights when the run ends.

    The intervals are geometric because overfitting can start at any fraction of a long run.

    Attributes:
        weights (`dict[str, Tensor]`): The best EMA weights so far, sharded like the parameters.
        loss (`float`): Their validation loss.
        step (`int`): Their step, or 0 before the first evaluation.
    """

    def __init__(self, ema: EMACallback, time_budget: TimeBudgetCallback) -> None:
        self._ema = ema
        self._time_budget = time_budget
        self.start_tracking(None)

    def start_tracking(self, model: nn.Module | None) -> None:
        """Start a run of `model`. With `None` or over `MAX_PARAMETERS` trainable parameters, the callback is idle."""
        parameters = {} if model is None else dict(model.named_parameters())
        parameters = {name: value for name, value in parameters.items() if value.requires_grad}
        self._parameters = parameters if sum(map(Tensor.numel, parameters.values())) <= MAX_PARAMETERS else {}
        self._is_due = False
        self.weights: dict[str, Tensor] = {}
        self.loss = math.inf
        self.step = 0

    def record_weights(self, loss: float, step: int) -> None:
        """Copy the current EMA, or without one the parameters, as the best weights."""
        self.weights = {
            name: value.detach().clone() for name, value in (self._ema.averages or self._parameters).items()
        }
        self.loss = loss
        self.step = step

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Request an evaluation at the end of each interval, and at the end of a run that has had one."""
        step = state.global_step
        is_repeating = step >= _FIRST_STEP and (state.epoch or 0) >= MIN_EPOCHS
        ends_interval = is_repeating and _get_interval_index(step) > _get_interval_index(step - 1)
        ends_run = self.step > 0 and self._time_budget.progress >= 1
        self._is_due = bool(self._parameters) and (ends_interval or ends_run)
        control.should_evaluate |= self._is_due

    def on_evaluate(
        self, args: Arguments, state: TrainerState, control: TrainerControl, metrics: Mapping[str, float], **_: object
    ) -> None:
        """Record the weights if the requested evaluation is the best so far."""
        if self._is_due and metrics.get("eval_loss", math.inf) < self.loss:
            self.record_weights(metrics["eval_loss"], state.global_step)
        self._is_due = False

    @torch.no_grad()
    def on_train_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Leave the best weights in the model, unless the run was stopped early."""
        if self._parameters and 0 < self.step < state.global_step and self._time_budget.progress >= 1:
            for name, parameter in self._parameters.items():
                get_local_shard(parameter).copy_(get_local_shard(self.weights[name]))
            if state.is_world_process_zero:
                tqdm.write(f"Keeping the weights of step {self.step}, which had the best validation loss.")
        self.weights = {}
