"""Locating files, identifying their format, and decoding them into lines."""

import bz2
import glob
import gzip
import lzma
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, TextIO

import xxhash

from .passages import PASSAGE_CHARACTERS

MAX_RECORD_CHARACTERS = 2**28
_HASH_BLOCK_BYTES = 2**20

FILE_FORMATS = {
    "text": (),
    "csv": (".csv", ".psv"),
    "tsv": (".tsv", ".tab"),
    "json": (".json",),
    "jsonl": (".jsonl", ".ndjson", ".jsonlines"),
    "parquet": (".parquet", ".pq"),
    "fasta": (".fasta", ".fa", ".faa", ".fna", ".ffn", ".fas", ".fsa", ".mfa", ".afa"),
    "a3m": (".a3m", ".a2m"),
    "smiles": (".smi", ".smiles"),
}
_FORMAT_BY_EXTENSION = {extension: name for name, extensions in FILE_FORMATS.items() for extension in extensions}
# Read as plain text, these would put their markup or their binary content into the training data.
_UNSUPPORTED_EXTENSIONS = {
    *(".zip", ".tar", ".tgz", ".7z", ".lz4", ".xlsx", ".xls", ".ods", ".pdf", ".docx", ".arrow"),
    *(".fastq", ".fq", ".sto", ".aln", ".gb", ".gbk", ".sdf", ".pdb"),
}
_METADATA_FILE = re.compile(r"(readme|licen[cs]e|copying)(\.\w+)?|dataset_infos?\.json|_success", re.IGNORECASE)


def _open_zstd(path: Path, mode: Literal["rt"], *, encoding: str, errors: str) -> TextIO:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(path, mode, encoding=encoding, errors=errors)


_OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".lzma": lzma.open, ".zst": _open_zstd}


def get_file_format(path: Path) -> str:
    """Return the key of `FILE_FORMATS` for the extension of `path`. An unknown extension means `"text"`."""
    extension = (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()
    if extension in _UNSUPPORTED_EXTENSIONS:
        raise ValueError(
            f"{path}: {extension} files are not supported. Extract it, or convert it to text, CSV, JSONL or FASTA. "
            "If the extension is wrong, pass --file_format."
        )
    return _FORMAT_BY_EXTENSION.get(extension, "text")


def find_files(pattern: str) -> tuple[list[Path], list[Path]]:
    """Resolve a file, a directory (recursively) or a glob.

    Returns:
        The data files, sorted, and the unused entries of a directory: hidden ones, READMEs, licenses and metadata.
    """
    root = Path(pattern).expanduser()
    if not pattern or not (root.exists() or glob.has_magic(pattern)):
        raise FileNotFoundError(f"{pattern!r} does not exist.")
    if root.is_file():
        return [root], []
    if root.exists() and not root.is_dir():
        raise ValueError(f"{pattern} is a pipe or a device, and data is read more than once. Save it to a file.")
    matches = glob.glob(f"{glob.escape(str(root))}/**" if root.is_dir() else str(root), recursive=True)
    paths = sorted(path for path in map(Path, matches) if path.is_file())
    unused_paths = []
    if root.is_dir():
        directories = [path for path in map(Path, matches) if path.is_dir()]
        unused_paths = [entry for directory in directories for entry in directory.glob(".*")]
        unused_paths += [path for path in paths if _METADATA_FILE.fullmatch(path.name)]
        paths = [path for path in paths if not _METADATA_FILE.fullmatch(path.name)]
    if not paths:
        raise FileNotFoundError(f"{pattern} matches no data file.")
    return paths, sorted(unused_paths)


def hash_files(paths: Sequence[Path], max_bytes: int | None = None) -> str:
    """Hash the sizes and contents of `paths`. Above `max_bytes` in total, hash evenly spaced blocks of each file."""
    sizes = [path.stat().st_size for path in paths]
    stride = _HASH_BLOCK_BYTES * (1 if max_bytes is None else sum(sizes) // max_bytes + 1)
    digest = xxhash.xxh3_128(str(sizes).encode())
    for path, size in zip(paths, sizes, strict=True):
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_HASH_BLOCK_BYTES))
    return digest.hexdigest()


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        # Invalid bytes are escaped here, so that `_validate_decoded_text` can report their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:  # type: ignore[operator]
            yield file
    except ValueError:
        raise
    except Exception as error:  # each decompressor has its own exception types
        raise OSError(f"{path} cannot be read: {error}") from None


def _validate_decoded_text(text: str, path: Path, first_line_number: int) -> None:
    index = text.find("\0")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            index = error.start
    if index >= 0:
        line_number = first_line_number + text.count("\n", 0, index)
        byte = text[index].encode(errors="surrogateescape")[0]
        raise ValueError(f"{path}, line {line_number} is not UTF-8 text (byte {byte:#04x}). Save the file as UTF-8.")


def iter_passages(path: Path) -> Iterator[str]:
    """Yield the text of a file in passages of bounded length."""
    line_number = 1
    with _open_text(path) as file:
        while passage := file.read(PASSAGE_CHARACTERS) + file.readline(PASSAGE_CHARACTERS):
            _validate_decoded_text(passage, path, line_number)
            line_number += passage.count("\n")
            yield passage


def iter_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line of a file with its 1-based number. Line endings are normalized to `\\n` and kept."""
    with _open_text(path) as file:
        for line_number, line in enumerate(iter(partial(file.readline, MAX_RECORD_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise ValueError(
                    f"{path}, line {line_number} has over {MAX_RECORD_CHARACTERS:,} characters, the limit for a "
                    "record. Packed text files have no limit."
                )
            if not line.isascii() or "\0" in line:
                _validate_decoded_text(line, path, line_number)
                line = line.removeprefix("\ufeff")  # concatenated files keep their byte-order marks
            yield line_number, line
