"""`DiffusionTrainer`."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, NoReturn

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import PrinterCallback, ProgressCallback
from transformers.trainer_utils import TrainOutput

from .. import distributed
from ..data.collator import DiffusionCollator, SequenceTemplate
from ..data.examples import Example
from ..evaluation.nelbo import evaluate_nelbo
from ..evaluation.sequences import read_sequences
from ..models.modeling import IGNORE_INDEX
from ..models.special_tokens import validate_tokenizer
from .arguments import DiffusionTrainingArguments
from .callbacks import SpecialTokenCallback
from .loss_meter import LossMeter
from .progress import ProgressBarCallback
from .publishing import PublishingTrainer
from .sampling import PREVIEW_TIMEOUT_SECONDS
from .signals import init_worker_signals

Batch = dict[str, Any]
_CORRUPT_ARGUMENTS = ("input_ids", "attention_mask", "labels", "class_labels", "generator")


class DiffusionTrainer(PublishingTrainer):
    """A `transformers.Trainer` for `DiffusionLM`.

    Evaluation, samples, saved models, and the model after `train` all use the EMA weights. Batches stay on the CPU,
    where the model draws noise and selects positions without synchronizing with an accelerator.

    A subclass with another objective overrides `compute_loss` and `evaluate`. It keeps the optimizer, the EMA, the time
    budget, checkpoints and sharding.

    Args:
        model (`DiffusionLM` or `peft.PeftModel`): The model to train.
        args (`DiffusionTrainingArguments`, *optional*): The trainer works on a copy, which is `trainer.args`.
        data_collator (`Callable`, *optional*): Builds training and evaluation batches. Defaults to
            `DiffusionCollator`, for which rows need only `input_ids`. Labels of -100 mark prompt tokens.
        inputs: The other positional arguments of `transformers.Trainer`.
        options: Its keyword arguments, except `compute_metrics` and `compute_loss_func`.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: DiffusionTrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Batch] | None = None,
        *inputs: object,
        **options: object,
    ) -> None:
        self._special_token_callback = SpecialTokenCallback()
        super().__init__(model, args, data_collator or DiffusionCollator(), *inputs, **options)
        if self.compute_metrics or self.compute_loss_func:
            raise ValueError(
                "compute_metrics and compute_loss_func need full logits, which the diffusion loss does not build. "
                "For a custom loss, use register_loss."
            )
        if self.processing_class is not None:
            validate_tokenizer(self.model.config, self.processing_class)
        self._loss_meter = LossMeter()
        self._stream_loader: Any = None
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.add_callback(self._special_token_callback)
        self.add_callback(ProgressBarCallback(self.time_budget, self._generate_preview))

    def _generate_preview(self) -> Iterable[str]:
        takes_part = self.is_sharded or self.is_world_process_zero()
        return self.iter_samples(1, timeout=PREVIEW_TIMEOUT_SECONDS) if takes_part else ()

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: object) -> TrainOutput:
        """See `CheckpointingTrainer.train`. The returned loss is in nats per predicted token."""
        self._loss_meter = LossMeter()
        self._special_token_callback.record_token_ids(self.model)
        self._copy_length_buckets_to_config()
        output = super().train(resume_from_checkpoint, **options)
        return output._replace(training_loss=output.metrics["train_loss"])

    def _copy_length_buckets_to_config(self) -> None:
        """A model of records must evaluate and generate at the widths that `prepare_data` fitted for its training."""
        template = getattr(self.train_dataset, "template", None)
        config = self.model.config
        if not isinstance(template, SequenceTemplate) or template.eos_padding_id is None or not config.records:
            return
        buckets = template.length_buckets
        config.length_buckets = buckets and buckets.widths
        config.length_bucket_probs = buckets and buckets.probs
        if buckets is not None:
            config.trained_on_prompts = buckets.excludes_prompt

    def call_model_init(self, trial: object = None) -> nn.Module:
        """Return a new model from `model_init`."""
        model = super().call_model_init(trial)
        self._special_token_callback.record_token_ids(model)
        return model

    def get_train_dataloader(self) -> Any:
        """Return a data loader of CPU batches, whose workers survive a signal to the process group."""
        if self.is_streaming:
            return self._create_stream_loader()
        data_loader = super().get_train_dataloader()
        if isinstance(data_loader, DataLoaderShard):
            data_loader.device = None
        base_loader = getattr(data_loader, "base_dataloader", data_loader)
        base_loader.worker_init_fn = partial(init_worker_signals, base_loader.worker_init_fn)
        return data_loader

    def _create_stream_loader(self) -> Iterable[Batch]:
        """Shard a stream from `prepare_data` before tokenization. accelerate would tokenize all of it on each rank."""
        from ..data.stream import StreamLoader  # imports `datasets`, which other training data does not need

        self._stream_loader = StreamLoader(
            self.train_dataset,
            self._train_batch_size,
            self.data_collator,
            rank=self.args.process_index,
            world_size=self.args.world_size,
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory,
            worker_init_fn=partial(init_worker_signals, None),
        )
        if self._resumed_stream_state is not None:
            self._stream_loader.load_state_dict(self._resumed_stream_state)
        return self._stream_loader

    def _get_stream_state(self) -> dict[str, object] | None:
        return None if self._stream_loader is None else self._stream_loader.state_dict()

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """Return the batches of one optimizer step, and their label count as a CPU tensor."""
        if self.time_budget.is_exhausted(self.args, self.state):
            self.control.should_training_stop = True  # `Trainer` would take a step after resuming at the last one
            return [], None
        batches = list(islice(epoch_iterator, num_batches))
        if not batches or "labels" not in batches[0]:
            return batches, None
        label_count = torch.stack([(batch["labels"] != IGNORE_INDEX).sum().cpu() for batch in batches]).sum()
        if self.args.average_tokens_across_devices:
            distributed.all_reduce_sum(label_count)
        return batches, label_count

    def _prepare_input(self, data: object) -> object:
        return data  # `forward` copies what it needs to the device

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        """Return the batch's loss, divided by the step's label count so that gradient accumulation is exact."""
        if self._wrapper_moves_inputs():
            inputs = self._corrupt_batch(inputs)
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        if "loss" not in outputs:
            raise ValueError(f"The model returned no loss. A batch needs labels, and this one has {', '.join(inputs)}.")
        loss = outputs["loss"]
        if "loss_weight" in outputs:
            self._loss_meter.add_batch(loss, outputs["loss_weight"])
        if num_items_in_batch is not None and self.args.average_tokens_across_devices and self.args.world_size > 1:
            loss = loss * self.args.world_size  # the gradients are averaged over ranks
        return (loss, outputs) if return_outputs else loss

    def _wrapper_moves_inputs(self) -> bool:
        """DDP and FSDP2 move tensor arguments to the accelerator. Copying them back would synchronize with it."""
        return self.args.world_size > 1 and self.args.device.type != "cpu"

    def _corrupt_batch(self, inputs: Batch) -> Batch:
        """Replace the tensors by a `NoisedBatch`, which those wrappers do not move."""
        noised_batch = self.model.corrupt(**{name: inputs[name] for name in _CORRUPT_ARGUMENTS if name in inputs})
        other_inputs = {name: value for name, value in inputs.items() if name not in _CORRUPT_ARGUMENTS}
        return other_inputs | {"noised_batch": noised_batch}

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Log `logs`, with the training loss in nats per predicted token, and not at the scale of its gradient."""
        meters = {"loss": self._loss_meter.pop_interval_mean, "train_loss": self._loss_meter.compute_run_mean}
        # `Trainer` logs these entries on every rank, with these companions. A user's call may run on one rank only.
        if logs.keys() & {"learning_rate", "train_runtime"}:
            for name in meters.keys() & logs.keys():
                mean = meters[name]()
                logs[name] = logs[name] if mean is None else mean
        super().log(logs, start_time)

    @cached_property
    def _flops_per_token(self) -> int:
        return 6 * self.model.num_parameters(exclude_embeddings=True)

    def floating_point_ops(self, inputs: Batch) -> int:
        """Estimate 6 operations per non-embedding parameter and token. A block model reads a clean and a noisy copy."""
        if "input_ids" not in inputs:
            return 0
        batch_size, length = inputs["input_ids"].shape
        if block_size := self.model.config.block_size:
            block_count = -(-length // block_size)
            length = (2 * block_count - 1) * block_size  # the last block has no clean copy
        return self._flops_per_token * batch_size * length

    def evaluate(
        self, eval_dataset: object = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """Evaluate the EMA weights without autocast. Every call uses the same noise.

        Args:
            eval_dataset (*optional*): A dataset, a dict of named datasets, or a key of `self.eval_dataset`. Defaults
                to `self.eval_dataset`.
            ignore_keys (`list[str]`, *optional*): Unused, since no model outputs are collected.
            metric_key_prefix (`str`): The prefix of the returned keys.

        Returns:
            `dict`: `loss` and `nelbo` in nats per token, `nelbo_stderr`, and the other entries of `Bound.to_dict`.
        """
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if dataset is None:
            raise ValueError("evaluate needs an eval_dataset.")
        metrics: dict[str, Any] = {}
        if isinstance(dataset, dict):
            for name, part in dataset.items():
                metrics |= self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}")
            return metrics
        start_time = time.perf_counter()
        with self.use_ema_weights():
            values = self.compute_evaluation_metrics(dataset)
        values["runtime"] = time.perf_counter() - start_time
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in values.items()}
        self.log({name: value for name, value in metrics.items() if value is not None})
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def compute_evaluation_metrics(self, dataset: Any) -> dict[str, Any]:
        """Return the metrics of `dataset`, without a prefix. `evaluate` calls this with the EMA weights applied."""
        collate_fn = None
        # A collator may draw random numbers, which must neither change the training run nor vary between calls.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.args.seed)
            if type(self.data_collator) is not DiffusionCollator:
                first_row = dataset[0] if isinstance(dataset, Sequence) and dataset else None
                if isinstance(first_row, Example):  # from `prepare_data`, whose training rows are tokenized
                    dataset = [
                        window.row for window in read_sequences(self.model, dataset, self.processing_class).windows
                    ]
                if isinstance(first_row, str):
                    collate_fn = self.data_collator
                else:
                    dataset = list(self._iter_collated_rows(dataset))
            bound = evaluate_nelbo(
                self.model,
                dataset,
                self.args.eval_num_samples,
                batch_size=self.args.eval_batch_size,
                seed=self.args.seed,
                across_ranks=True,
                tokenizer=self.processing_class,
                collate_fn=collate_fn,
                progress=not self.args.disable_tqdm and self.is_world_process_zero(),
            )
        values = {"loss": bound.nelbo, **bound.to_dict()}
        values["nelbo_stderr"] = values.pop("stderr")
        return values

    def _iter_collated_rows(self, dataset: Any) -> Iterator[Mapping[str, Tensor]]:
        """Yield each row as `data_collator` presents it to the model, so that evaluation counts the same labels."""
        data_loader = self.get_test_dataloader(dataset)  # removes unused columns, as in training
        rows = iter(dataset if isinstance(dataset, IterableDataset) else data_loader.dataset)  # not this rank's shard
        # Bucketed rows differ in length, which most collators reject.
        batch_size = self.args.per_device_eval_batch_size if self.model.config.length_buckets is None else 1
        while batch_rows := list(islice(rows, batch_size)):
            batch = data_loader.collate_fn(batch_rows)
            names = [name for name in _CORRUPT_ARGUMENTS if isinstance(batch.get(name), Tensor)]
            for index in range(len(batch["input_ids"])):
                yield {name: batch[name][index] for name in names}

    def predict(self, *inputs: object, **options: object) -> NoReturn:
        """Raise `ValueError`, since a diffusion model has no single prediction for an input."""
        raise ValueError("A diffusion model has no single prediction. Use evaluate, evaluate_nelbo or generate.")
