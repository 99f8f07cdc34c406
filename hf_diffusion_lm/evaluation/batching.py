"""Grouping and collation of windows for a diffusion model."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from ..data.collator import DiffusionCollator
from ..models.modeling import DiffusionLM
from .sequences import Window


class WindowBatch(NamedTuple):
    """Validated, right-padded model inputs. Tensors have shape `(batch_size, length)`, class labels `(batch_size,)`."""

    clean_ids: Tensor
    loss_mask: Tensor
    attention_mask: Tensor | None
    class_labels: Tensor | None


def collate_windows(model: DiffusionLM, windows: Sequence[Window]) -> WindowBatch:
    """Pad `windows` into a batch, and validate it against `model`."""
    batch = DiffusionCollator()([window.row for window in windows])
    attention_mask = batch.get("attention_mask")
    class_labels = batch.get("class_labels")
    model.validate_inputs(batch["input_ids"], attention_mask, class_labels)
    clean_ids, loss_mask = model.get_loss_targets(batch["input_ids"], attention_mask, batch["labels"])
    return WindowBatch(clean_ids, loss_mask, attention_mask, class_labels)


def iter_window_groups(windows: Sequence[Window], min_window_count: int) -> Iterator[list[Window]]:
    """Yield groups of whole sequences, longest first, so that a batch needs little padding."""
    sequences = [list(group) for _, group in groupby(windows, lambda window: window.sequence_index)]
    sequences.sort(key=lambda sequence: -len(sequence[0].row["input_ids"]))
    group: list[Window] = []
    for sequence in sequences:
        group += sequence
        if len(group) >= min_window_count:
            yield group
            group = []
    if group:
        yield group
