"""The CSV and TSV reader. The delimiter depends on the extension and the header line, never on data rows."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, product
from pathlib import Path

from .files import MAX_RECORD_CHARACTERS, iter_lines

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\0"  # `iter_lines` rejects this character
_MAX_TITLE_LINES = 10
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')

_Records = Iterator[tuple[int, list[str]]]


def iter_delimited_rows(
    path: Path, column_names: Collection[str], is_tsv: bool, skipped: Counter[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the cells of each row. Every cell is a string.

    Args:
        path (`Path`): The file.
        column_names (`Collection[str]`): Case-folded names that distinguish the header from a title above it.
        is_tsv (`bool`): Whether a tab in the header, or a single column, selects the TSV rules.
        skipped (`Counter[str]`): Receives the counts of skipped titles and repeated headers.
    """
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    nonblank_lines = ((number, line) for number, line in iter_lines(path) if line.strip(_DELIMITERS + ' "\n'))
    first_lines = list(islice(nonblank_lines, _MAX_TITLE_LINES + 1))
    if not first_lines:
        return
    header_index, delimiters = _find_header([line for _, line in first_lines], column_names)
    if first_lines[0][1].startswith("```"):
        raise ValueError(f"{path}, line {first_lines[0][0]} is a Markdown code fence. Remove it and the closing one.")
    skipped["title lines above a header"] += header_index
    header_number, header_line = first_lines[header_index]
    delimiter, skip_spaces = _sniff_delimiter(header_line, delimiters, is_tsv)

    records = _split_tsv_lines(path, header_number) if delimiter == "\t" else None
    records = records or _parse_quoted_records(path, header_number, delimiter, skip_spaces)
    header_cells = next(records)[1]
    header = [name.strip() or f"Unnamed: {index}" for index, name in enumerate(header_cells)]
    if duplicates := [name for name, count in Counter(header).items() if count > 1]:
        raise ValueError(f"{path}, line {header_number} has two columns named {duplicates[0]!r}. It must be a header.")
    if len(header) == 1:
        _validate_header_is_not_title(path, first_lines[header_index : header_index + 2], column_names)
    min_width = max((index for index, name in enumerate(header_cells, 1) if name.strip()), default=1)
    for line_number, cells in records:
        if not "".join(cells).strip():
            continue
        if len(cells) != min_width and (len(cells) < min_width or "".join(cells[len(header) :]).strip()):
            raise ValueError(
                f"{path}, line {line_number} has {len(cells)} cells, but the header on line {header_number} has "
                f"{len(header)}. Quote cells that contain {delimiter!r}, and remove any title above the header."
            )
        if min_width > 1 and cells == header_cells:
            skipped["repeated header lines"] += 1
        elif len(cells) > min_width and not "".join(cells[min_width:]).strip():
            yield line_number, dict(zip(header[:min_width], cells, strict=False))
        else:
            yield line_number, dict(zip(header, cells, strict=False))


def _split_line(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().casefold() for cell in cells if cell.strip()]


def _find_header(lines: list[str], column_names: Collection[str]) -> tuple[int, str]:
    """Return the index of the first line with one of `column_names` as a cell, and the delimiters that make it so."""
    for index, line in enumerate(lines):
        delimiters = ""
        for delimiter in _DELIMITERS:
            cells = _split_line(line, delimiter)
            # A line above with as many cells is the header itself, and the match is a data value.
            max_title_width = max(len(cells) - 1, 1)
            titles = [title if ", " in line else title.replace(", ", " ") for title in lines[:index]]
            has_only_titles = all(len(_split_line(title, delimiter)) <= max_title_width for title in titles)
            if has_only_titles and any(cell in column_names for cell in cells):
                delimiters += delimiter
        if delimiters:
            return index, delimiters
    return 0, _DELIMITERS


def _validate_header_is_not_title(path: Path, lines: list[tuple[int, str]], column_names: Collection[str]) -> None:
    for (line_number, line), delimiter in product(lines[1:], _DELIMITERS):
        cells = _split_line(line, delimiter)
        if len(cells) > 1 and delimiter + " " not in line and any(cell in column_names for cell in cells):
            raise ValueError(
                f"{path}: both line {lines[0][0]} and line {line_number} could be the header. "
                "Remove the first if it is a title, or quote the second if it is text."
            )


def _sniff_delimiter(header_line: str, delimiters: str, is_tsv: bool) -> tuple[str, bool]:
    """Return the delimiter, and whether spaces follow it."""
    if is_tsv and "\t" in header_line:
        return "\t", False
    try:
        dialect = csv.Sniffer().sniff(header_line[:10_000], delimiters=delimiters)
    except csv.Error:
        return "\t" if is_tsv else _NO_DELIMITER, False
    return dialect.delimiter, dialect.skipinitialspace


def _parse_quoted_records(path: Path, header_number: int, delimiter: str, skip_spaces: bool) -> _Records:
    lines = (line for _, line in islice(iter_lines(path), header_number - 1, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    line_number = header_number
    try:
        for cells in reader:
            yield line_number, cells
            line_number = header_number + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line_number} has an unbalanced quote ({error}). Quote the cell and double its inner quotes."
        ) from None


def _split_tsv_lines(path: Path, header_number: int) -> _Records | None:
    """Return one record per line, or `None` if a line lacks the header's cell count, as with multi-line cells."""

    def iter_records() -> _Records:
        lines = islice(iter_lines(path), header_number - 1, None)
        return ((number, line.removesuffix("\n").split("\t")) for number, line in lines if not line.isspace())

    records = iter_records()
    header = next(records)[1]
    has_literal_quotes = False
    for _, cells in records:
        if len(cells) != len(header) and (len(cells) < len(header) or any(cells[len(header) :])):
            return None
        has_literal_quotes |= any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    quotes_every_cell = any(map(_QUOTED_CELL.fullmatch, header))

    def unquote(cell: str) -> str:
        # pandas quotes a cell that contains a quote, and Excel also one that contains a comma. Other quotes are text.
        if match := _QUOTED_CELL.fullmatch(cell):
            content = match[1]
            if quotes_every_cell or not content or '"' in content or ("," in content and not has_literal_quotes):
                return content.replace('""', '"')
        return cell

    return ((number, [unquote(cell) for cell in cells]) for number, cells in iter_records())
