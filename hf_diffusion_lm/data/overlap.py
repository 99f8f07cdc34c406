"""Removing validation text from packed training text, where a shared span need not be a whole record."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import numpy as np

from .examples import Example, iter_example_batches

WINDOW_CHARACTERS = 128
MIN_LINE_CHARACTERS = 64
_WORD_OFFSETS = np.arange(0, WINDOW_CHARACTERS, 8)
_MULTIPLIERS = np.random.Generator(np.random.PCG64(0)).integers(2**64, size=len(_WORD_OFFSETS), dtype=np.uint64) | 1


class OverlapFilter:
    """Finds the validation text's windows of 128 characters, and its lines of 64 or more, in other text.

    Args:
        validation_examples (`Sequence[Example]`): The validation text.
    """

    def __init__(self, validation_examples: Sequence[Example]) -> None:
        hashes = [np.zeros(1, np.uint64)]
        self._all_lines: set[str] = set()
        for batch in iter_example_batches(validation_examples):
            text = _join_examples(batch)
            hashes.append(_hash_windows(text)[1])
            self._all_lines.update(_split_lines(text))
        self._all_lines.discard("")
        self._hashes = np.unique(np.concatenate(hashes))
        self._lines = {line for line in self._all_lines if len(line) >= MIN_LINE_CHARACTERS}

    def include_short_lines_if_sampled(self, examples: Iterable[Example]) -> None:
        """Match lines of any length, if `examples` contain most of the validation lines: these were sampled from it."""
        shared_lines: set[str] = set()
        for batch in iter_example_batches(examples):
            shared_lines |= self._all_lines.intersection(_split_lines(_join_examples(batch)))
        if 2 * sum(map(len, shared_lines)) > sum(map(len, self._all_lines)):
            self._lines = self._all_lines

    def count_overlap(self, examples: Iterable[Example]) -> tuple[int, int]:
        """Return the number of characters that `remove_overlap` would remove, and the total number."""
        num_overlapping = 0
        num_characters = 0
        for batch in iter_example_batches(examples):
            text = _join_examples(batch)
            num_overlapping += int(np.count_nonzero(self._get_overlap_mask(text)))
            num_characters += len(text)
        return num_overlapping, num_characters

    def remove_overlap(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Yield `examples` without the overlapping characters."""
        is_inside_document = False
        for batch in iter_example_batches(examples):
            mask = self._get_overlap_mask(_join_examples(batch))
            end = 0
            for example in batch:
                start = end + (not example.continues)
                end = start + len(example.text)
                is_inside_document = is_inside_document and example.continues
                text = example.text
                if mask[start:end].any():
                    text = "".join(compress(text, ~mask[start:end]))
                    if not text.strip():
                        continue
                yield Example(text, continues=is_inside_document)
                is_inside_document = True

    def _get_overlap_mask(self, text: str) -> np.ndarray:
        mask = np.zeros(len(text), bool)
        starts, hashes = _hash_windows(text)
        nearest = self._hashes[np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)]
        for start in starts[nearest == hashes].tolist():
            # Only some windows are hashed, so a shared span extends beyond the first and the last match.
            mask[max(start - WINDOW_CHARACTERS, 0) : start + 2 * WINDOW_CHARACTERS] = True
        if self._lines and not self._lines.isdisjoint(_split_lines(text)):
            start = 0
            for line in text.split("\n"):
                if line.strip() in self._lines:
                    mask[start : start + len(line) + 1] = True
                start += len(line) + 1
        return mask


def _join_examples(examples: Iterable[Example]) -> str:
    return "".join(example.text if example.continues else "\n" + example.text for example in examples)


def _split_lines(text: str) -> Iterator[str]:
    return map(str.strip, text.split("\n"))


def _hash_windows(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the hash of about one window in 32.

    A window is selected by its first 8 characters, so that equal text selects equal windows at any offset.
    """
    if len(text) < WINDOW_CHARACTERS:
        return np.zeros(0, np.int64), np.zeros(0, np.uint64)
    low_bytes = np.frombuffer(text.encode("utf-32-le"), np.uint32).astype(np.uint8)
    words: np.ndarray = np.ndarray(len(text) - 7, "<u8", low_bytes, strides=(1,))
    starts = np.flatnonzero(words[: len(text) - WINDOW_CHARACTERS + 1] * _MULTIPLIERS[0] < 2**59)
    return starts, words[starts[:, None] + _WORD_OFFSETS] @ _MULTIPLIERS
