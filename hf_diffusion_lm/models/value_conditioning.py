"""Conditioning on a continuous value.

The value is quantized to one of `num_classes` levels, evenly spaced between consecutive `value_knots`. A level
is passed as a class label, so label dropout and classifier-free guidance apply to it. Its embedding is piecewise linear
in the value (Gorishniy et al., 2022), so nearby values share their parameters and no level needs examples of its own.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .configuration import DiffusionLMConfig

# The tails get their own segments, because guidance is mostly used to reach them.
_KNOT_QUANTILES = (0, 0.002, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 0.998, 1)
_LEVELS_PER_SEGMENT = 256


def parse_value(name: str, value: object) -> float:
    """Convert a number or its text to a float, or raise a `ValueError` that names `name` unless it is finite."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} must be a finite number, got {value!r:.80}.")
    return number


def fit_value_fields(value_name: str, values: Sequence[float] | np.ndarray) -> dict[str, object]:
    """Return the fields of `DiffusionLMConfig` for a model that is conditioned on `values`."""
    knots = np.unique(np.quantile(values, _KNOT_QUANTILES, method="nearest")).tolist()
    if len(knots) < 2:
        raise ValueError(f"Every value of {value_name!r} is {knots[0]}, so there is nothing to condition on.")
    num_levels = (len(knots) - 1) * _LEVELS_PER_SEGMENT + 1
    return {"value_name": value_name, "value_knots": knots, "num_classes": num_levels, "class_names": None}


def quantize_value(value: float, knots: Sequence[float], num_levels: int) -> int:
    """Return the level of `value`. A value outside the knots gets the nearest level."""
    return round(float(np.interp(value, knots, np.linspace(0, num_levels - 1, len(knots)))))


def convert_value_to_class_id(config: DiffusionLMConfig, value: object, *, clip: bool = False) -> int:
    """Return the entry of `class_labels` that conditions a model on `value`.

    Args:
        config (`DiffusionLMConfig`): The config of a model that was trained with `--value_column`.
        value (`float`): The value, in the units of that column.
        clip (`bool`): Whether a value outside the training range becomes the nearest one inside it, and not an error.

    Returns:
        `int`: The value's level.
    """
    knots = config.value_knots
    if knots is None or config.num_classes is None:
        raise ValueError(f"value={value!r} was given, but this model was not trained with --value_column.")
    number = parse_value("value", value)
    if not clip and not knots[0] <= number <= knots[-1]:
        raise ValueError(
            f"value={number:g} is outside the training range of {config.value_name!r}, {knots[0]:g} to {knots[-1]:g}."
        )
    return quantize_value(number, knots, config.num_classes)


class ValueEmbedding(nn.Embedding):
    """Embeds a level. `weight` has a row for the slope of each segment, one for the offset, and one for "no value".

    Args:
        num_levels (`int`): The number of levels. Level `num_levels` means "no value".
        num_segments (`int`): The number of intervals between knots.
        width (`int`): The size of an embedding.
    """

    def __init__(self, num_levels: int, num_segments: int, width: int) -> None:
        super().__init__(num_segments + 2, width)
        self.num_levels = num_levels
        self.num_segments = num_segments

    def forward(self, levels: Tensor) -> Tensor:
        """Map `levels` of shape `[batch_size]` to embeddings of shape `[batch_size, width]`."""
        positions = levels[:, None] * (self.num_segments / (self.num_levels - 1))
        fractions = (positions - torch.arange(self.num_segments, device=levels.device)).clamp(0, 1) - 0.5
        has_value = (levels < self.num_levels)[:, None]
        features = torch.cat([fractions * has_value, has_value.float(), (~has_value).float()], 1)
        return (features[..., None].to(self.weight.dtype) * self.weight).sum(1)
