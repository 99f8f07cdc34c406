"""`run.json`: the settings of a training command, by which the same command finds its run and resumes it."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from .. import distributed
from ..serialization import FORMAT_VERSION, validate_format_version
from ..training.arguments import DiffusionTrainingArguments
from ..training.checkpoints import is_checkpoint_of, list_checkpoints, resolve_checkpoint
from ..training.output_directory import DirectoryLockedError, lock_directory, write_files_atomically

MANIFEST_FILE = "run.json"
DEFAULT_RUNS_DIRECTORY = Path("runs")
# These options do not change the final weights, or do so only through the data fingerprint.
RESUME_IGNORED_PREFIXES = (
    *("output_dir", "resume_from", "run_name", "project", "report_to", "trackio", "log", "disable_tqdm"),
    *("hub_", "push_", "card_", "save_", "sample_steps", "eval_", "do_", "per_device_", "dataloader_p"),
    *("ddp_", "fsdp", "local_rank", "use_cpu", "device_map", "torch_"),
    *("activation_checkpointing", "gradient_checkpointing"),
    *("train_file", "validation_file", "file_format", "packing", "max_unknown_fraction", "bpe_vocab_size"),
)
RESUME_IGNORED_SUFFIXES = ("_column",)
# Version 0.1.0 saved the first value where the flag was omitted. The checkpoint's optimizer state still applies it.
_RENAMED_DEFAULTS = (("weight_decay", 0.0, None),)

Settings = dict[str, Any]


def collect_settings(args: DiffusionTrainingArguments, *argument_groups: Any) -> Settings:
    """Return the JSON values of the options that must not change when a run resumes."""
    settings: Settings = {"num_processes": args.world_size}
    for group in (args, *argument_groups):
        for field in fields(group):
            value = getattr(group, field.name)
            is_ignored = field.name.startswith(RESUME_IGNORED_PREFIXES) or field.name.endswith(RESUME_IGNORED_SUFFIXES)
            if not is_ignored and isinstance(value, str | int | float | dict | list | None):
                settings[field.name] = value
    return json.loads(json.dumps(settings, default=str))


class RunManifest:
    """The `run.json` of `directory`, which is empty if the file does not exist.

    Attributes:
        settings (`dict`): The saved result of `collect_settings`, and the data fingerprint under "data".
        is_finished (`bool`): Whether the model and its results are saved.
        has_started (`bool`): Whether anything is saved. Until then, a failed command can be rerun with other settings.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = str(directory)
        path = Path(directory, MANIFEST_FILE)
        try:
            contents: Any = json.loads(path.read_bytes()) if path.exists() else {"settings": {}, "finished": False}
            self.settings: Settings = dict(contents["settings"])
            self.is_finished: bool = contents["finished"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not the manifest of a training run. Choose another output_dir.") from None
        validate_format_version(contents.get("format_version", FORMAT_VERSION))
        self.has_started = bool(self.settings) and (self.is_finished or bool(list_checkpoints(directory)))

    def get_legacy_seed(self) -> int | None:
        """Return the seed of the validation split if version 0.1.0 started this run, and otherwise None."""
        if not self.has_started or "split_seed" in self.settings:
            return self.settings.get("legacy_seed") if self.has_started else None
        return self.settings["seed"] if self.settings["data_seed"] is None else self.settings["data_seed"]

    def describe_changes(self, settings: Settings) -> list[str]:
        """Return one phrase for each of `settings` that differs from its saved value."""
        return [
            "the data is not the same" if name == "data" else f"{name} was {self.settings[name]!r} and is now {value!r}"
            for name, value in settings.items()
            if self.settings.get(name, value) != value and (name, self.settings[name], value) not in _RENAMED_DEFAULTS
        ]

    def validate_settings(self, settings: Settings) -> None:
        """Raise `ValueError` if the run has started with other settings."""
        if self.has_started and (changes := self.describe_changes(settings)):
            raise ValueError(
                f"{self.directory} already holds a run with other settings: {'; '.join(changes)}. "
                "Give the same settings to resume it, or choose another output_dir."
            )

    def resolve_checkpoint(self, requested_checkpoint: str | bool | None) -> str | None:
        """Return the checkpoint to resume from. The run's own take precedence over one that it was started from."""
        is_explicit = isinstance(requested_checkpoint, str) and is_checkpoint_of(requested_checkpoint, self.directory)
        return resolve_checkpoint(self.directory, (self.has_started and not is_explicit) or requested_checkpoint)

    def write(self, settings: Settings, *, is_finished: bool) -> None:
        """Atomically replace the file, on rank 0."""
        if distributed.get_rank() == 0:
            contents = {"format_version": FORMAT_VERSION, "finished": is_finished, "settings": settings}
            with write_files_atomically(self.directory, check_ownership=False) as staging_directory:
                (staging_directory / MANIFEST_FILE).write_text(json.dumps(contents, indent=2))


def find_resumable_runs(settings: Settings) -> list[RunManifest]:
    """Return the unfinished runs in `runs/` that match `settings`, oldest first."""
    manifests = (RunManifest(path.parent) for path in sorted(DEFAULT_RUNS_DIRECTORY.glob(f"*-*-*/{MANIFEST_FILE}")))
    unfinished_manifests = (manifest for manifest in manifests if manifest.has_started and not manifest.is_finished)
    return [manifest for manifest in unfinished_manifests if not manifest.describe_changes(settings)]


@contextmanager
def acquire_output_directory(directory: str | None, settings: Settings) -> Iterator[RunManifest]:
    """Lock `directory`, and yield its manifest. If it is None, use a matching unfinished run or a new directory."""
    with ExitStack() as stack:

        def lock_default_directory() -> str:
            for manifest in find_resumable_runs(settings):
                try:
                    stack.enter_context(lock_directory(manifest.directory))
                except DirectoryLockedError:
                    continue
                return manifest.directory
            return str(DEFAULT_RUNS_DIRECTORY / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")

        directory = directory or distributed.call_on_main_process(lock_default_directory)
        stack.enter_context(lock_directory(directory))
        yield distributed.call_on_main_process(lambda: RunManifest(directory))
