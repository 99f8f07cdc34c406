"""The log-probability estimators and both objectives, against enumeration."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers.exact_reference import ExactReference, build_tiny_model
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.diffusion.rng import PerSequenceRNG, splitmix64
from hf_diffusion_lm.losses.objectives import NelboLoss
from hf_diffusion_lm.posttraining.estimators import build_elbo_estimator, build_left_to_right_estimator
from hf_diffusion_lm.posttraining.grpo import compute_grpo_losses
from hf_diffusion_lm.posttraining.rewards import compute_advantages


def create_rng(count, seed=0):
    return PerSequenceRNG(splitmix64(torch.tensor(seed), torch.arange(count)))


def build_batch(sequences, prompt_length=0):
    input_ids = torch.as_tensor(sequences)
    return {
        "input_ids": input_ids,
        "labels": input_ids.masked_fill(torch.arange(input_ids.shape[1]) < prompt_length, -100),
    }


def estimate(model, estimator):
    return estimator.compute_log_probs(model, NelboLoss(model.config))


def compute_flat_gradient(model, value):
    gradients = torch.autograd.grad(value, [*model.parameters()], materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def assert_gradients_agree(model, actual, expected, tolerance=0.05):
    expected_gradient = compute_flat_gradient(model, expected)
    assert (compute_flat_gradient(model, actual) - expected_gradient).norm() < tolerance * expected_gradient.norm()


def perturb(model, scale):
    perturbed = copy.deepcopy(model)
    for parameter in perturbed.parameters():
        parameter.data += scale * torch.randn_like(parameter)
    return perturbed


@pytest.mark.parametrize("name", ["absorbing", "time-conditioned absorbing", "uniform", "unmixed cycle"])
def test_elbo_estimator_and_its_gradient_match_enumeration(name):
    model = build_tiny_model(name, num_hidden_layers=1)
    expected = -sum(ExactReference(model, 2, prompt=[1]).compute_nelbo_terms([2, 0], None))
    estimator = build_elbo_estimator(model, build_batch([[1, 2, 0]] * 6000, 1), create_rng(6000), 2)
    log_probs = estimate(model, estimator)
    assert abs(log_probs.mean() - expected) < 4 * log_probs.std() / 6000**0.5
    assert_gradients_agree(model, log_probs.mean(), expected, 0.08)


def test_complementary_masks_score_each_token_once_and_agree_with_the_block_bound():
    model = build_tiny_model("absorbing", block_size=2, num_hidden_layers=1)
    batch = build_batch([[1, 2, 0, 1, 1]] * 4000, 1)
    estimator = build_elbo_estimator(model, batch, create_rng(4000), 1)
    mask_counts = (estimator.noised_batch.noisy_ids == 3).view(2, 4000, -1).sum(0)
    assert torch.equal(mask_counts[:, :5].bool(), batch["labels"] != -100)
    assert mask_counts.max() == 1
    actual = estimate(model, estimator)
    expected = model.compute_log_probs(**batch)
    assert abs(actual.mean() - expected.mean()) < 4 * ((actual.var() + expected.var()) / 4000).sqrt()


@pytest.mark.parametrize("block_size", [None, 2])
def test_left_to_right_estimator_is_the_exact_likelihood_of_the_rollout(block_size):
    model = build_tiny_model("absorbing", block_size=block_size)
    sequences = [[1, *tokens] for tokens in itertools.product(range(3), repeat=3)]
    log_probs = estimate(model, build_left_to_right_estimator(model, build_batch(sequences, 1), create_rng(27)))
    samples = model.generate([[1]], max_new_tokens=3, block_length=1, num_return_sequences=20_000, seed=0)
    frequencies = (samples[:, 1:] @ torch.tensor([9, 3, 1])).bincount(minlength=27) / 20_000
    assert_close(log_probs.exp().sum().item(), 1.0)
    assert (frequencies - log_probs.exp()).abs().max() < 0.012


def test_exact_grpo_gradient_is_that_of_the_kl_regularized_reward():
    reference = build_tiny_model("absorbing")
    model = perturb(reference, 0.1)
    args = hd.DiffusionGRPOConfig("run", beta=0.3)
    sequences = list(itertools.product(range(3), repeat=2))
    estimator = build_left_to_right_estimator(model, build_batch(sequences), create_rng(9))
    rewards = torch.randn(9, dtype=torch.float64)
    ref_log_probs = estimate(reference, estimator).detach()
    log_probs = estimate(model, estimator)
    objective = (log_probs.exp() * (rewards - 0.3 * (log_probs - ref_log_probs))).sum()
    log_probs = estimate(model, estimator)
    losses, _ = compute_grpo_losses(log_probs, log_probs.detach(), ref_log_probs, rewards, estimator.token_counts, args)
    assert_gradients_agree(model, 2 * (log_probs.detach().exp() * losses).sum(), -objective, 1e-9)


@pytest.mark.parametrize("name", ["absorbing", "uniform"])
def test_elbo_grpo_gradient_matches_enumeration(name):
    model = build_tiny_model(name, num_hidden_layers=1)
    sequences = [[0, 1], [2, 2], [1, 0]]
    advantages = torch.tensor([1.0, -0.3, -0.7], dtype=torch.float64)
    elbos = torch.stack([-sum(ExactReference(model, 2).compute_nelbo_terms(sequence, None)) for sequence in sequences])
    estimator = build_elbo_estimator(model, build_batch(sequences * 6000), create_rng(18_000), 1)
    log_probs = estimate(model, estimator)
    args = hd.DiffusionGRPOConfig("run")
    losses, _ = compute_grpo_losses(
        log_probs, log_probs.detach(), None, advantages.repeat(6000), estimator.token_counts, args
    )
    assert_gradients_agree(model, losses.mean(), -(advantages * elbos).mean() / 2, 0.08)


def test_clipping_removes_the_gradient_only_beyond_the_range_in_the_advantages_direction():
    log_probs = torch.tensor([1.0, 1.0, -1.0, -1.0, 0.1], requires_grad=True)
    advantages = torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0])
    args = hd.DiffusionGRPOConfig("run")
    losses, is_clipped = compute_grpo_losses(log_probs, torch.zeros(5), None, advantages, torch.full((5,), 2), args)
    (gradient,) = torch.autograd.grad(losses.sum(), log_probs)
    assert is_clipped.tolist() == [True, False, False, True, False]
    assert_close(gradient, -advantages * (log_probs.detach() / 2).exp() / 2 * ~is_clipped)


def compute_dpo_loss(log_probs, ref_log_probs):
    chosen, rejected = (log_probs - ref_log_probs.detach()).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


@pytest.mark.parametrize("name", ["absorbing", "uniform"])
def test_dpo_gradient_approaches_enumeration_with_more_samples(name):
    reference = build_tiny_model(name, num_hidden_layers=1)
    model = perturb(reference, 0.05)
    pair = [[0, 1], [2, 0]]
    exact_elbos = [
        torch.stack([-sum(ExactReference(network, 2).compute_nelbo_terms(sequence, None)) for sequence in pair])
        for network in (model, reference)
    ]
    estimator = build_elbo_estimator(model, build_batch(pair * 8000), create_rng(16_000), 1)
    estimates = [estimate(network, estimator).view(-1, 2).mean(0) for network in (model, reference)]
    assert_gradients_agree(model, compute_dpo_loss(*estimates), compute_dpo_loss(*exact_elbos), 0.08)


def test_shared_noise_lowers_the_variance_of_the_dpo_gradient():
    reference = build_tiny_model("absorbing", num_hidden_layers=1)
    model = perturb(reference, 0.01)
    batch = build_batch(torch.randint(3, (2, 24)))
    shared_gradients = []
    independent_gradients = []
    for seed in range(60):
        estimator = build_elbo_estimator(model, batch, PerSequenceRNG(create_rng(1, seed).keys.repeat(2)), 1)
        loss = compute_dpo_loss(estimate(model, estimator), estimate(reference, estimator))
        shared_gradients.append(compute_flat_gradient(model, loss))
        loss = compute_dpo_loss(*(network.compute_log_probs(**batch, num_samples=2) for network in (model, reference)))
        independent_gradients.append(compute_flat_gradient(model, loss))
    assert torch.stack(independent_gradients).var(0).sum() > 3 * torch.stack(shared_gradients).var(0).sum()


@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
def test_equal_or_missing_rewards_give_zero_advantages(scale_rewards):
    nan = torch.nan
    rewards = torch.tensor([0.1, 0.1, 0.1, nan, nan, nan, 1.0, nan, 3.0], dtype=torch.float64)
    advantages = compute_advantages(rewards, 3, scale_rewards)
    scale = {"group": 2**0.5, "batch": rewards[~rewards.isnan()].std().item(), "none": 1}[scale_rewards]
    assert advantages[:6].tolist() == [0] * 6
    assert advantages[6:].tolist() == pytest.approx([-1 / scale, 0, 1 / scale], rel=1e-3)
