"""Upload a saved model to the Hub: its weights, config, tokenizer and model card, and no other file."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..hub.push import push_directory
from ..models.modeling import DiffusionLM
from ..pipelines.console import print_on_main_process
from ..validation import cli_field
from .parsing import CommandParser, build_arguments


@dataclass
class PushArguments:
    """The flags of `diffusion-lm push`."""

    private: bool | None = cli_field(None, "Create a private repository. An existing public one is an error.")
    revision: str | None = cli_field(None, "The target branch, which is created if it does not exist.")
    commit_message: str | None = cli_field(None, "The commit's title.")
    create_pr: bool = cli_field(False, "Open a pull request, which needs no write access.")
    upload_readme: bool = cli_field(False, "Upload the directory's README.md even if this library did not write it.")


def build_parser() -> CommandParser:
    """Build the parser of `diffusion-lm push`."""
    positionals = {"directory": "A saved model.", "repo_id": "The target repository, such as org/name."}
    return CommandParser("push", __doc__, {"Options": PushArguments}, positionals=positionals)


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm push`."""
    options = build_parser().parse_options(arguments)
    directory = options["directory"]
    repo_id = options["repo_id"]
    if not Path(directory, "config.json").exists():
        raise FileNotFoundError(f"{directory} is not a saved model: it has no config.json.")
    # Loading also verifies that the weights are complete.
    card = DiffusionLM.from_pretrained(directory).model_card(repo_id)
    commit = push_directory(directory, repo_id, card=card, **asdict(build_arguments(PushArguments, options)))
    print_on_main_process(f"Pushed: {commit.pr_url or commit.commit_url}")
