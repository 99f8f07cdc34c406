"""The base class of noising processes, with the formulas that hold for any of them.

References: Austin et al. (2021), D3PM; Campbell et al. (2022), continuous-time discrete diffusion.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import to_float64
from .categorical import sample_categorical

EPSILON = 1e-300  # keeps 0 log 0 and its gradient at 0
CHUNK_ENTRIES = 2**21  # entries in one `[n, vocab_size]` chunk on a CPU
_ACCELERATOR_CHUNK_FACTOR = 32


def split_into_chunks(count: int, vocab_size: int, device: torch.device) -> list[slice]:
    """Split `count` positions into one or more slices whose logits are small enough to allocate."""
    entries = CHUNK_ENTRIES * (1 if device.type == "cpu" else _ACCELERATOR_CHUNK_FACTOR)
    min_size = 128 if vocab_size <= 2**16 else 64  # a matmul with fewer rows is memory-bound
    size = max(min_size, entries // vocab_size)
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]


def safe_log(values: Tensor) -> Tensor:
    """Return `log(max(values, EPSILON))`."""
    return values.clamp(min=EPSILON).log()


def compute_kl_divergence(q: Tensor, p: Tensor) -> Tensor:
    """Return `KL(q, p)` over the last dimension, in nats."""
    return (q * (safe_log(q) - safe_log(p))).sum(-1)


def compute_entropy(probs: Tensor) -> Tensor:
    """Return the entropy over the last dimension, in nats."""
    return torch.special.entr(probs).sum(-1)


class Process(ABC):
    """A noising process that acts on each position independently.

    A subclass defines the marginal, the likelihood and the rates. The posterior, the reverse step and the losses
    follow from those. All methods take `n` positions at a time:

    - `x` and `z` are clean and noisy token ids with shape `[n]`;
    - `level` is the noise level of `z`, and `next_level <= level` that of the reverse step's result, both `[n]`;
    - `logits` and `clean_probs` have shape `[n, vocab_size]`. A method may overwrite `logits`.

    Args:
        prior (`Tensor` of shape `[vocab_size]`): The float64 distribution that sampling starts from.
        excluded_token_ids (`Tensor`): The ids that never occur in clean text, such as the mask and padding.
    """

    is_absorbing = False
    stiffness = 1.0  # the ratio of the fastest rate of decay to the slowest

    def __init__(self, prior: Tensor, excluded_token_ids: Tensor) -> None:
        self.prior = prior
        self.excluded_token_ids = excluded_token_ids
        self.vocab_size = len(prior)
        cumulative_prior = prior.cumsum(0)
        self._prior_cdf = cumulative_prior / cumulative_prior[-1]

    @abstractmethod
    def compute_marginal(self, clean_probs: Tensor, level: Tensor) -> Tensor:
        """Return `q(z_t | x) = x Q_t`, with shape `[n, vocab_size]`."""

    @abstractmethod
    def compute_likelihood(self, z: Tensor, next_level: Tensor, level: Tensor) -> Tensor:
        """Return `q(z_t = z | z_s = y)` for every `y`: column `z` of `Q_{t|s}`, with shape `[n, vocab_size]`."""

    @abstractmethod
    def compute_rates(self, z: Tensor, level: Tensor) -> Tensor:
        """Return the rate `R(y -> z)` per unit of noise level for every `y`. The entry at `y = z` is ignored."""

    def validate_num_steps(self, num_steps: int | None) -> None:  # noqa: B027  (most processes define every count)
        """Raise a `ValueError` if the process is undefined for `num_steps`. `None` means continuous time."""

    def to_one_hot(self, x: Tensor) -> Tensor:
        """Return `x` as float64 probabilities, with shape `[n, vocab_size]`."""
        return F.one_hot(x, self.vocab_size).double()

    def mask_excluded_logits_(self, logits: Tensor) -> Tensor:
        """Set the logits of the excluded tokens to `-inf`, in place, and return `logits`."""
        return logits.index_fill_(-1, self.excluded_token_ids.to(logits.device), -torch.inf)

    # The forward process

    def sample_prior(self, uniforms: Tensor) -> Tensor:
        """Sample one token from the prior for each of `uniforms`."""
        return torch.searchsorted(self._prior_cdf, uniforms.contiguous(), right=True)

    def sample_forward(self, x: Tensor, level: Tensor, uniforms: Tensor) -> Tensor:
        """Sample `z_t ~ q(z_t | x)` from `uniforms` of shape `[n, 2]`."""
        samples = []
        for chunk in split_into_chunks(len(x), self.vocab_size, x.device):
            marginal = self.compute_marginal(self.to_one_hot(x[chunk]), level[chunk])
            samples.append(sample_categorical(marginal, uniforms[chunk, 0]))
        return torch.cat(samples)

    def compute_mutual_information(self, frequencies: Tensor, level: Tensor) -> Tensor:
        """Return `I(x; z_t)` in nats at one scalar `level`, for `x` drawn from `frequencies`."""
        marginal_entropy = compute_entropy(self.compute_marginal(frequencies[None], level[None]))[0]
        return marginal_entropy - frequencies @ self._compute_conditional_entropy(level)

    def _compute_conditional_entropy(self, level: Tensor) -> Tensor:
        """Return `H(z_t | x)` for every `x`."""
        x = torch.arange(self.vocab_size, device=level.device)
        return compute_entropy(self.compute_marginal(self.to_one_hot(x), level.expand(len(x))))

    # The reverse process

    def compute_posterior(self, clean_probs: Tensor, z: Tensor, next_level: Tensor, level: Tensor) -> Tensor:
        """Return `q(z_s | z_t = z, x)`, which is proportional to `Q_{t|s}[:, z] * (x Q_s)`."""
        joint = self.compute_likelihood(z, next_level, level) * self.compute_marginal(clean_probs, next_level)
        return joint / joint.sum(-1, keepdim=True).clamp(min=EPSILON)

    def compute_change_bound(self, next_level: Tensor, level: Tensor) -> Tensor:
        """Return an upper bound, independent of the model, on the probability that a reverse step resamples a token."""
        return torch.ones_like(level)

    def sample_reverse(self, logits: Tensor, z: Tensor, next_level: Tensor, level: Tensor, uniforms: Tensor) -> Tensor:
        """Sample `z_s` from `uniforms` of shape `[n, 3]`, given that `uniforms[:, 0]` is below the change bound."""
        return sample_categorical(self.compute_reverse_probs(logits, z, next_level, level), uniforms[:, 1])

    def compute_reverse_probs(self, logits: Tensor, z: Tensor, next_level: Tensor, level: Tensor) -> Tensor:
        """Return `p(z_s | z_t = z)`: the posterior, with the predicted probabilities in place of `x`."""
        clean_probs = to_float64(logits).softmax(-1)
        marginal = self.compute_marginal(clean_probs, next_level)
        joint = self.compute_likelihood(z, next_level, level) * marginal
        mass = joint.sum(-1, keepdim=True)
        # Top-k filtering can leave only tokens that cannot lead to z. The prediction is then noised independently of z.
        return torch.where(mass < EPSILON, marginal, joint / mass.clamp(min=EPSILON))

    def convert_logits(self, logits: Tensor, z: Tensor, level: Tensor, to_denoiser: bool) -> Tensor:
        """Convert posterior logits to those of `p(x | z_t)` by adding `log q(z | x)`, or convert them back."""
        likelihood = self.compute_likelihood(z, torch.zeros_like(level), level)
        log_likelihood = likelihood.log() if to_denoiser else -likelihood.log()
        offset = torch.where(likelihood > 0, log_likelihood, -1e4)
        return logits + offset.to(logits.dtype).to(logits.device)

    # Losses, in nats for each position

    def get_noisy_mask(self, z: Tensor) -> Tensor:
        """Return `False` where `z` determines `x`, so that the loss is 0 and no logits are needed."""
        return torch.ones_like(z, dtype=torch.bool)

    def compute_cross_entropy(self, logits: Tensor, x: Tensor, z: Tensor, level: Tensor) -> Tensor:
        """Return `-log p(x | z_t)`."""
        denoiser_logits = self.convert_logits(logits, z, level, to_denoiser=True)
        return to_float64(F.cross_entropy(denoiser_logits, x.to(logits.device), reduction="none"))

    def compute_step_loss(self, logits: Tensor, x: Tensor, z: Tensor, next_level: Tensor, level: Tensor) -> Tensor:
        """Return `KL(posterior(x), posterior(x_theta))`. At `next_level = 0` this is the reconstruction term."""
        true_posterior = self.compute_posterior(self.to_one_hot(x), z, next_level, level)
        predicted_posterior = self.compute_posterior(to_float64(logits).softmax(-1), z, next_level, level)
        return compute_kl_divergence(true_posterior, predicted_posterior)

    def compute_rate_loss(self, logits: Tensor, x: Tensor, z: Tensor, level: Tensor) -> Tensor:
        """Return the integrand of the continuous-time NELBO: `sum_y R(y -> z) (r'_y - r_y + r_y log(r_y / r'_y))`.

        Here `r_y = q(y | x) / q(z | x)`, and `r'` is the same ratio under `x_theta`. The term at `y = z` is 0.
        """
        true_ratios = self._compute_ratios(self.to_one_hot(x), z, level)
        predicted_ratios = self._compute_ratios(to_float64(logits).softmax(-1), z, level)
        divergences = predicted_ratios - true_ratios + true_ratios * (true_ratios.log() - predicted_ratios.log())
        return (self.compute_rates(z, level) * divergences).sum(-1)

    def _compute_ratios(self, clean_probs: Tensor, z: Tensor, level: Tensor) -> Tensor:
        marginal = self.compute_marginal(clean_probs, level).clamp(min=1e-100)
        return marginal / marginal.gather(-1, z[:, None])

    @cached_property
    def prior_loss(self) -> Tensor:
        """`KL(q(z_1 | x), prior)` for every `x`, with shape `[vocab_size]`."""
        x = torch.arange(self.vocab_size, device=self.prior.device)
        final_marginal = self.compute_marginal(self.to_one_hot(x), torch.ones_like(self.prior))
        is_unsupported = ((final_marginal > 1e-12) & (self.prior == 0)).any(-1)
        return compute_kl_divergence(final_marginal, self.prior).clamp(min=0).masked_fill(is_unsupported, torch.inf)
