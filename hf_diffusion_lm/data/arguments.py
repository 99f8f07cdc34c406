"""The data options of the commands and of `prepare_data`."""

from dataclasses import dataclass, field

from ..validation import cli_field, validate_choice, validate_integer, validate_number
from .files import FILE_FORMATS

MAX_SEQ_LENGTH = 2**17


@dataclass
class ReadingArguments:
    """Options that select a dataset, a file format and columns. Every command that reads records takes them.

    Args:
        dataset_name (`str`, *optional*): A dataset on the Hub, or a local dataset directory.
        dataset_config_name (`str`, *optional*): The configuration of `dataset_name`.
        dataset_revision (`str`, *optional*): The branch, tag or commit of `dataset_name`.
        text_column (`str`, *optional*): The column of text.
        label_column (`str`, *optional*): The column of class labels.
        value_column (`str`, *optional*): The column of a continuous property, in place of class labels.
        prompt_column (`str`, *optional*): The column of prompts.
        completion_column (`str`, *optional*): The column of completions.
        messages_column (`str`, *optional*): The column of chats.
        file_format (`str`, *optional*): The format of the files. Defaults to the format of their extension.
    """

    dataset_name: str | None = cli_field(None, "A dataset on the Hub, instead of files.")
    dataset_config_name: str | None = cli_field(None, "The configuration of dataset_name.")
    dataset_revision: str | None = cli_field(None, "The branch, tag or commit of dataset_name.")
    text_column: str | None = cli_field(None, "The column of text. Default: text, sentence, smiles, sequence, etc.")
    label_column: str | None = cli_field(None, "The column of class labels to condition on.")
    prompt_column: str | None = cli_field(None, "The column of prompts, which are neither noised nor scored.")
    completion_column: str | None = cli_field(None, "The column of completions, which follow the prompts.")
    messages_column: str | None = cli_field(None, "The column of chats. Each assistant turn is one record.")
    value_column: str | None = field(
        default=None, kw_only=True, metadata={"help": "The column of a continuous property to condition on."}
    )
    file_format: str | None = cli_field(None, f"One of {', '.join(FILE_FORMATS)}. Default: from the extension.")

    def __post_init__(self) -> None:
        targets = [name for name in ("text_column", "completion_column", "messages_column") if getattr(self, name)]
        if len(targets) > 1:
            raise ValueError(f"Pass {targets[0]} or {targets[1]}, not both.")
        if self.label_column and self.value_column:
            raise ValueError("Pass label_column or value_column, not both.")
        if self.messages_column and self.prompt_column:
            raise ValueError("Pass messages_column or prompt_column, not both.")
        if (self.dataset_config_name or self.dataset_revision) and not self.dataset_name:
            raise ValueError("dataset_config_name and dataset_revision require dataset_name.")
        if self.file_format is not None:
            validate_choice("file_format", self.file_format, FILE_FORMATS)

    def get_named_columns(self) -> dict[str, str]:
        """Return the column options that are set, as `{option name: column name}`."""
        return {option: name for option, name in vars(self).items() if option.endswith("_column") and name}


@dataclass
class DataArguments(ReadingArguments):
    """Options of `prepare_data` and of the training commands, in addition to those of `ReadingArguments`.

    Args:
        train_file (`str`, *optional*): A file, directory or glob. Defaults to Python's documentation.
        validation_file (`str`, *optional*): Validation data. Defaults to a split of the training data.
        train_split (`str`): The split of `dataset_name` to train on.
        validation_split (`str`, *optional*): The split of `dataset_name` to validate on.
        validation_fraction (`float`, *optional*): The fraction to hold out, at most 0.5.
        packing (`bool`, *optional*): Whether to concatenate documents, or to keep one record per sequence.
        streaming (`bool`): Whether to tokenize during training, without a cache.
        shuffle_buffer (`int`): The number of sequences that a stream shuffles at a time.
        tokenizer_name (`str`, *optional*): `"char"`, `"byte"`, `"bpe"`, `"smiles"`, a Hub id or a directory.
            Defaults to `"bpe"` for prose, and otherwise to `"char"`, or `"byte"` for a stream.
        bpe_vocab_size (`int`, *optional*): The vocabulary size of `"bpe"`. By default it grows with the data.
        max_seq_length (`int`, *optional*): The number of tokens in a training sequence.
        split_seed (`int`): The seed of the validation split, which is independent of the training seed.
        max_unknown_fraction (`float`): The largest accepted fraction of unknown tokens.
        record_layout (`str`): `"eos"` pads a record with scored EOS tokens. `"padded"` is the layout of the UDLM paper,
            `BOS record EOS PAD...` with unscored padding. `"wrapped"` is the layout of the MDLM paper, packed text
            with an unscored BOS and EOS around each sequence. These two apply to a new model.
        length_buckets (`bool`, *optional*): Whether to pad records to a few widths, and not to `max_seq_length`. By
            default, if that removes at least 30% of the tokens.
    """

    train_file: str | None = cli_field(None, "A file, directory or glob. Default: Python's documentation.")
    validation_file: str | None = cli_field(None, "Validation data. Default: held out from the training data.")
    train_split: str = cli_field("train", "The split of dataset_name to train on.")
    validation_split: str | None = cli_field(None, "Default: the split named validation, or held out from training.")
    validation_fraction: float | None = cli_field(
        None, "The fraction to hold out. Default: 0.1, up to 262,144 characters."
    )
    packing: bool | None = cli_field(
        None, "true: concatenate documents. false: one record per sequence. Default: from the data."
    )
    streaming: bool = cli_field(False, "Tokenize during training, with constant memory and no cache.")
    shuffle_buffer: int = cli_field(10_000, "The number of sequences that a stream shuffles at a time.")
    tokenizer_name: str | None = cli_field(
        None, "char, byte, bpe, smiles, a Hub id or a directory. Default: bpe for prose, else char; byte if streamed."
    )
    bpe_vocab_size: int | None = cli_field(None, "The vocabulary size of bpe. Default: from the size of the data.")
    max_seq_length: int | None = cli_field(
        None, "Tokens per sequence. Default: 128 with packing, else the longest record up to 1,024."
    )
    split_seed: int = cli_field(42, "The seed of the validation split. --seed does not affect the split.")
    max_unknown_fraction: float = cli_field(0.05, "Refuse data with a larger fraction of unknown tokens.")
    record_layout: str = cli_field(
        "eos",
        "eos: pad records with scored EOS tokens. padded: BOS, record, EOS and unscored padding, as in UDLM. "
        "wrapped: BOS, packed text and EOS, as in MDLM.",
    )
    length_buckets: bool | None = cli_field(
        None, "Pad records to a few widths, and not to max_seq_length. Default: if that removes 30% of the tokens."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train_file is not None and self.dataset_name is not None:
            raise ValueError("Pass train_file or dataset_name, not both.")
        if self.dataset_name is None and (self.validation_split or self.train_split != "train"):
            raise ValueError("train_split and validation_split require dataset_name.")
        if self.file_format is not None and self.train_file is None and self.validation_file is None:
            raise ValueError("file_format requires train_file or validation_file.")
        validation_options = (self.validation_file, self.validation_split, self.validation_fraction)
        if sum(value is not None for value in validation_options) > 1:
            raise ValueError("Pass only one of validation_file, validation_split and validation_fraction.")
        if self.validation_fraction is not None:
            validate_number("validation_fraction", self.validation_fraction, 0, 0.5, exclusive_minimum=True)
        if self.max_seq_length is not None:
            validate_integer("max_seq_length", self.max_seq_length, 1, MAX_SEQ_LENGTH)
        validate_choice("record_layout", self.record_layout, ("eos", "padded", "wrapped"))
        if self.record_layout == "wrapped":
            if self.packing is False:
                raise ValueError("record_layout='wrapped' requires packing, but packing is false.")
            self.packing = True
        if self.record_layout == "padded":
            if self.packing:
                raise ValueError("record_layout='padded' requires records, but packing is true.")
            self.packing = False
        validate_integer("shuffle_buffer", self.shuffle_buffer)
        if self.bpe_vocab_size is not None:
            validate_integer("bpe_vocab_size", self.bpe_vocab_size, 260, 2**20)
        validate_integer("split_seed", self.split_seed, 0, 2**64 - 1)
        validate_number("max_unknown_fraction", self.max_unknown_fraction, 0, 1)

    def get_alphabet_tokenizer_kind(self) -> str:
        """Return the default tokenizer without merges. A stream gets bytes, since characters need a pass over it."""
        return "byte" if self.streaming else "char"
