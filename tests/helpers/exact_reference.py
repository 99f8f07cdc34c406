"""Reference implementations that enumerate every sequence. They use a model's dense logits and no other library code.

Notation: `x` is clean tokens, `z` is noisy tokens, `s < t` are timesteps, and V is the vocabulary size.
"""

import itertools
import math
from functools import reduce

import numpy as np
import torch
from scipy.stats import chisquare

import hf_diffusion_lm as hd
from helpers.factories import build_model

VOCAB_SIZE = 4  # The vocabulary size of the tiny models.
CYCLIC_RATES = [[-1.3, 1.0, 0.2, 0.1], [0.1, -0.9, 0.7, 0.1], [0.0, 0.3, -1.5, 1.2], [0.8, 0.0, 0.1, -0.9]]
_STEP_WEIGHTS = (
    torch.rand(14, VOCAB_SIZE, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) + 9 * torch.eye(VOCAB_SIZE)
).double()
PROCESSES = {
    "absorbing": {"process": "absorbing"},
    "time-conditioned absorbing": {"process": "absorbing", "time_conditioning": True, "noise_schedule": "cosine"},
    "uniform": {"process": "uniform"},
    "uniform, with a mask": {"process": "uniform", "mask_token_id": 3, "noise_schedule": "polynomial"},
    "marginal": {"process": "marginal", "prior": [0.5, 0.3, 0.15, 0.05]},
    "gaussian": {"process": "matrix", "rate_matrix": hd.gaussian_rates(VOCAB_SIZE)},
    "neighbors": {"process": "matrix", "rate_matrix": hd.neighbor_rates(torch.tensor([[0.0], [3], [1], [7]]), 1)},
    "mask_uniform": {"process": "matrix", "rate_matrix": hd.mask_uniform_rates(VOCAB_SIZE, 3, 0.4), "mask_token_id": 3},
    "unmixed cycle": {"process": "matrix", "rate_matrix": CYCLIC_RATES, "max_sigma": 0.8},
    "a matrix a step": {
        "process": "matrix",
        "transition_matrices": _STEP_WEIGHTS / _STEP_WEIGHTS.sum(-1, keepdim=True),
    },
}
_ALPHA_FUNCTIONS = {
    "linear": lambda t: 1 - t,
    "cosine": lambda t: torch.cos(math.pi / 2 * t) * (t < 1),
    "polynomial": lambda t: 1 - t**2,
}


def build_tiny_model(name, **config_fields):
    """Build a float64 model with the process `PROCESSES[name]`, small enough to enumerate."""
    return build_model(**PROCESSES[name], vocab_size=VOCAB_SIZE, hidden_size=8, **config_fields).double()


class ExactReference:
    """Exact distributions and NELBO terms over all V ** length sequences (the states) that follow a prompt.

    Args:
        model: The model whose config defines the process and whose logits define the reverse step.
        length: The number of tokens after the prompt.
        prompt: Token ids that precede every state.
        alpha: The function alpha(t). Required for a schedule other than linear, cosine or polynomial.
        label: The class label to condition on.
        prompt_time: The timestep of the prompt tokens.
    """

    def __init__(self, model, length, prompt=(), alpha=None, label=None, prompt_time=0.0):
        self.model = model
        self.config = model.config
        self.prompt = torch.tensor(prompt, dtype=torch.long)
        self.prompt_time = prompt_time
        self.label = label
        self.size = self.config.vocab_size
        self.states = torch.tensor([*itertools.product(range(self.size), repeat=length)])
        self.allowed = torch.ones(self.size, dtype=torch.float64)
        self.allowed[self.config.excluded_token_ids or []] = 0
        if self.config.mask_token_id is not None:
            self.allowed[self.config.mask_token_id] = 0
        self.alpha = alpha or _ALPHA_FUNCTIONS[self.config.noise_schedule]

    @property
    def prior(self):
        """The distribution that sampling starts from, [V]."""
        config = self.config
        if config.process == "absorbing":
            return 1 - self.allowed
        if config.prior is not None:
            return torch.tensor(config.prior, dtype=torch.float64)
        weights = self.allowed if config.process == "uniform" else self.allowed @ self.transition(0, 1)
        return weights / weights.sum()

    def _compute_sigma(self, t):
        decay_rates = -torch.linalg.eigvals(self.config.rate_matrix).real
        spectral_gap = decay_rates[decay_rates > 1e-9].min()
        max_level = 1 if self.config.max_sigma is None else 1 - torch.exp(-spectral_gap * self.config.max_sigma)
        return -torch.log((1 - max_level * (1 - self.alpha(t))).clamp(min=1e-20)) / spectral_gap

    def transition(self, s, t):
        """The transition matrix Q_{t|s}, [V, V]."""
        config = self.config
        identity = torch.eye(self.size, dtype=torch.float64)
        s = torch.as_tensor(s, dtype=torch.float64)
        t = torch.as_tensor(t, dtype=torch.float64)
        if config.transition_matrices is not None:
            num_steps = len(config.transition_matrices)
            steps = slice(round(float(s) * num_steps), round(float(t) * num_steps))
            return reduce(torch.matmul, config.transition_matrices[steps], identity)
        if config.rate_matrix is not None:
            return torch.linalg.matrix_exp((self._compute_sigma(t) - self._compute_sigma(s)) * config.rate_matrix)
        keep_prob = self.alpha(t) / self.alpha(s)
        return keep_prob * identity + (1 - keep_prob) * self.prior

    def inputs(self, t):
        """The model's `input_ids` and per-token `timesteps` for every state, prompt included."""
        input_ids = torch.cat([self.prompt.expand(len(self.states), -1), self.states], 1)
        timesteps = torch.full(input_ids.shape, float(t), dtype=torch.float64)
        timesteps[:, : len(self.prompt)] = self.prompt_time
        return input_ids, timesteps

    def predict_clean_probs(self, t):
        """The model's prediction x_theta for every state, [states, length, V]."""
        input_ids, timesteps = self.inputs(t)
        class_labels = None if self.label is None else torch.full((len(input_ids),), self.label)
        logits = self.model(input_ids, timesteps=timesteps, class_labels=class_labels).logits
        probs = logits[:, len(self.prompt) :].softmax(-1) * self.allowed
        return probs / probs.sum(-1, keepdim=True)

    def posterior(self, x, s, t):
        """q(z_s | z_t, x) for every state z_t and probabilities `x`, [states, length, V]."""
        joint = self.transition(s, t).T[self.states] * (x @ self.transition(0, s))
        return joint / joint.sum(-1, keepdim=True).clamp(min=1e-200)

    def reverse(self, s, t, x=None):
        """p(z_s | z_t) for every state z_t, [states, length, V]. `x` overrides the model's prediction."""
        x = self.predict_clean_probs(t) if x is None else x
        if self.config.logits_kind == "denoiser":  # Sample x first, then z_s from its posterior.
            one_hot = torch.eye(self.size, dtype=torch.float64)
            return sum(x[..., token, None] * self.posterior(one_hot[token], s, t) for token in range(self.size))
        return self.posterior(x, s, t)

    def compute_marginal_probs(self, x, t):
        """q(z_t | x) of every state, for token ids `x`, [states]."""
        return self.transition(0, t)[x, self.states].prod(-1)

    def compute_nelbo_terms(self, x, steps):
        """The reconstruction, diffusion and prior terms of the NELBO of `x`, in nats. `steps=None` is continuous."""
        x = torch.tensor(x)
        zero = torch.zeros((), dtype=torch.float64)
        prior_loss = compute_kl(self.transition(0, 1)[x], self.prior).sum()
        if steps is None:
            # Gauss-Legendre quadrature over u, with t = u ** 2 to remove the singularity at t = 0.
            nodes, weights = np.polynomial.legendre.leggauss(48)
            points = zip((nodes + 1) / 2, weights, strict=True)
            return zero, sum(weight * u * self._compute_integrand(x, u**2) for u, weight in points), prior_loss
        step_losses = [self._compute_step_loss(x, step / steps, (step + 1) / steps) for step in range(steps)]
        return step_losses[0], sum(step_losses[1:], zero), prior_loss

    def _compute_step_loss(self, x, s, t):
        one_hot = torch.eye(self.size, dtype=torch.float64)[x]
        return self.compute_marginal_probs(x, t) @ compute_kl(self.posterior(one_hot, s, t), self.reverse(s, t)).sum(1)

    def _compute_ratios(self, marginals):
        marginals = marginals.clamp(min=1e-40)
        return marginals / marginals.gather(-1, self.states[..., None])

    def _compute_integrand(self, x, t):
        time_delta = 1e-7 * min(t, 1 - t) + 1e-11
        rates = (self.transition(t, t + time_delta) / time_delta).fill_diagonal_(0).T[self.states]
        true_ratios = self._compute_ratios(self.transition(0, t)[x].expand(len(self.states), -1, -1))
        model_ratios = self._compute_ratios(self.predict_clean_probs(t) @ self.transition(0, t))
        divergences = model_ratios - true_ratios + true_ratios * (true_ratios / model_ratios).log()
        return self.compute_marginal_probs(x, t) @ (rates * divergences).sum((1, 2))

    @torch.no_grad()
    def compute_sample_probs(self, steps, reverse=None, start=None):
        """The distribution over states after ancestral sampling in `steps` steps, [states].

        `reverse(s, t)` overrides the reverse step. `start` is a pair: the first step and the distribution there.
        """
        first_step, probs = start or (steps, self.prior[self.states].prod(-1))
        reverse = reverse or self.reverse
        positions = torch.arange(self.states.shape[1])
        for step in range(first_step, 0, -1):
            probs = probs @ reverse((step - 1) / steps, step / steps)[:, positions, self.states].prod(-1)
        return probs

    def index(self, sequences):
        """The index in `states` of each of `sequences`."""
        sequences = torch.as_tensor(sequences)
        return sequences @ self.size ** torch.arange(sequences.shape[-1]).flip(0)


def compute_kl(q, p):
    """Return KL(q || p) over the last dimension."""
    return (q * (q.clamp(min=1e-200).log() - p.clamp(min=1e-200).log())).sum(-1)


def compute_p_value(samples, probs):
    """Return the chi-square p-value of `samples`, with rare outcomes pooled, or 0 if one has probability 0."""
    observed = samples.flatten().bincount(minlength=len(probs))
    expected = probs / probs.sum() * samples.numel()
    if observed[expected < 1e-9].any():
        return 0.0
    is_rare = expected < 5
    bins = torch.where(is_rare, expected.masked_fill(is_rare, math.inf).argmin(), torch.arange(len(observed)))
    observed = bins.bincount(observed.double())
    expected = bins.bincount(expected.double())
    return chisquare(observed[expected > 0], expected[expected > 0]).pvalue
