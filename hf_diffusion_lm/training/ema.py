"""A power-function EMA of the weights (Karras et al., 2024), whose window grows with the run.

A fixed decay such as 0.9999 would leave the EMA of a short run near the initialization.
`torch.optim.swa_utils.AveragedModel` does not fit: it deep-copies the module, frozen parameters included, which FSDP2
modules reject, and it averages in the parameters' dtype.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .sharding import get_local_shard


class EMACallback(TrainerCallback):
    """Maintains an EMA of the trainable parameters, in at least float32 and sharded like them.

    At step n, `average += (1 - (1 - 1 / n) ** (power + 1)) * (parameter - average)`. Step i then has a weight
    proportional to `(i / n) ** power`, and the mean age of the EMA is `1 / (power + 2)` of the run.

    Args:
        power (`float`): The exponent.
    """

    def __init__(self, power: float) -> None:
        self.power = power
        self.parameters: dict[str, Tensor] = {}
        self.averages: dict[str, Tensor] = {}
        self._is_applied = False

    def start_tracking(self, model: nn.Module) -> None:
        """Initialize the EMA with the trainable parameters of `model`."""
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.averages = {
            name: value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)
            for name, value in self.parameters.items()
        }

    def stop_tracking(self) -> None:
        """Free the EMA, and leave the parameters unchanged."""
        self.parameters = {}
        self.averages = {}

    @torch.no_grad()
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Update the EMA."""
        if not self.parameters:
            return
        averages = [get_local_shard(average) for average in self.averages.values()]
        parameters = [get_local_shard(value).to(self.averages[name].dtype) for name, value in self.parameters.items()]
        torch._foreach_lerp_(averages, parameters, 1 - (1 - 1 / state.global_step) ** (self.power + 1))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Leave the EMA in the model."""
        self._copy_to_parameters(self.averages)
        self.stop_tracking()

    @contextmanager
    def apply_averages(self) -> Iterator[None]:
        """Copy the EMA into the parameters, and restore them on exit. Their addresses do not change."""
        if self._is_applied:
            yield
            return
        raw_values = {name: value.detach().clone() for name, value in self.parameters.items()}
        self._copy_to_parameters(self.averages)
        self._is_applied = True
        try:
            yield
        finally:
            self._copy_to_parameters(raw_values)
            self._is_applied = False

    @torch.no_grad()
    def _copy_to_parameters(self, values: dict[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            get_local_shard(parameter).copy_(get_local_shard(values[name]))
