"""Tokenization during training, for corpora that exceed memory or disk, with a position that checkpoints can store."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice, tee
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers.utils import logging

from .collator import Features, SequenceTemplate
from .examples import EncodedExample, Example, iter_example_batches
from .sources import Shard, Source
from .splitting import Split
from .store import ExampleEncoder

logger = logging.get_logger(__name__)

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class StreamPosition:
    """The start of a shuffle buffer in the source, and the progress within that buffer.

    Attributes:
        epoch (`int`): The number of completed passes over the source.
        shard_index (`int`): The index in this epoch's order of shards.
        example_index (`int`): The number of the shard's training examples before the buffer.
        pending_ids (`tuple[int, ...]`): Packed tokens before the buffer that did not fill a sequence.
        num_yielded (`int`): The number of the buffer's sequences that were yielded.
    """

    epoch: int = 0
    shard_index: int = 0
    example_index: int = 0
    pending_ids: tuple[int, ...] = ()
    num_yielded: int = 0


@dataclass(eq=False)
class TokenStream(IterableDataset):
    """An endless, deterministic stream of training sequences. It is endless so that no rank finishes first.

    Each buffer of `buffer_size` sequences is shuffled and then emptied. A position therefore needs no copy of the
    buffer, and a resumed stream is identical to an uninterrupted one. `datasets` loses its buffer on resuming.
    """

    source: Source
    split: Split
    encode_batch: ExampleEncoder
    template: SequenceTemplate
    separator_id: int | None
    class_ids: Mapping[str, int]
    buffer_size: int
    seed: int
    fingerprint: str = ""
    legacy_seed: int | None = None
    mean_sequence_length: int | None = None
    num_dropped_records: int = 0

    def __iter__(self) -> Iterator[Features]:
        worker = get_worker_info()
        reader = (worker.id, worker.num_workers) if worker else (0, 1)
        return (features for features, _, _ in self.iter_from(StreamPosition(), *reader))

    def iter_from(
        self, position: StreamPosition, reader_index: int, num_readers: int
    ) -> Iterator[tuple[Features, StreamPosition, int]]:
        """Yield `(sequence, buffer start, num_yielded)` for one of `num_readers` disjoint readers."""
        while True:
            is_empty = position == StreamPosition(position.epoch)
            for buffer, start in self._iter_buffers(position, reader_index, num_readers):
                seed = f"{self.seed} {reader_index} {start.epoch} {start.shard_index} {start.example_index}"
                random.Random(seed).shuffle(buffer)
                for index in range(start.num_yielded, len(buffer)):
                    is_empty = False
                    yield buffer[index], start, index + 1
            if is_empty:
                raise self._create_empty_reader_error(num_readers)
            position = StreamPosition(position.epoch + 1)

    def _create_empty_reader_error(self, num_readers: int) -> ValueError:
        return ValueError(f"{self.source.name} has too few records for {num_readers} readers. Remove --streaming.")

    def _get_shards(self, epoch: int) -> list[Shard]:
        if self.split.training_lengths is not None:  # these lengths follow the original order of the documents
            return [self.source.iter_examples]
        return self.source.get_shards(self.seed + epoch)

    def _iter_buffers(
        self, start: StreamPosition, reader_index: int, num_readers: int
    ) -> Iterator[tuple[list[Features], StreamPosition]]:
        """Yield the remaining buffers of one epoch. Earlier shards are not opened, nor earlier examples tokenized."""
        buffer: list[Features] = []
        pending_ids = list(start.pending_ids)
        located, examples = tee(self._iter_located_examples(start, reader_index, num_readers))
        encoded = self._iter_encoded(example for *_, example in examples)
        for (shard_index, example_index, example), item in zip(located, encoded, strict=True):
            buffer += self._build_sequences(example, item, pending_ids, num_readers)
            if len(buffer) >= self.buffer_size:
                yield buffer, start
                buffer = []
                start = StreamPosition(start.epoch, shard_index, example_index + 1, tuple(pending_ids))
        if pending_ids:
            buffer.append(self.template.build_sequence(pending_ids))
        yield buffer, start

    def _iter_located_examples(
        self, start: StreamPosition, reader_index: int, num_readers: int
    ) -> Iterator[tuple[int, int, Example]]:
        for shard_index, shard in islice(enumerate(self._get_shards(start.epoch)), start.shard_index, None):
            first_index = start.example_index if shard_index == start.shard_index else 0
            for index, example in islice(enumerate(self.split.iter_training(shard())), first_index, None):
                if (shard_index + index) % num_readers == reader_index:
                    yield shard_index, index, example

    def _iter_encoded(self, examples: Iterator[Example]) -> Iterator[EncodedExample]:
        for batch in iter_example_batches(examples):
            yield from self.encode_batch(batch)

    def _build_sequences(
        self, example: Example, encoded: EncodedExample, pending_ids: list[int], num_readers: int
    ) -> list[Features]:
        """Return the sequences that `example` completes. With packing, the remainder is left in `pending_ids`."""
        length = self.template.content_length
        if not self.source.packing:
            if 0 < len(encoded.input_ids) < length:
                class_id = None if example.label is None else self.class_ids[example.label]
                return [self.template.build_sequence(encoded.input_ids, encoded.prompt_length, class_id)]
            self.num_dropped_records += 1
            if self.num_dropped_records.bit_count() == 1:
                message = "Records dropped from the stream so far because they do not fit in %d tokens: %d."
                logger.warning(message, self.template.length, self.num_dropped_records)
            return []
        # With several readers, a reader's consecutive passages are not adjacent in the document.
        if pending_ids and self.separator_id is not None and (num_readers > 1 or not example.continues):
            pending_ids.append(self.separator_id)
        pending_ids += encoded.input_ids
        end = max(len(pending_ids) - 1, 0) // length * length
        sequences = [
            self.template.build_sequence(pending_ids[start : start + length]) for start in range(0, end, length)
        ]
        del pending_ids[:end]
        return sequences


class StreamLoader:
    """Batches of one rank's part of a `TokenStream`, with a state that is exact under workers and prefetching.

    Args:
        stream (`TokenStream`): The stream.
        batch_size (`int`): The number of sequences in a batch.
        collate_fn (`Callable`): Collates a list of sequences.
        rank (`int`): The index of this process.
        world_size (`int`): The number of processes.
        num_workers (`int`), pin_memory (`bool`), worker_init_fn (`Callable`, *optional*): As in `DataLoader`.
    """

    def __init__(
        self,
        stream: TokenStream,
        batch_size: int,
        collate_fn: Callable[[list[Features]], Batch],
        *,
        rank: int = 0,
        world_size: int = 1,
        num_workers: int = 0,
        pin_memory: bool = False,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> None:
        self.dataset = stream
        self.batch_size = batch_size
        self.collate_fn = collate_fn
        self.rank = rank
        self.world_size = world_size
        self._create_loader = partial(
            DataLoader, batch_size=None, num_workers=num_workers, pin_memory=pin_memory, worker_init_fn=worker_init_fn
        )
        self._positions = [StreamPosition()] * max(num_workers, 1)
        self._num_batches = 0
        self._num_batches_to_skip = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable position after the last batch that was yielded."""
        positions = [asdict(position) for position in self._positions]
        return {"num_batches": self._num_batches, "world_size": self.world_size, "positions": positions}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict`. Given only `num_batches`, read the stream from its start and skip that many."""
        if "positions" not in state:
            self._num_batches_to_skip = state["num_batches"]
            return
        saved_readers = (state["world_size"], len(state["positions"]))
        if saved_readers != (self.world_size, len(self._positions)):
            raise ValueError(
                f"The stream was saved with (processes, workers) = {saved_readers}, and cannot resume with "
                f"{(self.world_size, len(self._positions))}. Use the same dataloader_num_workers and process count."
            )
        self._num_batches = state["num_batches"]
        self._positions = [
            StreamPosition(**{**fields, "pending_ids": tuple(fields["pending_ids"])}) for fields in state["positions"]
        ]

    def __iter__(self) -> Iterator[Batch]:
        # With its own generator, the DataLoader does not advance the global RNG, from which noise is drawn.
        loader = self._create_loader(_WorkerBatches(self), generator=torch.Generator())
        for batch, position in loader:
            self._positions[self._num_batches % len(self._positions)] = position
            self._num_batches += 1
            if self._num_batches > self._num_batches_to_skip:
                yield batch

    def _iter_worker_batches(self, worker_id: int) -> Iterator[tuple[Batch, StreamPosition]]:
        # A DataLoader always starts with worker 0, which must continue the reader whose turn it is.
        num_workers = len(self._positions)
        index = (worker_id + self._num_batches) % num_workers
        reader_index = self.rank * num_workers + index
        sequences = self.dataset.iter_from(self._positions[index], reader_index, self.world_size * num_workers)
        while True:
            features, starts, counts = zip(*islice(sequences, self.batch_size), strict=True)
            yield self.collate_fn(list(features)), replace(starts[-1], num_yielded=counts[-1])


@dataclass(eq=False)
class _WorkerBatches(IterableDataset):
    loader: StreamLoader

    def __iter__(self) -> Iterator[tuple[Batch, StreamPosition]]:
        worker = get_worker_info()
        return self.loader._iter_worker_batches(worker.id if worker else 0)
