"""Printing of text that comes from data or from a model, and can hold terminal escape sequences."""

import re
import sys
from typing import TextIO

from .. import distributed

# C0 and C1 controls except tab and line feed, bidirectional overrides and isolates, and lone surrogates, which
# stand for raw bytes under the "surrogateescape" error handler.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def replace_control_characters(text: str) -> str:
    """Return `text` with U+FFFD in place of each character that a terminal would interpret. CRLF becomes LF."""
    return _CONTROL_CHARACTER.sub("\ufffd", text.replace("\r\n", "\n"))


def print_on_main_process(*lines: object, file: TextIO | None = None) -> None:
    """Print each of `lines` on rank 0, with control characters replaced.

    Args:
        lines: The values to print, one per line.
        file (`TextIO`, *optional*): Defaults to standard output.
    """
    if distributed.get_rank() == 0:
        print(replace_control_characters("\n".join(map(str, lines))), file=file or sys.stdout, flush=True)
