"""The saved form of a process: its fields in JSON, and its matrix, if any, in safetensors."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import cached_file

from .diffusion.configuration import MATRIX_FIELDS, ProcessConfig

FORMAT_VERSION = 1
SCHEDULER_FILE = "scheduler_config.json"
MATRIX_FILE = "process.safetensors"
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

PathLike = str | os.PathLike[str]


def validate_format_version(version: object) -> None:
    """Raise a `ValueError` if `version` is a saved format that this release cannot read."""
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"This was saved with format_version {version!r}, and this hf_diffusion_lm reads up to {FORMAT_VERSION}. "
            "Upgrade hf_diffusion_lm."
        )


def save_matrix(config: ProcessConfig, directory: PathLike) -> None:
    """Write the process's rate matrix or transition matrices, if it has any, to `directory`."""
    matrices = {name: getattr(config, name) for name in MATRIX_FIELDS}
    tensors = {name: matrix.contiguous() for name, matrix in matrices.items() if matrix is not None}
    if tensors:
        save_file(tensors, Path(directory, MATRIX_FILE))


def load_matrix(name_or_path: PathLike, **hub_options: Any) -> dict[str, Tensor]:
    """Read the matrix that `save_matrix` wrote, as `{field name: tensor}`."""
    try:
        tensors = load_file(cached_file(name_or_path, MATRIX_FILE, **hub_options))
    except SafetensorError as error:
        raise OSError(f"{MATRIX_FILE} in {name_or_path} is truncated or corrupt: {error}") from None
    return {name: tensors[name] for name in MATRIX_FIELDS if name in tensors}


def save_process_config(config: ProcessConfig, directory: PathLike) -> None:
    """Write the process fields of `config` to `directory`, as a scheduler's files."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    values = {name: value for name, value in config.get_process_fields().items() if name not in MATRIX_FIELDS}
    Path(directory, SCHEDULER_FILE).write_text(
        json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2) + "\n"
    )
    save_matrix(config, directory)


def load_process_fields(name_or_path: PathLike, **hub_options: Any) -> dict[str, Any]:
    """Read a scheduler's config if `name_or_path` has one, and otherwise its model config."""
    path = cached_file(name_or_path, SCHEDULER_FILE, _raise_exceptions_for_missing_entries=False, **hub_options)
    if path:
        values = json.loads(Path(path).read_bytes())
    else:
        values = vars(AutoConfig.from_pretrained(name_or_path, trust_remote_code=False, **hub_options))
    if "process" not in values:
        raise ValueError(f"{name_or_path} describes no discrete diffusion process.")
    validate_format_version(values.get("format_version"))
    if values["process"] == "matrix":
        return values | load_matrix(name_or_path, **hub_options)
    return values
