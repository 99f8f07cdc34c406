"""Small callbacks: divergence, best-model checkpoints, epochs and special token ids."""

from torch import Tensor
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# Reading the loss synchronizes with an accelerator, so it is checked at this interval there.
_ACCELERATOR_CHECK_STEPS = 16


class DivergenceError(ValueError):
    """The loss or the weights contain NaN or infinity."""

    @classmethod
    def at_step(cls, step: int, description: str) -> "DivergenceError":
        """Return the error for `description`, such as "the loss is not finite"."""
        return cls(
            f"Training stopped at step {step}: {description}. Existing checkpoints are unaffected. "
            "Try a lower learning_rate, or bf16 instead of fp16."
        )


class NonFiniteLossCallback(TrainerCallback):
    """Raises `DivergenceError` if a training loss is not finite."""

    def __init__(self) -> None:
        self._loss_sum: Tensor | None = None

    def record_loss(self, loss: Tensor) -> None:
        """Add a detached loss to the next check."""
        self._loss_sum = loss if self._loss_sum is None else self._loss_sum + loss

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        """Discard the losses of an earlier run."""
        self._loss_sum = None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Check the losses recorded since the last check."""
        interval = 1 if args.device.type == "cpu" else _ACCELERATOR_CHECK_STEPS
        if self._loss_sum is None or state.global_step % interval:
            return
        if not self._loss_sum.isfinite():
            raise DivergenceError.at_step(state.global_step, "the loss is not finite")
        self._loss_sum = None


class BestModelCallback(TrainerCallback):
    """Saves a checkpoint at each new best evaluation, since `load_best_model_at_end` can only load a saved step."""

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, float],
        **_: object,
    ) -> None:
        """Request a checkpoint if `metrics` improve on `state.best_metric`."""
        value = metrics.get("eval_" + args.metric_for_best_model.removeprefix("eval_"))
        if value is None or state.global_step == 0:
            return
        sign = 1 if args.greater_is_better else -1
        control.should_save |= state.best_metric is None or sign * value > sign * state.best_metric


class DatasetEpochCallback(TrainerCallback):
    """Calls `train_dataset.start_epoch`, since accelerate does not pass the epoch on when it shards the batches."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        """Pass the index of the epoch to the dataset."""
        if hasattr(self._trainer.train_dataset, "start_epoch"):
            self._trainer.train_dataset.start_epoch(int(state.epoch or 0))


class SpecialTokenCallback(TrainerCallback):
    """Restores the special token ids that `Trainer.train` overwrites with the tokenizer's.

    The EOS id is part of the sequence layout, and can differ from the tokenizer's: BERT's is its separator, and
    transformers 5.17 would replace it with None.
    """

    def __init__(self) -> None:
        self._token_ids: list[tuple[object, str, object]] = []

    def record_token_ids(self, model: PreTrainedModel) -> None:
        """Record the ids that are set in the model's config and generation config."""
        configs = (model.config, getattr(model, "generation_config", None))
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        self._token_ids = [(config, name, getattr(config, name, None)) for config in configs for name in names]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        """Restore the recorded ids."""
        for config, name, token_id in self._token_ids:
            if token_id is not None:
                setattr(config, name, token_id)
