"""Processes against enumeration, and closed forms against the general D3PM forms."""

import pytest
import torch
from helpers.exact_reference import PROCESSES, VOCAB_SIZE, ExactReference, build_tiny_model, compute_p_value
from helpers.factories import build_model
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.diffusion.configuration import ProcessConfig
from hf_diffusion_lm.diffusion.process import Process

INTERPOLATING_PROCESSES = [name for name, fields in PROCESSES.items() if fields["process"] != "matrix"]
NUM_POSITIONS = 60


def build_loss_inputs(process, s, step_fraction):
    """Return clean tokens, noisy tokens, and the levels s and t = s + step_fraction * (1 - s)."""
    clean_ids = torch.arange(NUM_POSITIONS) % 3
    noisy_ids = process.sample_prior(torch.linspace(0.01, 0.99, NUM_POSITIONS).double())
    s = torch.full((NUM_POSITIONS,), s, dtype=torch.float64)
    return clean_ids, noisy_ids, s, s + step_fraction * (1 - s)


def compute_losses_and_gradients(process_class, process, clean_ids, noisy_ids, s, t):
    """Evaluate `process_class`'s implementation of each loss on `process`, and its gradient in the logits."""
    results = []
    for loss_method, levels in (
        (process_class.compute_step_loss, (s, t)),
        (process_class.compute_rate_loss, (t,)),
        (process_class.compute_cross_entropy, (t,)),
    ):
        logits = (
            torch.randn(NUM_POSITIONS, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).double().requires_grad_()
        )
        losses = loss_method(process, process.mask_excluded_logits_(3 * logits), clean_ids, noisy_ids, *levels)
        results += [losses, *torch.autograd.grad(losses.sum(), logits)]
    return results


@pytest.mark.parametrize("name", PROCESSES)
@pytest.mark.parametrize(("s", "t"), [(0, 1 / 7), (2 / 7, 5 / 7), (6 / 7, 1)])
def test_compute_posterior_matches_bayes_rule(name, s, t):
    model = build_tiny_model(name)
    reference = ExactReference(model, 1)
    probs = reference.predict_clean_probs(t)
    levels = [model.config.apply_schedule(torch.full((VOCAB_SIZE,), time, dtype=torch.float64)) for time in (s, t)]
    is_reachable = (probs[:, 0] @ reference.transition(0, t)).diagonal() > 1e-12
    actual = model.process.compute_posterior(probs[:, 0], reference.states[:, 0], *levels)
    assert_close(actual[is_reachable], reference.posterior(probs, s, t)[is_reachable, 0])


@pytest.mark.parametrize("name", PROCESSES)
def test_add_noise_samples_exact_marginal(name):
    model = build_tiny_model(name)
    clean_ids = torch.tensor([2, 0])
    reference = ExactReference(model, 2)
    noisy_ids = hd.DiscreteDiffusionScheduler.from_model(model).add_noise(clean_ids.expand(20_000, -1), 4 / 7)
    assert compute_p_value(reference.index(noisy_ids), reference.compute_marginal_probs(clean_ids, 4 / 7)) > 1e-4


@pytest.mark.parametrize("name", INTERPOLATING_PROCESSES)
@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(s=st.sampled_from([0.0, 1e-6]) | st.floats(0.001, 0.99), step_fraction=st.floats(1e-4, 0.99))
def test_closed_form_losses_and_gradients_match_general_forms(name, s, step_fraction):
    process = ProcessConfig(**build_tiny_model(name).config.get_process_fields()).get_process()
    inputs = build_loss_inputs(process, s, step_fraction)
    actual = compute_losses_and_gradients(type(process), process, *inputs)
    expected = compute_losses_and_gradients(Process, process, *inputs)
    assert_close(actual, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["absorbing", "uniform", "marginal"])
def test_equivalent_rate_matrix_matches_closed_form(name):
    model = build_tiny_model(name)
    closed_form = model.process
    matrix_form = ProcessConfig(
        vocab_size=VOCAB_SIZE,
        process="matrix",
        rate_matrix=closed_form.prior - torch.eye(VOCAB_SIZE),
        mask_token_id=model.config.mask_token_id,
    ).get_process()
    inputs = build_loss_inputs(closed_form, 0.3, 0.4)
    assert_close(matrix_form.prior, closed_form.prior)
    assert_close(
        compute_losses_and_gradients(type(matrix_form), matrix_form, *inputs),
        compute_losses_and_gradients(type(closed_form), closed_form, *inputs),
    )


def test_non_diagonalizable_rate_matrix_gives_exact_marginal():
    model = build_model("matrix", vocab_size=3, rate_matrix=[[-1, 1, 0], [0, -1, 1], [0, 0, 0]], mask_token_id=2)
    marginal = model.process.compute_marginal(torch.eye(3).double(), torch.full((3,), 0.4, dtype=torch.float64))
    assert_close(marginal, ExactReference(model, 1).transition(0, 0.4))
