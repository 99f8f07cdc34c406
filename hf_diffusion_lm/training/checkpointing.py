"""`CheckpointingTrainer`: atomic saves, and exact resumption. DDP, FSDP2 and one process write the same files."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from logging import LogRecord
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import TrainerState
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput, get_last_checkpoint, rotate_checkpoints
from transformers.utils import logging

from .. import distributed
from .base import BaseTrainer
from .checkpoints import (
    TRAINING_STATE_FILE,
    TRAINING_STATE_METADATA,
    CheckpointManifest,
    build_changed_data_error,
    is_checkpoint_of,
    read_batch_size,
    rename_invalid_checkpoints,
    resolve_checkpoint,
    validate_output_files,
)
from .fingerprints import compute_dataset_fingerprint, compute_vocabulary_fingerprint
from .output_directory import (
    STAGING_DIRECTORY,
    lock_directory,
    write_directory_atomically,
    write_files_atomically,
)
from .overrides import override_attributes
from .sharding import distribute_like, gather_to_disk
from .signals import TrainingInterrupted
from .weights import load_model_weights, save_model_files, validate_checkpoint_config

logger = logging.get_logger(__name__)


@contextmanager
def _suppress_spurious_warnings() -> Iterator[None]:
    """Hide two warnings of `Trainer.train` that do not apply.

    On resumption it compares intervals given as fractions with their step counts. It also reports changing special
    token ids, which `DiffusionTrainer` restores.
    """

    def is_relevant(record: LogRecord) -> bool:
        message = record.getMessage()
        return "batch_size" in message or not ("_steps: " in message or "PAD/BOS/EOS" in message)

    trainer_logger = logging.get_logger("transformers.trainer_utils")
    trainer_logger.addFilter(is_relevant)
    try:
        yield
    finally:
        trainer_logger.removeFilter(is_relevant)


class CheckpointingTrainer(BaseTrainer):
    """Replaces the saving and loading of `transformers.Trainer`, which is not atomic and pickles the Hub token."""

    _manifest: CheckpointManifest
    _resumed_stream_state: dict[str, object] | None = None

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: object) -> TrainOutput:
        """Train, and leave the EMA weights in the model, or the best ones with `load_best_model_at_end`.

        Args:
            resume_from_checkpoint (`str` or `bool`, *optional*): A checkpoint, or `True` for the newest valid one in
                `args.output_dir`.
            options: The other arguments of `transformers.Trainer.train`.

        Returns:
            `TrainOutput`: The final step, the mean training loss and the run's metrics.

        Raises:
            ValueError: If `args.output_dir` holds another run, or the checkpoint does not match the model or data.
            FileExistsError: If saving would replace files in `args.output_dir` that no trainer wrote.
            KeyboardInterrupt: After SIGINT or SIGTERM, once a checkpoint is saved.
        """
        args = self.args
        with ExitStack() as stack:
            stack.enter_context(lock_directory(args.output_dir))
            self._manifest = CheckpointManifest(
                data_fingerprint=compute_dataset_fingerprint(self.train_dataset),
                vocabulary_fingerprint=compute_vocabulary_fingerprint(self.get_tokenizer()),
                legacy_seed=getattr(self.train_dataset, "legacy_seed", None),
            )
            requested_checkpoint = resume_from_checkpoint or args.resume_from_checkpoint
            checkpoint = distributed.call_on_main_process(lambda: self._prepare_output_directory(requested_checkpoint))
            if checkpoint is not None and self.is_batch_size_planned:  # the plan depends on the machine
                args.per_device_train_batch_size = self._train_batch_size = read_batch_size(checkpoint)
            self._resumed_stream_state = self._read_stream_state(checkpoint)
            if self._resumed_stream_state is not None:
                stack.enter_context(override_attributes(args, ignore_data_skip=True))
            self.time_budget.reset_timer()
            stack.enter_context(self.signal_callback.install_signal_handlers())
            stack.enter_context(_suppress_spurious_warnings())
            output = super().train(checkpoint, **options)
        if self.signal_callback.stop_signal is not None:
            raise TrainingInterrupted(self.signal_callback.stop_signal, get_last_checkpoint(args.output_dir))
        self.validate_finite_weights()
        return output

    def _prepare_output_directory(self, requested_checkpoint: str | bool | None) -> str | None:
        """Validate the directory and the checkpoint, and return the checkpoint's path."""
        directory = self.args.output_dir
        checkpoint = resolve_checkpoint(directory, requested_checkpoint)
        if checkpoint is not None:
            validate_checkpoint_config(checkpoint, self.model)
            self._validate_checkpoint_data(checkpoint)
        validate_output_files(directory, checkpoint, self.get_tokenizer())
        if checkpoint is not None and is_checkpoint_of(checkpoint, directory):
            rename_invalid_checkpoints(directory)
        return checkpoint

    def _validate_checkpoint_data(self, checkpoint: str) -> None:
        saved = CheckpointManifest.read(checkpoint)
        if saved is None:
            if getattr(self.train_dataset, "legacy_seed", 0) is None:
                logger.warning(
                    "%s is from version 0.1.0, whose validation split depended on the seed. To keep that split, pass "
                    "the seed to prepare_data as legacy_seed.",
                    checkpoint,
                )
            return
        vocabularies = {saved.vocabulary_fingerprint, self._manifest.vocabulary_fingerprint} - {None}
        if len(vocabularies) > 1:
            raise ValueError(f"Cannot resume from {checkpoint}: the data is not the same, nor is the vocabulary.")
        if saved.data_fingerprint != self._manifest.data_fingerprint and not self.args.ignore_data_skip:
            raise build_changed_data_error(checkpoint)

    def _read_stream_state(self, checkpoint: str | None) -> dict[str, object] | None:
        """Return the state from which this rank's `StreamLoader` continues, if there is one."""
        if checkpoint is None or self.args.ignore_data_skip or not self.is_streaming:
            return None
        states = getattr(CheckpointManifest.read(checkpoint), "stream_states", None) or []
        if len(states) == self.args.world_size:
            return states[self.args.process_index]
        # Without a saved position, the loader rereads the stream up to this batch.
        step = TrainerState.load_from_json(str(Path(checkpoint, TRAINER_STATE_NAME))).global_step
        return {"num_batches": step * self.args.gradient_accumulation_steps}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the EMA weights, the config and the tokenizer. A failed save leaves no partial model.

        Args:
            output_dir (`str`, *optional*): The directory. Defaults to `args.output_dir`.

        Raises:
            FileExistsError: If that would replace a file that no trainer wrote.
        """
        directory = Path(output_dir or self.args.output_dir)
        should_save = self.is_world_process_zero() if self.is_sharded else self.args.should_save
        if should_save or self.is_sharded:
            with write_files_atomically(directory) if should_save else nullcontext(directory) as staging_directory:
                self._write_model(staging_directory, should_save)

    def _write_model(self, directory: Path, is_writer: bool) -> None:
        with self.use_ema_weights():
            self.validate_finite_weights()
            save_model_files(self.model, self.get_tokenizer(), directory, is_writer=is_writer)

    def save_metrics(self, split: str, metrics: Mapping[str, object], combined: bool = True) -> None:
        """Atomically write `{split}_results.json`. With `combined`, also merge `metrics` into `all_results.json`."""
        if not self.is_world_process_zero():
            return
        contents = {f"{split}_results.json": dict(metrics)}
        if combined:
            path = Path(self.args.output_dir, "all_results.json")
            contents[path.name] = (json.loads(path.read_bytes()) if path.exists() else {}) | dict(metrics)
        with write_files_atomically(self.args.output_dir) as staging_directory:
            for name, values in contents.items():
                (staging_directory / name).write_text(json.dumps(values, indent=4, sort_keys=True))

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        state = self.state
        run_directory = self._get_output_dir(trial)
        checkpoint = Path(run_directory, f"checkpoint-{state.global_step}")
        self.store_flos()
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(checkpoint)
        callbacks = (*self.callback_handler.callbacks, self.control)
        stateful_callbacks = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        state.stateful_callbacks = TrainerState(stateful_callbacks=stateful_callbacks).stateful_callbacks
        if not distributed.call_on_main_process(checkpoint.exists):
            self._write_checkpoint(checkpoint)
            self._on_checkpoint_written(checkpoint)
        elif self.is_world_process_zero():  # the end of an epoch can evaluate a step that is already saved
            with write_files_atomically(checkpoint, check_ownership=False) as staging_directory:
                state.save_to_json(str(staging_directory / TRAINER_STATE_NAME))
        if self.is_world_process_zero():
            rotate_checkpoints(run_directory, self.args.save_total_limit, state.best_model_checkpoint)
        distributed.barrier()
        if self.signal_callback.stop_signal is not None:
            # With a best checkpoint and save_total_limit=1, `Trainer` would delete this one when the run stops.
            state.best_model_checkpoint = None

    def _on_checkpoint_written(self, checkpoint: Path) -> None:
        """A hook for subclasses, called on every rank."""

    def _write_checkpoint(self, checkpoint: Path) -> None:
        is_writer = self.is_world_process_zero()
        directory = checkpoint.with_name(STAGING_DIRECTORY)
        stream_states = [state for state in distributed.all_gather_object(self._get_stream_state()) if state]
        with write_directory_atomically(checkpoint) if is_writer else nullcontext():
            distributed.barrier()  # the staging directory exists
            if not self.args.save_only_model:
                with gather_to_disk(directory) as gather_tensor:
                    self._write_optimizer(directory, gather_tensor)
                    self._write_training_state(directory, gather_tensor)
                self._save_scaler(str(directory))
                self._save_rng_state(str(directory))
            if is_writer or self.is_sharded:
                self._write_model(directory, is_writer)
            distributed.barrier()  # every rank has written its RNG state
            if is_writer:
                self.state.save_to_json(str(directory / TRAINER_STATE_NAME))
                replace(self._manifest, stream_states=stream_states or None).write(directory)

    def _get_stream_state(self) -> dict[str, object] | None:
        """Return the position of a streaming data loader, for subclasses that have one."""
        return None

    def _write_optimizer(self, directory: Path, gather_tensor: Callable[[Tensor], Tensor]) -> None:
        state_dict = self.optimizer.state_dict()
        state_dict["state"] = {
            index: {name: gather_tensor(value) if isinstance(value, Tensor) else value for name, value in state.items()}
            for index, state in state_dict["state"].items()
        }
        if self.is_world_process_zero():
            torch.save(state_dict, directory / OPTIMIZER_NAME)
            torch.save(self.lr_scheduler.state_dict(), directory / SCHEDULER_NAME)

    def _write_training_state(self, directory: Path, gather_tensor: Callable[[Tensor], Tensor]) -> None:
        tensors = {f"weights.{name}": gather_tensor(value) for name, value in self.ema.parameters.items()}
        for name, average in self.ema.averages.items():
            if average.dtype != self.ema.parameters[name].dtype:  # otherwise the model's files hold it exactly
                tensors[f"averages.{name}"] = gather_tensor(average)
        if self.best_weights.step:
            tensors |= {f"best.{name}": gather_tensor(value) for name, value in self.best_weights.weights.items()}
            tensors["best_result"] = torch.tensor([self.best_weights.loss, self.best_weights.step], dtype=torch.float64)
        timer_values = [self.time_budget.elapsed_seconds, self.time_budget.progress]
        tensors["clock"] = torch.tensor(timer_values, dtype=torch.float64)
        if self.is_world_process_zero():
            tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(tensors, directory / TRAINING_STATE_FILE, TRAINING_STATE_METADATA)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Load the EMA weights, from which the EMA is then initialized."""
        load_model_weights(self.model, resume_from_checkpoint)

    @torch.no_grad()
    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        optimizer_state = torch.load(Path(checkpoint, OPTIMIZER_NAME), "cpu", weights_only=True, mmap=self.is_sharded)
        if self.is_sharded:
            parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
            for index, state in optimizer_state["state"].items():
                for name, value in state.items():
                    if isinstance(value, Tensor) and value.shape == parameters[index].shape:
                        state[name] = distribute_like(value, parameters[index])
        self.optimizer.load_state_dict(optimizer_state)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), "cpu", weights_only=True))
        destinations = {"weights": dict(self.model.named_parameters()), "averages": self.ema.averages}
        with safe_open(Path(checkpoint, TRAINING_STATE_FILE), "pt") as file:
            self.time_budget.reset_timer(*file.get_tensor("clock").tolist())
            keys = set(file.keys())
            if "best_result" in keys:
                loss, step = file.get_tensor("best_result").tolist()
                self.best_weights.record_weights(loss, int(step))  # allocates the tensors that are loaded below
            destinations["best"] = self.best_weights.weights
            for key in keys - {"clock", "best_result"}:
                group, _, name = key.partition(".")
                if destinations[group]:
                    destination = destinations[group][name]
                    destination.copy_(distribute_like(file.get_tensor(key), destination))
        self._locate_best_checkpoint(Path(checkpoint).parent)

    def _locate_best_checkpoint(self, run_directory: Path) -> None:
        """Update the resumed state's best checkpoint, which may have moved. If it is gone, restart the search."""
        state = self.state
        if not self.args.load_best_model_at_end or Path(state.best_model_checkpoint or "", TRAINER_STATE_NAME).exists():
            return
        checkpoint = run_directory / f"checkpoint-{state.best_global_step}"
        state.best_model_checkpoint = str(checkpoint) if checkpoint.exists() else None
        if state.best_model_checkpoint is None and state.best_metric is not None:
            logger.warning("The best checkpoint, %s, is missing. Only later steps can be selected.", checkpoint)
            state.best_metric = None
            state.best_global_step = None

    def _load_best_model(self) -> None:
        self.ema.stop_tracking()
        load_model_weights(self.model, self.state.best_model_checkpoint)
        # `Trainer` next deletes all other checkpoints if save_total_limit is 1.
        distributed.barrier()
