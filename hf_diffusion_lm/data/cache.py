"""The token cache: one directory per key, which is complete and verified, or else rebuilt."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from .files import hash_files

_CHECKSUM_FILE = "checksum"
_LOCK_FILE = "lock"
_STAGING_DIRECTORY = "store"


def get_cache_directory(key: str, write: Callable[[Path], object]) -> Path:
    """Return the cache entry for `key`. If it is absent or damaged, first call `write` on an empty directory."""
    import datasets

    root = Path(datasets.config.HF_DATASETS_CACHE, "diffusion_lm")
    directory = root / key
    _remove_abandoned_entries(root)
    if _is_intact(directory):
        return directory
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix="tmp") as scratch, FileLock(Path(scratch, _LOCK_FILE)):
            staging_directory = Path(scratch, _STAGING_DIRECTORY)
            staging_directory.mkdir()
            write(staging_directory)
            (staging_directory / _CHECKSUM_FILE).write_text(_compute_checksum(staging_directory))
            if directory.exists() and not _is_intact(directory):
                shutil.rmtree(directory, ignore_errors=True)
            try:
                staging_directory.rename(directory)
            except OSError:
                if not _is_intact(directory):  # otherwise another process wrote the same entry first
                    raise
    except OSError as error:
        if error.errno is None:  # raised by a reader, which has named its file
            raise
        raise OSError(
            f"Cannot write the token cache in {root}: {error}. "
            "Free disk space, set HF_DATASETS_CACHE to another directory, or pass --streaming."
        ) from error
    return directory


def _compute_checksum(directory: Path) -> str:
    return hash_files(sorted(path for path in directory.iterdir() if path.is_file() and path.name != _CHECKSUM_FILE))


def _is_intact(directory: Path) -> bool:
    checksum_path = directory / _CHECKSUM_FILE
    return checksum_path.is_file() and checksum_path.read_bytes() == _compute_checksum(directory).encode()


def _remove_abandoned_entries(root: Path) -> None:
    """A writer holds its lock before it creates its staging directory, so a free lock means that it was killed."""
    for staging_directory in list(root.glob(f"tmp*/{_STAGING_DIRECTORY}")):
        with suppress(OSError), FileLock(staging_directory.with_name(_LOCK_FILE), timeout=0):
            shutil.rmtree(staging_directory.parent)
