"""Incremental JSONL output of the commands."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .. import distributed

JsonlWriter = Callable[[Iterable[Mapping[str, object]]], None]


def format_json_line(values: Mapping[str, object]) -> str:
    """Format `values` as one line of ASCII JSON. Infinity and NaN, which JSON lacks, become null."""
    finite_values = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in values.items()
    }
    return json.dumps(finite_values)


def validate_output_path(path: str | None, flag: str = "--output") -> None:
    """Raise unless `path`, the value of `flag`, is None or names a new file in an existing directory."""
    if path is None:
        return
    if distributed.get_rank() == 0 and Path(path).exists():
        raise FileExistsError(f"{path} exists, and is never overwritten. Choose another {flag}.")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"The directory of {flag} {path} does not exist.")


@contextmanager
def open_jsonl_writer(path: str | None) -> Iterator[JsonlWriter]:
    """Create a JSONL file on rank 0. The file is removed on exit if it is empty.

    Args:
        path (`str`, *optional*): The new file. With None, and on other ranks, rows are discarded.

    Yields:
        `JsonlWriter`: A function that appends rows and flushes them.
    """
    if path is None or distributed.get_rank() != 0:
        yield lambda rows: None
        return
    with open(path, "x", encoding="utf-8") as file:

        def write_rows(rows: Iterable[Mapping[str, object]]) -> None:
            file.write("".join(f"{format_json_line(row)}\n" for row in rows))
            file.flush()

        try:
            yield write_rows
        finally:
            if file.tell() == 0:
                Path(path).unlink()
