"""`TrainingRun`: the defaults, data preparation and output directory that the training commands share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import distributed
from ..data.arguments import DataArguments
from ..data.preparation import PreparedData, prepare_data
from ..hub.push import prepare_repository
from ..pipelines.console import print_on_main_process
from ..training.arguments import DiffusionTrainingArguments
from ..training.checkpoints import (
    CheckpointManifest,
    build_changed_data_error,
    read_batch_size,
    validate_checkpoint,
    validate_output_files,
)
from ..training.output_directory import lock_directory
from ..training.plan import TrainingPlan
from ..training.publishing import get_hub_options
from .parsing import build_arguments
from .run_manifest import RunManifest, acquire_output_directory, collect_settings, find_resumable_runs

DURATION_OPTIONS = frozenset({"max_minutes", "max_steps", "num_train_epochs"})
DEFAULT_MINUTES = 3
ADAPTER_DIRECTORY = "adapter"


class RunData(Protocol):
    """What identifies a run's data."""

    fingerprint: str
    tokenizer: PreTrainedTokenizerBase


class TrainingRun:
    """One invocation of a training command. It validates the output directory before the data is prepared.

    Args:
        options (`dict`): The options that were given.
        argument_groups: The command's other dataclasses, whose values must not change when the run resumes.
        arguments_class (`type`): The class of `args`.
        extra_settings: Further values that must not change.

    Attributes:
        args (`DiffusionTrainingArguments`): The arguments for the trainer.
    """

    def __init__(
        self,
        options: dict[str, Any],
        *argument_groups: object,
        arguments_class: type[DiffusionTrainingArguments] = DiffusionTrainingArguments,
        **extra_settings: object,
    ) -> None:
        if not options.keys() & DURATION_OPTIONS:
            options = options | {"max_minutes": DEFAULT_MINUTES}
        if options.get("streaming") and "num_train_epochs" in options:
            raise ValueError("--streaming has no epochs: give --max_steps or --max_minutes.")
        self._options = options
        self.args = build_arguments(arguments_class, options)
        if str(self.args.resume_from_checkpoint).lower() == "true":
            self.args.resume_from_checkpoint = True
        self._settings: dict[str, Any] = collect_settings(self.args, *argument_groups) | extra_settings
        self._settings["legacy_seed"] = distributed.call_on_main_process(self._inspect_previous_run)
        _restore_thread_count(self.args)

    @property
    def is_legacy(self) -> bool:
        """Whether version 0.1.0 started this run."""
        return self._settings["legacy_seed"] is not None

    @property
    def _data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _inspect_previous_run(self) -> int | None:
        """Validate what the command would resume or replace. If version 0.1.0 started it, return its split's seed."""
        directory = self.args.output_dir
        manifests = []
        if "output_dir" not in self._options:
            manifests = find_resumable_runs(self._settings)
        elif Path(directory).exists():
            with lock_directory(directory):
                manifests = [RunManifest(directory)]
                self._validate_directory(manifests[0])
        if manifests and manifests[0].has_started:
            return manifests[0].get_legacy_seed()
        checkpoint = self.args.resume_from_checkpoint
        if not isinstance(checkpoint, str):
            return None
        validate_checkpoint(checkpoint)
        if (checkpoint_manifest := CheckpointManifest.read(checkpoint)) is not None:
            return checkpoint_manifest.legacy_seed
        source_run = RunManifest(Path(checkpoint).parent)
        return source_run.get_legacy_seed() if source_run.has_started else self._data_seed

    def _validate_directory(self, manifest: RunManifest, data: RunData | None = None) -> str | None:
        """Raise unless the run can write to the manifest's directory, and return the checkpoint to resume from."""
        manifest.validate_settings(self._settings)
        if manifest.is_finished:
            return None
        checkpoint = manifest.resolve_checkpoint(self.args.resume_from_checkpoint)
        validate_output_files(manifest.directory, checkpoint, None if data is None else data.tokenizer)
        if self._options.get("use_peft"):
            validate_output_files(str(Path(manifest.directory, ADAPTER_DIRECTORY)), None)
        if data is not None and checkpoint is not None and CheckpointManifest.read(checkpoint) is None:
            self._validate_legacy_data(checkpoint, data)
        return checkpoint

    def _validate_legacy_data(self, checkpoint: str, data: RunData) -> None:
        """A checkpoint of version 0.1.0 has no data fingerprint, but the `run.json` beside it has."""
        source_run = RunManifest(Path(checkpoint).parent)
        if source_run.describe_changes({"data": data.fingerprint}) and not self.args.ignore_data_skip:
            raise build_changed_data_error(checkpoint)

    def validate_hub_access(self) -> None:
        """With `--push_to_hub`, check write access before training, if the repository's name is already known."""
        args = self.args
        if args.push_to_hub and ("output_dir" in self._options or args.hub_model_id):
            distributed.call_on_main_process(lambda: prepare_repository(**get_hub_options(args)))

    def prepare_data(self, data_args: DataArguments, model: PreTrainedModel | None) -> PreparedData:
        """Prepare the data. On each machine one rank fills the cache, and the others then read it."""
        with distributed.run_main_process_first(self.args.local_process_index == 0):
            return prepare_data(data_args, model, self._data_seed, legacy_seed=self._settings["legacy_seed"])

    @contextmanager
    def open_output_directory(self, data: RunData) -> Iterator[bool]:
        """Lock the output directory, complete `args`, and yield whether any training remains.

        If the body does not raise, the run is marked as finished.
        """
        args = self.args
        self._settings["data"] = data.fingerprint
        if args.per_device_train_batch_size is not None:
            self._settings["per_device_train_batch_size"] = args.per_device_train_batch_size
        with acquire_output_directory(self._options.get("output_dir") and args.output_dir, self._settings) as manifest:
            args.output_dir = manifest.directory
            checkpoint = distributed.call_on_main_process(lambda: self._validate_directory(manifest, data))
            args.resume_from_checkpoint = checkpoint
            if manifest.is_finished:
                print_on_main_process(f"The run in {manifest.directory} is finished, and is left unchanged.")
                yield False
                return
            if checkpoint is not None:
                print_on_main_process(f"Resuming from {checkpoint}.")
            if isinstance(data, PreparedData):
                self._record_batch_size(data, checkpoint)
            manifest.write(self._settings, is_finished=False)
            yield True
            manifest.write(self._settings, is_finished=True)

    def _record_batch_size(self, data: PreparedData, checkpoint: str | None) -> None:
        """A resumed run keeps its batch size, even where this machine would plan another."""
        args = self.args
        if args.per_device_train_batch_size is None and checkpoint is not None:
            args.per_device_train_batch_size = read_batch_size(checkpoint)
        plan = TrainingPlan.for_dataset(args, data.train, data.mean_sequence_length, len(data.tokenizer))
        self._settings["per_device_train_batch_size"] = plan.batch_size


def _restore_thread_count(args: DiffusionTrainingArguments) -> None:
    """`accelerate launch` limits a single CPU process to one thread. Undo that, unless the user set a count."""
    if args.world_size > 1 or not args.use_cpu or "ACCELERATE_DYNAMO_BACKEND" not in os.environ:
        return
    launcher = psutil.Process().parent()
    if "OMP_NUM_THREADS" not in launcher.environ() and "threads" not in " ".join(launcher.cmdline()):
        allowed_cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        torch.set_num_threads(min(allowed_cpu_count or 1, psutil.cpu_count(logical=False) or 1))
