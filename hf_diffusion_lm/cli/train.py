"""Train a diffusion language model. Flags override a recipe: a YAML file, or text8, lm1b, openwebtext or qm9."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..data.arguments import DataArguments
from ..data.preparation import PreparedData
from ..pipelines.console import print_on_main_process
from ..training.arguments import DiffusionTrainingArguments
from ..training.lora import get_base_model, is_peft_model
from ..training.progress import format_nelbo
from ..training.sampling import PREVIEW_TIMEOUT_SECONDS
from ..training.trainer import DiffusionTrainer
from .model_arguments import ModelArguments
from .model_building import build_model, get_layout_options, load_pretrained_model
from .parsing import CommandParser, build_arguments
from .training_outputs import push_output_directory, save_trained_model
from .training_run import DURATION_OPTIONS, TrainingRun

_FINAL_SAMPLE_COUNT = 3
_DATASET_OPTIONS = {"dataset_name", "dataset_config_name", "dataset_revision", "train_split", "validation_split"}
_VALIDATION_OPTIONS = {"validation_file", "validation_split", "validation_fraction"}
# A flag on the command line removes these options from the recipe, since they would conflict with it.
_SUPERSEDED_OPTIONS = {
    "train_file": _DATASET_OPTIONS,
    "dataset_name": _DATASET_OPTIONS | {"train_file"},
    **dict.fromkeys(_VALIDATION_OPTIONS, _VALIDATION_OPTIONS),
    **dict.fromkeys(DURATION_OPTIONS, DURATION_OPTIONS),
}


def build_parser() -> CommandParser:
    """Return the parser of `diffusion-lm train`."""
    groups = {"Data": DataArguments, "Model": ModelArguments, "Training": DiffusionTrainingArguments}
    return CommandParser("train", __doc__, groups, usage_prefix="[RECIPE]")


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm train`."""
    run_training(_parse_options(arguments), DiffusionTrainingArguments, DiffusionTrainer)


def run_training(
    options: dict[str, Any],
    arguments_class: type[DiffusionTrainingArguments],
    trainer_class: type[DiffusionTrainer],
    *,
    keeps_layout: bool = False,
) -> None:
    """Prepare the data and the model, train or resume, and save the model, its results and its card.

    Args:
        options (`dict`): The parsed flags.
        arguments_class (`type`): The trainer's config class.
        trainer_class (`type`): The trainer.
        keeps_layout (`bool`): Whether the pretrained model's sequence layout is the default, and not the data's.
    """
    if "dtype" in options:
        options.setdefault("upcast_weights", False)
    data_args = build_arguments(DataArguments, options)
    model_args = build_arguments(ModelArguments, options)
    if model_args.block_size is not None and data_args.length_buckets is None:
        data_args.length_buckets = False  # a block model skips the blocks after EOS, at no cost to the bound
    run = TrainingRun(options, data_args, model_args, arguments_class=arguments_class)
    args = run.args
    run.validate_hub_access()
    if model_args.matrix is not None and model_args.model_name_or_path is None and data_args.tokenizer_name is None:
        data_args.tokenizer_name = data_args.get_alphabet_tokenizer_kind()  # a dense matrix needs a small vocabulary

    set_seed(args.seed)
    pretrained_model = load_pretrained_model(model_args, args, is_legacy_run=run.is_legacy)
    if keeps_layout and pretrained_model is not None:
        layout_options = get_layout_options(pretrained_model.config) | {"packing": not pretrained_model.config.records}
        data_args = build_arguments(DataArguments, layout_options | options)
    data = run.prepare_data(data_args, pretrained_model)
    trainer = None
    with run.open_output_directory(data) as is_unfinished:
        if is_unfinished:
            model = build_model(model_args, args, data, pretrained_model)
            trainer = _create_trainer(trainer_class, model, args, data)
            trainer.card_options = {
                "dataset_name": data.name,
                "dataset_id": _get_hub_id(data_args.dataset_name),
                "data_summary": data.public_summary,
                "base_model": _get_hub_id(model_args.model_name_or_path),
            }
            _train_and_save(trainer)
    push_output_directory(args, trainer)
    if trainer is not None:
        _print_samples(trainer)
        directory = args.output_dir
        print_on_main_process(f"\nSaved to {directory}. Next:\n  diffusion-lm generate {shlex.quote(directory)}")


def _parse_options(arguments: Sequence[str]) -> dict[str, Any]:
    parser = build_parser()
    if not arguments or arguments[0].startswith("-"):
        return parser.parse_options(arguments)
    recipe = parser.parse_recipe(arguments[0])
    options = parser.parse_options(arguments[1:])
    superseded_names = {name for option in options for name in _SUPERSEDED_OPTIONS.get(option, ())}
    return {name: value for name, value in recipe.items() if name not in superseded_names} | options


def _get_hub_id(name_or_path: str | None) -> str | None:
    return None if name_or_path is None or Path(name_or_path).exists() else name_or_path


def _create_trainer(
    trainer_class: type[DiffusionTrainer], model: Any, args: DiffusionTrainingArguments, data: PreparedData
) -> DiffusionTrainer:
    parameter_count = model.num_parameters()
    print_on_main_process(*data.summary, f"Model: {model.config.process} noise, {parameter_count:,} parameters.")
    if is_peft_model(model):
        trainable_count = get_base_model(model).num_parameters(only_trainable=True)
        print_on_main_process(
            f"LoRA: {trainable_count:,} trainable parameters ({trainable_count / parameter_count:.2%})."
        )
    trainer = trainer_class(
        model, args, train_dataset=data.train, eval_dataset=data.validation, processing_class=data.tokenizer
    )
    if args.resume_from_checkpoint is None:  # a resumed run has the values of its checkpoint
        print_on_main_process(*trainer.describe_plan())
    return trainer


def _train_and_save(trainer: DiffusionTrainer) -> None:
    results = trainer.train().metrics
    save_trained_model(trainer)
    results |= trainer.evaluate()
    trainer.save_metrics("eval", results)
    print_on_main_process("", _format_results(results))
    trainer.create_model_card()


def _format_results(results: Mapping[str, Any]) -> str:
    title = "Held-out bound" if results["eval_is_upper_bound"] else "Held-out loss"
    text = f"{title}: {format_nelbo(results)}, perplexity {results['eval_perplexity']:.3f}"
    bits_per_byte = results["eval_bits_per_byte"]
    return text if bits_per_byte is None else f"{text}, {bits_per_byte:.3f} bits per byte"


def _print_samples(trainer: DiffusionTrainer) -> None:
    if trainer.args.sample_steps and (trainer.is_sharded or trainer.is_world_process_zero()):
        print_on_main_process(f"The model is saved. Sampling for at most {PREVIEW_TIMEOUT_SECONDS} seconds.")
        for text in trainer.iter_samples(_FINAL_SAMPLE_COUNT, timeout=PREVIEW_TIMEOUT_SECONDS):
            print_on_main_process(f"Sample: {text!r}")
