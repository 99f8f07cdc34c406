"""Regenerate the stored `--help` texts from the parsers: `python -m hf_diffusion_lm.cli.write_help`."""

from pathlib import Path

import hf_diffusion_lm_cli

from .main import import_command


def write_help_files() -> None:
    """Write hf_diffusion_lm_cli/help/COMMAND.txt for every command."""
    help_directory = Path(hf_diffusion_lm_cli.__file__).with_name("help")
    for command in hf_diffusion_lm_cli.COMMANDS:
        help_text = import_command(command).build_parser().format_help()
        (help_directory / f"{command}.txt").write_text(help_text, encoding="utf-8")


if __name__ == "__main__":
    write_help_files()
