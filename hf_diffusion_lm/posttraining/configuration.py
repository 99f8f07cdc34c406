"""`DiffusionGRPOConfig` and `DiffusionDPOConfig`. Options that TRL has keep TRL's names."""

from dataclasses import dataclass, field
from typing import Any

from ..training.arguments import DEFAULT_ADAMW, DiffusionTrainingArguments, define_flag
from ..validation import validate_choice, validate_integer, validate_number

_OBJECTIVE = "Objective"
_ROLLOUTS = "Rollouts"
_OPTIMIZATION = "Optimization"
_MONITORING = "Evaluation and logging"


@dataclass
class PostTrainingArguments(DiffusionTrainingArguments):
    """The options that GRPO and DPO share."""

    beta: float = define_flag(_OBJECTIVE, 0.1, "The strength of the KL penalty towards the reference model.")
    num_mc_samples: int = define_flag(_OBJECTIVE, 1, "Pairs of noised copies in each estimate of a sequence's ELBO.")
    learning_rate: float | None = define_flag(
        _OPTIMIZATION, None, "Default: scaled by 1 / hidden_size, and higher for LoRA."
    )
    optim: str | None = define_flag(_OPTIMIZATION, DEFAULT_ADAMW, "An optimizer of transformers, or muon.")
    use_ema: bool = define_flag(_OPTIMIZATION, False, "Evaluate and save an EMA of the weights.")
    per_device_train_batch_size: int = define_flag(_OPTIMIZATION, 32, "Completions or pairs per batch and device.")
    per_device_eval_batch_size: int = define_flag(_MONITORING, 32, "Completions or pairs per evaluation batch.")
    weight_decay: float = define_flag(_OPTIMIZATION, 0.0, "The decoupled weight decay. Default: 0.")
    keep_best_weights: bool = define_flag(_MONITORING, False, "End on the weights with the best validation loss.")

    def __post_init__(self) -> None:
        validate_number("beta", self.beta)
        validate_integer("num_mc_samples", self.num_mc_samples)
        super().__post_init__()
        self.remove_unused_columns = False
        if self.fsdp_plugin is not None:
            raise ValueError("GRPO and DPO do not support FSDP2. Use DDP, with LoRA for a large model.")


@dataclass
class DiffusionGRPOConfig(PostTrainingArguments):
    """`DiffusionTrainingArguments` for `DiffusionGRPOTrainer`.

    Args:
        beta (`float`): The weight of the KL penalty. With 0, no reference model is kept.
        num_mc_samples (`int`): The number of pairs of noised copies in each estimate of a sequence's ELBO.
        epsilon (`float`): The lower clipping range of the probability ratio.
        epsilon_high (`float`, *optional*): The upper clipping range. Defaults to `epsilon`.
        num_iterations (`int`): The number of optimizer steps on each batch of rollouts.
        scale_rewards (`str`): Divide advantages by the standard deviation of the `"group"`, the `"batch"`, or `"none"`.
        reward_weights (`list[float]`, *optional*): The weight of each reward function. Defaults to 1.
        likelihood (`str`): `"elbo"`, or `"left_to_right"` for left-to-right rollouts with their exact likelihood.
        num_generations (`int`): The number of completions of each prompt.
        max_completion_length (`int`, *optional*): The maximum number of generated tokens. Defaults to all that fit.
        temperature (`float`): The sampling temperature.
        generation_kwargs (`dict`, *optional*): Other options of `generate`, such as `num_inference_steps`.
        num_completions_to_print (`int`): The number of completions that are printed with each log entry.
    """

    beta: float = define_flag(_OBJECTIVE, 0.04, "The weight of the KL penalty. With 0, no reference model is kept.")
    epsilon: float = define_flag(_OBJECTIVE, 0.2, "The lower clipping range of the probability ratio.")
    epsilon_high: float | None = define_flag(_OBJECTIVE, None, "The upper clipping range. Default: --epsilon.")
    num_iterations: int = define_flag(_OBJECTIVE, 1, "Optimizer steps on each batch of rollouts.")
    scale_rewards: str = define_flag(_OBJECTIVE, "group", "Normalize advantages by group, batch or none.")
    reward_weights: list[float] | None = define_flag(_OBJECTIVE, None, "The weight of each reward function.")
    likelihood: str = define_flag(_OBJECTIVE, "elbo", "elbo, or left_to_right for exact likelihoods of such rollouts.")
    num_generations: int = define_flag(_ROLLOUTS, 8, "Completions of each prompt.")
    max_completion_length: int | None = define_flag(_ROLLOUTS, None, "Generated tokens. Default: all that fit.")
    temperature: float = define_flag(_ROLLOUTS, 1.0, "The sampling temperature.")
    generation_kwargs: dict[str, Any] | str | None = field(
        default=None, metadata={"help": "Other options of generate, as a JSON object.", "group": _ROLLOUTS}
    )
    per_device_train_batch_size: int = define_flag(_OPTIMIZATION, 64, "Completions per batch and device.")
    num_completions_to_print: int = define_flag(_MONITORING, 2, "Completions to print with each log entry.")
    sample_steps: float = define_flag(_MONITORING, 0, "Interval between samples beyond the logged completions.")

    _VALID_DICT_FIELDS = (*DiffusionTrainingArguments._VALID_DICT_FIELDS, "generation_kwargs")

    def __post_init__(self) -> None:
        validate_number("epsilon", self.epsilon, 0, 1)
        validate_number("epsilon_high", self.epsilon if self.epsilon_high is None else self.epsilon_high)
        validate_integer("num_iterations", self.num_iterations)
        validate_integer("num_generations", self.num_generations, 2)
        validate_integer("num_completions_to_print", self.num_completions_to_print, 0)
        validate_number("temperature", self.temperature, exclusive_minimum=True)
        validate_choice("scale_rewards", self.scale_rewards, ("group", "batch", "none"))
        validate_choice("likelihood", self.likelihood, ("elbo", "left_to_right"))
        super().__post_init__()
        if not isinstance(self.generation_kwargs, dict | None):
            raise ValueError(f"generation_kwargs must be a dict or a JSON object, got {self.generation_kwargs!r}.")
        if self.generation_batch_size % self.num_generations:
            raise ValueError(
                f"An optimizer step has {self.generation_batch_size} completions (per_device_train_batch_size x "
                f"gradient_accumulation_steps x processes), which must be a multiple of "
                f"num_generations={self.num_generations}."
            )

    @property
    def generation_batch_size(self) -> int:
        """The number of completions in one optimizer step, over all ranks."""
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size


@dataclass
class DiffusionDPOConfig(PostTrainingArguments):
    """`DiffusionTrainingArguments` for `DiffusionDPOTrainer`.

    Args:
        beta (`float`): The inverse temperature of the implicit reward. Higher values stay closer to the reference.
        num_mc_samples (`int`): The number of pairs of noised copies in each estimate of a sequence's ELBO.
        max_length (`int`, *optional*): Longer pairs are counted and dropped. Defaults to what the model can read.
        rpo_alpha (`float`): The weight of the chosen completion's NELBO per token, which is added to the loss.
    """

    max_length: int | None = define_flag(_OBJECTIVE, None, "Drop and count longer pairs. Default: the model's limit.")
    rpo_alpha: float = define_flag(_OBJECTIVE, 0.0, "The weight of the chosen completion's NELBO per token.")

    def __post_init__(self) -> None:
        validate_number("beta", self.beta, exclusive_minimum=True)
        validate_number("rpo_alpha", self.rpo_alpha)
        if self.max_length is not None:
            validate_integer("max_length", self.max_length)
        super().__post_init__()
