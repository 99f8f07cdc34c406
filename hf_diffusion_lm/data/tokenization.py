"""Tokenizing a corpus into a store, and the cache key and metadata of that store."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash
from transformers import PreTrainedTokenizerBase

from ..models.special_tokens import get_eos_token_id
from .chat_templates import DEFAULT_CHAT_TEMPLATE
from .corpus import Corpus
from .encoding import get_special_tokens, get_unknown_token_id
from .examples import EncodedExample, Example, iter_example_batches
from .store import read_index, write_store
from .summary import StoreMetadata
from .unknown_tokens import UnknownTokenCounts

CACHE_VERSION = 3
_METADATA_FILE = "metadata.json"
_OPTIONS_WITHOUT_EFFECT = ("train_file", "validation_file", "max_seq_length", "max_unknown_fraction", "shuffle_buffer")


def set_default_chat_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Give `tokenizer` the default chat template if it has none."""
    if tokenizer.chat_template is None:
        tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE


@dataclass
class CorpusEncoder:
    """An `ExampleEncoder` for a corpus. An oversized record gets no tokens."""

    corpus: Corpus
    tokenizer: PreTrainedTokenizerBase
    prefix: Sequence[int]
    has_prompts: bool = False
    has_chats: bool = False

    def __call__(self, examples: Sequence[Example]) -> list[EncodedExample]:
        self.has_prompts = self.has_prompts or any(example.prompt for example in examples)
        if self.has_prompts and not all(isinstance(example.prompt, str) for example in examples):
            self.has_chats = True
            set_default_chat_template(self.tokenizer)
        # An oversized example always ends its batch.
        if self.corpus.is_oversized(examples[-1]):
            examples = [*examples[:-1], Example("")]
        return self.corpus.encode(self.tokenizer, examples, self.prefix)


def compute_cache_key(
    corpus: Corpus, tokenizer: PreTrainedTokenizerBase | None, prefix: Sequence[int], legacy_seed: int | None
) -> str:
    """Return a hash of the content, the tokenizer and the options that affect a store."""
    options = {name: value for name, value in asdict(corpus.args).items() if name not in _OPTIONS_WITHOUT_EFFECT}
    sources = [source for source in (corpus.source, corpus.validation_source) if source is not None]
    contents = [[source.compute_fingerprint(), source.describe_files(), source.describe_unused()] for source in sources]
    key = [CACHE_VERSION, options, contents, _describe_tokenizer(tokenizer), list(prefix), legacy_seed]
    return xxhash.xxh3_128_hexdigest(json.dumps(key).encode())


def _describe_tokenizer(tokenizer: PreTrainedTokenizerBase | None) -> object:
    if tokenizer is None:
        return None
    if tokenizer.is_fast:
        # Truncation and padding remain from the previous call.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        from datasets.fingerprint import Hasher

        rules = Hasher.hash(tokenizer)
    special_tokens = [get_special_tokens(tokenizer), tokenizer.special_tokens_map]
    return [rules, special_tokens, tokenizer.chat_template or DEFAULT_CHAT_TEMPLATE]


def tokenize_corpus(
    corpus: Corpus, tokenizer: PreTrainedTokenizerBase | None, prefix: Sequence[int], directory: Path
) -> None:
    """Write the store and its metadata to `directory`. If `tokenizer` is `None`, train one and save it there too."""
    corpus.load()
    source = corpus.source
    is_new_tokenizer = tokenizer is None
    if tokenizer is None:
        tokenizer = corpus.train_tokenizer()
    if (eos_token_id := get_eos_token_id(tokenizer)) is None:
        raise ValueError("The tokenizer has neither an eos_token nor a sep_token to end a record or a document.")
    encoder = CorpusEncoder(corpus, tokenizer, prefix)
    unknown_training = UnknownTokenCounts()
    unknown_validation = UnknownTokenCounts()

    def encode_and_count(examples: Sequence[Example]) -> list[EncodedExample]:
        encoded = encoder(examples)
        if not is_new_tokenizer:  # a new tokenizer covers its data
            unknown_training.update(tokenizer, encoded)
        return encoded

    labels = write_store(directory, corpus.iter_training(), encode_and_count, eos_token_id if source.packing else None)
    if not read_index(directory)[:, 0].any():
        cause = (
            "its records are too long: pass --packing true" if corpus.num_oversized_records else "validation has it all"
        )
        raise ValueError(f"{source.name} leaves no tokens to train on, since {cause}.")
    has_unknown_token = not is_new_tokenizer and get_unknown_token_id(tokenizer) is not None
    # Encoding the validation chats also reports a template error before training instead of after it.
    if has_unknown_token or any(example.prompt for example in corpus.validation):
        for batch in iter_example_batches(corpus.validation):
            unknown_validation.update(tokenizer, encoder(batch))

    source_notes = source.describe_files() + source.describe_unused()
    if corpus.validation_source is not None:
        validation_notes = corpus.validation_source.describe_files() + corpus.validation_source.describe_unused()
        source_notes += [f"Validation data: {line}" for line in validation_notes]
    metadata = StoreMetadata(
        packing=bool(source.packing),
        validation=corpus.validation,
        labels=labels,
        has_prompts=encoder.has_prompts,
        has_chats=encoder.has_chats,
        num_oversized_records=corpus.num_oversized_records,
        unknown_training=unknown_training,
        unknown_validation=unknown_validation,
        columns=source.parser.used_columns,
        removal_notes=corpus.notes,
        source_notes=source_notes,
    )
    fields = vars(metadata) | {
        "unknown_training": vars(unknown_training),
        "unknown_validation": vars(unknown_validation),
    }
    (directory / _METADATA_FILE).write_text(json.dumps(fields, default=str))
    if is_new_tokenizer:
        tokenizer.save_pretrained(directory)


def read_metadata(directory: Path) -> StoreMetadata:
    """Return the metadata that `tokenize_corpus` wrote."""
    fields = json.loads((directory / _METADATA_FILE).read_bytes())
    fields["validation"] = [Example(*values) for values in fields["validation"]]
    for name in ("unknown_training", "unknown_validation"):
        fields[name] = UnknownTokenCounts(**fields[name])
    return StoreMetadata(**fields)
