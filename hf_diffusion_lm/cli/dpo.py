"""Train a diffusion language model on rows with a prompt, a chosen and a rejected completion, with DPO."""

from collections.abc import Sequence

from ..posttraining.configuration import DiffusionDPOConfig
from ..posttraining.dpo import DiffusionDPOTrainer
from ..posttraining.preferences import PREFERENCE_COLUMNS
from .parsing import CommandParser
from .post_training import PolicyArguments, RowArguments, run_post_training


def build_parser() -> CommandParser:
    """Return the parser of `diffusion-lm dpo`."""
    groups = {"Pairs": RowArguments, "Model": PolicyArguments, "Training": DiffusionDPOConfig}
    return CommandParser("dpo", __doc__, groups, positionals={"model": "The model to train."})


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm dpo`."""
    options = build_parser().parse_options(arguments)
    if "train_file" not in options:
        raise ValueError("Give --train_file, with the columns chosen and rejected, and optionally prompt.")
    if not options.keys() & {"max_minutes", "max_steps", "num_train_epochs"}:
        options["num_train_epochs"] = 1.0  # repeated pairs are memorized quickly
    run_post_training(options, DiffusionDPOConfig, PREFERENCE_COLUMNS, DiffusionDPOTrainer)
