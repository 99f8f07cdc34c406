"""Readers that turn a file of records into rows: mappings from column name to value."""

import glob
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from .chats import is_chat
from .delimited import iter_delimited_rows
from .files import get_file_format, iter_lines, iter_passages

if TYPE_CHECKING:
    import datasets

Row = Mapping[str, object]
# Each row comes with its 1-based line number, or with its record number in formats without one line per record.
NumberedRows = Iterator[tuple[int, Row]]

LINE_NUMBERED_FORMATS = ("csv", "tsv", "jsonl", "smiles", "text")
_JSON_CONTAINER_KEYS = ("data", "rows", "records", "items", "examples")
_A3M_ANNOTATION = re.compile(r"(ss|sa|aa)_(pred|conf|dssp)\b")


def iter_table_rows(
    path: Path, column_names: Collection[str], file_format: str | None = None, skipped: Counter[str] | None = None
) -> NumberedRows:
    """Read a file of records.

    Args:
        path (`Path`): The file.
        column_names (`Collection[str]`): Case-folded names that identify a CSV header, or a JSON object as a row.
        file_format (`str`, *optional*): A key of `FILE_FORMATS`. Defaults to the format of the extension.
        skipped (`Counter[str]`, *optional*): Receives a count for each kind of content that is not a row.

    Returns:
        An iterator of `(line or record number, row)`. Plain text gives one row per nonblank line.
    """
    file_format = file_format or get_file_format(path)
    skipped = Counter() if skipped is None else skipped
    match file_format:
        case "csv" | "tsv":
            return iter_delimited_rows(path, column_names, file_format == "tsv", skipped)
        case "json":
            return _iter_json_rows(path, column_names, skipped)
        case "jsonl":
            return _iter_jsonl_rows(path)
        case "parquet":
            return _iter_parquet_rows(path)
        case "fasta":
            return _iter_fasta_rows(path)
        case "a3m":
            return _iter_a3m_rows(path, skipped)
        case "smiles":
            return _iter_smiles_rows(path, skipped)
    return ((number, {"text": line.removesuffix("\n")}) for number, line in iter_lines(path) if line.strip())


class _LiteralFloat(float):
    """A number in a tool call, and its original spelling as a text or a label: `1.10` differs from `1.1`."""

    def __init__(self, literal: str) -> None:
        self.literal = literal

    def __str__(self) -> str:
        return self.literal


# pandas writes a missing value as NaN.
_JSON_DECODER = json.JSONDecoder(parse_float=_LiteralFloat, parse_constant=lambda _: None)


def _parse_json(text: str, path: Path, first_line_number: int) -> object:
    try:
        return _JSON_DECODER.decode(text.rstrip())
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        hint = " If the file is one JSON document, pass --file_format json." if text.strip() in ("[", "{") else ""
        cause = getattr(error, "msg", error)
        raise ValueError(f"{path}, line {line_number} is not valid JSON: {cause}.{hint}") from error


def _convert_to_row(value: object) -> Row:
    if isinstance(value, dict):
        return value
    return {"messages" if is_chat(value) else "text": value}


def _iter_jsonl_rows(path: Path) -> NumberedRows:
    for line_number, line in iter_lines(path):
        if line.strip():
            yield line_number, _convert_to_row(_parse_json(line, path, line_number))


def _iter_json_rows(path: Path, column_names: Collection[str], skipped: Counter[str]) -> NumberedRows:
    text = "".join(iter_passages(path))
    try:
        value = _parse_json(text, path, 1) if text.strip() else []
    except ValueError as error:
        if getattr(error.__cause__, "msg", None) != "Extra data":
            raise
        return _iter_jsonl_rows(path)  # `Dataset.to_json` writes JSON Lines under any extension
    if isinstance(value, dict):
        value = _unwrap_json_rows(value, column_names, skipped)
    rows = value if isinstance(value, list) and not is_chat(value) else [value]
    return enumerate(map(_convert_to_row, rows), 1)


def _unwrap_json_rows(document: dict[str, object], column_names: Collection[str], skipped: Counter[str]) -> object:
    """Return the list in `{"data": [...]}` or in an object with a single key. Any other object is one row."""
    list_keys = [key for key, value in document.items() if isinstance(value, list) and not is_chat(value)]
    container_keys = [key for key in list_keys if len(document) == 1 or key.casefold() in _JSON_CONTAINER_KEYS]
    other_keys = [key for key in document if key not in container_keys]
    if len(container_keys) != 1 or any(key.strip().casefold() in column_names for key in other_keys):
        return document
    skipped.update(f"top-level JSON fields named {key!r}" for key in other_keys)
    return document[container_keys[0]]


def _iter_fasta_rows(path: Path) -> NumberedRows:
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    def iter_validated_lines() -> Iterator[str]:
        has_header = False
        for line_number, line in iter_lines(path):
            line = line.strip()
            if not line or line.startswith((";", "#")):
                continue
            if line.startswith(">"):
                has_header = True
            elif not has_header:
                raise ValueError(f"{path}, line {line_number}: a FASTA file must start with a '>' header.")
            elif ">" in line:
                raise ValueError(f"{path}, line {line_number} has '>' inside a sequence. Put a newline before it.")
            yield line

    for number, (description, sequence) in enumerate(SimpleFastaParser(iter_validated_lines()), 1):
        yield number, {"text": sequence.replace("\t", ""), "description": description}


def _iter_a3m_rows(path: Path, skipped: Counter[str]) -> NumberedRows:
    """`text` is the unaligned sequence. `aligned` has the match columns: gaps are kept and insertions removed."""
    for number, row in _iter_fasta_rows(path):
        if _A3M_ANNOTATION.match(str(row["description"])):
            skipped["secondary-structure annotations"] += 1
            continue
        sequence = str(row["text"])
        unaligned = re.sub("[-.]", "", sequence).upper()
        yield number, {**row, "text": unaligned, "aligned": re.sub("[a-z.]", "", sequence)}


def _iter_smiles_rows(path: Path, skipped: Counter[str]) -> NumberedRows:
    for line_number, line in iter_lines(path):
        if not (fields := line.split(maxsplit=1)):
            continue
        if fields[0].casefold() in ("smiles", "canonical_smiles") or fields[0].startswith("#"):
            skipped["header and comment lines"] += 1
        else:
            yield line_number, {"text": fields[0], "description": "".join(fields[1:]).strip()}


def _iter_parquet_rows(path: Path) -> NumberedRows:
    import datasets
    import pyarrow

    try:
        yield from iter_dataset_rows(datasets.IterableDataset.from_parquet(glob.escape(str(path))))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a valid Parquet file: {error}") from None


def iter_dataset_rows(dataset: "datasets.Dataset | datasets.IterableDataset") -> NumberedRows:
    """Yield the numbered rows of a dataset, with each `ClassLabel` index replaced by its name."""
    import datasets

    features = dataset.features or {}
    class_names = {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
    number = 0
    for batch in dataset.iter(256):
        for column, names in class_names.items():
            batch[column] = [None if index is None or index < 0 else names[index] for index in batch[column]]
        for values in zip(*batch.values(), strict=True):
            number += 1
            yield number, dict(zip(batch, map(_remove_null_fields, values), strict=True))


def _remove_null_fields(value: object) -> object:
    """Arrow gives a struct every field of its column, which would add null arguments to tool calls."""
    if isinstance(value, dict):
        return {key: _remove_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_remove_null_fields, value))
    return value
