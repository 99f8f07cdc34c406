"""Constrained generation with a custom automaton, against enumeration."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from helpers.enumeration import assert_follows_distribution
from helpers.factories import SAMPLING_CASES, build_classifier, build_model, record_forward_batch_sizes

import hf_diffusion_lm as hd
from hf_diffusion_lm.generation.automata import joint_sampling
from hf_diffusion_lm.generation.automata.lattice import Lattice

EOS = 4
MASK = 5
ABSORBING_CASES = {name: options for name, (process, options) in SAMPLING_CASES.items() if process == "absorbing"}
# Tokens 1 and 3 share a class. The sum of the tokens' values must be 2 modulo 3.
VALUES = (0, 1, 2, 1)
TRANSITIONS = {state: {token: (state + value) % 3 for token, value in enumerate(VALUES)} for state in range(3)}
AUTOMATON = hd.TokenAutomaton.from_transitions(TRANSITIONS, 0, [2])


def is_accepted(token_ids):
    text = token_ids[: token_ids.index(EOS)] if EOS in token_ids else token_ids
    return sum(VALUES[token] for token in text) % 3 == 2


def enumerate_restricted_product(model, input_ids, temperature):
    """Return the weight of each accepted output under the model's prediction for `input_ids`."""
    probs = (model(torch.tensor([input_ids])).logits[0, :, :MASK].double() / temperature).softmax(-1).tolist()
    weights = {}
    for tokens in product(*(range(MASK) if token == MASK else [token] for token in input_ids)):
        end = tokens.index(EOS) if EOS in tokens else len(tokens)
        output = tokens[:end] + (EOS,) * (len(tokens) - end)
        is_tail = all(token == MASK for token in input_ids[end:])
        if is_accepted(tokens) and is_tail and (output == tokens or not model.config.records):
            factors = (probs[index][token] for index, token in enumerate(tokens) if input_ids[index] == MASK)
            weights[output] = weights.get(output, 0) + math.prod(factors)
    return weights


@pytest.mark.parametrize(
    ("records", "options"),
    [(True, {}), (False, {}), (True, {"temperature": 2.0, "sampler": "confidence"}), (True, {"top_k": 6})],
)
def test_one_step_samples_the_restricted_product(records, options):
    model = build_model(vocab_size=6, eos_token_id=EOS, records=records)
    input_ids = [MASK, 2, MASK, MASK, MASK]
    options = {"automaton": AUTOMATON, "constraint_scope": "full_text", "num_inference_steps": 1, **options}
    output = model.generate([input_ids], num_return_sequences=4000, seed=0, **options)
    weights = enumerate_restricted_product(model, input_ids, options.get("temperature", 1))
    assert_follows_distribution(list(map(tuple, output.tolist())), weights)


@pytest.mark.parametrize("temperature", [0, 1e-4])
def test_one_step_at_temperature_zero_gives_the_most_probable_match(temperature):
    model = build_model(vocab_size=6, eos_token_id=EOS, records=True)
    weights = enumerate_restricted_product(model, [MASK] * 5, 1)
    output = model.generate(max_new_tokens=5, automaton=AUTOMATON, num_inference_steps=1, temperature=temperature)
    assert tuple(output[0].tolist()) == max(weights, key=weights.get)


def test_lattice_marginals_match_enumeration_without_underflow():
    log_weights = np.random.default_rng(0).normal(size=(1, 4, AUTOMATON.transitions.shape[2]))
    viable_masks = np.ones((1, 4, 3), dtype=bool)
    viable_masks[0, -1] = AUTOMATON.accepting_mask
    zeros = np.zeros((1, 4), dtype=int)
    lattice = Lattice(AUTOMATON.transitions, zeros[:, 0], zeros, log_weights < np.inf, viable_masks, zeros[:, 0])
    expected = np.zeros_like(log_weights)
    for tokens in filter(is_accepted, product(range(3), repeat=4)):
        index = 0, np.arange(4), AUTOMATON.token_classes[list(tokens)]
        expected[index] += np.exp(log_weights[index].sum())
    actual = lattice.compute_log_marginals(log_weights - 1000, lattice.compute_backward(log_weights - 1000))
    np.testing.assert_allclose(np.exp(actual), expected / expected.sum(-1, keepdims=True))


@pytest.mark.parametrize("block_size", [None, 4])
@pytest.mark.parametrize("options", ABSORBING_CASES.values(), ids=ABSORBING_CASES)
def test_every_absorbing_sampler_gives_only_matches(options, block_size):
    model = build_model(vocab_size=6, eos_token_id=EOS, num_classes=2, block_size=block_size)
    options = {"automaton": AUTOMATON, "num_inference_steps": 8, "num_return_sequences": 8, **options}
    assert all(is_accepted(row[1:]) for row in model.generate([[1]], max_new_tokens=9, **options).tolist())
    infilled = model.generate([[MASK, MASK, 1, MASK, 2, 2, MASK, 3]], constraint_scope="full_text", **options)
    assert all(is_accepted(row) and EOS not in row for row in infilled.tolist())


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.1, "temperature": 0.05},
        {"top_k": 1},
        {"min_p": 0.9, "sampler": "threshold"},
        {"temperature": 50.0, "num_inference_steps": 2},
        {"block_length": 3, "cache_policy": "dual"},
        {"block_length": 3, "cache_policy": "prefix", "guidance_scale": 3.0},
        {"block_length": 1, "min_new_tokens": 7, "allowed_tokens": {5: [2], 6: [2], 7: [EOS]}},
        {"sampler": "confidence", "unmask_rounding": "down", "suppress_tokens": [0, 2]},
    ],
)
def test_filters_caches_and_token_constraints_give_only_matches(options):
    model = build_model(vocab_size=6, eos_token_id=EOS, records=True)
    output = model.generate([[1]], max_new_tokens=9, automaton=AUTOMATON, num_return_sequences=16, **options)
    assert all(is_accepted(row[1:]) for row in output.tolist())


def test_classifier_guidance_and_edits_give_only_matches():
    model = build_model(vocab_size=6)
    options = {"automaton": AUTOMATON, "num_return_sequences": 8, "suppress_tokens": [EOS]}
    guided = model.generate(max_new_tokens=6, classifier=build_classifier(model), class_labels=1, **options)
    edited = model.generate([[1, 0, 3, 2, 1, 0]], strength=0.5, **options)
    assert all(map(is_accepted, guided.tolist() + edited.tolist()))


def test_generate_batch_equals_generate_for_any_grouping(monkeypatch):
    model = build_model(vocab_size=6, eos_token_id=EOS, block_size=4).double()
    prompts = [[1], [2, 0, 1], [0, 0, 0, 3, 1]]
    options = {"automaton": AUTOMATON, "max_new_tokens": 7, "min_new_tokens": 7, "seed": 0}
    expected = [model.generate([prompt], **options)[0].tolist() for prompt in prompts]
    assert [row.tolist() for row in model.generate_batch(prompts, max_batch_size=2, **options)] == expected
    monkeypatch.setattr(joint_sampling, "_MAX_GROUP_LOGITS", 1)
    assert [row.tolist() for row in model.generate_batch(prompts, **options)] == expected


def test_sampled_width_leaves_room_for_a_match():
    buckets = {"length_buckets": [2, 4, 8, 12], "length_bucket_probs": [0.7, 0.1, 0.1, 0.1], "max_seq_length": 12}
    model = build_model(vocab_size=6, eos_token_id=EOS, records=True, **buckets)
    automaton = hd.TokenAutomaton.from_transitions({index: {1: index + 1} for index in range(5)}, 0, [5])
    options = {"automaton": automaton, "num_return_sequences": 8}
    for row in [*model.generate(**options), *model.generate_batch([[]], **options)]:
        assert row[:6].tolist() == [1] * 5 + [EOS]


@pytest.mark.parametrize(
    ("process", "options", "message"),
    [
        ("uniform", {}, "automaton needs absorbing noise"),
        ("absorbing", {"max_new_tokens": 1, "suppress_tokens": [2]}, "No text of at most 1 tokens satisfies automaton"),
        ("absorbing", {"regex": "a"}, "Give regex or automaton, not both"),
        ("absorbing", {"stop_strings": "a"}, "stop_strings could cut a match"),
        ("absorbing", {"automaton": "json"}, "automaton must be 'smiles' or a TokenAutomaton"),
        ("absorbing", {"automaton": None, "regex": "a"}, "regex needs a tokenizer"),
        ("absorbing", {"automaton": hd.TokenAutomaton.from_transitions({0: {9: 0}}, 0, [0])}, "outside the model's"),
    ],
)
def test_invalid_constraint_is_refused_before_any_forward_pass(process, options, message):
    model = build_model(process, vocab_size=6, eos_token_id=EOS)
    batch_sizes = record_forward_batch_sizes(model)
    with pytest.raises(ValueError, match=message):
        model.generate(**{"automaton": AUTOMATON} | options)
    assert not batch_sizes


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"sampler": "confidence", "temperature": 0}])
def test_non_finite_logits_raise_an_error(options):
    model = build_model(vocab_size=6)
    model.lm_head.bias.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="No token can be sampled"):
        model.generate(max_new_tokens=4, automaton=AUTOMATON, **options)
