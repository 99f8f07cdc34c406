"""Choosing validation data, and keeping it out of the training data."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_intdigest

from .examples import Example
from .overlap import OverlapFilter
from .sources import Source

DEFAULT_FRACTION = 0.1
MAX_DEFAULT_CHARACTERS = 2**18
# A prompt with more distinct completions than this can be an instruction that unrelated records share.
_MAX_COMPLETIONS_PER_GROUP = 4


@dataclass
class Split:
    """Assigns examples to training or validation, by a hash of their content or by their offset in a document.

    A group stays on one side: the repeats of a record, the completions of a prompt, or the chats with one opening.

    Attributes:
        seed (`int`): The seed of the hash.
        validation_keys (`set[int]`): The keys of the held-out groups.
        shared_prompts (`set[int]`): The keys of prompts that are too frequent to define a group.
        training_lengths (`list[int]`, *optional*): If set, training gets this many leading characters of each document.
        overlap_filter (`OverlapFilter`, *optional*): Removes validation text from packed training text.
    """

    seed: int
    validation_keys: set[int] = field(default_factory=set)
    shared_prompts: set[int] = field(default_factory=set)
    training_lengths: list[int] | None = None
    overlap_filter: OverlapFilter | None = None

    def hash_text(self, text: str) -> int:
        """Return the seeded hash of `text`, ignoring surrounding whitespace."""
        return xxh3_64_intdigest(text.strip().encode(), self.seed)

    def get_record_key(self, example: Example) -> int:
        """Return the hash of the example's text, or of its whole chat."""
        return self.hash_text(example.text if example.conversation_hash is None else str(example.conversation_hash))

    def get_prompt_key(self, example: Example) -> int:
        """Return the hash of the prompt, or of a chat's messages before its first reply."""
        if not isinstance(example.prompt, str):
            replies = (
                index for index, message in enumerate(example.prompt) if index and message["role"] == "assistant"
            )
            example = Example("", example.prompt[: next(replies, None)])
        return self.hash_text(example.prompt_text)

    def get_key(self, example: Example) -> int:
        """Return the key of the example's group."""
        if not example.prompt:
            return xxh3_64_intdigest(example.text.strip().encode(), self.seed)
        key = self.get_prompt_key(example)
        return self.get_record_key(example) if key in self.shared_prompts else key

    def iter_training(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Yield the training part of `examples`."""
        examples = self._iter_side(examples, is_validation=False)
        return examples if self.overlap_filter is None else self.overlap_filter.remove_overlap(examples)

    def iter_validation(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Yield the validation part of `examples`."""
        return self._iter_side(examples, is_validation=True)

    def _iter_side(self, examples: Iterable[Example], is_validation: bool) -> Iterator[Example]:
        if self.training_lengths is not None:
            yield from _cut_documents(examples, iter(self.training_lengths), is_validation)
            return
        is_previous_selected = False
        for example in examples:
            is_selected = (self.get_key(example) in self.validation_keys) == is_validation
            if is_selected:
                yield example._replace(continues=False) if example.continues and not is_previous_selected else example
            is_previous_selected = is_selected


def _cut_documents(examples: Iterable[Example], lengths: Iterator[int], is_validation: bool) -> Iterator[Example]:
    remaining_length = 0
    continues = False
    for example in examples:
        if not example.continues:
            remaining_length = next(lengths)
            continues = False
        if text := example.text[remaining_length:] if is_validation else example.text[:remaining_length]:
            yield Example(text, continues=continues)
            continues = True
        remaining_length = max(remaining_length - len(example.text), 0)


class ExampleIndex:
    """The keys and the size of every example, from one pass over the data, at about 32 bytes per example."""

    def __init__(self, split: Split, examples: Iterable[Example]) -> None:
        keys = array("Q")
        record_keys = array("Q")
        sizes = array("q")
        document_starts = array("q")
        for example in examples:
            if not example.continues:
                document_starts.append(len(keys))
            keys.append(split.get_key(example))
            record_keys.append(split.get_record_key(example) if example.prompt else keys[-1])
            sizes.append(len(example.text) or example.num_characters)
        self.keys = np.asarray(keys)
        self.record_keys = np.asarray(record_keys)
        self.sizes = np.asarray(sizes)
        self.document_sizes = np.add.reduceat(self.sizes, np.asarray(document_starts))

    def get_fraction(self, fraction: float | None, num_characters: int) -> float:
        """Return `fraction`, or the default for data of this size."""
        return fraction or min(DEFAULT_FRACTION, MAX_DEFAULT_CHARACTERS / num_characters)

    def has_long_text_files(self, source: Source) -> bool:
        """Return whether the source has too few text files, or too long ones, to hold out whole files."""
        num_documents = len(self.document_sizes)
        return source.file_format == "text" and (num_documents < 20 or len(self.sizes) > 4 * num_documents)

    def compute_training_lengths(self, fraction: float) -> list[int]:
        """Return the length of each document without its last `fraction`."""
        return (self.document_sizes - np.ceil(self.document_sizes * fraction).astype(int)).tolist()

    def ungroup_frequent_prompts(self, max_group_size: float) -> set[int]:
        """Give each record its own key where a prompt has many completions. Return the keys of those prompts."""
        if np.array_equal(self.keys, self.record_keys):
            return set()
        keys, groups = np.unique(self.keys, return_inverse=True)
        distinct_pairs = np.unique(self.keys ^ self.record_keys, return_index=True)[1]
        num_completions = np.bincount(groups[distinct_pairs], minlength=len(keys))
        is_shared = (num_completions > _MAX_COMPLETIONS_PER_GROUP) & (np.bincount(groups, self.sizes) > max_group_size)
        if len(keys) == 1:
            is_shared[0] = True
        self.keys = np.where(is_shared[groups], self.record_keys, self.keys)
        return set(keys[is_shared].tolist())


def select_validation_keys(source: Source, keys: np.ndarray, weights: np.ndarray, budget: float) -> set[int]:
    """Return the longest prefix of the sorted `keys` whose `weights` fit in `budget`, and at least one key."""
    if len(keys) < 2:
        raise ValueError(f"{source.name} has one distinct record, so none can be held out. Pass --validation_file.")
    count = np.searchsorted(weights.cumsum(), budget, "right")
    return set(keys[: np.clip(count, 1, len(keys) - 1)].tolist())


def create_split(
    source: Source, examples: Iterable[Example], fraction: float | None, seed: int, is_head: bool
) -> Split:
    """Hold out `fraction` of the characters. The result depends on neither the tokenizer nor the order of records.

    Args:
        source (`Source`): The source of `examples`.
        examples (`Iterable[Example]`): All examples, or the head of a stream.
        fraction (`float`, *optional*): Defaults to 0.1, up to `MAX_DEFAULT_CHARACTERS`.
        seed (`int`): The seed of the hash.
        is_head (`bool`): Whether more examples follow, so that the ends of documents are unknown.
    """
    split = Split(seed)
    index = ExampleIndex(split, examples)
    num_characters = int(index.sizes.sum())
    budget = index.get_fraction(fraction, num_characters) * num_characters
    if source.packing and not is_head:
        is_mostly_long = 2 * index.document_sizes[index.document_sizes > budget / 2].sum() > num_characters
        if is_mostly_long or index.has_long_text_files(source):
            split.training_lengths = index.compute_training_lengths(index.get_fraction(fraction, num_characters))
            return split

    split.shared_prompts = index.ungroup_frequent_prompts(budget / 4)
    keys, groups = np.unique(index.keys, return_inverse=True)
    group_sizes = np.bincount(groups, index.sizes)
    # A group that would dominate the validation data always stays in training.
    is_eligible = group_sizes <= max(budget / 4, 4 * np.median(group_sizes))
    weights = group_sizes
    if not source.packing:
        # Every record fills one sequence or is dropped, so a very long one must not count as hundreds.
        weights = np.bincount(groups, np.minimum(index.sizes, 8 * np.median(index.sizes)))
        num_characters = int(group_sizes[is_eligible].sum())
    budget = min(index.get_fraction(fraction, num_characters) * weights.sum(), weights[is_eligible].sum() / 2)
    split.validation_keys = select_validation_keys(source, keys[is_eligible], weights[is_eligible], budget)
    return split


def create_split_from_validation(validation: Sequence[Example], examples: Iterable[Example], seed: int) -> Split:
    """Return a split that excludes from `examples` each group that also occurs in the separate `validation` data."""
    split = Split(seed)
    if any(example.prompt for example in validation):
        index = ExampleIndex(split, examples)
        split.shared_prompts = index.ungroup_frequent_prompts(index.sizes.sum() / 100)
        counts = Counter(index.keys.tolist())
        prompts = {split.get_prompt_key(example) for example in validation}
        if 2 * sum(counts[key] for key in prompts) > len(index.keys):
            split.shared_prompts |= prompts  # the two files were split by record, not by prompt
    split.validation_keys = set(map(split.get_key, validation))
    return split
