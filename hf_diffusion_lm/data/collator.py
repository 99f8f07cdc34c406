"""The layout of one training sequence, and the collation of sequences into a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..losses.length_buckets import LengthBuckets
from ..models.configuration import DiffusionLMConfig
from ..models.modeling import IGNORE_INDEX

TokenIds = Sequence[int] | np.ndarray | Tensor
# `input_ids`, and optionally `labels`, `attention_mask` and the integer `class_labels`.
Features = Mapping[str, Any]

_MAX_CACHED_WIDTHS = 2**14


@dataclass(frozen=True)
class SequenceTemplate:
    """The layout `prefix, prompt, target, EOS padding, suffix` of a model's sequences.

    Args:
        length (`int`): The total number of tokens.
        prefix (`Sequence[int]`): Unscored ids that start each sequence, such as BOS or `[CLS]`.
        suffix (`Sequence[int]`): Unscored ids that end each sequence, such as `[SEP]`.
        eos_padding_id (`int`, *optional*): The scored id that pads a record to `length`. `None` for packed text.
        record_padding_id (`int`, *optional*): Replaces every EOS after a record's first, as UDLM's checkpoints expect.
        length_buckets (`LengthBuckets`, *optional*): Pads each record to its bucket's width, and not to `length`.
    """

    length: int
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    eos_padding_id: int | None = None
    record_padding_id: int | None = None
    length_buckets: LengthBuckets | None = None
    _widths: dict[tuple[int, int], int] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_config(cls, config: DiffusionLMConfig, length: int | None = None) -> "SequenceTemplate":
        """Return the template of a model. `length` defaults to `config.sequence_length`."""
        return cls(
            length=length or config.sequence_length,
            prefix=config.prefix_token_ids or (),
            suffix=config.suffix_token_ids or (),
            eos_padding_id=config.eos_token_id if config.records else None,
            length_buckets=config.get_length_buckets(),
            record_padding_id=config.record_padding_token_id,
        )

    @property
    def content_length(self) -> int:
        """The number of positions between the prefix and the suffix."""
        return self.length - len(self.prefix) - len(self.suffix)

    def build_sequence(self, token_ids: TokenIds, prompt_length: int = 0, class_id: int | None = None) -> Features:
        """Apply the template to one example. An example that exceeds `content_length` is not truncated.

        Args:
            token_ids (`Sequence[int]`): The prompt followed by the target.
            prompt_length (`int`): The number of leading `token_ids` that are not scored.
            class_id (`int`, *optional*): The index of the example's class.

        Returns:
            `input_ids` and `labels` as int64 arrays of equal length, and `class_labels` if `class_id` is set.
        """
        start = len(self.prefix)
        end = start + len(token_ids)
        if self.length_buckets is not None:
            key = (prompt_length, len(token_ids) - prompt_length + 1)
            if (width := self._widths.get(key)) is None:
                width, _ = self.length_buckets.find_width(*key)
                if len(self._widths) < _MAX_CACHED_WIDTHS:
                    self._widths[key] = width
            end = max(end + 1, start + prompt_length + width)
        elif self.eos_padding_id is not None:
            end = max(end + 1, start + self.content_length)
        input_ids = np.full(end + len(self.suffix), self.eos_padding_id or 0, dtype=np.int64)
        input_ids[start : start + len(token_ids)] = token_ids
        if self.eos_padding_id is not None and self.record_padding_id is not None:
            input_ids[start + len(token_ids) + 1 :] = self.record_padding_id
        labels = input_ids.copy()
        labels[: start + prompt_length] = IGNORE_INDEX
        if self.prefix or self.suffix:
            input_ids[:start] = self.prefix
            input_ids[end:] = self.suffix
            labels[end:] = IGNORE_INDEX
        features: dict[str, np.ndarray | int] = {"input_ids": input_ids, "labels": labels}
        if class_id is not None:
            features["class_labels"] = class_id
        return features


class DiffusionCollator:
    """Right-pad sequences into a batch. Padding is masked and not scored. Noise is drawn later, by the model."""

    def __call__(self, rows: Sequence[Features | TokenIds]) -> dict[str, Tensor]:
        """Collate a batch.

        Args:
            rows: Lists of token ids, or mappings with `input_ids` and optionally `labels` (default: `input_ids`),
                `attention_mask` and `class_labels`.

        Returns:
            `input_ids` and `labels` of shape `(batch_size, length)`; `attention_mask` of that shape if any sequence
            is padded or has one; `class_labels` of shape `(batch_size,)` if the sequences have them.
        """
        features: list[Features] = [row if isinstance(row, Mapping) else {"input_ids": row} for row in rows]
        input_ids = _pad_sequences([row["input_ids"] for row in features], 0)
        labels = _pad_sequences([row.get("labels", row["input_ids"]) for row in features], IGNORE_INDEX)
        batch = {"input_ids": input_ids, "labels": labels}
        if any("attention_mask" in row or len(row["input_ids"]) < input_ids.shape[1] for row in features):
            masks = [row.get("attention_mask", np.ones(len(row["input_ids"]), np.int64)) for row in features]
            batch["attention_mask"] = _pad_sequences(masks, 0)
            batch["labels"] = labels.masked_fill(batch["attention_mask"] == 0, IGNORE_INDEX)
        if "class_labels" in features[0]:
            batch["class_labels"] = torch.tensor([int(row["class_labels"]) for row in features])
        return batch


def _pad_sequences(sequences: list[TokenIds], padding_value: int) -> Tensor:
    padded = np.full((len(sequences), max(map(len, sequences))), padding_value, dtype=np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence.cpu().numpy() if isinstance(sequence, Tensor) else sequence
    return torch.from_numpy(padded)
