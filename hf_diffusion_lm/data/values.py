"""The `value_column` of the training data. Its values travel as the examples' labels."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..models.configuration import DiffusionLMConfig
from ..models.value_conditioning import fit_value_fields, parse_value, quantize_value

MAX_FRACTIONAL_CLASSES = 20


class ValueLevels(dict[str, int]):
    """Maps the text of any value to its level. A stream's values are not known in advance."""

    def __init__(self, knots: Sequence[float], num_levels: int) -> None:
        super().__init__()
        self.knots = knots
        self.num_levels = num_levels

    def __missing__(self, label: str) -> int:
        return quantize_value(float(label), self.knots, self.num_levels)


def resolve_value_fields(
    value_name: str, labels: Sequence[str], label_indices: np.ndarray, config: DiffusionLMConfig | None
) -> dict[str, Any]:
    """Return the config fields for the records' values. A model keeps its own if they cover the same property."""
    values = np.array(list(map(float, labels)))[label_indices]
    fields = fit_value_fields(value_name, values)
    knots = None if config is None or config.value_name != value_name else config.value_knots
    if knots is not None and knots[0] <= values.min() and values.max() <= knots[-1]:
        return {name: getattr(config, name) for name in fields}
    return fields


def validate_class_labels(column: str, labels: Collection[str], record_count: int) -> None:
    """Raise a `ValueError` if the distinct `labels` are measurements: fractional numbers, many or mostly unique."""
    try:
        values = [parse_value(column, label) for label in labels]
    except ValueError:
        return
    has_fractions = not all(value.is_integer() for value in values)
    if has_fractions and len(labels) > min(MAX_FRACTIONAL_CLASSES, record_count // 2):
        raise ValueError(
            f"--label_column {column!r} holds {len(labels):,} different numbers, and each would become a class. To "
            f"condition on a continuous property, train with --value_column {column!r}. Or give the classes names."
        )
