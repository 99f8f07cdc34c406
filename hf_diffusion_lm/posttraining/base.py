"""`PostTrainer`: the reference model, the metrics and the model card that GRPO and DPO share."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import TrainOutput

from .. import distributed
from ..losses.objectives import NelboLoss
from ..models.eval_mode import eval_mode
from ..models.modeling import DiffusionLM
from ..pipelines.loading import DiffusionModelLoader
from ..training.lora import get_base_model, is_peft_model
from ..training.overrides import override_attributes
from ..training.trainer import DiffusionTrainer
from .configuration import PostTrainingArguments
from .estimators import LogProbEstimator

_REFERENCE_HIDDEN_SIZE = 128
_LORA_LEARNING_RATE = 1e-4
_BACKBONE_LEARNING_RATE = 5e-5  # at the reference hidden size; about 1e-6 for an 8B model


@contextmanager
def disable_dropout(model: nn.Module) -> Iterator[None]:
    """Set every dropout probability of `model` to 0, and leave it in training mode."""
    with ExitStack() as stack:
        for module in model.modules():
            names = ["p"] if isinstance(module, nn.Dropout) else [name for name in vars(module) if "dropout" in name]
            rates = {name: 0.0 for name in names if isinstance(getattr(module, name), float)}
            stack.enter_context(override_attributes(module, **rates))
        yield


class PostTrainer(DiffusionTrainer):
    """The base class of trainers whose loss compares per-sequence log-probabilities with a reference model's.

    The reference is `ref_model`, the model with its adapter disabled under LoRA, or a frozen copy of the initial model.
    """

    args: PostTrainingArguments
    algorithm: ClassVar[str]
    card_arguments: ClassVar[tuple[str, ...]]
    printed_metrics: ClassVar[tuple[str, ...]]
    native_learning_rate = 3e-4  # at the reference hidden size

    def __init__(
        self,
        model: nn.Module | str,
        ref_model: nn.Module | None,
        args: PostTrainingArguments,
        processing_class: PreTrainedTokenizerBase | None,
        **options: Any,
    ) -> None:
        policy = DiffusionModelLoader.from_pretrained(model) if isinstance(model, str) else model
        tokenizer = policy.tokenizer if processing_class is None else processing_class
        if tokenizer is None:
            raise ValueError(f"{self.algorithm} needs a tokenizer, and the model has none: pass processing_class.")
        if ref_model is policy:
            raise ValueError("ref_model must not be the trained model. Omit it to use a frozen copy.")
        args = copy.copy(args)
        if args.learning_rate is None:
            args.learning_rate = self._get_default_learning_rate(policy)
        super().__init__(policy, args, processing_class=tokenizer, **options)
        if ref_model is None and args.beta and not is_peft_model(policy):
            ref_model = copy.deepcopy(policy)
            if args.upcast_weights and next(ref_model.parameters()).element_size() < 4:
                ref_model.float()
        if ref_model is not None and not hasattr(ref_model, "hf_device_map"):
            ref_model.to(self.model.device)
        self.ref_model = None if ref_model is None else ref_model.requires_grad_(False)
        self._loss_fn = NelboLoss(self.model.config)
        self._metric_values: defaultdict[str, list[Tensor]] = defaultdict(list)

    def _get_default_learning_rate(self, model: Any) -> float:
        if is_peft_model(model):
            return _LORA_LEARNING_RATE
        learning_rate = self.native_learning_rate if model.config.backbone is None else _BACKBONE_LEARNING_RATE
        return learning_rate * _REFERENCE_HIDDEN_SIZE / max(model.config.hidden_size, _REFERENCE_HIDDEN_SIZE)

    @property
    def policy(self) -> DiffusionLM:
        """The trained model, without a DDP or peft wrapper."""
        return get_base_model(self.model)

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: object) -> TrainOutput:
        """See `DiffusionTrainer.train`. Dropout is disabled, since it would add noise to the probability ratios."""
        self._metric_values.clear()
        with disable_dropout(self.model):
            return super().train(resume_from_checkpoint, **options)

    def compute_reference_log_probs(self, estimator: LogProbEstimator) -> Tensor:
        """Return the reference model's log-probabilities under the noise of `estimator`."""
        reference = self.model if self.ref_model is None else self.ref_model
        with self.model.disable_adapter() if self.ref_model is None else nullcontext(), eval_mode(reference):
            return estimator.compute_log_probs(reference, self._loss_fn)

    def reduce_losses(self, losses: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
        """Return this batch's share of the optimizer step's mean loss. DDP then averages over the ranks."""
        if num_items_in_batch is None:
            return losses.mean()
        return losses.sum() * self.args.world_size / int(num_items_in_batch)

    def record_metrics(self, metrics: Mapping[str, Tensor]) -> None:
        """Add values to the means of the next log entry, without synchronizing."""
        for name, values in metrics.items():
            self._metric_values[name].append(values.detach().float().flatten())

    def use_separate_metrics(self) -> AbstractContextManager[None]:
        """Return a context in which recorded metrics do not mix with those of training."""
        return override_attributes(self, _metric_values=defaultdict(list))

    def pop_metrics(self) -> dict[str, float]:
        """Return each recorded metric's mean over all ranks, ignoring NaN, and reset them. This is a collective."""
        local_values = {name: torch.cat(values).cpu() for name, values in self._metric_values.items()}
        self._metric_values.clear()
        merged_values: dict[str, list[float]] = defaultdict(list)
        for rank_values in distributed.all_gather_object(local_values):
            for name, values in rank_values.items():
                merged_values[name] += values[~values.isnan()].tolist()
        return {name: fmean(values) for name, values in merged_values.items() if values}

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Log `logs`, with the recorded metrics if it is an entry of the training loss."""
        if "learning_rate" in logs:
            logs |= self.pop_metrics()
            if self.is_world_process_zero():
                values = ", ".join(f"{name} {logs[name]:.3f}" for name in self.printed_metrics if name in logs)
                tqdm.write(f"Step {self.state.global_step}: {values}")
        super().log(logs, start_time)

    def floating_point_ops(self, inputs: Mapping[str, Any]) -> int:
        """Estimate the operations of the policy's forward and backward pass over the noised copies."""
        return super().floating_point_ops({"input_ids": inputs["estimator"].noised_batch.noisy_ids})

    def get_training_settings(self) -> dict[str, object]:
        """Return what the model card lists: also the algorithm, its settings and its last logged metrics."""
        settings: dict[str, object] = {"algorithm": self.algorithm}
        settings |= {name: getattr(self.args, name) for name in self.card_arguments}
        for entry in self.state.log_history:
            for name in (*self.printed_metrics, *(f"eval_{name}" for name in self.printed_metrics)):
                if name in entry:
                    settings[f"final {name}"] = f"{entry[name]:.4f}"
        return settings | super().get_training_settings()
