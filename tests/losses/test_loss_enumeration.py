"""The training loss and its gradient against enumeration."""

import dataclasses

import pytest
import torch
from helpers.exact_reference import ExactReference, build_tiny_model

TOKENS = [2, 0, 1]
LOSS_TOLERANCE = 0.02
GRADIENT_TOLERANCE = 0.04


def compute_flat_gradient(loss, model):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])


def compute_relative_errors(model, compute_loss):
    """Return the relative errors of `compute_loss(input_ids)` and of its gradient."""
    expected = sum(ExactReference(model, 2).compute_nelbo_terms(TOKENS[:2], model.config.num_train_timesteps)) / 2
    model.train()
    actual = compute_loss(torch.tensor(TOKENS[:2]).expand(60_000, -1))
    expected_gradient = compute_flat_gradient(expected, model)
    gradient_error = (compute_flat_gradient(actual, model) - expected_gradient).norm() / expected_gradient.norm()
    return abs(actual.item() / expected.item() - 1), float(gradient_error)


@pytest.mark.parametrize(
    ("name", "num_timesteps"),
    [("absorbing", None), ("uniform", None), ("marginal", None), ("uniform", 7), ("gaussian", None)],
)
def test_training_loss_and_gradient_match_enumeration(name, num_timesteps):
    model = build_tiny_model(name, given_probability=0, num_train_timesteps=num_timesteps)
    loss_error, gradient_error = compute_relative_errors(model, lambda ids: model(ids, labels=ids).loss)
    assert loss_error < LOSS_TOLERANCE
    assert gradient_error < GRADIENT_TOLERANCE


@pytest.mark.parametrize("name", ["absorbing", "uniform"])
def test_enumeration_tolerances_detect_a_perturbed_importance_weight(name):
    model = build_tiny_model(name, given_probability=0)

    def compute_perturbed_loss(input_ids):
        batch = model.corrupt(input_ids)
        batch = dataclasses.replace(batch, nelbo_weights=batch.nelbo_weights * batch.noise_levels**0.15)
        return model(noised_batch=batch).loss

    loss_error, gradient_error = compute_relative_errors(model, compute_perturbed_loss)
    assert LOSS_TOLERANCE < loss_error < 0.3
    assert gradient_error > GRADIENT_TOLERANCE


@torch.no_grad()
def test_auxiliary_loss_adds_the_mean_cross_entropy():
    model = build_tiny_model("uniform", given_probability=0, num_train_timesteps=3, auxiliary_loss_weight=0.5)
    reference = ExactReference(model, 3)
    tokens = torch.tensor(TOKENS)
    expected = sum(reference.compute_nelbo_terms(TOKENS, 3))
    for time in (1 / 3, 2 / 3, 1):
        clean_probs = reference.posterior(reference.predict_clean_probs(time), 0, time)[:, torch.arange(3), tokens]
        expected += 0.5 / 3 * reference.compute_marginal_probs(tokens, time) @ -clean_probs.log().sum(1)
    input_ids = tokens.expand(40_000, -1)
    assert float(model.train()(input_ids, labels=input_ids).loss) == pytest.approx(float(expected) / 3, rel=0.01)
