"""`DistillationTrainer`: rounds of self-distillation, each of which halves the number of sampling steps."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.trainer_utils import TrainOutput

from ..diffusion.configuration import MAX_STEPS
from ..losses.distillation import SelfDistillationLoss
from ..training.arguments import DiffusionTrainingArguments, define_flag
from ..training.lora import get_base_model
from ..training.trainer import Batch, DiffusionTrainer
from ..validation import validate_integer
from .base import disable_dropout

TEACHER_FILE = "teacher.safetensors"
MAX_ROUNDS = 10
_ROUND_KEY = "round_index"
_CARD_ARGUMENTS = ("num_inference_steps", "teacher_inference_steps", "num_rounds")
_DISTILLATION = "Distillation"


@dataclass
class DistillationConfig(DiffusionTrainingArguments):
    """`DiffusionTrainingArguments` for `DistillationTrainer`.

    Args:
        num_inference_steps (`int`): The number of steps that the student samples in by default.
        teacher_inference_steps (`int`, *optional*): The first teacher's steps. Defaults to 4 times that.
        num_rounds (`int`): The number of times that the teacher's steps are halved. The rounds share the run equally.
            One round recovers only part of what halving loses, so by default they go below `num_inference_steps`.
    """

    num_inference_steps: int = define_flag(_DISTILLATION, 8, "The number of steps that the student samples in.")
    teacher_inference_steps: int | None = define_flag(
        _DISTILLATION, None, "The first teacher's steps. Default: 4 x --num_inference_steps."
    )
    num_rounds: int = define_flag(
        _DISTILLATION, 4, "Rounds, each of which halves those steps. More give more coherent, less diverse samples."
    )
    weight_decay: float = define_flag("Optimization", 0.0, "The decoupled weight decay. Default: 0.")
    keep_best_weights: bool = define_flag(
        "Evaluation and logging", False, "End on the weights with the best bound, which distillation does not optimize."
    )

    def __post_init__(self) -> None:
        validate_integer("num_inference_steps", self.num_inference_steps, maximum=MAX_STEPS)
        if self.teacher_inference_steps is None:
            self.teacher_inference_steps = 4 * self.num_inference_steps
        validate_integer("teacher_inference_steps", self.teacher_inference_steps, minimum=2)
        validate_integer("num_rounds", self.num_rounds, maximum=MAX_ROUNDS)
        super().__post_init__()
        if self.fsdp_plugin is not None:
            raise ValueError("Distillation does not support FSDP2. Use DDP, with LoRA for a large model.")


class DistillationTrainer(DiffusionTrainer):
    """Distills a model with absorbing noise into itself, with the loss `"sdtt"`.

    The first teacher is a frozen copy of `model`. In each later round it is the student's EMA from the round before.

    Args:
        model (`DiffusionLM` or `peft.PeftModel`): The trained model. It becomes the student.
        args (`DistillationConfig`, *optional*): The options.
        options: The keyword arguments of `DiffusionTrainer`. The training data should be the model's own.
    """

    args: DistillationConfig

    def __init__(self, model: nn.Module, args: DistillationConfig | None = None, **options: Any) -> None:
        if not isinstance(args, DistillationConfig | None):
            raise TypeError(f"args must be a DistillationConfig, got {type(args).__name__}.")
        super().__init__(model, args or DistillationConfig(), **options)
        self.teacher = copy.deepcopy(get_base_model(self.model)).eval().requires_grad_(False)
        self._round_index = -1
        self._build_loss(0)  # refuses another process before training starts

    @property
    def is_pretrained(self) -> bool:
        """Always true, also for a model that was trained in this process."""
        return True

    def _build_loss(self, round_index: int) -> SelfDistillationLoss:
        num_steps = max(cast(int, self.args.teacher_inference_steps) >> (round_index + 1), 1)
        return SelfDistillationLoss(self.model.config, self.teacher, num_inference_steps=num_steps)

    def train(self, resume_from_checkpoint: str | bool | None = None, **options: object) -> TrainOutput:
        """See `DiffusionTrainer.train`. `num_inference_steps` becomes the model's default, unless it has blocks."""
        self._round_index = -1
        if self.model.config.block_size is None:  # with blocks, that option is a total which depends on the length
            self.model.generation_config.num_inference_steps = self.args.num_inference_steps
        with disable_dropout(self.model):
            return super().train(resume_from_checkpoint, **options)

    def _get_trainable_weights(self, model: nn.Module) -> dict[str, Tensor]:
        """Return those parameters of `model`, the student or the teacher, that are trainable in the student."""
        parameters = get_base_model(self.model).named_parameters()
        return {name: model.get_parameter(name).detach() for name, value in parameters if value.requires_grad}

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Any:
        """Return the batch's loss, after starting a new round if one is due."""
        round_index = min(int(self.time_budget.progress * self.args.num_rounds), self.args.num_rounds - 1)
        if round_index != self._round_index:
            self._round_index = round_index
            with self.use_ema_weights():
                self.teacher.load_state_dict(self._get_trainable_weights(get_base_model(self.model)), strict=False)
        inputs = {**inputs, "loss_fn": self._build_loss(round_index)}
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _write_training_state(self, directory: Path, gather_tensor: Callable[[Tensor], Tensor]) -> None:
        super()._write_training_state(directory, gather_tensor)
        if self.is_world_process_zero():
            tensors = self._get_trainable_weights(self.teacher) | {_ROUND_KEY: torch.tensor(self._round_index)}
            save_file(tensors, directory / TEACHER_FILE)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        path = Path(checkpoint, TEACHER_FILE)
        if not path.exists():
            raise ValueError(f"Cannot resume from {checkpoint}: it lacks {TEACHER_FILE}, so it is not a distillation.")
        super()._load_optimizer_and_scheduler(checkpoint)
        tensors = load_file(path)
        self._round_index = int(tensors.pop(_ROUND_KEY))
        self.teacher.load_state_dict(tensors, strict=False)

    def get_training_settings(self) -> dict[str, object]:
        """Return what the model card lists: also the algorithm and its step counts."""
        settings = {name: getattr(self.args, name) for name in _CARD_ARGUMENTS}
        return {"algorithm": "SDTT"} | settings | super().get_training_settings()
