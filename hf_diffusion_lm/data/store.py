"""Tokenized training data on disk, and the map-style datasets that read it."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash
from torch.utils.data import Dataset

from .collator import DiffusionCollator, Features, SequenceTemplate
from .examples import EncodedExample, Example, iter_example_batches

ExampleEncoder = Callable[[Sequence[Example]], list[EncodedExample]]

TOKENS_FILE = "tokens.int32"
INDEX_FILE = "index.npy"
_INVERSE_GOLDEN_RATIO = 0.6180339887


def write_store(
    directory: Path, examples: Iterable[Example], encode_batch: ExampleEncoder, separator_id: int | None
) -> list[str]:
    """Write the concatenated tokens, and an index with one row `(length, prompt length, label index)` per document.

    Args:
        directory (`Path`): The output directory.
        examples (`Iterable[Example]`): The training examples.
        encode_batch (`ExampleEncoder`): Tokenizes a batch of examples.
        separator_id (`int`, *optional*): The token to write between documents.

    Returns:
        The labels, in the order of their indices.
    """
    index = array("q")
    label_indices: dict[str | None, int] = {}
    with (directory / TOKENS_FILE).open("wb") as file:
        for batch in iter_example_batches(examples):
            encoded = encode_batch(batch)
            for example, (input_ids, prompt_length, _) in zip(batch, encoded, strict=True):
                if example.continues:
                    index[-3] += len(input_ids)
                    continue
                if separator_id is not None and index:
                    input_ids.insert(0, separator_id)
                label_index = label_indices.setdefault(example.label, len(label_indices))
                index.extend((len(input_ids), prompt_length, label_index))
            # Unlike `ndarray.tofile`, `write` reports the cause of a failure.
            file.write(np.fromiter(chain.from_iterable(item.input_ids for item in encoded), np.int32).data)
    np.save(directory / INDEX_FILE, np.reshape(index, (-1, 3)))
    return [label for label in label_indices if label is not None]


def read_index(directory: Path) -> np.ndarray:
    """Return the index that `write_store` wrote, of shape `(num_documents, 3)`."""
    return np.load(directory / INDEX_FILE)


def hash_store(directory: Path) -> str:
    """Return a hash of the index and the tokens."""
    digest = xxhash.xxh3_128(read_index(directory).tobytes())
    with (directory / TOKENS_FILE).open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


class StoredDataset(Dataset):
    """Sequences from a memory-mapped token file.

    Attributes:
        tokens (`np.ndarray`): All training tokens.
        fingerprint (`str`): `PreparedData.fingerprint`, which checkpoints record.
        legacy_seed (`int`, *optional*): The `legacy_seed` of `prepare_data`.
        mean_sequence_length (`int`, *optional*): `PreparedData.mean_sequence_length`, which sets the batch size.
    """

    fingerprint = ""
    mean_sequence_length: int | None = None
    legacy_seed: int | None = None

    def __init__(self, directory: Path, template: SequenceTemplate) -> None:
        self.directory = directory
        self.template = template
        self.tokens = self._map_tokens()

    def _map_tokens(self) -> np.ndarray:
        return np.asarray(np.memmap(self.directory / TOKENS_FILE, np.int32, "r"))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"tokens": None}  # a spawned worker maps the file itself

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.tokens = self._map_tokens()


class PackedDataset(StoredDataset):
    """Consecutive windows of the concatenated documents. The last window wraps around, so every token is used."""

    offset = 0

    def start_epoch(self, epoch: int) -> None:
        """Shift the window boundaries, so that they differ between epochs."""
        self.offset = int(epoch * _INVERSE_GOLDEN_RATIO % 1 * self.template.content_length)

    def __len__(self) -> int:
        return -(-len(self.tokens) // self.template.content_length)

    def __getitem__(self, index: int) -> Features:
        start = range(len(self))[index] * self.template.content_length - self.offset
        positions = np.arange(start, start + min(self.template.content_length, len(self.tokens)))
        return self.template.build_sequence(self.tokens[positions % len(self.tokens)])


class RecordDataset(StoredDataset):
    """One sequence per record that fits the template. `class_ids` maps the store's label indices to the model's."""

    def __init__(self, directory: Path, template: SequenceTemplate, class_ids: list[int]) -> None:
        super().__init__(directory, template)
        index = read_index(directory)
        lengths = index[:, 0]
        self.index = np.column_stack([lengths.cumsum() - lengths, index])[lengths < template.content_length]
        self.class_ids = class_ids

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: int) -> Features:
        start, length, prompt_length, label_index = self.index[index].tolist()
        class_id = self.class_ids[label_index] if self.class_ids else None
        return self.template.build_sequence(self.tokens[start : start + length], prompt_length, class_id)

    def __getitems__(self, indices: Sequence[int]) -> list[Features]:
        """Return a `DataLoader`'s batch, padded to one length: most collators cannot pad `labels`."""
        rows = [self[index] for index in indices]
        if self.template.length_buckets is None:
            return rows
        columns = {name: values.numpy() for name, values in DiffusionCollator()(rows).items() if values.ndim == 2}
        return [{**row, **{name: values[index] for name, values in columns.items()}} for index, row in enumerate(rows)]
