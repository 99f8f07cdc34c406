"""The result types of `evaluate_nelbo` and `evaluate_orders`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..validation import validate_number

MetricValue = float | int | bool | None

_BOUND_KEYS = (
    "nelbo",
    "stderr",
    "reconstruction",
    "diffusion",
    "prior",
    "perplexity",
    "bits_per_byte",
    "num_tokens",
    "num_unknown_tokens",
    "is_upper_bound",
    "is_label_conditional",
)


def compute_stderr(replicates: Tensor) -> Tensor:
    """Return the standard error of the mean over the last dimension; NaN for a single replicate."""
    count = replicates.shape[-1]
    deviations = replicates - replicates.mean(-1, keepdim=True)
    return (deviations.square().sum(-1) / (count * (count - 1))).sqrt()


@dataclass(repr=False)
class Score:
    """A negative log-likelihood, or an upper bound on one.

    Args:
        per_sequence (`torch.Tensor` of shape `(num_sequences,)`): Nats for each whole sequence. Lower is more likely.
        num_tokens (`int`): The number of scored tokens. A record counts one EOS token, and not its EOS padding.
        num_bytes (`int`, *optional*): The UTF-8 size of the scored text. `None` for token ids, and for text that does
            not survive a round trip through the tokenizer.
        num_unknown_tokens (`int`): The number of unknown tokens in the sequences and their prompts.
        is_label_conditional (`bool`): Whether any sequence was scored given a class label.
        ignores_record_padding (`bool`): Whether the padding after a record is unscored, as the published UDLM
            checkpoints were trained. The padding then reveals the record's length for free.
    """

    per_sequence: Tensor
    num_tokens: int
    num_bytes: int | None
    num_unknown_tokens: int
    is_label_conditional: bool
    ignores_record_padding: bool

    @property
    def nats_per_token(self) -> float:
        """The total score divided by `num_tokens`."""
        return float(self.per_sequence.sum()) / self.num_tokens

    @property
    def perplexity(self) -> float:
        """`exp(nats_per_token)`, which is infinite on overflow."""
        return float(torch.tensor(self.nats_per_token, dtype=torch.float64).exp())

    @property
    def bits_per_byte(self) -> float | None:
        """The total score in bits divided by `num_bytes`, or `None` without `num_bytes`."""
        if not self.num_bytes:
            return None
        return float(self.per_sequence.sum()) / self.num_bytes / math.log(2)

    @property
    def is_upper_bound(self) -> bool:
        """Whether the score bounds the negative log-likelihood of the text. One unknown token stands for any text."""
        return self.num_unknown_tokens == 0 and not self.ignores_record_padding

    def get_caveats(self) -> list[str]:
        """Return the sentences that must accompany this result wherever it is reported."""
        caveats = []
        if self.num_unknown_tokens:
            caveats.append(
                f"The tokenizer mapped text to its unknown token {self.num_unknown_tokens:,} times, so these figures "
                "are not bounds: the text's true perplexity can be arbitrarily higher."
            )
        if self.ignores_record_padding:
            caveats.append(
                "This model does not score the padding after a record, as in its paper, so these figures are not "
                "bounds on the likelihood of the whole string."
            )
        if self.is_label_conditional:
            caveats.append(
                "These figures are conditional on the class labels, and are not comparable with unconditional ones."
            )
        return caveats

    def _format_estimate(self) -> str:
        return f"nats_per_token={self.nats_per_token:.4f}"

    def __repr__(self) -> str:
        fields = [self._format_estimate(), f"perplexity={self.perplexity:.5g}"]
        if self.bits_per_byte is not None:
            fields.append(f"bits_per_byte={self.bits_per_byte:.4f}")
        fields.append(f"num_tokens={self.num_tokens}")
        if self.num_unknown_tokens:
            fields.append(f"num_unknown_tokens={self.num_unknown_tokens}")
        if not self.is_upper_bound:
            fields.append("is_upper_bound=False")
        if self.is_label_conditional:
            fields.append("is_label_conditional=True")
        return f"{type(self).__name__}({', '.join(fields)})"


@dataclass(repr=False)
class Bound(Score):
    """A Monte Carlo estimate of the negative evidence lower bound (NELBO). It also has the fields of `Score`.

    Args:
        reconstruction (`float`): The term of the last reverse step, in nats per token. 0 in continuous time.
        diffusion (`float`): The terms of the other reverse steps, in nats per token.
        prior (`float`): The KL divergence from the fully noised sequence to the prior, in nats per token.
        num_timesteps (`int`, *optional*): The number of steps T, or `None` in continuous time.
        per_replicate (`torch.Tensor` of shape `(num_sequences, num_replicates)`): Independent estimates of
            `per_sequence`, from which every standard error is computed.
        curve (`torch.Tensor` of shape `(20,)`): The loss in equal bins of t. Its mean is `reconstruction + diffusion`.
    """

    reconstruction: float
    diffusion: float
    prior: float
    num_timesteps: int | None
    per_replicate: Tensor
    curve: Tensor

    @property
    def nelbo(self) -> float:
        """`reconstruction + diffusion + prior`, in nats per token."""
        return self.reconstruction + self.diffusion + self.prior

    @property
    def num_replicates(self) -> int:
        """The number of independent estimates."""
        return self.per_replicate.shape[1]

    @property
    def stderr(self) -> float:
        """The Monte Carlo standard error of `nelbo`. NaN for `num_samples=1`."""
        return float(compute_stderr(self.per_replicate.sum(0))) / self.num_tokens

    @property
    def per_sequence_stderr(self) -> Tensor:
        """The standard error of `per_sequence`, of shape `(num_sequences,)`."""
        return compute_stderr(self.per_replicate)

    @property
    def difference_stderr(self) -> Tensor:
        """The standard error of `per_sequence[i] - per_sequence[j]` at `[i, j]`. `shared_noise=True` reduces it."""
        deviations = self.per_replicate - self.per_replicate.mean(1, keepdim=True)
        # The matmul form of the distance cancels catastrophically for nearly equal sequences.
        distances = torch.cdist(deviations, deviations, compute_mode="donot_use_mm_for_euclid_dist")
        return distances / math.sqrt(self.num_replicates * (self.num_replicates - 1))

    def interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Return Student's t confidence interval for `nelbo`.

        Args:
            confidence (`float`, *optional*, defaults to 0.95): The coverage probability, between 0 and 1.

        Returns:
            `tuple[float, float]`: The lower and upper limits, in nats per token.
        """
        from scipy.special import stdtrit

        validate_number("confidence", confidence, 0, 1, exclusive_minimum=True)
        margin = float(stdtrit(self.num_replicates - 1, (1 + confidence) / 2)) * self.stderr
        return self.nelbo - margin, self.nelbo + margin

    def to_dict(self) -> dict[str, MetricValue]:
        """Return the scalar results by name."""
        return {name: getattr(self, name) for name in _BOUND_KEYS}

    def _format_estimate(self) -> str:
        return f"nelbo={self.nelbo:.4f}, stderr={self.stderr:.4f}"
