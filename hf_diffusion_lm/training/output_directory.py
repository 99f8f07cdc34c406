"""The output directory: locking, ownership of its files, and atomic writes."""

import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import get_last_checkpoint

from .. import distributed
from ..hub.push import WEIGHT_FILES
from ..hub.shim import SHIM_FILE

LOCK_FILE = ".lock"
STAGING_DIRECTORY = ".diffusion-lm-staging"
# Lists the files that a trainer wrote in the directory, which are the only ones that it may replace.
OWNED_FILES_INDEX = ".diffusion-lm-files.json"
# A directory is loadable once it has one of these, so they are published last.
CONFIG_FILES = ("config.json", "adapter_config.json")
# A save writes these files, or loading would combine them with the saved model.
MODEL_FILE_PATTERNS = (
    *CONFIG_FILES,
    *WEIGHT_FILES,
    *("generation_config.json", "process.safetensors", SHIM_FILE, "adapter_model.safetensors", "base_config/*"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
_RESULT_FILES = ("all_results.json", "eval_results.json")


class DirectoryLockedError(ValueError):
    """Another process is training in the directory."""


@contextmanager
def lock_directory(directory: str) -> Iterator[None]:
    """Lock `directory` on rank 0. The lock is reentrant, and the system releases it when the process exits."""
    if distributed.get_rank() != 0:
        yield
        return
    Path(directory).mkdir(parents=True, exist_ok=True)
    lock_path = Path(directory, LOCK_FILE)
    if lock_path.exists() and lock_path.stat().st_size:
        raise _build_conflict_error(directory, [LOCK_FILE])  # filelock would truncate it
    lock = FileLock(lock_path.resolve(), is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        message = f"Another run is writing to {directory}. Stop it, or choose another output_dir."
        raise DirectoryLockedError(message) from None
    try:
        yield
    finally:
        lock.release()


def validate_file_ownership(directory: str | Path, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
    """Raise `FileExistsError` if saving a model, `tokenizer` and results would replace files that no trainer wrote."""
    directory = Path(directory)
    with tempfile.TemporaryDirectory() as scratch_directory:
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch_directory)
        names = _find_files(directory, (*MODEL_FILE_PATTERNS, *_RESULT_FILES)) | _list_files(Path(scratch_directory))
        _validate_replacement(directory, names, Path(scratch_directory))


def adopt_model_files(directory: str | Path) -> None:
    """Record the model and results in `directory` as written by a trainer. Version 0.1.0 kept no index."""
    directory = Path(directory)
    if _find_files(directory, CONFIG_FILES) and not (directory / OWNED_FILES_INDEX).exists():
        _write_owned_files(directory, _find_files(directory, (*MODEL_FILE_PATTERNS, "*_results.json")))


def _find_files(directory: Path, patterns: Iterable[str]) -> set[str]:
    return {path.relative_to(directory).as_posix() for pattern in patterns for path in directory.glob(pattern)}


def _list_files(directory: Path) -> set[str]:
    return {name for name in _find_files(directory, ["**/*"]) if (directory / name).is_file()}


def _read_owned_files(directory: Path) -> set[str]:
    path = directory / OWNED_FILES_INDEX
    return set(json.loads(path.read_bytes())) if path.exists() else set()


def _write_owned_files(directory: Path, names: set[str]) -> None:
    temporary_path = directory / f"{OWNED_FILES_INDEX}.tmp"
    temporary_path.write_text(json.dumps(sorted(names)))
    _sync_to_disk(temporary_path)
    temporary_path.replace(directory / OWNED_FILES_INDEX)


def _validate_replacement(directory: Path, names: set[str], source_directory: Path) -> None:
    """Raise unless each of `names` is absent, owned, or identical to its counterpart in `source_directory`."""
    existing_names = [name for name in names - _read_owned_files(directory) if os.path.lexists(directory / name)]
    _, different_names, unmatched_names = filecmp.cmpfiles(directory, source_directory, existing_names, shallow=False)
    if different_names or unmatched_names:
        raise _build_conflict_error(directory, different_names + unmatched_names)


def _build_conflict_error(directory: str | Path, names: Iterable[str]) -> FileExistsError:
    return FileExistsError(
        f"{directory} has files that training did not write and would replace: {', '.join(sorted(names))}. "
        "Move them, or choose another output_dir."
    )


def _sync_to_disk(path: Path) -> None:
    if path.is_file() or os.name == "posix":  # Windows cannot open a directory
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _create_staging_directory(directory: Path) -> Iterator[Path]:
    staging_directory = directory / STAGING_DIRECTORY
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
    except (ValueError, FileExistsError):
        raise
    except Exception as error:  # torch, safetensors and Python each raise their own type for a full disk
        free_bytes = shutil.disk_usage(directory).free
        disk_status = "The disk is full" if free_bytes < 2**20 else f"{free_bytes // 2**20:,} MB are free"
        message = f"Saving to {directory} failed. {disk_status}: {str(error).rstrip('.')}."
        if (checkpoint := get_last_checkpoint(directory)) is not None:
            message += f" {checkpoint} is intact, and the run can resume from it."
        raise OSError(message) from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _sync_tree_to_disk(directory: Path) -> None:
    for path in (*directory.rglob("*"), directory):
        _sync_to_disk(path)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging directory, and rename it to the new directory `path` once its files are on disk."""
    with _create_staging_directory(path.parent) as staging_directory:
        yield staging_directory
        _sync_tree_to_disk(staging_directory)
        staging_directory.rename(path)
        _sync_to_disk(path.parent)


@contextmanager
def write_files_atomically(directory: str | Path, *, check_ownership: bool = True) -> Iterator[Path]:
    """Yield a staging directory, and move its files into `directory` once all of them are on disk.

    If they are a model, the previous model's files are removed, and the config moves last. So `directory` never holds
    a config with incomplete or mixed weights.

    Args:
        directory (`str` or `Path`): The destination.
        check_ownership (`bool`): Whether to raise `FileExistsError` instead of replacing a file that no trainer wrote.
    """
    directory = Path(directory)
    with _create_staging_directory(directory) as staging_directory:
        yield staging_directory
        _sync_tree_to_disk(staging_directory)
        names = _list_files(staging_directory)
        if check_ownership:
            _validate_replacement(directory, names, staging_directory)
            owned_names = _read_owned_files(directory)
            _write_owned_files(directory, owned_names | names)
            if names.intersection(CONFIG_FILES):
                previous_names = owned_names & _find_files(directory, MODEL_FILE_PATTERNS)
                for name in sorted(previous_names, key=lambda name: name not in CONFIG_FILES):
                    (directory / name).unlink()
        for name in sorted(names, key=lambda name: name in CONFIG_FILES):
            (directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).replace(directory / name)
        _sync_to_disk(directory)
