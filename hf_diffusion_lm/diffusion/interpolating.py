"""Processes that keep a token or resample it from the prior: `q(z_t | x) = (1 - m) x + m pi`.

Absorbing (Sahoo et al., MDLM), uniform (Schiff et al., UDLM) and marginal noise differ only in `pi`. The overrides are
closed forms of the general formulas in `Process`, and allocate no float64 tensor of the vocabulary's width.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.special import entr

from ..devices import to_float64
from .categorical import INVALID_TOKEN_ID, sample_categorical
from .log_softmax import gather_log_probs_
from .process import EPSILON, Process, safe_log


def _compute_resample_prob(next_level: Tensor, level: Tensor) -> Tensor:
    """Return `1 - alpha_t / alpha_s`: the probability that the forward process resamples a token between the levels."""
    return (level - next_level) / (1 - next_level).clamp(min=EPSILON)


def _softmax_(logits: Tensor) -> Tensor:
    return logits.softmax(-1) if torch.compiler.is_compiling() else torch.softmax(logits, -1, out=logits)


class InterpolatingProcess(Process):
    """The process `q(z_t | x) = (1 - m) x + m pi`, for any prior `pi`.

    Args:
        prior (`Tensor` of shape `[vocab_size]`): The float64 distribution `pi`.
        excluded_token_ids (`Tensor`): The ids that never occur in clean text.
    """

    def compute_marginal(self, clean_probs: Tensor, level: Tensor) -> Tensor:
        return (1 - level)[:, None] * clean_probs + level[:, None] * self.prior

    def compute_marginal_prob(self, clean_prob: Tensor, token_ids: Tensor, level: Tensor) -> Tensor:
        """Return `q(z_t = token_ids)`, where `clean_prob` is the probability that `x = token_ids`."""
        return (1 - level) * clean_prob + level * self.prior[token_ids]

    def compute_likelihood(self, z: Tensor, next_level: Tensor, level: Tensor) -> Tensor:
        resample_prob = _compute_resample_prob(next_level, level)
        return (1 - resample_prob)[:, None] * self.to_one_hot(z) + (resample_prob * self.prior[z])[:, None]

    def compute_rates(self, z: Tensor, level: Tensor) -> Tensor:
        return (self.prior[z] / (1 - level))[:, None].expand(-1, self.vocab_size)

    def sample_forward(self, x: Tensor, level: Tensor, uniforms: Tensor) -> Tensor:
        return torch.where(uniforms[:, 0] < level, self.sample_prior(uniforms[:, 1]), x)

    def _compute_conditional_entropy(self, level: Tensor) -> Tensor:
        noise_probs = level * self.prior
        return entr(noise_probs).sum() - entr(noise_probs) + entr(noise_probs + 1 - level)

    def compute_change_bound(self, next_level: Tensor, level: Tensor) -> Tensor:
        return _compute_resample_prob(next_level, level) / level.clamp(min=EPSILON)

    def sample_reverse(self, logits: Tensor, z: Tensor, next_level: Tensor, level: Tensor, uniforms: Tensor) -> Tensor:
        """With probability `(1 - alpha_t / alpha_s) pi[z] / q_theta(z_t = z)`, resample from `q_theta(z_s)`."""
        clean_probs = _softmax_(logits)
        prob_of_z = to_float64(clean_probs.gather(-1, z.to(clean_probs.device)[:, None]))[:, 0]
        noise_prob = _compute_resample_prob(next_level, level) * self.prior[z]
        is_resampled = uniforms[:, 0] < noise_prob / self.compute_marginal_prob(prob_of_z, z, level)
        predicted_ids = sample_categorical(clean_probs, uniforms[:, 2])
        resampled_ids = torch.where(uniforms[:, 1] < next_level, self.sample_prior(uniforms[:, 2]), predicted_ids)
        return torch.where(is_resampled, resampled_ids, z).where(predicted_ids != INVALID_TOKEN_ID, INVALID_TOKEN_ID)

    def _compute_odds(self, z: Tensor, level: Tensor) -> Tensor:
        """Return the odds that `z` is a kept token and not a resampled one, given `x = z`."""
        return (1 - level) / (level * self.prior[z]).clamp(min=EPSILON)

    def convert_logits(self, logits: Tensor, z: Tensor, level: Tensor, to_denoiser: bool) -> Tensor:
        offset = self._compute_odds(z, level).log1p().to(logits.dtype).to(logits.device)
        return logits.scatter_add(-1, z.to(logits.device)[:, None], (offset if to_denoiser else -offset)[:, None])

    def get_noisy_mask(self, z: Tensor) -> Tensor:
        return self.prior[z] > 0

    def compute_cross_entropy(self, logits: Tensor, x: Tensor, z: Tensor, level: Tensor) -> Tensor:
        log_probs, _ = gather_log_probs_(logits, torch.stack([x, z], -1))
        log_prob_of_x, log_prob_of_z = log_probs.unbind(-1)
        odds = self._compute_odds(z, level)
        log_normalizer = torch.logaddexp(torch.zeros_like(level), log_prob_of_z + safe_log(odds))
        return log_normalizer - log_prob_of_x - (x == z) * odds.log1p()

    def _compute_marginal_kl(self, logits: Tensor, x: Tensor, z: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """Return `KL(q(. | x), q_theta(.))` at `level`, and `x_theta[z]`."""
        odds = (1 - level) / level.clamp(min=1e-20)
        log_probs, expected_log_ratio = gather_log_probs_(logits, torch.stack([x, z], -1), odds, self.prior)
        prob_of_x, prob_of_z = log_probs.exp().unbind(-1)
        noise_prob = level * self.prior[x]
        true_marginal = self.compute_marginal_prob(torch.ones_like(level), x, level)
        predicted_marginal = self.compute_marginal_prob(prob_of_x, x, level)
        # `expected_log_ratio` treats every token as pure noise. These two terms replace its entry for x.
        clean_term = true_marginal * (safe_log(true_marginal) - safe_log(predicted_marginal))
        correction = noise_prob * (safe_log(predicted_marginal) - safe_log(noise_prob))
        return clean_term + correction - level * expected_log_ratio, prob_of_z

    def compute_step_loss(self, logits: Tensor, x: Tensor, z: Tensor, next_level: Tensor, level: Tensor) -> Tensor:
        marginal_kl, prob_of_z = self._compute_marginal_kl(logits, x, z, next_level)
        is_clean = (x == z).double()
        true_next = self.compute_marginal_prob(is_clean, z, next_level)
        predicted_next = self.compute_marginal_prob(prob_of_z, z, next_level)
        true_current = self.compute_marginal_prob(is_clean, z, level)
        predicted_current = self.compute_marginal_prob(prob_of_z, z, level)
        resample_prob = _compute_resample_prob(next_level, level)
        resampled_term = resample_prob * self.prior[z] * marginal_kl
        kept_term = (1 - resample_prob) * true_next * (safe_log(true_next) - safe_log(predicted_next))
        return (resampled_term + kept_term) / true_current + safe_log(predicted_current) - safe_log(true_current)

    def compute_rate_loss(self, logits: Tensor, x: Tensor, z: Tensor, level: Tensor) -> Tensor:
        marginal_kl, prob_of_z = self._compute_marginal_kl(logits, x, z, level)
        true_marginal = self.compute_marginal_prob((x == z).double(), z, level)
        ratio = true_marginal / self.compute_marginal_prob(prob_of_z, z, level)
        return self.prior[z] / ((1 - level) * true_marginal) * (ratio - 1 - ratio.log() + marginal_kl)

    @cached_property
    def prior_loss(self) -> Tensor:
        return torch.zeros_like(self.prior)


class AbsorbingProcess(InterpolatingProcess):
    """The prior is the mask token, which is never predicted. Methods that take logits expect masked positions only.

    Args:
        mask_token_id (`int`): The id of the mask token.
        vocab_size (`int`): The number of tokens, including the mask.
        excluded_token_ids (`Tensor`): The ids that never occur in clean text, including the mask.
    """

    is_absorbing = True

    def __init__(self, mask_token_id: int, vocab_size: int, excluded_token_ids: Tensor) -> None:
        prior = torch.arange(vocab_size, device=excluded_token_ids.device) == mask_token_id
        super().__init__(prior.double(), excluded_token_ids)
        self.mask_token_id = mask_token_id

    def sample_prior(self, uniforms: Tensor) -> Tensor:
        return torch.full_like(uniforms, self.mask_token_id, dtype=torch.long)

    def compute_change_bound(self, next_level: Tensor, level: Tensor) -> Tensor:
        return (level - next_level) / level.clamp(min=EPSILON)

    def sample_reverse(self, logits: Tensor, z: Tensor, next_level: Tensor, level: Tensor, uniforms: Tensor) -> Tensor:
        return sample_categorical(_softmax_(logits), uniforms[:, 2])

    def convert_logits(self, logits: Tensor, z: Tensor, level: Tensor, to_denoiser: bool) -> Tensor:
        return logits

    def get_noisy_mask(self, z: Tensor) -> Tensor:
        return z == self.mask_token_id

    def compute_cross_entropy(self, logits: Tensor, x: Tensor, z: Tensor, level: Tensor) -> Tensor:
        log_probs, _ = gather_log_probs_(logits, x[:, None])
        return -log_probs[:, 0]

    def compute_step_loss(self, logits: Tensor, x: Tensor, z: Tensor, next_level: Tensor, level: Tensor) -> Tensor:
        return (level - next_level) / level * self.compute_cross_entropy(logits, x, z, level)

    def compute_rate_loss(self, logits: Tensor, x: Tensor, z: Tensor, level: Tensor) -> Tensor:
        return self.compute_cross_entropy(logits, x, z, level) / level
