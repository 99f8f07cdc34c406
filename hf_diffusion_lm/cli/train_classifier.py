"""Train a classifier for classifier-based guidance, on labelled records noised by a model's process."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from transformers import set_seed

from ..data.arguments import DataArguments
from ..data.preparation import PreparedData
from ..models.classifier import DiffusionClassifier
from ..models.modeling import DiffusionLM
from ..pipelines.console import print_on_main_process
from ..training.arguments import DiffusionTrainingArguments
from ..training.classifier import EVALUATION_TIMES, ClassifierTrainer
from ..validation import cli_field
from .loading import LoadingArguments
from .model_building import get_layout_options, read_resumed_fields
from .parsing import CommandParser, build_arguments
from .training_run import TrainingRun


@dataclass
class ClassifierArguments:
    """The flags that describe the classifier's network."""

    model_size: str = cli_field("tiny", "tiny, mini, small or base.")
    hidden_size: int | None = cli_field(None, "Overrides the hidden size of --model_size.")
    num_hidden_layers: int = cli_field(2, "The layer count. It is small because exact guidance runs many passes.")
    num_attention_heads: int | None = cli_field(None, "Overrides the head count of --model_size.")
    dropout: float | None = cli_field(None, "The dropout probability. Default: 0.")


def build_parser() -> CommandParser:
    """Return the parser of `diffusion-lm train-classifier`."""
    groups = {"Data": DataArguments, "Classifier": ClassifierArguments, "Training": DiffusionTrainingArguments}
    positionals = {"model": "The model to guide, which provides the tokenizer and the noise process."}
    return CommandParser("train-classifier", __doc__, groups, positionals=positionals)


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm train-classifier`."""
    options = build_parser().parse_options(arguments)
    if "label_column" not in options:
        raise ValueError("Give --label_column, the column with the classes to predict.")
    classifier_args = build_arguments(ClassifierArguments, options)
    run = TrainingRun(options, build_arguments(DataArguments, options), classifier_args, model=options["model"])
    args = run.args
    set_seed(args.seed)
    model = LoadingArguments().load_pretrained(options["model"])
    data = run.prepare_data(build_arguments(DataArguments, get_layout_options(model.config) | options), model)
    with run.open_output_directory(data) as is_unfinished:
        if not is_unfinished:
            return
        saved_fields = read_resumed_fields(args.resume_from_checkpoint, has_size_flag="model_size" in options)
        classifier = _build_classifier(classifier_args, model, data, saved_fields)
        print_on_main_process(*data.summary, f"Classifier: {classifier.num_parameters():,} parameters.")
        trainer = ClassifierTrainer(
            classifier, args, train_dataset=data.train, eval_dataset=data.validation, processing_class=data.tokenizer
        )
        results = trainer.train().metrics
        trainer.save_model()
        results |= trainer.evaluate()
        trainer.save_metrics("eval", results)
    accuracies = (f"{results[f'eval_accuracy_at_{t:g}']:.1%} at t = {t:g}" for t in EVALUATION_TIMES)
    command = ["diffusion-lm", "generate", options["model"], "--classifier", args.output_dir]
    command += [f"--label={data.settings['class_names'][0]}", "--guidance_scale", "2"]
    print_on_main_process(
        f"\nHeld-out accuracy: {', '.join(accuracies)}", f"\nSaved to {args.output_dir}. Next:\n  {shlex.join(command)}"
    )


def _build_classifier(
    classifier_args: ClassifierArguments, model: DiffusionLM, data: PreparedData, saved_fields: dict[str, object]
) -> DiffusionClassifier:
    model.tokenizer = data.tokenizer
    settings = {name: value for name, value in saved_fields.items() if name not in ("class_names", "num_classes")}
    settings |= {name: value for name, value in asdict(classifier_args).items() if value is not None}
    settings["eos_token_id"] = data.settings["eos_token_id"]
    sequence_length = data.settings["max_position_embeddings"]
    settings["max_position_embeddings"] = max(sequence_length, model.config.max_position_embeddings)
    size = str(settings.pop("model_size"))
    return DiffusionClassifier.for_model(model, data.settings["class_names"], size, **settings)
