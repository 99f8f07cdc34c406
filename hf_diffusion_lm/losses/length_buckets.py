"""Length buckets: records are padded with EOS to one of a few widths, and not to the full sequence length.

The width reveals something about the length, so it is a latent variable with a stored distribution:
`p(x) >= p(width(x)) p(x | width(x))`. The bound includes `-log p(width)`, and generation samples a width first.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

_BUCKETS_PER_OCTAVE = 3
_MIN_BUCKET_WIDTH = 16


@dataclass(frozen=True)
class LengthBuckets:
    """A distribution over widths. A width counts a record's tokens, its EOS token and its EOS padding.

    Args:
        widths (`Sequence[int]`): The increasing widths.
        probs (`Sequence[float]`): The probability of each.
        content_length (`int`): The sequence length without the prefix and suffix tokens.
        template_length (`int`): The number of prefix and suffix tokens.
        excludes_prompt (`bool`): Whether the widths were measured after a prompt. Otherwise a prompt is the start of a
            record, and counts towards its width.
    """

    widths: Sequence[int]
    probs: Sequence[float]
    content_length: int
    template_length: int
    excludes_prompt: bool

    def __post_init__(self) -> None:
        if not self.widths or self.widths[0] < 1 or not (np.diff(self.widths) > 0).all():
            raise ValueError(f"length_buckets must be increasing positive integers, got {self.widths}.")
        if len(self.probs) != len(self.widths) or min(self.probs) <= 0 or abs(sum(self.probs) - 1) > 1e-6:
            raise ValueError(
                f"length_bucket_probs must be {len(self.widths)} positive numbers that sum to 1, got {self.probs}."
            )

    @classmethod
    def fit(cls, token_counts: np.ndarray, content_length: int, template_length: int, excludes_prompt: bool) -> Self:
        """Choose geometrically spaced widths for records of `token_counts` scored tokens, EOS included."""
        step_count = max(int(math.log2(content_length / _MIN_BUCKET_WIDTH) * _BUCKETS_PER_OCTAVE), 0)
        scales = 2 ** (-np.arange(step_count + 1) / _BUCKETS_PER_OCTAVE)
        widths = np.unique(np.ceil(content_length * scales)).astype(int)
        counts = np.bincount(np.searchsorted(widths, token_counts), minlength=len(widths))
        # An empty bucket would be untrained, so it is dropped. The widest stays, so that every record has a width.
        counts[-1] = max(counts[-1], 1)
        probs = counts[counts > 0] / counts.sum()
        return cls(widths[counts > 0].tolist(), probs.tolist(), content_length, template_length, excludes_prompt)

    def get_distribution(self, prompt_length: int) -> tuple[list[int], list[float]]:
        """Return the increasing numbers of tokens that may follow `prompt_length` tokens, and their probabilities."""
        capacity = max(self.content_length - prompt_length, 1)
        offset = 0 if self.excludes_prompt else prompt_length
        probs_by_width: dict[int, float] = {}
        for bucket, prob in zip(self.widths, self.probs, strict=True):
            if bucket > offset:
                width = min(bucket - offset, capacity)
                probs_by_width[width] = probs_by_width.get(width, 0) + prob
        total = sum(probs_by_width.values())
        return list(probs_by_width) or [capacity], [prob / total for prob in probs_by_width.values()] or [1.0]

    def find_width(self, prompt_length: int, token_count: int) -> tuple[int, float]:
        """Return the smallest width that holds `token_count` tokens, or else the largest, and its probability."""
        widths, probs = self.get_distribution(prompt_length)
        index = min(bisect_left(widths, token_count), len(widths) - 1)
        return widths[index], probs[index]

    def sample_width(self, prompt_length: int, uniform: float, min_width: int = 1) -> int:
        """Sample the number of tokens after a prompt from one `uniform` number, given it is at least `min_width`."""
        widths, probs = self.get_distribution(prompt_length)
        first_index = min(bisect_left(widths, min_width), len(widths) - 1)
        cumulative_probs = np.cumsum(probs[first_index:])
        return widths[first_index + int(np.searchsorted(cumulative_probs, uniform * cumulative_probs[-1]))]

    def compute_width_loss(self, loss_mask: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Return `-log p(width)` for each sequence, with shape `[batch_size]`. It is 0 where nothing is scored."""
        widths = loss_mask.sum(1).cpu()
        lengths = loss_mask.shape[1] if attention_mask is None else (attention_mask != 0).sum(1).cpu()
        prompt_lengths = (lengths - widths - self.template_length).clamp(min=0)
        pairs = zip(prompt_lengths.tolist(), widths.tolist(), strict=True)
        losses = [
            -math.log(self.find_width(prompt_length, width)[1]) if width else 0.0 for prompt_length, width in pairs
        ]
        return torch.tensor(losses, dtype=torch.float64, device="cpu")
