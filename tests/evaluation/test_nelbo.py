"""`evaluate_nelbo` against enumeration and against distributions of known entropy."""

import itertools
import math

import pytest
import torch
from helpers.exact_reference import PROCESSES, VOCAB_SIZE, ExactReference, build_tiny_model
from helpers.factories import build_model
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm import distributed
from hf_diffusion_lm.diffusion.configuration import NOISE_SCHEDULES

TOKENS = [2, 0, 1]
CASES = [case for case in itertools.product(PROCESSES, (1, 2, 7, None)) if case != ("a matrix a step", None)]


def estimate_nelbo(model, sequences, num_timesteps=None, num_samples=16_000, **options):
    return hd.evaluate_nelbo(model, sequences, num_samples, num_timesteps, batch_size=8192, **options)


def install_optimal_denoiser(model, strings, probs):
    """Hook `model` so that it predicts each token from the other noisy tokens, for data drawn from `strings`."""
    strings = torch.tensor(strings)
    one_hot_strings = torch.eye(model.config.vocab_size).double()[strings]
    other_positions = 1 - torch.eye(strings.shape[1]).double()
    compute_block_losses = model.compute_block_losses
    pending_logits = []

    def compute_optimal_losses(batch):
        levels = batch.token_noise_levels[:, None]
        noisy_ids = batch.noisy_ids
        likelihoods = (1 - levels) * (noisy_ids[:, None] == strings) + levels * model.process.prior[noisy_ids][:, None]
        weights = (likelihoods.clamp(min=1e-30).log() @ other_positions).exp() * torch.tensor(probs)[:, None]
        logits = torch.einsum("bsl,slv->blv", weights, one_hot_strings).clamp(min=1e-250).log()
        pending_logits[:] = [logits[model.process.get_noisy_mask(noisy_ids)]]
        return compute_block_losses(batch)

    def replace_logits(module, inputs, logits):
        chunk = pending_logits[0][: len(logits)]
        pending_logits[0] = pending_logits[0][len(logits) :]
        return chunk

    model.compute_block_losses = compute_optimal_losses
    model.lm_head.register_forward_hook(replace_logits)
    return model


@pytest.mark.parametrize(("name", "num_timesteps"), CASES)
@torch.no_grad()
def test_nelbo_terms_match_enumeration_and_bound_the_sampler_likelihood(name, num_timesteps):
    model = build_tiny_model(name)
    reference = ExactReference(model, len(TOKENS))
    expected = [float(term) / len(TOKENS) for term in reference.compute_nelbo_terms(TOKENS, num_timesteps)]
    bound = estimate_nelbo(model, [TOKENS], num_timesteps)
    tolerance = 4.5 * bound.stderr + 1e-4
    assert bound.stderr < 0.025 * bound.nelbo
    assert bound.nelbo == pytest.approx(sum(expected), abs=tolerance)
    assert [bound.reconstruction, bound.diffusion] == pytest.approx(expected[:2], abs=tolerance)
    assert bound.prior == pytest.approx(expected[2], abs=1e-9)
    likelihood = reference.compute_sample_probs(num_timesteps or 200)[reference.index(TOKENS)]
    assert sum(expected) * len(TOKENS) >= -math.log(likelihood) - (1e-9 if num_timesteps else 0.01)


@pytest.mark.parametrize("name", ["time-conditioned absorbing", "uniform", "unmixed cycle"])
@torch.no_grad()
def test_continuous_time_reference_is_the_limit_of_many_steps(name):
    reference = ExactReference(build_tiny_model(name), 2)
    expected = float(sum(reference.compute_nelbo_terms(TOKENS[:2], None)))
    assert float(sum(reference.compute_nelbo_terms(TOKENS[:2], 400))) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("name", ["absorbing", "uniform"])
@torch.no_grad()
def test_nelbo_with_prompt_matches_conditional_enumeration(name):
    model = build_tiny_model(name)
    bound = estimate_nelbo(model, [[1, 2]], prompts=[[0, 2]])
    expected = sum(ExactReference(model, 2, prompt=[0, 2]).compute_nelbo_terms([1, 2], None))
    assert bound.num_tokens == 2
    assert abs(bound.per_sequence[0] - expected) < 4.5 * bound.per_sequence_stderr[0]


@torch.no_grad()
def test_nelbo_of_denoiser_logits_bounds_their_sampler_and_requires_discrete_time():
    model = build_tiny_model("uniform", logits_kind="denoiser")
    bound = estimate_nelbo(model, [TOKENS], 7)
    assert abs(bound.nelbo - sum(ExactReference(model, 3).compute_nelbo_terms(TOKENS, 7)) / 3) < 4.5 * bound.stderr
    with pytest.raises(ValueError, match="no finite bound in continuous time"):
        estimate_nelbo(model, [TOKENS])


@pytest.mark.parametrize(("name", "num_timesteps"), [("absorbing", None), ("uniform", None), ("gaussian", 7)])
@torch.no_grad()
def test_confidence_interval_covers_exact_nelbo_at_nominal_rate(name, num_timesteps):
    model = build_tiny_model(name)
    sequences = [TOKENS, [0, 0, 2], [1, 2, 2], [2, 1, 0]]
    expected = (
        sum(float(sum(ExactReference(model, 3).compute_nelbo_terms(tokens, num_timesteps))) for tokens in sequences)
        / 12
    )
    intervals = [estimate_nelbo(model, sequences * 16, num_timesteps, 8, seed=seed).interval() for seed in range(200)]
    assert 0.90 <= sum(lower <= expected <= upper for lower, upper in intervals) / 200 <= 0.99


@pytest.mark.parametrize("schedule", list(NOISE_SCHEDULES))
@pytest.mark.parametrize("name", ["absorbing", "uniform", "marginal"])
def test_nelbo_of_optimal_denoiser_equals_data_entropy(name, schedule):
    strings = [[0, 0, 0], [1, 1, 2], [2, 1, 0], [0, 2, 2]]
    probs = [0.5, 0.25, 0.125, 0.125]
    model = install_optimal_denoiser(build_tiny_model(name, noise_schedule=schedule), strings, probs)
    bound = estimate_nelbo(model, strings, num_samples=8000)
    assert float(bound.per_sequence @ torch.tensor(probs).double()) == pytest.approx(1.75 * math.log(2), rel=0.025)


def test_nelbo_of_records_includes_the_entropy_of_their_length():
    strings = [[0] * length + [2] * (9 - length) for length in range(1, 9)]
    model = install_optimal_denoiser(build_tiny_model("absorbing", records=True, eos_token_id=2), strings, [1 / 8] * 8)
    bound = estimate_nelbo(model, strings, num_samples=4000)
    assert float(bound.per_sequence.mean()) == pytest.approx(math.log(8), rel=0.02)
    assert bound.num_tokens == sum(range(2, 10))


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_nelbo_of_constant_logits_is_log_of_predictable_token_count(process):
    model = build_model(process, mask_token_id=11, pad_token_id=10)
    torch.nn.init.zeros_(model.lm_head.weight)
    bound = hd.evaluate_nelbo(model, torch.randint(10, (40, 20)), 16)
    assert bound.nelbo == pytest.approx(math.log(10), abs=1e-5 if process == "absorbing" else 4 * bound.stderr)


@pytest.mark.parametrize("name", PROCESSES)
def test_nelbo_depends_on_seed_but_not_on_batch_size_or_global_state(name):
    model = build_tiny_model(name).train()
    sequences = [torch.randint(3, (length,)) for length in (5, 17, 1, 9, 32, 70)]
    rng_state = torch.get_rng_state()
    expected = hd.evaluate_nelbo(model, sequences, 4, batch_size=1)
    for batch_size in (5, 64):
        actual = hd.evaluate_nelbo(model, sequences, 4, batch_size=batch_size)
        assert_close([actual.per_sequence, actual.stderr], [expected.per_sequence, expected.stderr])
    assert hd.evaluate_nelbo(model, sequences, 4, seed=1).nelbo != expected.nelbo
    assert model.training
    assert torch.equal(rng_state, torch.get_rng_state())
    assert float(expected.curve.mean()) == pytest.approx(expected.reconstruction + expected.diffusion)


def test_prior_term_decreases_as_the_chain_mixes():
    rates = hd.gaussian_rates(VOCAB_SIZE)
    models = [
        build_model("matrix", vocab_size=VOCAB_SIZE, rate_matrix=rates, max_sigma=sigma) for sigma in (0.05, 1, None)
    ]
    prior_terms = [hd.evaluate_nelbo(model, [TOKENS]).prior for model in models]
    assert prior_terms[0] > 1 > prior_terms[1] > 1e-9 > prior_terms[2]


@pytest.mark.parametrize("evaluate", [hd.evaluate_nelbo, hd.evaluate_orders])
@pytest.mark.parametrize("block_size", [None, 2])
def test_forward_hook_on_model_determines_the_score(evaluate, block_size):
    model = build_model(mask_token_id=11, block_size=block_size)

    def zero_logits(module, inputs, output):
        if output.logits is not None:
            output.logits = torch.zeros_like(output.logits)
        return output

    assert evaluate(model, [[1, 2, 3, 4, 5]]).perplexity != pytest.approx(11)
    model.register_forward_hook(zero_logits)
    assert evaluate(model, [[1, 2, 3, 4, 5]]).perplexity == pytest.approx(11)


def test_every_rank_runs_the_same_number_of_forward_passes(monkeypatch):
    model = build_model()
    forward_counts = []
    model.trunk.register_forward_hook(lambda *_: forward_counts.append(forward_counts.pop() + 1))
    total = 0
    for rank in range(3):
        monkeypatch.setattr(distributed, "get_shard_info", lambda _, rank=rank: (rank, 3))
        forward_counts.append(0)
        total += hd.evaluate_nelbo(model, [[1, 2, 3]], 8, batch_size=2, across_ranks=True).nelbo
    assert forward_counts == [2, 2, 2]
    monkeypatch.undo()
    assert total == pytest.approx(hd.evaluate_nelbo(model, [[1, 2, 3]], 8).nelbo)


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
@pytest.mark.parametrize("block_size", [None, 4])
def test_shared_noise_gives_copies_equal_scores(process, block_size):
    model = build_model(process, block_size=block_size).double()
    copies = [[1, 5, 2, 7, 3, 3, 9]] * 4
    assert hd.evaluate_nelbo(model, copies).per_sequence.std() > 0.1
    bound = hd.evaluate_nelbo(model, copies, batch_size=5, shared_noise=True)
    assert_close(bound.per_sequence, bound.per_sequence[:1].expand(4))
    assert_close(bound.difference_stderr, torch.zeros(4, 4).double())


def test_difference_stderr_matches_spread_over_seeds_and_falls_with_shared_noise():
    model = build_model()
    candidates = [[1, 5, 2, 7, 3, 3, 9, 4, 8, 6, 0, last] for last in (1, 2)]
    stderrs = {}
    for shared_noise in (False, True):
        bounds = [
            hd.evaluate_nelbo(model, candidates, 16, None, 32, seed, shared_noise=shared_noise) for seed in range(80)
        ]
        differences = torch.stack([bound.per_sequence[0] - bound.per_sequence[1] for bound in bounds])
        stderrs[shared_noise] = float(torch.stack([bound.difference_stderr[0, 1] for bound in bounds]).mean())
        assert stderrs[shared_noise] == pytest.approx(float(differences.std()), rel=0.25)
    assert stderrs[True] < 0.7 * stderrs[False]
