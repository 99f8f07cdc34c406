"""The record reader of every command: files, datasets and the built-in text, as examples."""

import os
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from transformers.utils import logging

from .arguments import ReadingArguments
from .columns import CONVENTIONAL_COLUMNS, RowParser
from .examples import Example
from .files import find_files, get_file_format, hash_files, iter_passages
from .formats import LINE_NUMBERED_FORMATS, NumberedRows, iter_dataset_rows, iter_table_rows
from .passages import MAX_UNSPLIT_CHARACTERS, align_passages, split_into_passages

if TYPE_CHECKING:
    import datasets

logger = logging.get_logger(__name__)

# A function that starts reading one file, or one shard of a dataset.
Shard = Callable[[], Iterator[Example]]

_MAX_STREAM_HASH_BYTES = 2**32
_MAX_LISTED_NAMES = 50


class Source(ABC):
    """A collection of examples that can be read repeatedly.

    Args:
        args (`ReadingArguments`): The column options.
        packing (`bool`, *optional*): `False` keeps each row, or each line of a text file, as one example. Otherwise
            long documents are split into passages. `True` also rejects prompts and labels.

    Attributes:
        name (`str`): A name without local directories, since model cards show it.
        file_format (`str`, *optional*): The format, for a source that has one.
        num_empty_rows (`int`): The number of rows without text in the latest pass.
    """

    name: str
    file_format: str | None = None
    prompts_only = False
    aligns_passages = True

    def __init__(self, args: ReadingArguments, packing: bool | None = None) -> None:
        if self.file_format == "text" and (options := args.get_named_columns()):
            raise ValueError(
                f"{self.name} is read as plain text, which has no columns for --{next(iter(options))}. "
                "If it is a table, pass --file_format."
            )
        self.args = args
        self.packing = packing
        self.parser = RowParser(args)
        self.num_empty_rows = 0

    @abstractmethod
    def get_shards(self, seed: int | None = None) -> list[Shard]:
        """Return the parts that can be read independently, shuffled if `seed` is set."""

    @abstractmethod
    def compute_fingerprint(self, streaming: bool = False) -> str:
        """Return a hash of the content. With `streaming`, its cost is bounded."""

    def iter_examples(self, seed: int | None = None) -> Iterator[Example]:
        """Yield every example, with the shards shuffled if `seed` is set. Raise a `ValueError` if there is none."""
        self.parser = RowParser(self.args, self.prompts_only)
        self.num_empty_rows = 0
        is_empty = True
        for shard in self.get_shards(seed):
            for example in shard():
                is_empty = is_empty and not (example.prompt or example.text.strip())
                yield example
        if is_empty:
            raise ValueError(f"{self.name} is empty: it contains no text, or only a header.")

    def describe_files(self) -> list[str]:
        """Return summary lines that name the files, if there are several."""
        return []

    def describe_unused(self) -> list[str]:
        """Return summary lines for everything that the latest pass did not turn into an example."""
        lines = []
        if columns := self.parser.get_unused_columns():
            lines.append(f"Unused columns: {format_names(columns)}.")
        if keys := list(self.parser.message_keys):
            lines.append(f"Message keys that are unused unless the chat template reads them: {format_names(keys)}.")
        lines += [f"{description}: {count:,}." for description, count in self.parser.anomalies.most_common(10)]
        skipped = Counter({"rows with no text": self.num_empty_rows}) + self.parser.skipped
        return lines + [f"Skipped {description}: {count:,}." for description, count in skipped.items()]

    def split_long_documents(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Split each very long document into passages. Some corpora, such as text8, are a single cell."""
        for example in examples:
            if len(example.text) > MAX_UNSPLIT_CHARACTERS and not example.prompt and example.label is None:
                yield from self._convert_passages(split_into_passages(example.text))
            else:
                yield example

    def _convert_passages(self, passages: Iterable[str]) -> Iterator[Example]:
        passages = align_passages(passages) if self.aligns_passages else passages
        return (Example(passage, continues=index > 0) for index, passage in enumerate(passages))

    def _parse_rows(self, rows: NumberedRows, location: str) -> Iterator[Example]:
        for number, row in rows:
            try:
                examples = self.parser.parse(row)
            except ValueError as error:
                raise ValueError(f"{location} {number}: {error}") from None
            if not examples:
                self.num_empty_rows += 1
            elif self.packing and (examples[0].prompt or examples[0].label):
                raise ValueError(f"{location} {number} has a prompt or a label, which --packing true does not support.")
            yield from examples if self.packing is False else self.split_long_documents(examples)


def format_names(names: Sequence[str]) -> str:
    """Quote and join `names`, abbreviating a long list."""
    listing = ", ".join(f"{name!r:.80}" for name in names[:_MAX_LISTED_NAMES])
    return listing + (f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else "")


def _shuffle_shards(shards: list[Shard], seed: int | None) -> list[Shard]:
    return shards if seed is None else random.Random(seed).sample(shards, len(shards))


class FileSource(Source):
    """The files of one format that `pattern` names: a file, a directory or a glob. See `Source` for the rest."""

    def __init__(self, pattern: str | os.PathLike[str], args: ReadingArguments, packing: bool | None = None) -> None:
        self.paths, self.unused_paths = find_files(os.fspath(pattern))
        path_by_format = {args.file_format or get_file_format(path): path for path in reversed(self.paths)}
        if len(path_by_format) > 1:
            formats = ", ".join(f"{file_format} ({path.name})" for file_format, path in path_by_format.items())
            raise ValueError(f"{pattern} mixes file formats: {formats}. Select one with a glob, such as 'data/*.csv'.")
        (self.file_format,) = path_by_format
        self.name = self.paths[0].name + (f" and {len(self.paths) - 1} more files" if len(self.paths) > 1 else "")
        super().__init__(args, packing)

    def get_shards(self, seed: int | None = None) -> list[Shard]:
        return _shuffle_shards([partial(self._read_file, path) for path in self.paths], seed)

    def compute_fingerprint(self, streaming: bool = False) -> str:
        return f"{self.file_format} {hash_files(self.paths, _MAX_STREAM_HASH_BYTES if streaming else None)}"

    def describe_files(self) -> list[str]:
        if len(self.paths) == 1:
            return []
        # Files with a rare extension come first, since they are the most likely to be unintended.
        counts = Counter(path.suffix for path in self.paths)
        paths = sorted(self.paths, key=lambda path: counts[path.suffix])
        return [f"Files: {format_names([path.name for path in paths])}."]

    def describe_unused(self) -> list[str]:
        names = [path.name for path in self.unused_paths]
        return ([f"Unused files: {format_names(names)}."] if names else []) + super().describe_unused()

    def _read_file(self, path: Path) -> Iterator[Example]:
        if self.file_format == "text" and self.packing is not False:
            return self._convert_passages(iter_passages(path))
        named_columns = self.args.get_named_columns()
        column_names = {name.strip().casefold() for name in named_columns.values()}
        if named_columns.keys() <= {"label_column", "value_column"}:
            column_names.update(CONVENTIONAL_COLUMNS)
        rows = iter_table_rows(path, column_names, self.file_format, self.parser.skipped)
        return self._parse_rows(rows, f"{path}, {'line' if self.file_format in LINE_NUMBERED_FORMATS else 'record'}")


class DatasetSource(Source):
    """The rows of a `datasets.Dataset` or `datasets.IterableDataset`. See `Source` for the other arguments."""

    def __init__(
        self,
        dataset: "datasets.Dataset | datasets.IterableDataset",
        args: ReadingArguments,
        packing: bool | None = None,
    ) -> None:
        # A tensor format would change the cells' types. A transform defines the rows.
        has_transform = getattr(dataset, "format", {}).get("type") == "custom"
        self.dataset = dataset if has_transform else dataset.with_format(None)
        self.name = "a datasets.Dataset"
        # `IterableDataset.shard` changes the result of `take` and `skip`, so only `from_hub` sets this.
        self._num_shards = 1
        super().__init__(args, packing)

    @classmethod
    def from_hub(
        cls, split: str, args: ReadingArguments, packing: bool | None = None, streaming: bool = False
    ) -> "DatasetSource":
        """Load one split of `args.dataset_name`."""
        import datasets

        name = str(args.dataset_name)
        dataset = datasets.load_dataset(
            name, args.dataset_config_name, split=split, streaming=streaming, revision=args.dataset_revision
        )
        source = cls(dataset, args, packing)
        source.name = Path(name).resolve().name if Path(name).exists() else name
        source._num_shards = dataset.num_shards if streaming else 1
        return source

    def get_shards(self, seed: int | None = None) -> list[Shard]:
        return _shuffle_shards([partial(self._read_shard, index) for index in range(self._num_shards)], seed)

    def compute_fingerprint(self, streaming: bool = False) -> str:
        if streaming and self.args.dataset_name and Path(self.args.dataset_name).is_dir():
            return hash_files(find_files(self.args.dataset_name)[0], _MAX_STREAM_HASH_BYTES)
        if streaming and not hasattr(self.dataset, "__len__"):
            # A remote stream is not downloaded, so only its declared sizes are available.
            splits = (self.dataset.info.splits or {}).values()
            return str([self.dataset.num_shards, [(split.num_examples, split.num_bytes) for split in splits]])
        if self.args.dataset_name:
            return self.dataset._fingerprint
        # The fingerprint of a caller's dataset can be random, or unaffected by a change to its generator's input.
        digest = xxhash.xxh3_128()
        for _, row in iter_dataset_rows(self.dataset):
            digest.update(ascii(row).encode())
        return digest.hexdigest()

    def parse_dataset(self, dataset: "datasets.Dataset | datasets.IterableDataset", name: str) -> Iterator[Example]:
        """Yield the examples of a part of the dataset, which error messages call `name`."""
        return self._parse_rows(iter_dataset_rows(dataset), f"{name}, row")

    def _read_shard(self, index: int) -> Iterator[Example]:
        if self._num_shards == 1:
            return self.parse_dataset(self.dataset, self.name)
        return self.parse_dataset(self.dataset.shard(self._num_shards, index), f"{self.name}, shard {index}")


class BuiltInSource(Source):
    """Text that every Python installation has, so that a first run needs no file and no network."""

    name = "Python's documentation (pydoc_data.topics)"
    file_format = "text"

    @cached_property
    def text(self) -> str:
        """The documentation's distinct paragraphs. Its topics repeat some, which would leak into validation."""
        from pydoc_data.topics import topics

        paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
        return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))

    def get_shards(self, seed: int | None = None) -> list[Shard]:
        texts = self.text.split("\n\n") if self.packing is False else [self.text]
        return [partial(map, Example, texts)]

    def compute_fingerprint(self, streaming: bool = False) -> str:
        return xxhash.xxh3_128_hexdigest(self.text.encode())


def read_prompts(pattern: str | os.PathLike[str], args: ReadingArguments) -> list[Example]:
    """Read prompts for generation, and log a warning for whatever is skipped or unused.

    Args:
        pattern (`str`): A file, a directory or a glob.
        args (`ReadingArguments`): The format and column options.

    Returns:
        One example per row, or per nonblank line of a text file. Its `prompt` is the prompt column if there is one,
        otherwise the text column, or the chat before its final assistant reply.
    """
    source = FileSource(pattern, args, packing=False)
    source.prompts_only = True
    examples = list(source.iter_examples())
    for line in source.describe_unused():
        logger.warning("%s: %s", source.name, line)
    return examples
