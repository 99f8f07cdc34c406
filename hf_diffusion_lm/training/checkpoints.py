"""The checkpoint format: its manifest, its validation, and the choice of a checkpoint to resume from."""

import json
import re
import zipfile
from dataclasses import asdict, dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import logging

from ..hub.push import WEIGHT_FILES
from ..models.configuration import DiffusionLMConfig
from ..serialization import FORMAT_VERSION, load_matrix, validate_format_version
from .output_directory import CONFIG_FILES, adopt_model_files, validate_file_ownership

logger = logging.get_logger(__name__)

# The raw weights and the timer. The model's own files hold the EMA.
TRAINING_STATE_FILE = "training_state.safetensors"
# `has_manifest` distinguishes a checkpoint that lost its manifest from one of version 0.1.0.
TRAINING_STATE_METADATA = {"format_version": str(FORMAT_VERSION), "has_manifest": "true"}
MANIFEST_FILE = "checkpoint.json"
_BINARY_SUFFIXES = (".safetensors", ".pt", ".pth")
_RUN_FILE_PATTERNS = (*CONFIG_FILES, *WEIGHT_FILES, "checkpoint-*")
_READ_BYTES = 2**24


class InvalidCheckpointError(ValueError):
    """A checkpoint is incomplete or corrupt."""


def build_changed_data_error(checkpoint: str) -> ValueError:
    """Return the error for resuming on other data than `checkpoint` was trained on."""
    return ValueError(
        f"Cannot resume from {checkpoint}: the data is not the same. To continue on other data, set ignore_data_skip."
    )


@dataclass
class CheckpointManifest:
    """The contents of `checkpoint.json`.

    Args:
        data_fingerprint (`str`, *optional*): Identifies the training data.
        vocabulary_fingerprint (`str`, *optional*): Identifies the tokenizer's vocabulary.
        legacy_seed (`int`, *optional*): The seed of the validation split, if version 0.1.0 started the run.
        stream_states (`list[dict]`, *optional*): Each rank's position in a streamed dataset.
        checksums (`dict[str, str]`): The XXH3 digest of each binary file.
    """

    data_fingerprint: str | None = None
    vocabulary_fingerprint: str | None = None
    legacy_seed: int | None = None
    stream_states: list[dict[str, object]] | None = None
    checksums: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, checkpoint: str | Path) -> "CheckpointManifest | None":
        """Return the manifest of `checkpoint`, or None for a checkpoint of version 0.1.0."""
        path = Path(checkpoint, MANIFEST_FILE)
        return cls(**json.loads(path.read_bytes())) if path.exists() else None

    def write(self, checkpoint: Path) -> None:
        """Write the manifest, with the checksums of the files that are now in `checkpoint`."""
        paths = sorted(path for path in checkpoint.iterdir() if path.suffix in _BINARY_SUFFIXES)
        self.checksums = {path.name: _compute_checksum(path) for path in paths}
        (checkpoint / MANIFEST_FILE).write_text(json.dumps(asdict(self), indent=2))


def _compute_checksum(path: Path) -> str:
    status = path.stat()
    return _hash_file(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=256)
def _hash_file(path: Path, version: tuple[int, ...]) -> str:
    """`version` is part of the cache key. A command validates the same checkpoint several times."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def read_config_fields(directory: str | Path) -> dict[str, Any]:
    """Return the fields that `DiffusionLMConfig` adds to a config, as saved in `directory`, without `backbone`."""
    saved_config = json.loads(Path(directory, "config.json").read_bytes())
    names = {entry.name for entry in fields(DiffusionLMConfig)} - {entry.name for entry in fields(PreTrainedConfig)}
    values = {name: value for name, value in saved_config.items() if name in names - {"backbone"}}
    return values | (load_matrix(directory) if values.get("process") == "matrix" else {})


def read_batch_size(checkpoint: str | Path) -> int:
    """Return the `per_device_train_batch_size` of the run that saved `checkpoint`."""
    return json.loads(Path(checkpoint, TRAINER_STATE_NAME).read_bytes())["train_batch_size"]


def find_weight_files(checkpoint: str | Path) -> list[Path]:
    """Return the paths that must hold the model's or the adapter's weights."""
    index_path = Path(checkpoint, "model.safetensors.index.json")
    if index_path.exists():
        names = set(json.loads(index_path.read_bytes())["weight_map"].values())
        return [Path(checkpoint, name) for name in sorted(names)]
    is_adapter = Path(checkpoint, "adapter_config.json").exists()
    return [Path(checkpoint, "adapter_model.safetensors" if is_adapter else "model.safetensors")]


def validate_checkpoint(checkpoint: str | Path) -> None:
    """Raise `InvalidCheckpointError`, naming the file, unless training can resume exactly from `checkpoint`."""
    checkpoint = Path(checkpoint)
    if not checkpoint.is_dir():
        raise InvalidCheckpointError(f"The checkpoint directory {checkpoint} does not exist.")
    for path in checkpoint.iterdir():
        if not _is_readable(path):
            raise InvalidCheckpointError(f"Cannot resume from {checkpoint}: {path.name} is truncated or corrupt.")
    manifest = CheckpointManifest.read(checkpoint)
    checksums = {} if manifest is None else manifest.checksums
    required_names = [TRAINER_STATE_NAME, TRAINING_STATE_FILE, OPTIMIZER_NAME, SCHEDULER_NAME, *checksums]
    required_names += [path.name for path in find_weight_files(checkpoint)]
    required_names.append("rng_state_0.pth" if (checkpoint / "rng_state_0.pth").exists() else "rng_state.pth")
    required_names.append("adapter_config.json" if "adapter_model.safetensors" in required_names else "config.json")
    if (checkpoint / TRAINING_STATE_FILE).exists():
        with safe_open(checkpoint / TRAINING_STATE_FILE, "pt") as file:
            metadata = file.metadata() or {}
        validate_format_version(int(metadata.get("format_version", FORMAT_VERSION)))
        if "has_manifest" in metadata:
            required_names.append(MANIFEST_FILE)
    if missing_names := sorted({name for name in required_names if not (checkpoint / name).exists()}):
        raise InvalidCheckpointError(
            f"Cannot resume from {checkpoint}: it lacks {', '.join(missing_names)}. It is incomplete, or was saved "
            "with save_only_model. To start a new run from its weights, load it as a model (--model_name_or_path)."
        )
    for name, checksum in checksums.items():
        if _compute_checksum(checkpoint / name) != checksum:
            raise InvalidCheckpointError(f"Cannot resume from {checkpoint}: {name} does not match its checksum.")


def _is_readable(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "pt")
        elif path.suffix in _BINARY_SUFFIXES:
            return zipfile.is_zipfile(path)
    except (ValueError, SafetensorError):
        return False
    return True


def list_checkpoints(output_directory: str | Path) -> list[Path]:
    """Return the checkpoint directories, newest first."""
    paths = Path(output_directory).glob("checkpoint-*")
    paths_by_step = {int(path.name[11:]): path for path in paths if re.fullmatch(r"checkpoint-\d+", path.name)}
    return [paths_by_step[step] for step in sorted(paths_by_step, reverse=True)]


def _find_last_valid_checkpoint(output_directory: str) -> Path:
    errors = []
    for checkpoint in list_checkpoints(output_directory):
        try:
            validate_checkpoint(checkpoint)
        except InvalidCheckpointError as error:
            errors.append(error)
        else:
            return checkpoint
    raise errors[0] if errors else InvalidCheckpointError(f"{output_directory} has no checkpoint to resume from.")


def is_checkpoint_of(checkpoint: str | Path, output_directory: str) -> bool:
    """Return whether `checkpoint` is directly inside `output_directory`."""
    return Path(checkpoint).resolve().parent == Path(output_directory).resolve()


def resolve_checkpoint(output_directory: str, resume_from_checkpoint: str | Path | bool | None) -> str | None:
    """Return the validated checkpoint to resume from, or None for a new run. No file is modified.

    Args:
        output_directory (`str`): The directory that the run writes to.
        resume_from_checkpoint (`str` or `bool`, *optional*): A path, or `True` for the newest valid checkpoint.

    Raises:
        ValueError: If the checkpoint is invalid, or if the run would overwrite a model or later checkpoints.
    """
    if resume_from_checkpoint is True:
        return str(_find_last_valid_checkpoint(output_directory))
    checkpoint = str(resume_from_checkpoint) if resume_from_checkpoint else None
    if checkpoint is not None:
        validate_checkpoint(checkpoint)
        if is_checkpoint_of(checkpoint, output_directory) and list_checkpoints(output_directory):
            last_checkpoint = _find_last_valid_checkpoint(output_directory)
            if last_checkpoint.samefile(checkpoint):
                return checkpoint
    for pattern in _RUN_FILE_PATTERNS:
        for path in Path(output_directory).glob(pattern):
            raise ValueError(
                f"{output_directory} already holds a run ({path.name}), and training never overwrites one. "
                "Choose another output_dir, or continue from its last checkpoint with resume_from_checkpoint."
            )
    return checkpoint


def validate_output_files(
    output_directory: str, checkpoint: str | None, tokenizer: PreTrainedTokenizerBase | None = None
) -> None:
    """Raise `FileExistsError` if a run that resumes from `checkpoint` would replace files that it did not write."""
    if checkpoint and is_checkpoint_of(checkpoint, output_directory) and CheckpointManifest.read(checkpoint) is None:
        adopt_model_files(output_directory)
    validate_file_ownership(output_directory, tokenizer)


def rename_invalid_checkpoints(output_directory: str) -> None:
    """Rename the checkpoints after the last valid one, so that the resumed run can save those steps again."""
    for checkpoint in list_checkpoints(output_directory):
        try:
            validate_checkpoint(checkpoint)
        except InvalidCheckpointError as error:
            new_path = checkpoint.with_name(f"invalid-{checkpoint.name}")
            while new_path.exists():
                new_path = new_path.with_name(f"invalid-{new_path.name}")
            checkpoint.rename(new_path)
            logger.warning("%s Renamed it to %s, and falling back to the previous checkpoint.", error, new_path.name)
        else:
            return
