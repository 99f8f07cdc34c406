"""Train a diffusion language model to maximize reward functions, with GRPO."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..data.columns import CONVENTIONAL_COLUMNS
from ..posttraining.configuration import DiffusionGRPOConfig
from ..posttraining.grpo import DiffusionGRPOTrainer
from ..validation import cli_field
from .parsing import CommandParser, load_function
from .post_training import PolicyArguments, RowArguments, run_post_training


@dataclass
class RewardArguments:
    """The reward functions."""

    reward_funcs: list[str] | None = cli_field(None, "Required. Each is FILE.py:FUNCTION or MODULE:FUNCTION.")


def build_parser() -> CommandParser:
    """Return the parser of `diffusion-lm grpo`."""
    groups = {"Rewards": RewardArguments, "Prompts": RowArguments, "Model": PolicyArguments}
    positionals = {"model": "The model to train. Without --train_file, it generates with no prompt."}
    return CommandParser("grpo", __doc__, groups | {"Training": DiffusionGRPOConfig}, positionals=positionals)


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm grpo`."""
    options = build_parser().parse_options(arguments)
    if "reward_funcs" not in options:
        raise ValueError("Give --reward_funcs, as FILE.py:FUNCTION or MODULE:FUNCTION.")
    references = options["reward_funcs"]
    reward_funcs = [load_function("--reward_funcs", reference) for reference in references]
    create_trainer = partial(DiffusionGRPOTrainer, reward_funcs=reward_funcs)
    run_post_training(options, DiffusionGRPOConfig, CONVENTIONAL_COLUMNS, create_trainer, reward_funcs=references)
