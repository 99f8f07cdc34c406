"""`DiffusionTrainingArguments`."""

import os
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from ..models.kernels import has_fast_bf16
from ..validation import MAX_BATCH_SIZE, validate_integer, validate_number
from .overrides import override_attributes
from .sharding import build_fsdp_plugin

UNBOUNDED_STEPS = 10**9
DEFAULT_ADAMW = "adamw_torch_fused"
# The field's name differs between the supported versions of transformers.
ACTIVATION_CHECKPOINTING_FIELD = next(
    name for name in ("activation_checkpointing", "gradient_checkpointing") if hasattr(TrainingArguments, name)
)
_MINIMIZED_METRIC_SUFFIXES = ("loss", "nelbo", "stderr", "perplexity", "bits_per_byte", "reconstruction", "diffusion")

_DURATION = "Duration"
_OPTIMIZATION = "Optimization"
_HARDWARE = "Hardware"
_MONITORING = "Evaluation and logging"
_OUTPUT = "Checkpoints and the Hub"


def define_flag(group: str, default: object, description: str) -> Any:
    """Return a dataclass field that is also a flag, in the `group` section of `--help`."""
    return field(default=default, metadata={"help": description, "group": group})


@dataclass
class DiffusionTrainingArguments(TrainingArguments):
    """`transformers.TrainingArguments` with defaults for diffusion models, and the following additions.

    A trainer copies its arguments, so one instance can configure several trainers. In its copy, a batch size, learning
    rate or weight decay of `None` is replaced by that of the run's `TrainingPlan`.

    Args:
        max_minutes (`float`, *optional*): The training time. The learning-rate schedule is fitted to it.
        use_ema (`bool`): Whether evaluation, samples and saved models use an EMA of the weights.
        ema_power (`float`): Step i of n has weight `(i / n) ** ema_power` in the EMA.
        upcast_weights (`bool`): Whether a 16-bit model without LoRA is converted to float32 when training starts.
        eval_num_samples (`int`): The number of noise samples for each validation sequence.
        keep_best_weights (`bool`): Whether a run of over two epochs ends on its best weights by validation loss.
        save_minutes (`float`): The maximum training time between two checkpoints.
        sample_steps (`float`): The interval between printed samples, in steps or as a fraction of the run.
        card_samples (`bool`): Whether the model card includes samples and a class name.
    """

    max_minutes: float | None = define_flag(
        _DURATION, None, "Train for this many minutes, and fit the learning-rate schedule to them."
    )
    max_steps: int = define_flag(_DURATION, -1, "Train for this many optimizer steps. Default: no limit.")
    num_train_epochs: float | None = define_flag(_DURATION, None, "Train for this many epochs.")

    learning_rate: float | None = define_flag(
        _OPTIMIZATION, None, "Default: from the width and the step count, and lower for a pretrained model."
    )
    weight_decay: float | None = define_flag(_OPTIMIZATION, None, "Default: from the expected number of epochs.")
    optim: str | None = define_flag(
        _OPTIMIZATION, None, "muon, or an optimizer of transformers. Default: muon, or AdamW for a backbone."
    )
    warmup_steps: float = define_flag(_OPTIMIZATION, 0.02, "Warmup length, in steps or as a fraction of the run.")
    adam_beta2: float = define_flag(_OPTIMIZATION, 0.99, "AdamW's second-moment decay.")
    per_device_train_batch_size: int | None = define_flag(
        _OPTIMIZATION, None, "Sequences per batch and device. Default: from the data, the time and the device."
    )
    use_ema: bool = define_flag(_OPTIMIZATION, True, "Evaluate and save an EMA of the weights.")
    ema_power: float = define_flag(_OPTIMIZATION, 24.0, "Step i of n has weight (i / n) ** ema_power in the EMA.")

    bf16: bool | None = define_flag(_HARDWARE, None, "Train under bf16 autocast. Default: if the device supports it.")
    upcast_weights: bool = define_flag(
        _HARDWARE,
        True,
        "Convert 16-bit weights to float32 for full training, since they round small updates away. Default: unless "
        "--dtype is given.",
    )
    use_cpu: bool = define_flag(_HARDWARE, False, "Train on the CPU even if there is an accelerator.")
    torch_compile: bool = define_flag(_HARDWARE, False, "Compile the network and the loss with static shapes.")
    torch_compile_backend: str | None = define_flag(_HARDWARE, None, "The torch.compile backend. Default: inductor.")
    torch_compile_mode: str | None = define_flag(
        _HARDWARE, None, "The torch.compile mode. reduce-overhead captures CUDA graphs."
    )

    eval_num_samples: int = define_flag(_MONITORING, 4, "Noise samples for each validation sequence.")
    per_device_eval_batch_size: int | None = define_flag(
        _MONITORING, None, "Sequences per evaluation batch. Default: 2,048 tokens on a CPU, 16,384 on an accelerator."
    )
    logging_steps: float = define_flag(_MONITORING, 0.05, "Logging interval, in steps or as a fraction of the run.")
    logging_nan_inf_filter: bool = define_flag(_MONITORING, False, "Omit non-finite losses from the logs.")
    sample_steps: float = define_flag(
        _MONITORING, 0.25, "Interval between printed samples, in steps or as a fraction of the run. 0 prints none."
    )
    keep_best_weights: bool = define_flag(
        _MONITORING, True, "After two epochs, evaluate at growing intervals, and end on the best weights."
    )
    metric_for_best_model: str | None = define_flag(
        _MONITORING, None, "The metric by which --load_best_model_at_end selects a step. Default: loss."
    )
    greater_is_better: bool | None = define_flag(
        _MONITORING, None, "Whether to maximize metric_for_best_model. Default: false for losses and bounds."
    )

    save_steps: float = define_flag(_OUTPUT, 0.25, "Checkpoint interval, in steps or as a fraction of the run.")
    save_minutes: float = define_flag(_OUTPUT, 10.0, "The maximum training time between two checkpoints.")
    save_total_limit: int | None = define_flag(_OUTPUT, 2, "The number of checkpoints to keep.")
    hub_strategy: str = define_flag(_OUTPUT, "end", "end, or every_save to also push the model at each checkpoint.")
    card_samples: bool = define_flag(
        _OUTPUT, False, "Include samples and a class name in the model card. Samples can reproduce training records."
    )

    @property
    def n_gpu(self) -> int:
        """At most 1. `Trainer` would otherwise use `nn.DataParallel`, whose replicas have no parameters."""
        return min(super().n_gpu, 1)

    @property
    def place_model_on_device(self) -> bool | None:
        """False under FSDP2, which moves only the shards. None leaves the choice to `Trainer`."""
        return None if self.fsdp_plugin is None else False

    def __post_init__(self) -> None:
        self._resolve_duration()
        self._validate_options()
        self._resolve_device_options()
        self._resolve_best_model_metric()
        # `TrainingArguments` would reject muon, enable TF32 globally for torch.compile, hand FSDP to `Trainer`, and
        # require checkpoints at evaluation steps, which `BestModelCallback` makes unnecessary.
        hidden_options: dict[str, object] = dict.fromkeys(("torch_compile_backend", "torch_compile_mode", "fsdp"))
        hidden_options |= {"torch_compile": False, "load_best_model_at_end": False}
        if self.optim in (None, "muon"):
            hidden_options["optim"] = DEFAULT_ADAMW
        with override_attributes(self, **hidden_options):
            super().__post_init__()
        self._resolve_sharding()

    def _resolve_duration(self) -> None:
        if self.max_minutes is not None:
            validate_number("max_minutes", self.max_minutes, exclusive_minimum=True)
        if self.max_steps != -1:
            validate_integer("max_steps", self.max_steps)
        elif self.max_minutes is not None:
            if self.num_train_epochs is not None:
                raise ValueError("Give max_minutes or num_train_epochs, not both.")
            self.max_steps = UNBOUNDED_STEPS
        if self.num_train_epochs is None:
            self.num_train_epochs = 3.0
        validate_number("num_train_epochs", self.num_train_epochs, exclusive_minimum=True)

    def _validate_options(self) -> None:
        validate_number("save_minutes", self.save_minutes, exclusive_minimum=True)
        validate_number("ema_power", self.ema_power)
        validate_number("sample_steps", self.sample_steps)
        validate_integer("eval_num_samples", self.eval_num_samples, minimum=2)
        if self.per_device_train_batch_size is not None:
            validate_integer("per_device_train_batch_size", self.per_device_train_batch_size, maximum=MAX_BATCH_SIZE)
        if self.label_smoothing_factor:
            raise ValueError(
                f"label_smoothing_factor must be 0, got {self.label_smoothing_factor}: the loss returns no logits."
            )
        if self.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise ValueError(
                f"hub_strategy must be 'end' or 'every_save', got {self.hub_strategy!r}: optimizer state is not pushed."
            )
        if self.deepspeed or os.getenv("ACCELERATE_USE_DEEPSPEED") == "true":
            raise ValueError("DeepSpeed is not supported. Use FSDP2 to shard a model.")

    def _resolve_device_options(self) -> None:
        # Without use_cpu, `TrainingArguments` rejects bf16 on a CPU and does not join the other CPU ranks.
        accelerator = None if self.use_cpu else torch.accelerator.current_accelerator(check_available=True)
        self.use_cpu = accelerator is None
        if self.bf16 is None:
            uses_fp16 = self.fp16 or os.getenv("ACCELERATE_MIXED_PRECISION") == "fp16"
            self.bf16 = has_fast_bf16(accelerator or torch.device("cpu")) and not uses_fp16
        launcher_backend = os.getenv("ACCELERATE_DYNAMO_BACKEND", "no").lower()
        if launcher_backend != "no":
            self.torch_compile_backend = self.torch_compile_backend or launcher_backend
        if self.torch_compile_backend or self.torch_compile_mode:
            self.torch_compile = True

    def _resolve_best_model_metric(self) -> None:
        if self.load_best_model_at_end:
            if "no" in (self.eval_strategy, self.save_strategy):
                raise ValueError("load_best_model_at_end needs an eval_strategy and a save_strategy other than 'no'.")
            self.metric_for_best_model = self.metric_for_best_model or "loss"
        if self.greater_is_better is None:
            self.greater_is_better = not (self.metric_for_best_model or "loss").endswith(_MINIMIZED_METRIC_SUFFIXES)

    def _resolve_sharding(self) -> None:
        plugin = build_fsdp_plugin(self)
        if plugin is not None and plugin.activation_checkpointing:
            setattr(self, ACTIVATION_CHECKPOINTING_FIELD, True)
        self.fsdp_plugin = plugin if self.world_size > 1 else None
