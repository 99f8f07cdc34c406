"""The entry point of `diffusion-lm`. It is a separate package so that `--help` does not import torch.

`python -m hf_diffusion_lm.cli.write_help` generates the files in help/ from the commands' parsers.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.resources import files

COMMANDS = {
    "train": "train a model on a file or a dataset",
    "train-classifier": "train a classifier on noised data, for classifier guidance",
    "distill": "train a model to sample in few steps",
    "grpo": "train a model to maximize reward functions",
    "dpo": "train a model on preference pairs",
    "generate": "generate, continue, infill or edit text",
    "demo": "try a model in the browser",
    "evaluate": "compute the likelihood bound, sample quality or benchmark task scores",
    "score-variants": "score mutations of a protein, DNA or text sequence",
    "check": "verify a model's weights with its likelihood bound on a built-in text, and a sample",
    "push": "upload a saved model to the Hub",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `diffusion-lm` with `arguments`, by default those of the process, and return the exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command_list = "\n".join(f"  {name:18}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "diffusion-lm",
        description="Discrete diffusion language models.",
        epilog=f"commands:\n{command_list}\n\nEach command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(arguments[:1]).command
    if {"-h", "--help"} & set(arguments):
        print(files(__name__).joinpath("help", f"{command}.txt").read_text(encoding="utf-8"), end="")
        return 0
    try:
        from hf_diffusion_lm.cli.main import run_command
    except KeyboardInterrupt:
        return 130
    return run_command(command, arguments[1:])
