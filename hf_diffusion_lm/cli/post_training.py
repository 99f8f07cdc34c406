"""What `diffusion-lm grpo` and `diffusion-lm dpo` share: their flags, their data and their run."""

import shlex
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase, set_seed

from ..data.files import find_files, hash_files
from ..data.formats import iter_table_rows
from ..data.sources import format_names
from ..pipelines.console import print_on_main_process
from ..posttraining.base import PostTrainer
from ..posttraining.configuration import PostTrainingArguments
from ..validation import cli_field
from .loading import QuantizationArguments
from .model_arguments import ModelArguments
from .model_building import apply_lora, load_pretrained_model
from .parsing import build_arguments
from .training_outputs import push_output_directory, save_trained_model
from .training_run import TrainingRun

Rows = list[Mapping[str, Any]]


@dataclass
class PolicyArguments(QuantizationArguments):
    """How to load and adapt the model."""

    model_revision: str | None = cli_field(None, "The model's branch, tag or commit on the Hub.")
    use_peft: bool = cli_field(False, "Train a LoRA adapter, and freeze the other weights.")
    lora_r: int | None = cli_field(None, "The LoRA rank. Default: 16.")


@dataclass
class RowArguments:
    """Where the rows come from."""

    train_file: str | None = cli_field(None, "A file, directory or glob of JSONL, JSON, CSV or Parquet rows.")
    validation_file: str | None = cli_field(None, "Rows of the same format, to evaluate on.")
    file_format: str | None = cli_field(None, "The format, if the extension does not give it.")


@dataclass
class _RunData:
    """What `TrainingRun` reads to validate and resume a run."""

    fingerprint: str
    tokenizer: PreTrainedTokenizerBase


def _read_rows(pattern: str | None, file_format: str | None, column_names: Collection[str]) -> Rows | None:
    if pattern is None:
        return None
    paths, unused_paths = find_files(pattern)
    skipped: Counter[str] = Counter()
    rows: Rows = [row for path in paths for _, row in iter_table_rows(path, column_names, file_format, skipped)]
    print_on_main_process(f"Read {len(rows):,} rows from {format_names([path.name for path in paths])}.")
    if unused_paths:
        print_on_main_process(f"Unused files: {format_names([path.name for path in unused_paths])}.")
    print_on_main_process(*(f"Skipped {description}: {count:,}." for description, count in (+skipped).items()))
    return rows


def run_post_training(
    options: dict[str, Any],
    arguments_class: type[PostTrainingArguments],
    column_names: Collection[str],
    create_trainer: Callable[..., PostTrainer],
    **extra_settings: object,
) -> None:
    """Load the model and the rows, train or resume, and save the model, its results and its card.

    Args:
        options (`dict`): The parsed flags.
        arguments_class (`type`): The trainer's config class.
        column_names (`Collection[str]`): The names that identify a table's header.
        create_trainer (`Callable`): Called with `model`, `args`, `train_dataset` and `eval_dataset`.
        **extra_settings: Further values that must not change when the run resumes.
    """
    row_args = build_arguments(RowArguments, options)
    model_args = ModelArguments(model_name_or_path=options["model"], **vars(build_arguments(PolicyArguments, options)))
    run = TrainingRun(options, model_args, arguments_class=arguments_class, split_seed=None, **extra_settings)
    args = run.args
    run.validate_hub_access()
    set_seed(args.seed)
    train_rows = _read_rows(row_args.train_file, row_args.file_format, column_names)
    validation_rows = _read_rows(row_args.validation_file, row_args.file_format, column_names)
    model = load_pretrained_model(model_args, args)
    assert model is not None
    fingerprint = "" if row_args.train_file is None else hash_files(find_files(row_args.train_file)[0])
    trainer = None
    with run.open_output_directory(_RunData(fingerprint, model.tokenizer)) as is_unfinished:
        if is_unfinished:
            policy = apply_lora(model, model_args)
            trainer = create_trainer(model=policy, args=args, train_dataset=train_rows, eval_dataset=validation_rows)
            trainer.card_options = {"base_model": None if Path(options["model"]).exists() else options["model"]}
            results = trainer.train().metrics
            if validation_rows is not None:
                results |= trainer.evaluate()  # before a LoRA adapter, and with it the reference, is merged away
                names = [f"eval_{name}" for name in trainer.printed_metrics if f"eval_{name}" in results]
                print_on_main_process("Held out: " + ", ".join(f"{name[5:]} {results[name]:.3f}" for name in names))
            save_trained_model(trainer)
            trainer.save_metrics("train", results)
            trainer.create_model_card()
    push_output_directory(args, trainer)
    if trainer is not None:
        directory = args.output_dir
        print_on_main_process(f"\nSaved to {directory}. Next:\n  diffusion-lm generate {shlex.quote(directory)}")
