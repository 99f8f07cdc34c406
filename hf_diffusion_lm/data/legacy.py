"""The split, tokens and stream order of version 0.1.0, which a run that it started needs in order to resume."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, tee

import numpy as np
from transformers import PreTrainedTokenizerBase

from .chat_templates import ChatRenderer
from .collator import Features
from .corpus import LONG_DOCUMENT_CHARACTERS, Corpus
from .encoding import encode, encode_rendered
from .examples import EncodedExample, Example, remove_prefix
from .sources import DatasetSource
from .splitting import ExampleIndex, Split, select_validation_keys
from .stream import StreamPosition, TokenStream


class LegacySplit(Split):
    """Groups examples by their whole prompt."""

    def get_key(self, example: Example) -> int:
        return self.hash_text(example.prompt_text if example.prompt else example.text)


class LegacyTokenStream(TokenStream):
    """Shuffles through a sliding buffer, so it resumes by reading again from the start."""

    def iter_from(
        self, position: StreamPosition, reader_index: int, num_readers: int
    ) -> Iterator[tuple[Features, StreamPosition, int]]:
        sequences = enumerate(self._iter_shuffled(reader_index, num_readers), 1)
        for num_yielded, features in islice(sequences, position.num_yielded, None):
            yield features, position, num_yielded

    def _iter_shuffled(self, reader_index: int, num_readers: int) -> Iterator[Features]:
        generator = random.Random(f"{self.seed} {reader_index}")
        for epoch in count():
            buffer: list[Features] = []
            for features in self._iter_epoch(epoch, reader_index, num_readers):
                buffer.append(features)
                if len(buffer) > self.buffer_size:
                    index = generator.randrange(len(buffer))
                    yield buffer[index]
                    buffer[index] = buffer[-1]
                    buffer.pop()
            if not buffer:
                raise self._create_empty_reader_error(num_readers)
            generator.shuffle(buffer)
            yield from buffer

    def _iter_epoch(self, epoch: int, reader_index: int, num_readers: int) -> Iterator[Features]:
        source = self.source
        seed = self.seed + epoch if self.split.training_lengths is None else None
        if isinstance(source, DatasetSource) and seed is not None:
            all_examples = source.parse_dataset(source.dataset.shuffle(seed, buffer_size=1), source.name)
        else:
            all_examples = source.iter_examples(seed)
        examples, to_encode = tee(islice(self.split.iter_training(all_examples), reader_index, None, num_readers))
        pending_ids: list[int] = []
        for example, encoded in zip(examples, self._iter_encoded(to_encode), strict=True):
            yield from self._build_sequences(example, encoded, pending_ids, num_readers)
        if pending_ids:
            yield self.template.build_sequence(pending_ids)


@dataclass
class LegacyCorpus(Corpus):
    """A `Corpus` whose split depends on the training `seed`, and whose prompts are tokenized separately."""

    seed: int = 0

    stream_class = LegacyTokenStream

    def __post_init__(self) -> None:
        for source in (self.source, self.validation_source):
            if source is not None:
                source.aligns_passages = False

    def is_oversized(self, example: Example) -> bool:
        return False

    @staticmethod
    def encode(
        tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example], prefix: Sequence[int]
    ) -> list[EncodedExample]:
        encoded = []
        for example, target_ids in zip(examples, encode(tokenizer, [item.text for item in examples]), strict=True):
            if isinstance(example.prompt, str):
                prompt_ids = encode(tokenizer, [example.prompt])[0] if example.prompt else []
            else:
                prompt_ids = encode_rendered(tokenizer, [ChatRenderer(tokenizer).render_prompt(example.prompt)])[0]
            prompt_ids = remove_prefix(prompt_ids, prefix)
            encoded.append(EncodedExample(prompt_ids + target_ids, len(prompt_ids), example.prompt_text + example.text))
        return encoded

    def _choose_tokenizer_kind(self) -> str:
        return self.args.get_alphabet_tokenizer_kind()

    def _choose_vocab_size(self) -> int:
        return 4096

    def _infer_packing(self, examples: Iterable[Example]) -> bool:
        head = list(islice(examples, 200))
        sizes = [len(example.text) for example in head]
        is_conditional = any(example.prompt or example.label for example in head)
        return not is_conditional and 3 * sum(size for size in sizes if size > LONG_DOCUMENT_CHARACTERS) > sum(sizes)

    def _create_split(self, is_head: bool) -> Split:
        split = LegacySplit(self.seed)
        index = ExampleIndex(split, self.iter_examples())
        fraction = index.get_fraction(self.args.validation_fraction, int(index.sizes.sum()))
        if self.source.packing and not is_head and index.has_long_text_files(self.source):
            split.training_lengths = index.compute_training_lengths(fraction)
        else:
            keys, groups = np.unique(index.keys, return_inverse=True)
            weights = np.bincount(groups, index.sizes)
            split.validation_keys = select_validation_keys(self.source, keys, weights, fraction * index.sizes.sum())
        return split

    def _create_split_from_validation(self) -> Split:
        split = LegacySplit(self.seed)
        split.validation_keys = set(map(split.get_key, self.validation))
        return split

    def _remove_overlap(self) -> None:
        """Keep overlapping text, which the run has already trained on."""
