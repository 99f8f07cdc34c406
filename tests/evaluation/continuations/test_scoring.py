"""Continuation scores against enumeration, and the forward passes that they cost."""

import itertools

import pytest
import torch
from helpers.exact_reference import PROCESSES, ExactReference, build_tiny_model
from helpers.factories import build_backbone, build_model

import hf_diffusion_lm as hd
from hf_diffusion_lm.evaluation.continuations import scoring
from hf_diffusion_lm.evaluation.continuations.scoring import Continuation, iter_continuation_scores


def score(model, pairs, num_samples=32, batch_size=16, check_greedy=False, noise_key=0):
    continuations = [Continuation(tuple(prompt), tuple(tokens), noise_key) for prompt, tokens in pairs]
    scores = dict(iter_continuation_scores(model, continuations, num_samples, batch_size, check_greedy))
    return [scores[index] for index in range(len(pairs))]


def compute_mean_over_orders(model, prompt, tokens):
    """The continuous-time ELBO is the mean log-likelihood over all unmasking orders."""
    orders = list(itertools.permutations(range(len(tokens))))
    return -sum(
        hd.evaluate_orders(model, [tokens], order, prompts=[prompt]).per_sequence.item() for order in orders
    ) / len(orders)


def record_input_shapes(model):
    shapes = []
    model.register_forward_pre_hook(lambda module, inputs: shapes.extend(tuple(ids.shape) for ids in inputs[:1]))
    return shapes


@pytest.mark.parametrize("block_size", [None, 1, 3])
@pytest.mark.parametrize("network", ["native", "gpt2"])
def test_short_continuations_are_scored_exactly(network, block_size):
    if network == "native":
        model = build_model(block_size=block_size).double()
    else:
        model = hd.DiffusionLM.from_backbone(*build_backbone(network), block_size=block_size)
    pairs = [([1, 2, 3, 4], [5, 6, 7, 8]), ([1, 2, 3, 4], [5, 6, 9]), ([1, 2, 3, 4], [9]), ([], [4, 2]), ([7] * 9, [1])]
    for (prompt, tokens), actual in zip(pairs, score(model, pairs, batch_size=3), strict=True):
        assert actual.log_prob == pytest.approx(compute_mean_over_orders(model, prompt, tokens), abs=1e-4)
        assert actual.stderr == 0


@pytest.mark.parametrize("num_timesteps", [1, 2, 7])
@torch.no_grad()
def test_discrete_time_model_gets_its_exact_bound(num_timesteps):
    model = build_tiny_model("absorbing", num_train_timesteps=num_timesteps, noise_schedule="cosine")
    expected = sum(ExactReference(model, 3, prompt=[1]).compute_nelbo_terms([2, 0, 1], num_timesteps))
    assert score(model, [([1], [2, 0, 1])])[0].log_prob == pytest.approx(-float(expected))


@pytest.mark.parametrize("name", [name for name in PROCESSES if name != "absorbing"])
@torch.no_grad()
def test_sampled_score_matches_enumeration_for_every_process(name):
    model = build_tiny_model(name)
    expected = sum(
        ExactReference(model, 2, prompt=[0, 2]).compute_nelbo_terms([1, 2], model.config.num_train_timesteps)
    )
    (actual,) = score(model, [([0, 2], [1, 2])], 4096, 4096)
    assert abs(actual.log_prob + expected) < 4.5 * actual.stderr < 0.2 * expected


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_sampled_score_with_kv_cache_matches_evaluate_nelbo(process):
    model = build_model(process, block_size=3, time_conditioning=True)
    prompt = [1, 2, 3, 4, 5, 6, 7]
    tokens = [8, 9, 1, 2, 3, 4]
    (actual,) = score(model, [(prompt, tokens)], 2048, 2048)
    bound = hd.evaluate_nelbo(model, [tokens], 16_384, batch_size=4096, prompts=[prompt])
    tolerance = 4.5 * (actual.stderr + bound.per_sequence_stderr.item())
    assert abs(actual.log_prob + bound.per_sequence.item()) < tolerance < 0.15 * -actual.log_prob


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
@pytest.mark.parametrize("block_size", [None, 4])
def test_scores_are_independent_of_batch_size_order_and_grouping(process, block_size, monkeypatch):
    model = build_model(process, block_size=block_size).double()
    prompts = [torch.randint(11, (length,)).tolist() for length in (0, 3, 8, 9)]
    pairs = [(prompt, torch.randint(11, (length,)).tolist()) for prompt in prompts for length in (1, 4, 13)]
    expected = [score(model, [pair], 8)[0] for pair in pairs]
    batched = score(model, pairs, 8, 64)
    monkeypatch.setattr(scoring, "_MAX_SCORED_TOKENS_PER_GROUP", 4)
    for actual in (batched, score(model, pairs[::-1], 8, 3)[::-1]):
        torch.testing.assert_close(actual, expected)


def test_candidates_with_the_same_masked_input_share_a_forward_pass():
    model = build_model()
    shapes = record_input_shapes(model)
    score(model, [([1, 2, 3], [token]) for token in range(8)], check_greedy=True)
    assert shapes == [(1, 4)]


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_block_model_reads_a_shared_context_once(process):
    model = build_model(process, block_size=2)
    shapes = record_input_shapes(model)
    score(model, [([1] * 21, [token, 2, 3, 4]) for token in range(8)], 4)
    assert shapes[0] == (1, 20)
    assert max(width for _, width in shapes[1:]) == 4


@pytest.mark.parametrize("block_size", [None, 2])
@pytest.mark.parametrize(("process", "sampler"), [("absorbing", "confidence"), ("uniform", None)])
def test_is_greedy_holds_only_for_the_generated_continuation(process, sampler, block_size):
    model = build_model(process, vocab_size=4, block_size=block_size).double()
    candidates = list(itertools.product(range(3 if process == "absorbing" else 4), repeat=3))
    for prompt in ([0], [1, 2], [2, 0, 1]):
        (output,) = model.generate_batch([prompt], 3, seed=[0], temperature=0, sampler=sampler)
        scores = score(model, [(prompt, tokens) for tokens in candidates], 8, 64, check_greedy=True)
        greedy = [tokens for tokens, result in zip(candidates, scores, strict=True) if result.is_greedy]
        assert greedy == [tuple(output[len(prompt) :].tolist())]


def test_absorbing_record_model_is_scored_without_eos_padding():
    model = build_model(records=True, eos_token_id=2, max_position_embeddings=8)
    log_probs = torch.tensor([result.log_prob for result in score(model, [([5], [token]) for token in range(11)])])
    expected = model(torch.tensor([[5, 11]])).logits[0, 1, :11].log_softmax(0)
    torch.testing.assert_close(log_probs, expected)


def test_record_model_with_uniform_noise_scores_its_eos_padding():
    model = build_model("uniform", records=True, eos_token_id=2, max_position_embeddings=4)
    (actual,) = score(model, [([5], [7])], 2048, 2048, check_greedy=True)
    bound = hd.evaluate_nelbo(model, [[7, 2, 2]], 16_384, batch_size=4096, prompts=[[5]])
    assert abs(actual.log_prob + bound.per_sequence.item()) < 4.5 * (actual.stderr + bound.per_sequence_stderr.item())


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_block_model_without_cache_support_gets_the_same_scores(process):
    model = build_model(process, block_size=3).double()
    pairs = [([1] * 7, [2, 3, 4, 5, 6, 7]), ([1] * 7, [2, 3]), ([], [4])]
    expected = score(model, pairs, 8)
    model.trunk.supports_cache = False
    torch.testing.assert_close(score(model, pairs, 8), expected)
