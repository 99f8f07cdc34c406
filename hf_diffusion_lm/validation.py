"""Argument validation, so that each kind of error has one message."""

import difflib
import math
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import field
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

# Size limits that several packages share. docs/limits.md lists all limits.
MAX_SEQUENCE_LENGTH = 2**20
MAX_SEQUENCES = 2**22
MAX_BATCH_SIZE = 2**16
MAX_BATCH_TOKENS = 2**25
MAX_VOCAB_SIZE = 2**22

_MAX_LISTED_CHOICES = 20


def format_suggestion(value: object, choices: Collection[str]) -> str:
    """Return a sentence that names the `choices` closest to `value`, or all of them if none is close."""
    choices_by_folded_name = {choice.casefold(): choice for choice in choices}
    # A long list is never printed in full, so its closest entries are suggested regardless of their distance.
    cutoff = 0.6 if len(choices) <= _MAX_LISTED_CHOICES else 0
    matches = difflib.get_close_matches(str(value).casefold(), choices_by_folded_name, cutoff=cutoff)
    if matches:
        return f"Did you mean {' or '.join(repr(choices_by_folded_name[match]) for match in matches)}?"
    return f"Choose from: {', '.join(choices)}."


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise a `ValueError` unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. {format_suggestion(value, choices)}")


def validate_options(owner: str, names: Iterable[str], supported_names: Collection[str]) -> None:
    """Raise a `ValueError` for the first of `names` that the function or class `owner` does not support."""
    for name in names:
        validate_choice(f"{owner} option", name, supported_names)


def validate_integer(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> None:
    """Raise a `ValueError` unless `value` is an integer in `[minimum, maximum]`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        interval = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        raise ValueError(f"{name} must be an integer {interval}, got {value!r}.")


def validate_number(
    name: str, value: object, minimum: float = 0, maximum: float = math.inf, *, exclusive_minimum: bool = False
) -> None:
    """Raise a `ValueError` unless `value` is a finite number in `[minimum, maximum]`, or `(minimum, maximum]`."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (math.isfinite(number) and minimum <= number <= maximum) or (exclusive_minimum and number == minimum):
        lower_bound = f"above {minimum}" if exclusive_minimum else f"of at least {minimum}"
        upper_bound = f" and at most {maximum}" if maximum < math.inf else ""
        raise ValueError(f"{name} must be a finite number {lower_bound}{upper_bound}, got {value!r}.")


def convert_to_tensor(name: str, value: object) -> Tensor:
    """Convert a tensor, array or nested list to a tensor, or raise a `ValueError` that names the parameter."""
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must be numbers, in rows of equal length, got {value!r:.80}.") from None


def validate_ids(name: str, ids: Tensor, size: int) -> None:
    """Raise a `ValueError` unless all `ids` are integers in `[0, size)`. This synchronizes with their device."""
    if ids.is_floating_point():
        raise ValueError(f"{name} must contain integers, got {ids.dtype}.")
    ids = ids.cpu()
    out_of_range = (ids < 0) | (ids >= size)
    if out_of_range.any():
        first_id = int(ids[out_of_range][0])
        raise ValueError(f"{name} contains the id {first_id}, which is out of range: ids are 0 to {size - 1}.")


def validate_shape(name: str, value: Tensor | None, input_ids: Tensor) -> None:
    """Raise a `ValueError` unless `value` is `None` or has the batch size and length of `input_ids`."""
    if value is not None and value.shape != input_ids.shape[:2]:
        raise ValueError(f"{name} has shape {list(value.shape)}, but the token ids have {list(input_ids.shape[:2])}.")


def validate_model_path(name_or_path: str | os.PathLike[str]) -> None:
    """Raise a `FileNotFoundError` for a missing path that cannot be a repository id on the Hub."""
    path = os.fspath(name_or_path)
    if not os.path.exists(path) and (path.startswith((".", "/", "~")) or path.count("/") > 1):
        raise FileNotFoundError(f"The directory {path} does not exist.")


def broadcast_to_batch(name: str, value: object, batch_size: int) -> list[Any]:
    """Return one value for each of `batch_size` prompts, from a single value or a sequence of that length."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * batch_size
    if len(value) != batch_size:
        raise ValueError(f"{name} lists {len(value)} values for {batch_size} prompts: pass one, or one per prompt.")
    return list(value)


def cli_field(default: object, description: str) -> Any:
    """Declare a dataclass field that is also a command-line flag, with `description` as its help text."""
    return field(default=default, metadata={"help": description})
