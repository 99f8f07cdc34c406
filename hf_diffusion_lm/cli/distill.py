"""Distill a model with absorbing noise so that it samples in few steps. Give it the model's own training data."""

from collections.abc import Sequence

from ..data.arguments import DataArguments
from ..posttraining.distillation import DistillationConfig, DistillationTrainer
from .parsing import CommandParser
from .post_training import PolicyArguments
from .train import run_training


def build_parser() -> CommandParser:
    """Return the parser of `diffusion-lm distill`."""
    groups = {"Data": DataArguments, "Model": PolicyArguments, "Training": DistillationConfig}
    return CommandParser("distill", __doc__, groups, positionals={"model": "The model to distill."})


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm distill`."""
    options = build_parser().parse_options(arguments)
    if not options.keys() & {"train_file", "dataset_name"}:
        raise ValueError("Give --train_file or --dataset_name: the data that the model was trained on.")
    options["model_name_or_path"] = options.pop("model")
    run_training(options, DistillationConfig, DistillationTrainer, keeps_layout=True)
