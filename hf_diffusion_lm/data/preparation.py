"""`prepare_data`: from files or a dataset to training sequences, validation examples and a tokenizer."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import xxhash
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..losses.length_buckets import LengthBuckets
from ..models.configuration import DiffusionLMConfig
from ..models.special_tokens import add_missing_special_tokens, get_eos_token_id, get_token_config
from ..validation import validate_choice
from .arguments import DataArguments
from .cache import get_cache_directory
from .collator import Features, SequenceTemplate
from .corpus import Corpus
from .examples import Example
from .legacy import LegacyCorpus
from .sources import BuiltInSource, DatasetSource, FileSource, Source, format_names
from .store import PackedDataset, RecordDataset, hash_store, read_index
from .stream import TokenStream
from .summary import StoreMetadata, describe_default_tokenizer, summarize_data
from .tokenization import CorpusEncoder, compute_cache_key, read_metadata, set_default_chat_template, tokenize_corpus
from .tokenizers import TOKENIZER_KINDS
from .values import ValueLevels, resolve_value_fields, validate_class_labels

if TYPE_CHECKING:
    import datasets

DatasetLike: TypeAlias = "datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict"

DEFAULT_PACKED_LENGTH = 128
MAX_DEFAULT_RECORD_LENGTH = 1024
_MIN_BUCKET_SAVING = 0.3


@dataclass
class PreparedData:
    """The output of `prepare_data`.

    Attributes:
        train (`torch.utils.data.Dataset`): The training sequences. Iterable and endless with `streaming`.
        validation (`list[Example]`): The validation examples, for `evaluate_nelbo` or a trainer's `eval_dataset`.
        tokenizer (`PreTrainedTokenizerBase`): The tokenizer.
        settings (`dict`): The fields of `DiffusionLMConfig` that the data determines.
        name (`str`): The name of the file or the dataset.
        summary (`list[str]`): What was read and dropped. It names files, columns and labels.
        public_summary (`list[str]`): The counts of `summary`, for a model card.
        num_documents (`int`): The number of training records or documents; for a stream, in its head.
        mean_sequence_length (`int`): The mean number of tokens in a training sequence, EOS padding included.
        num_unknown_tokens (`int`): The number of out-of-vocabulary tokens in training and validation.
        fingerprint (`str`): A hash of the data, which a resumed run must reproduce.
    """

    train: PackedDataset | RecordDataset | TokenStream
    validation: list[Example]
    tokenizer: PreTrainedTokenizerBase
    settings: dict[str, Any]
    name: str
    summary: list[str]
    public_summary: list[str]
    num_documents: int
    mean_sequence_length: int
    num_unknown_tokens: int
    fingerprint: str

    def count_tokens(self, vocab_size: int, max_tokens: int = 2**22) -> np.ndarray:
        """Return how often each id is scored, of shape `(vocab_size,)`, in a sample of about `max_tokens` tokens."""
        num_sequences = max(1, max_tokens // self.settings["max_position_embeddings"])
        sequences: Iterable[Features]
        if isinstance(self.train, TokenStream):
            sequences = islice(self.train, num_sequences)
        else:
            stride = -(-len(self.train) // num_sequences)
            sequences = map(self.train.__getitem__, range(0, len(self.train), stride))
        labels = np.concatenate([sequence["labels"] for sequence in sequences])
        return np.bincount(labels[labels >= 0], minlength=vocab_size)


def prepare_data(
    args: "DataArguments | DatasetLike",
    model: PreTrainedModel | None = None,
    seed: int = 0,
    *,
    dataset: "DatasetLike | None" = None,
    legacy_seed: int | None = None,
) -> PreparedData:
    """Read, split and tokenize training data.

    Args:
        args (`DataArguments` or `datasets.Dataset`): The options, or a dataset to read with the default options.
        model (`DiffusionLM`, *optional*): A model whose tokenizer, sequence template and classes the data must use.
        seed (`int`): The seed of a stream's order. The split depends on `args.split_seed` instead.
        dataset (`datasets.Dataset`, *optional*): The data, instead of `args.train_file` or `args.dataset_name`. An
            `IterableDataset` is accepted, and so is a `DatasetDict` with `train` and optionally `validation`.
        legacy_seed (`int`, *optional*): To resume a run of version 0.1.0, its data seed. The split, the tokens and the
            fingerprint are then the ones that it had.

    Returns:
        `PreparedData`.
    """
    if not isinstance(args, DataArguments):
        if dataset is not None:
            raise ValueError(f"With dataset=, args must be a DataArguments, got {type(args).__name__}.")
        return prepare_data(DataArguments(), model, seed, dataset=args, legacy_seed=legacy_seed)
    source, validation_source = _open_sources(args, dataset)
    if legacy_seed is None:
        corpus = Corpus(args, source, validation_source)
    else:
        corpus = LegacyCorpus(args, source, validation_source, seed=legacy_seed)
    config = None if model is None else model.config
    tokenizer = _load_tokenizer(args.tokenizer_name, model)
    template = _create_template(args.record_layout, tokenizer, config)

    write = partial(tokenize_corpus, corpus, tokenizer, template.prefix)
    with tempfile.TemporaryDirectory() as scratch_directory:
        if args.streaming:  # only the head is stored, for its statistics
            directory = Path(scratch_directory)
            write(directory)
        else:
            directory = get_cache_directory(compute_cache_key(corpus, tokenizer, template.prefix, legacy_seed), write)
        store_hash = hash_store(directory)
        metadata = read_metadata(directory)
        index = read_index(directory)
        if tokenizer is None:
            tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    if metadata.has_chats:
        set_default_chat_template(tokenizer)
    metadata.unknown_training.validate(source.name, args.max_unknown_fraction)

    eos_token_id = get_eos_token_id(tokenizer)
    if config is None and args.record_layout == "wrapped":
        if eos_token_id is None:
            raise ValueError("record_layout='wrapped' requires a tokenizer with an EOS token.")
        template = replace(template, prefix=template.prefix or (eos_token_id,), suffix=(eos_token_id,))
    class_names = _resolve_class_names(corpus, metadata, len(index), config)
    class_ids = {name: class_id for class_id, name in enumerate(class_names)}
    value_fields = {}
    if args.value_column is not None:
        value_fields = resolve_value_fields(args.value_column, metadata.labels, index[:, 2], config)
        class_ids = ValueLevels(value_fields["value_knots"], value_fields["num_classes"])
    length = _resolve_sequence_length(args.max_seq_length, template, index[:, 0], metadata.packing, config)
    template = replace(
        template, length=length, eos_padding_id=None if metadata.packing else eos_token_id, length_buckets=None
    )
    settings: dict[str, Any] = get_token_config(tokenizer) if config is None else {"eos_token_id": eos_token_id}
    if config is None and args.record_layout == "padded":
        template = replace(template, record_padding_id=tokenizer.pad_token_id)
        settings["prefix_token_ids"] = list(template.prefix) or None
        settings["record_padding_token_id"] = tokenizer.pad_token_id
        settings["excluded_token_ids"] = sorted(set(settings["excluded_token_ids"]) - {tokenizer.pad_token_id})
    if config is None and args.record_layout == "wrapped":
        settings["prefix_token_ids"] = list(template.prefix)
        settings["suffix_token_ids"] = list(template.suffix)
    has_blocks = config is not None and config.block_size is not None  # such a model skips the blocks after EOS
    use_buckets = False if legacy_seed is not None or (has_blocks and not args.length_buckets) else args.length_buckets
    buckets, mean_length = _fit_length_buckets(use_buckets, template, index, metadata.has_prompts)
    template = replace(template, length_buckets=buckets)
    if buckets is not None or (config is not None and config.length_buckets is not None):
        settings["length_buckets"] = buckets and buckets.widths
        settings["length_bucket_probs"] = buckets and buckets.probs
    train: PackedDataset | RecordDataset | TokenStream
    if args.streaming:
        encoder = CorpusEncoder(corpus, tokenizer, template.prefix)
        train = corpus.stream_class(
            source, corpus.split, encoder, template, eos_token_id, class_ids, args.shuffle_buffer, seed
        )
    elif metadata.packing:
        train = PackedDataset(directory, template)
    else:
        train = RecordDataset(directory, template, [class_ids[label] for label in metadata.labels])
    train.legacy_seed = legacy_seed
    train.mean_sequence_length = mean_length
    train.fingerprint = store_hash if legacy_seed is not None else _compute_fingerprint(store_hash, corpus, metadata)

    settings["max_position_embeddings"] = length
    settings["records"] = not metadata.packing
    settings["trained_on_prompts"] = metadata.has_prompts
    if class_names:
        settings |= {"class_names": class_names, "num_classes": len(class_names)}
        if config is not None and config.value_knots is not None:
            settings |= {"value_name": None, "value_knots": None}
    settings |= value_fields
    summary, public_summary = summarize_data(
        source.name, metadata, index, template, args.streaming, has_values=bool(value_fields)
    )
    if config is None and args.tokenizer_name is None:
        is_bpe = bool(json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])
        kind = "bpe" if is_bpe else args.get_alphabet_tokenizer_kind()
        summary.insert(3, describe_default_tokenizer(kind, len(tokenizer)))
    if value_fields:
        summary.append(f"Values: from {value_fields['value_knots'][0]:g} to {value_fields['value_knots'][-1]:g}.")
    if isinstance(dataset, Mapping):
        used_splits = ("train", "validation") if isinstance(validation_source, DatasetSource) else ("train",)
        if unused_splits := [str(name) for name in dataset if name not in used_splits]:
            summary.append(f"Unused splits: {format_names(unused_splits)}.")
    return PreparedData(
        train=train,
        validation=metadata.validation,
        tokenizer=tokenizer,
        settings=settings,
        name=source.name,
        summary=summary,
        public_summary=public_summary,
        num_documents=len(index),
        mean_sequence_length=mean_length,
        num_unknown_tokens=metadata.unknown_training.num_unknown_tokens
        + metadata.unknown_validation.num_unknown_tokens,
        fingerprint=train.fingerprint,
    )


def _open_sources(args: DataArguments, dataset: "DatasetLike | None") -> tuple[Source, Source | None]:
    source: Source
    validation_source: Source | None = None
    has_validation_option = args.validation_file is not None or args.validation_fraction is not None
    if dataset is not None:
        if args.train_file is not None or args.dataset_name is not None:
            raise ValueError("Pass dataset= without train_file and dataset_name.")
        splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
        if not hasattr(splits.get("train"), "with_format"):
            raise ValueError(
                "prepare_data takes DataArguments, a datasets.Dataset or a DatasetDict with a 'train' split, "
                f"got {type(dataset).__name__}."
            )
        source = DatasetSource(splits["train"], args, args.packing)
        if "validation" in splits and not has_validation_option:
            validation_source = DatasetSource(splits["validation"], args)
    elif args.dataset_name is not None:
        source = DatasetSource.from_hub(args.train_split, args, args.packing, args.streaming)
        split = args.validation_split
        if split is None and not has_validation_option and "validation" in _get_split_names(source, args):
            split = "validation"
        if split is not None:
            validation_source = DatasetSource.from_hub(split, args, streaming=args.streaming)
    elif args.train_file is not None:
        source = FileSource(args.train_file, args, args.packing)
    else:
        source = BuiltInSource(args, args.packing)
    if args.validation_file is not None:
        validation_source = FileSource(args.validation_file, args)
    return source, validation_source


def _get_split_names(source: DatasetSource, args: DataArguments) -> Iterable[str]:
    import datasets

    return source.dataset.info.splits or datasets.get_dataset_split_names(
        args.dataset_name, args.dataset_config_name, revision=args.dataset_revision
    )


def _load_tokenizer(name: str | None, model: PreTrainedModel | None) -> PreTrainedTokenizerBase | None:
    """Return `None` if the tokenizer is to be trained on the data."""
    is_trained_on_data = name is None or name in TOKENIZER_KINDS
    if model is not None and model.tokenizer is not None:
        if name is not None:
            raise ValueError("A trained model keeps its own tokenizer. Remove tokenizer_name.")
        return model.tokenizer
    if model is not None and is_trained_on_data:
        raise ValueError("This model was saved with no tokenizer. Pass the one it was trained with as tokenizer_name.")
    if is_trained_on_data:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        kinds = ", ".join(TOKENIZER_KINDS)
        raise OSError(f"tokenizer_name {name!r} is none of {kinds}, and failed to load: {error}") from None
    if model is None:
        add_missing_special_tokens(tokenizer)
    return tokenizer


def _create_template(
    record_layout: str, tokenizer: PreTrainedTokenizerBase | None, config: DiffusionLMConfig | None
) -> SequenceTemplate:
    """Return the prefix and the suffix. The length and the padding depend on the data."""
    if config is not None:
        template = SequenceTemplate.from_config(config)
        has_layout = {"eos": True, "padded": template.record_padding_id is not None, "wrapped": bool(template.suffix)}
        if not has_layout[record_layout]:
            raise ValueError(
                f"record_layout={record_layout!r} applies to a new model. A trained model keeps its own layout."
            )
        return template
    if record_layout == "eos" or tokenizer is None:
        return SequenceTemplate(0)
    start_id = tokenizer.cls_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return SequenceTemplate(0, prefix=() if start_id is None else (start_id,))


def _resolve_class_names(
    corpus: Corpus, metadata: StoreMetadata, record_count: int, config: DiffusionLMConfig | None
) -> list[str]:
    """Return the model's class names if they cover the labels, and otherwise the sorted labels."""
    if corpus.args.label_column is None:
        return list(getattr(config, "class_names", None) or [])
    labels = set(metadata.labels)
    if corpus.args.streaming:
        labels.update(str(example.label) for example in corpus.source.iter_examples())
    for label in dict.fromkeys(str(example.label) for example in metadata.validation):
        if corpus.validation_source is not None and label not in labels:
            validate_choice("validation label", label, sorted(labels))
        labels.add(label)
    model_class_names = getattr(config, "class_names", None) or []
    if labels.issubset(model_class_names):
        return list(model_class_names)
    if not isinstance(corpus, LegacyCorpus):  # a run that has started must resume
        validate_class_labels(corpus.args.label_column, labels, record_count)
    return sorted(labels)


def _resolve_sequence_length(
    requested_length: int | None,
    template: SequenceTemplate,
    lengths: np.ndarray,
    packing: bool,
    config: DiffusionLMConfig | None,
) -> int:
    """Validate `requested_length`, or choose a length for the data. Most records must fit."""
    num_affix_tokens = len(template.prefix) + len(template.suffix)
    required_lengths = lengths + 1 + num_affix_tokens
    max_length = np.inf if config is None else config.backbone_context
    if requested_length is not None:
        length = requested_length
        if not num_affix_tokens < length <= max_length:
            raise ValueError(
                f"max_seq_length must be from {num_affix_tokens + 1} to {max_length} for this model, got {length}."
            )
    elif not packing:
        length = int(min(required_lengths.max(), MAX_DEFAULT_RECORD_LENGTH, max_length))
    elif config is not None and template.length < max_length:
        length = template.length
    else:
        length = int(min(DEFAULT_PACKED_LENGTH, max_length))
    num_too_long = int((required_lengths > length).sum())
    if not packing and 2 * num_too_long > len(lengths):
        raise ValueError(
            f"{num_too_long:,} of {len(lengths):,} records do not fit in {length} tokens; the longest needs "
            f"{required_lengths.max():,}. Raise --max_seq_length, or pass --packing true to split them."
        )
    return length


def _fit_length_buckets(
    is_requested: bool | None, template: SequenceTemplate, index: np.ndarray, has_prompts: bool
) -> tuple[LengthBuckets | None, int]:
    """Return the length buckets, if they are requested or save enough, and the resulting mean sequence length."""
    is_supported = template.eos_padding_id is not None and template.record_padding_id is None
    if is_requested and not is_supported:
        raise ValueError("length_buckets requires records that are padded with EOS, but the data has another layout.")
    if is_requested is False or not is_supported:
        return None, template.length
    lengths, prompt_lengths = index[index[:, 0] < template.content_length, :2].T
    template_length = template.length - template.content_length
    buckets = LengthBuckets.fit(lengths - prompt_lengths + 1, template.content_length, template_length, has_prompts)
    mean_content_length = min(np.dot(buckets.widths, buckets.probs) + prompt_lengths.mean(), template.content_length)
    mean_length = round(mean_content_length) + template_length
    if is_requested or mean_length <= (1 - _MIN_BUCKET_SAVING) * template.length:
        return buckets, mean_length
    return None, template.length


def _compute_fingerprint(store_hash: str, corpus: Corpus, metadata: StoreMetadata) -> str:
    # The store of a stream has only its head.
    stream_hash = corpus.source.compute_fingerprint(streaming=True) if corpus.args.streaming else None
    digest = xxhash.xxh3_128(json.dumps([store_hash, stream_hash, metadata.packing, metadata.labels]).encode())
    for example in metadata.validation:
        digest.update(json.dumps(example).encode())
    return digest.hexdigest()
