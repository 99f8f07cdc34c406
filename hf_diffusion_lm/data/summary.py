"""The data summary: what was read, held out and dropped."""

from dataclasses import dataclass

import numpy as np

from .collator import SequenceTemplate
from .examples import Example
from .tokenizers import MIN_PROSE_CHARACTERS
from .unknown_tokens import UnknownTokenCounts


@dataclass
class StoreMetadata:
    """Everything about tokenized data that is not in the token file or its index.

    Attributes:
        packing (`bool`): Whether documents are concatenated.
        validation (`list[Example]`): The validation examples.
        labels (`list[str]`): The training labels, in the order of the index.
        has_prompts (`bool`), has_chats (`bool`): Whether any example has one.
        num_oversized_records (`int`): The number of records that were dropped without being tokenized.
        unknown_training (`UnknownTokenCounts`), unknown_validation (`UnknownTokenCounts`): The counts for each side.
        columns (`dict[str, str]`): The role of each column that was read.
        removal_notes (`list[str]`): Summary lines that contain counts only.
        source_notes (`list[str]`): Summary lines that can name files and columns.
    """

    packing: bool
    validation: list[Example]
    labels: list[str]
    has_prompts: bool
    has_chats: bool
    num_oversized_records: int
    unknown_training: UnknownTokenCounts
    unknown_validation: UnknownTokenCounts
    columns: dict[str, str]
    removal_notes: list[str]
    source_notes: list[str]


def summarize_data(
    name: str,
    metadata: StoreMetadata,
    index: np.ndarray,
    template: SequenceTemplate,
    streaming: bool,
    *,
    has_values: bool = False,
) -> tuple[list[str], list[str]]:
    """Return the summary lines for the terminal, and those for a model card, which contain no value from the data."""
    lengths = index[:, 0]
    unit = "document" if metadata.packing else "record"
    if metadata.packing:
        layout = f"running text, packed into sequences of {template.length} tokens"
        alternative = "--packing false keeps each line or row whole"
    else:
        layout = f"whole records, one per sequence of {template.length} tokens"
        alternative = "--packing true concatenates them"
    if template.length_buckets is not None:
        layout = f"whole records, one per sequence of up to {template.length} tokens, in length buckets"
    num_validation = sum(not example.continues for example in metadata.validation)
    num_validation_characters = sum(len(example.text) for example in metadata.validation)
    counts = [
        f"{'Head of the stream' if streaming else 'Training'}: {_format_count(len(index), unit)}, {lengths.sum():,} "
        f"tokens; shortest {lengths.min():,}, median {int(np.median(lengths)):,}, longest {lengths.max():,}.",
        f"Validation: {_format_count(num_validation, unit)}, {num_validation_characters:,} characters.",
    ]
    if not metadata.packing:
        num_too_long = int((lengths >= template.content_length).sum()) + metadata.num_oversized_records
        dropped = f"{_format_count(num_too_long, unit)}, dropped from training. Raise --max_seq_length to keep them"
        counts.append(f"Too long: {dropped if num_too_long else 'none'}.")
    for side, unknown in (("training", metadata.unknown_training), ("validation", metadata.unknown_validation)):
        if unknown.num_unknown_tokens:
            count = _format_count(unknown.num_unknown_tokens, "unknown token")
            counts.append(f"Outside the vocabulary: {count} in {side} ({unknown.fraction:.2%}).")
    counts += metadata.removal_notes

    columns = ", ".join(f"{role} from {column!r}" for column, role in metadata.columns.items())
    summary = [f"Read {name}{f' ({columns})' if columns else ''} as {layout} ({alternative}).", *counts]
    public_summary = [f"Read as {layout}.", *counts]
    if (labels := metadata.labels) and not has_values:
        label_counts = np.bincount(index[:, 2])
        frequent = int(label_counts.argmax())
        rare = int(label_counts.argmin())
        summary.append(
            f"Labels: {len(labels):,}, from {labels[frequent]!r} ({label_counts[frequent]:,} records) "
            f"to {labels[rare]!r} ({label_counts[rare]:,})."
        )
        public_summary.append(f"Labels: {len(labels):,}.")
    return summary + metadata.source_notes, public_summary


def describe_default_tokenizer(kind: str, vocab_size: int) -> str:
    """Return the summary line that names the tokenizer, and the rule that chose it."""
    if kind == "bpe":
        return f"Tokenizer: bpe with {vocab_size:,} tokens, since the data is prose (--tokenizer_name selects another)."
    return (
        f"Tokenizer: {kind} with {vocab_size:,} tokens. Prose of {MIN_PROSE_CHARACTERS:,} characters or more gets bpe."
    )


def _format_count(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'' if count == 1 else 's'}"
