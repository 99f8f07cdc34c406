"""`BaseTrainer`: the `transformers.Trainer` setup that does not depend on the objective."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import IterableDataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer
from transformers.utils import logging

from .. import distributed
from .arguments import ACTIVATION_CHECKPOINTING_FIELD, DEFAULT_ADAMW, DiffusionTrainingArguments
from .best_weights import BestWeightsCallback
from .callbacks import BestModelCallback, DatasetEpochCallback, DivergenceError, NonFiniteLossCallback
from .ema import EMACallback
from .lora import get_base_model, is_peft_model
from .optimizer import MuonAdamW
from .overrides import override_attributes
from .plan import TrainingPlan
from .sharding import ShardedModel, get_local_shard, reshard_model, shard_model
from .signals import SignalCallback
from .time_budget import TimeBudgetCallback

logger = logging.get_logger(__name__)

_REFERENCE_HIDDEN_SIZE = 128


def count_layer_parameters(model: PreTrainedModel) -> int:
    """Return the number of weights in the network's matrices, without the embeddings and the head."""
    return sum(module.weight.numel() for module in model.trunk.modules() if isinstance(module, nn.Linear))


def get_default_learning_rate(model: PreTrainedModel, plan: TrainingPlan, is_pretrained: bool) -> float:
    """Return the learning rate for `model` when `args.learning_rate` is None."""
    if is_peft_model(model):
        return 1e-3
    if model.config.backbone is not None:
        return 1e-4
    hidden_size = model.config.hidden_size
    learning_rate = 3e-3 * _REFERENCE_HIDDEN_SIZE / max(hidden_size, _REFERENCE_HIDDEN_SIZE)
    if plan.args.optim == "muon":
        learning_rate = plan.choose_learning_rate(count_layer_parameters(model), hidden_size)
    return learning_rate / 4 if is_pretrained else learning_rate


class BaseTrainer(Trainer):
    """Adds Muon, the EMA, the time budget, signal handling, FSDP2 and compilation to `transformers.Trainer`."""

    args: DiffusionTrainingArguments
    model: PreTrainedModel
    optimizer: Any
    lr_scheduler: Any
    control: Any

    def __init__(
        self, model: nn.Module | None, args: DiffusionTrainingArguments | None, *inputs: object, **options: object
    ) -> None:
        if not isinstance(args, DiffusionTrainingArguments | None):
            raise TypeError(f"args must be DiffusionTrainingArguments, got {type(args).__name__}.")
        # Defaults depend on the model, so they are written into a copy.
        args = DiffusionTrainingArguments() if args is None else copy.copy(args)
        args.fsdp = None  # `_prepare_model` applies `args.fsdp_plugin` instead of `Trainer`
        self.is_batch_size_planned = args.per_device_train_batch_size is None
        # The plan needs the model and the data, which `Trainer` sets. It reads a batch size before that.
        with override_attributes(args, per_device_train_batch_size=args.per_device_train_batch_size or 1):
            super().__init__(model, args, *inputs, **options)
        if self.is_sharded and self.optimizer is not None:
            raise ValueError("FSDP2 replaces the parameters, so pass optimizer_cls_and_kwargs instead of optimizers.")
        if args.world_size == 1 and not self.is_model_parallel and args.n_gpu and torch.cuda.device_count() > 1:
            logger.warning("Training on one GPU. To use all of them, start the script with `accelerate launch`.")
        args.optim = args.optim or ("muon" if self.model.config.backbone is None else DEFAULT_ADAMW)
        self._apply_plan()

        self.ema = EMACallback(args.ema_power)
        self.time_budget = TimeBudgetCallback()
        self.best_weights = BestWeightsCallback(self.ema, self.time_budget)
        self.signal_callback = SignalCallback()
        self._loss_callback = NonFiniteLossCallback()
        self._prepared_model: nn.Module | None = None
        callbacks = [DatasetEpochCallback(self), self.ema, self.time_budget, self.best_weights]
        callbacks += [self._loss_callback, self.signal_callback]
        if args.load_best_model_at_end:
            callbacks.append(BestModelCallback())
        for callback in callbacks:
            self.add_callback(callback)

    def _apply_plan(self) -> None:
        """Replace each argument that is None by its planned value."""
        args = self.args
        config = self.model.config
        self.plan = TrainingPlan.for_dataset(args, self.train_dataset, config.sequence_length, config.vocab_size)
        args.per_device_train_batch_size = self._train_batch_size = self.plan.batch_size
        if args.per_device_eval_batch_size is None:
            args.per_device_eval_batch_size = self.plan.eval_batch_size
        if args.learning_rate is None:
            args.learning_rate = get_default_learning_rate(self.model, self.plan, self.is_pretrained)
        # Weight decay would erase what a pretrained model knows.
        if args.weight_decay is None and args.optim == "muon" and not self.is_pretrained:
            size = (count_layer_parameters(self.model), config.hidden_size)
            args.weight_decay = self.plan.choose_weight_decay(*size, args.learning_rate)
        args.weight_decay = args.weight_decay or 0.0

    def describe_plan(self) -> list[str]:
        """Return the summary lines that give the run's estimated length, its hyperparameters and their rules."""
        return self.plan.describe(self.model.config, count_layer_parameters(self.model), self.is_pretrained)

    @property
    def is_pretrained(self) -> bool:
        """Whether the model was trained before, which lowers the default learning rate."""
        return bool(self.model.name_or_path)

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP2 shards the model. Every rank must then take part in evaluation, sampling and saving."""
        return self.args.fsdp_plugin is not None

    @property
    def is_streaming(self) -> bool:
        """Whether the training data is a stream from `prepare_data`."""
        return isinstance(self.train_dataset, IterableDataset) and hasattr(self.train_dataset, "legacy_seed")

    def get_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Return `processing_class`, or else the model's tokenizer."""
        return self.model.tokenizer if self.processing_class is None else self.processing_class

    @contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        """Make `self.model` hold the EMA weights, for evaluation, sampling or saving."""
        if self.is_sharded:
            self._prepare_model()
        reshard_model(self.model)
        with self.ema.apply_averages():
            try:
                yield
            finally:
                reshard_model(self.model)

    def validate_finite_weights(self) -> None:
        """Raise `DivergenceError` if a trainable parameter contains NaN or infinity."""
        shards = (get_local_shard(value) for value in self.model.parameters() if value.requires_grad)
        invalid_count = torch.tensor(sum(not shard.isfinite().all() for shard in shards))
        if distributed.all_reduce_sum(invalid_count) if self.is_sharded else invalid_count:
            raise DivergenceError.at_step(self.state.global_step, "the weights are not finite")

    def create_accelerator_and_postprocess(self) -> None:
        """Create an accelerator that does not compile the whole model, whose shapes change at every step."""
        args = self.args
        config = getattr(self.model, "config", None)
        is_native = config is not None and config.backbone is None and config.network == "transformer"
        if args.ddp_find_unused_parameters is None and (is_native or getattr(args, ACTIVATION_CHECKPOINTING_FIELD)):
            args.ddp_find_unused_parameters = False  # the search traverses the autograd graph at every step
        with override_attributes(args, torch_compile_backend="no", torch_compile_mode=None):
            super().create_accelerator_and_postprocess()

    def _prepare_model(self) -> None:
        """Upcast, compile and shard the model, once."""
        if self._prepared_model is self.model:
            return
        args = self.args
        model = get_base_model(self.model)
        if args.upcast_weights and not is_peft_model(self.model) and model.dtype.itemsize < 4:
            model.float()
        if args.torch_compile:
            # FSDP2's hooks run between the layers, so a sharded model compiles each layer separately.
            model.compile(
                static_shapes=not self.is_sharded,
                backend=args.torch_compile_backend or "inductor",
                mode=args.torch_compile_mode,
            )
        if self.is_sharded:
            shard_model(model, self.accelerator, args.fsdp_plugin)
            self.model_wrapped = ShardedModel(self.model)
        self._prepared_model = self.model

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Prepare the model, and create the optimizer that `args.optim` names."""
        self._prepare_model()
        args = self.args
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None and args.optim == "muon":
            learning_rate = cast(float, args.learning_rate)  # resolved in `__init__`
            betas = (args.adam_beta1, args.adam_beta2)
            self.optimizer = MuonAdamW(self.model, learning_rate, betas, args.adam_epsilon, args.weight_decay or 0.0)
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LRScheduler:
        """Create the schedule. `Trainer` calls this once accelerate has prepared the model, so the EMA starts here."""
        # accelerate wraps `forward` in autocast, which would also apply to evaluation and to the caller's later use.
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        if self.args.use_ema and self.is_in_train:
            self.ema.start_tracking(self.model)
        has_validation_set = self.eval_dataset is not None and not isinstance(self.eval_dataset, dict)
        keeps_best = self.args.keep_best_weights and has_validation_set and not self.args.load_best_model_at_end
        self.best_weights.start_tracking(self.model if keeps_best else None)
        if self.lr_scheduler is None and self.args.max_minutes is not None:
            self.lr_scheduler = self.time_budget.create_scheduler(self.args, optimizer or self.optimizer)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def compute_loss_context_manager(self) -> ExitStack:
        """Return the context of the training forward pass, which is the only one under autocast."""
        stack = super().compute_loss_context_manager()
        stack.enter_context(self.accelerator.autocast())
        return stack

    def training_step(self, *inputs: object, **options: object) -> Tensor:
        """Run the forward and backward pass of one batch, and record its loss for the divergence check."""
        loss = super().training_step(*inputs, **options)
        self._loss_callback.record_loss(loss)
        return loss
