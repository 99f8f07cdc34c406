"""`TrainingPlan`: the size, batch, regularization and learning rate that suit the data, the budget and the device.

The plan is a formula and not a measurement, so the same command on the same kind of machine builds the same model.
"""

import math
from collections.abc import Sized
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch

from ..models.configuration import DiffusionLMConfig
from .arguments import UNBOUNDED_STEPS, DiffusionTrainingArguments

# Sustained training rates, in operations per second. Only the float32 CPU rate is measured.
_CPU_THREAD_FLOPS = 35e9
_CPU_THREAD_EXPONENT = 0.7
_CPU_BF16_SPEEDUP = 2
_CUDA_FLOPS = 20e12
_OTHER_ACCELERATOR_FLOPS = 1e12

MIN_TOKENS_PER_PARAMETER = 15
MAX_PARAMETERS_PER_DATA_TOKEN = 2
# Attention in every other layer and tied embeddings were ablated on small networks only.
MAX_SMALL_HIDDEN_SIZE = 256
MAX_DROPOUT = 0.2
MAX_WEIGHT_DECAY = 0.5
DECAY_EPOCHS = 1.5
_PREDICTED_FRACTION = 0.45  # of the positions, which the head is applied to

_CPU_BATCH_TOKENS = 2**11
_ACCELERATOR_BATCH_TOKENS = 2**14
_MIN_BATCH_TOKENS = 2**10
_MIN_BATCH_SIZE = 4
_MIN_STEPS_PER_EPOCH = 64
_MIN_BATCH_FLOPS = 1e12  # the compute for which the smallest batch is best
_REFERENCE_HIDDEN_SIZE = 128
_REFERENCE_STEPS = 500


class NetworkSize(NamedTuple):
    """The width and the depth of the built-in transformer."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int

    @property
    def parameter_count(self) -> int:
        """The weights of the layers, without the embeddings and the head."""
        matrix_count = 10 if self.hidden_size <= MAX_SMALL_HIDDEN_SIZE else 12
        return matrix_count * self.num_hidden_layers * self.hidden_size**2


NETWORK_SIZES = (
    NetworkSize(64, 4, 4),
    NetworkSize(96, 4, 4),
    NetworkSize(128, 4, 4),
    NetworkSize(160, 6, 4),
    NetworkSize(256, 6, 4),
    NetworkSize(384, 8, 6),
    NetworkSize(512, 8, 8),
    NetworkSize(768, 12, 12),
)


def _interpolate_logarithmically(value: float, start: float, end: float) -> float:
    """Return 0 up to `start`, 1 from `end` on, and a function that is linear in `log(value)` between them."""
    return min(math.log(max(value / start, 1)) / math.log(end / start), 1.0)


def estimate_flops(args: DiffusionTrainingArguments) -> float:
    """Return the operations that one process can spend in `args.max_minutes`, or infinity without that limit."""
    if args.max_minutes is None:
        return math.inf
    rate = _CUDA_FLOPS if args.device.type == "cuda" else _OTHER_ACCELERATOR_FLOPS
    if args.device.type == "cpu":
        rate = _CPU_THREAD_FLOPS * torch.get_num_threads() ** _CPU_THREAD_EXPONENT
        rate *= _CPU_BF16_SPEEDUP if args.bf16 else 1
    return 60 * args.max_minutes * rate


@dataclass(frozen=True)
class TrainingPlan:
    """Estimates how far a run gets, and derives its defaults from that.

    Args:
        args (`DiffusionTrainingArguments`): The budget and the device.
        sequence_count (`float`): The number of training sequences, or infinity for a stream.
        sequence_length (`int`): Their mean number of tokens.
        vocab_size (`int`): The width of the output head.
    """

    args: DiffusionTrainingArguments
    sequence_count: float
    sequence_length: int
    vocab_size: int

    @classmethod
    def for_dataset(
        cls, args: DiffusionTrainingArguments, dataset: object, max_length: int, vocab_size: int
    ) -> "TrainingPlan":
        """Return the plan for `dataset`. Unless it comes from `prepare_data`, its sequences count as `max_length`."""
        sequence_count = len(dataset) if isinstance(dataset, Sized) else math.inf
        sequence_length = getattr(dataset, "mean_sequence_length", None) or max_length
        return cls(args, max(sequence_count, 1), sequence_length, vocab_size)

    @property
    def data_tokens(self) -> float:
        """The number of tokens in one epoch."""
        return self.sequence_count * self.sequence_length

    @property
    def eval_batch_size(self) -> int:
        """The default `per_device_eval_batch_size`."""
        token_count = _CPU_BATCH_TOKENS if self.args.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
        return max(token_count // self.sequence_length, 1)

    @property
    def batch_size(self) -> int:
        """`args.per_device_train_batch_size`, or else a size that grows with the cube root of the compute."""
        if self.args.per_device_train_batch_size is not None:
            return self.args.per_device_train_batch_size
        token_count: float = _CPU_BATCH_TOKENS
        if self.args.device.type != "cpu" or self.args.max_minutes is not None:
            token_count = _MIN_BATCH_TOKENS * (estimate_flops(self.args) / _MIN_BATCH_FLOPS) ** (1 / 3)
            token_count = min(token_count, self.data_tokens / _MIN_STEPS_PER_EPOCH)
        token_count = 2 ** round(math.log2(min(max(token_count, _MIN_BATCH_TOKENS), _ACCELERATOR_BATCH_TOKENS)))
        return max(int(token_count) // self.sequence_length, _MIN_BATCH_SIZE)

    @property
    def _tokens_per_step(self) -> int:
        return self.batch_size * self.sequence_length * self.args.gradient_accumulation_steps * self.args.world_size

    def estimate_tokens(self, parameter_count: int, hidden_size: int) -> float:
        """Return the number of tokens that a network with `parameter_count` weights in its layers trains on."""
        args = self.args
        flops_per_token = 6 * (parameter_count + _PREDICTED_FRACTION * self.vocab_size * hidden_size)
        limit: float = args.max_steps * self._tokens_per_step
        if args.max_steps in (-1, UNBOUNDED_STEPS):
            limit = math.inf if args.max_minutes else cast(float, args.num_train_epochs) * self.data_tokens
        return min(args.world_size * estimate_flops(args) / flops_per_token, limit)

    def estimate_epochs(self, parameter_count: int, hidden_size: int) -> float:
        """Return the number of epochs of that network, which is 0 for a stream."""
        if math.isinf(self.data_tokens):
            return 0.0
        return self.estimate_tokens(parameter_count, hidden_size) / self.data_tokens

    def choose_size(self) -> NetworkSize:
        """Return the largest of `NETWORK_SIZES` that both the budget and the data can train."""
        # Steps and epochs do not limit the time, so on a CPU they alone must not select a large network.
        is_width_limited = self.args.max_minutes is None and self.args.device.type == "cpu"
        sizes = [
            size
            for size in NETWORK_SIZES
            if self.estimate_tokens(size.parameter_count, size.hidden_size)
            >= MIN_TOKENS_PER_PARAMETER * size.parameter_count
            and size.parameter_count <= MAX_PARAMETERS_PER_DATA_TOKEN * self.data_tokens
            and not (is_width_limited and size.hidden_size > _REFERENCE_HIDDEN_SIZE)
        ]
        return sizes[-1] if sizes else NETWORK_SIZES[0]

    def choose_dropout(self, parameter_count: int, hidden_size: int) -> float:
        """Return the default dropout, which rises with the epochs times the weights per token of data."""
        weights_per_token = (parameter_count + self.vocab_size * hidden_size) / self.data_tokens
        exposure = self.estimate_epochs(parameter_count, hidden_size) * weights_per_token
        return round(MAX_DROPOUT * _interpolate_logarithmically(exposure, 8, 128), 2)

    def choose_weight_decay(self, parameter_count: int, hidden_size: int, learning_rate: float) -> float:
        """Return the default weight decay under Muon. From 8 epochs on, its time constant is `DECAY_EPOCHS` epochs."""
        steps_per_epoch = self.data_tokens / self._tokens_per_step
        weight_decay = 1 / max(learning_rate * steps_per_epoch * DECAY_EPOCHS, 1 / MAX_WEIGHT_DECAY)
        epochs = self.estimate_epochs(parameter_count, hidden_size)
        return float(f"{weight_decay * _interpolate_logarithmically(epochs, 1, 8):.2g}")

    def choose_learning_rate(self, parameter_count: int, hidden_size: int) -> float:
        """Return the default `learning_rate` of a new network under Muon. Longer runs and wider networks get less."""
        step_count = self.estimate_tokens(parameter_count, hidden_size) / self._tokens_per_step
        length_factor = min(max((_REFERENCE_STEPS / max(step_count, 1)) ** (1 / 3), 0.3), 1.0)
        width_ratio = _REFERENCE_HIDDEN_SIZE / max(hidden_size, _REFERENCE_HIDDEN_SIZE // 2)
        return float(f"{0.02 * length_factor * min(width_ratio, width_ratio**0.5):.2g}")

    def describe(self, config: DiffusionLMConfig, parameter_count: int, is_pretrained: bool) -> list[str]:
        """Return summary lines: the estimates, and each value in `config` and `args` beside the rule of its default."""
        args = self.args
        token_count = self.estimate_tokens(parameter_count, config.hidden_size)
        epochs = self.estimate_epochs(parameter_count, config.hidden_size)
        lines = [
            f"Plan: about {float(f'{token_count:.2g}'):,.0f} tokens{f' ({epochs:,.1f} epochs)' if epochs else ''} "
            f"on {args.world_size} x {args.device.type}. "
            "Each value is followed by the rule for its default."
        ]
        if not is_pretrained:
            lines.append(
                f"  Width {config.hidden_size}, {config.num_hidden_layers} layers: the largest with "
                f"{MIN_TOKENS_PER_PARAMETER} trained tokens per weight, and at most {MAX_PARAMETERS_PER_DATA_TOKEN} "
                "weights per token of data."
            )
            lines.append(
                f"  Dropout {config.dropout:g}: up to {MAX_DROPOUT:g}, rising with epochs x weights / data tokens."
            )
        return [
            *lines,
            f"  Batch size {args.per_device_train_batch_size}: {_MIN_BATCH_TOKENS:,} to {_ACCELERATOR_BATCH_TOKENS:,} "
            "tokens, rising with the compute and the data.",
            f"  Learning rate {args.learning_rate:g}: lower for a wider network, a longer run or a pretrained model.",
            f"  Weight decay {args.weight_decay:g}: for a new model, 0 up to one epoch, and from 8 on a time constant "
            f"of {DECAY_EPOCHS:g} epochs.",
        ]
