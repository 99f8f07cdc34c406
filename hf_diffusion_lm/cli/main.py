"""Command dispatch and error reporting for `diffusion-lm`."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from ..pipelines.console import replace_control_characters


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return replace_control_characters(super().format(record))


@contextmanager
def _log_without_control_characters() -> Iterator[None]:
    """Write this library's log records, which can quote file names and data, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())
    library_logger = logging.getLogger("hf_diffusion_lm")
    library_logger.addHandler(handler)
    try:
        yield
    finally:
        library_logger.removeHandler(handler)


def import_command(command: str) -> ModuleType:
    """Import the module of a command, such as `train-classifier`."""
    return import_module(f".{command.replace('-', '_')}", __package__)


def run_command(command: str, arguments: Sequence[str]) -> int:
    """Run a command, and report any exception as one message on standard error.

    Args:
        command (`str`): The command's name.
        arguments (`Sequence[str]`): The arguments after it.

    Returns:
        `int`: The exit status.
    """
    try:
        with _log_without_control_characters():
            import_command(command).main(arguments)
    except KeyboardInterrupt as interrupt:
        message = f"{interrupt} Run the same command to resume." if interrupt.args else "Interrupted."
        exit_status = getattr(interrupt, "status", 130)
    except Exception as error:
        if os.getenv("TRANSFORMERS_VERBOSITY") == "debug":
            raise
        message = str(error)
        if not isinstance(error, ValueError | OSError):
            message = f"{type(error).__name__}: {error}\nSet TRANSFORMERS_VERBOSITY=debug for the traceback."
        exit_status = 1
    else:
        return 0
    # Printed on every rank, since an error can be specific to one.
    print(replace_control_characters(f"diffusion-lm {command}: {message}"), file=sys.stderr)
    return exit_status
