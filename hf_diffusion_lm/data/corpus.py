"""`Corpus`: the training and validation examples of one run, before tokenization."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from transformers import PreTrainedTokenizerBase

from .arguments import MAX_SEQ_LENGTH, DataArguments
from .chat_templates import DEFAULT_CHAT_TEMPLATE, ChatRenderer
from .encoding import unescape_special_tokens
from .examples import EncodedExample, Example, encode_examples
from .overlap import OverlapFilter
from .sources import Source
from .splitting import Split, create_split, create_split_from_validation
from .stream import TokenStream
from .tokenizers import LookupEncoder, choose_vocab_size, is_prose, train_tokenizer

STREAM_HEAD_CHARACTERS = 2**24
LONG_DOCUMENT_CHARACTERS = 2048
# Longer records cannot fit in any sequence, and are dropped without being tokenized.
MAX_TOKENIZED_RECORD_CHARACTERS = 16 * MAX_SEQ_LENGTH
_MAX_IN_MEMORY_CHARACTERS = 2**25
_MAX_BPE_CHARACTERS = 2**27
_PROSE_SAMPLE_CHARACTERS = 2**18


def take_characters(examples: Iterable[Example], num_characters: int) -> Iterator[Example]:
    """Yield the shortest prefix of `examples` that has `num_characters` characters."""
    for example in examples:
        yield example
        num_characters -= len(example.text) + len(example.prompt)
        if num_characters <= 0:
            return


@dataclass
class Corpus:
    """Reads the sources, decides on packing, and splits the examples. For a stream it reads only the head.

    Attributes:
        split (`Split`): Set by `load`.
        validation (`list[Example]`): Set by `load`.
        notes (`list[str]`): Summary lines about removed training data, which contain counts only.
    """

    args: DataArguments
    source: Source
    validation_source: Source | None
    split: Split = field(init=False)
    validation: list[Example] = field(init=False)
    notes: list[str] = field(default_factory=list)
    num_oversized_records: int = 0
    _rows: list[Example] | None = None
    _lookup_encoder: LookupEncoder | None = None

    stream_class = TokenStream

    def load(self) -> None:
        """Resolve `source.packing`, and compute the split."""
        source = self.source
        packing = source.packing
        if packing is None:
            source.packing = source.file_format == "text"
        limit = STREAM_HEAD_CHARACTERS if self.args.streaming else _MAX_IN_MEMORY_CHARACTERS
        rows = list(take_characters(source.iter_examples(), limit))
        is_complete = sum(len(example.text) + len(example.prompt) for example in rows) < limit
        self._rows = rows if is_complete or self.args.streaming else None
        del rows
        if packing is None and source.file_format not in ("text", "fasta", "a3m", "smiles"):
            source.packing = self._infer_packing(self.iter_examples())

        if self.validation_source is None:
            self.split = self._create_split(is_head=self.args.streaming and not is_complete)
            self.validation = list(self.split.iter_validation(self.iter_examples()))
        else:
            self.validation_source.packing = source.packing
            self.validation = list(self.validation_source.iter_examples())
            self.split = self._create_split_from_validation()
            if count := sum(1 for _ in self.split.iter_validation(self.iter_examples())):
                self.notes.append(f"Training records removed because they also occur in validation: {count:,}.")
        if source.packing:
            self._remove_overlap()

    def iter_examples(self) -> Iterator[Example]:
        """Yield the examples of both sides of the split."""
        if self._rows is None:
            return self.source.iter_examples()
        examples = self.source.split_long_documents(self._rows) if self.source.packing else iter(self._rows)
        return take_characters(examples, STREAM_HEAD_CHARACTERS) if self.args.streaming else examples

    def iter_training(self) -> Iterator[Example]:
        """Yield the training examples, without oversized records."""
        return self._read_training() if self._training is None else iter(self._training)

    @cached_property
    def _training(self) -> list[Example] | None:
        return None if self._rows is None else list(self._read_training())

    def _read_training(self) -> Iterator[Example]:
        self.num_oversized_records = 0
        for example in self.split.iter_training(self.iter_examples()):
            if (example.prompt or len(example.text) > MAX_TOKENIZED_RECORD_CHARACTERS) and self.is_oversized(example):
                self.num_oversized_records += 1
            else:
                yield example

    def is_oversized(self, example: Example) -> bool:
        """Return whether `example` is a record that is dropped without being tokenized."""
        return not self.source.packing and example.num_characters > MAX_TOKENIZED_RECORD_CHARACTERS

    def encode(
        self, tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example], prefix: Sequence[int]
    ) -> list[EncodedExample]:
        """Tokenize training examples."""
        if self._lookup_encoder is None or any(example.prompt for example in examples):
            return encode_examples(tokenizer, examples, prefix)
        texts = [example.text for example in examples]
        return [EncodedExample(ids, 0, text) for ids, text in zip(self._lookup_encoder(texts), texts, strict=True)]

    def train_tokenizer(self) -> PreTrainedTokenizerBase:
        """Train the tokenizer of `args.tokenizer_name`, or the one that suits the data."""
        kind = self.args.tokenizer_name or self._choose_tokenizer_kind()
        vocab_size = (self.args.bpe_vocab_size or self._choose_vocab_size()) if kind == "bpe" else 0
        if kind == "bpe":  # merges must not be learned from validation data
            examples = take_characters(self.iter_training(), _MAX_BPE_CHARACTERS)
        else:  # an alphabet must cover the validation data, and all of a stream
            examples = chain(
                self.source.iter_examples() if self.args.streaming else self.iter_training(), self.validation
            )
        tokenizer = train_tokenizer(kind, self._iter_tokenizer_texts(examples), vocab_size)
        if kind in ("char", "byte"):
            self._lookup_encoder = LookupEncoder(kind, tokenizer)
        return tokenizer

    def _choose_tokenizer_kind(self) -> str:
        texts = self._iter_tokenizer_texts(take_characters(self.iter_training(), _PROSE_SAMPLE_CHARACTERS))
        if is_prose("".join(text[:_PROSE_SAMPLE_CHARACTERS] for text in texts)):
            return "bpe"
        return self.args.get_alphabet_tokenizer_kind()

    def _choose_vocab_size(self) -> int:
        examples = take_characters(self.iter_training(), STREAM_HEAD_CHARACTERS)
        return choose_vocab_size(sum(map(len, self._iter_tokenizer_texts(examples))))

    def _iter_tokenizer_texts(self, examples: Iterable[Example]) -> Iterator[str]:
        renderer = None
        for example in examples:
            if not example.prompt:
                yield example.text
                continue
            has_extra_fields = not isinstance(example.prompt, str) and any(len(m) > 2 for m in example.prompt)
            if example.reply or example.tools or has_extra_fields:
                if renderer is None:
                    tokenizer = train_tokenizer("byte", [])
                    tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE
                    renderer = ChatRenderer(tokenizer)
                yield unescape_special_tokens(renderer.render_reply(example.get_messages(), example.tools)[0])
                continue
            yield example.prompt_text
            yield example.text

    def _infer_packing(self, examples: Iterable[Example]) -> bool:
        """Pack a table if long documents have a third of its characters and are not isolated outliers."""
        num_rows = num_long_rows = num_characters = num_long_characters = 0
        for example in examples:
            if example.prompt or example.label:
                return False
            num_rows += 1
            num_characters += len(example.text)
            if len(example.text) > LONG_DOCUMENT_CHARACTERS:
                num_long_rows += 1
                num_long_characters += len(example.text)
        return 3 * num_long_characters > num_characters and num_long_rows >= min(10, num_rows / 100)

    def _create_split(self, is_head: bool) -> Split:
        args = self.args
        return create_split(self.source, self.iter_examples(), args.validation_fraction, args.split_seed, is_head)

    def _create_split_from_validation(self) -> Split:
        return create_split_from_validation(self.validation, self.iter_examples(), self.args.split_seed)

    def _remove_overlap(self) -> None:
        overlap_filter = OverlapFilter(self.validation)
        if self.validation_source is not None:
            overlap_filter.include_short_lines_if_sampled(self.iter_examples())
        num_overlapping, num_characters = overlap_filter.count_overlap(self.split.iter_training(self.iter_examples()))
        if self.validation_source is None and 2 * num_overlapping > num_characters:
            self.notes.append(
                f"The text repeats itself: {num_overlapping / num_characters:.0%} of the training text also occurs in "
                "validation, so validation figures do not measure generalization."
            )
        elif num_overlapping or self.args.streaming:
            self.split.overlap_filter = overlap_filter
            if num_overlapping:
                self.notes.append(f"Training characters removed for overlap with validation: {num_overlapping:,}.")
