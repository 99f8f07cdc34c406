"""`evaluate_orders` against enumeration."""

import itertools
import math

import pytest
import torch
from helpers.exact_reference import ExactReference, build_tiny_model
from helpers.factories import build_model
from torch.testing import assert_close

import hf_diffusion_lm as hd

STRINGS = list(itertools.product(range(3), repeat=3))
TOKENS = (2, 0, 1)


def score_all_orders(model):
    return {order: hd.evaluate_orders(model, STRINGS, order).per_sequence for order in itertools.permutations(range(3))}


def test_each_fixed_order_defines_a_normalized_distribution():
    model = build_tiny_model("absorbing")
    scores = score_all_orders(model)
    assert [float(nats.neg().exp().sum()) for nats in scores.values()] == pytest.approx([1] * 6)
    assert_close(hd.evaluate_orders(model, STRINGS, "right_to_left").per_sequence, scores[2, 1, 0])


@torch.no_grad()
def test_random_orders_tighten_from_the_nelbo_to_the_exact_likelihood():
    model = build_tiny_model("absorbing")
    reference = ExactReference(model, 3)
    scores = torch.stack(list(score_all_orders(model).values()))
    index = STRINGS.index(TOKENS)
    assert float(scores[:, index].mean()) == pytest.approx(
        float(sum(reference.compute_nelbo_terms(TOKENS, None))), rel=1e-4
    )
    exact_nats = -scores.neg().exp().mean(0).log()
    sampler_nats = -math.log(reference.compute_sample_probs(300)[reference.index(TOKENS)])
    assert float(exact_nats[index]) == pytest.approx(sampler_nats, rel=0.01)
    one_order = hd.evaluate_orders(model, STRINGS * 8, "random", 1, 256).nats_per_token
    many_orders = hd.evaluate_orders(model, STRINGS * 8, "random", 64, 256).nats_per_token
    assert one_order > many_orders
    assert many_orders == pytest.approx(float(exact_nats.mean()) / 3, rel=0.005)


@pytest.mark.parametrize(
    ("process", "options", "message"),
    [
        ("uniform", {}, "requires absorbing noise"),
        ("absorbing", {"order": "left"}, "Unknown order"),
        ("absorbing", {"order": [0, 0, 1]}, "each of 0 to 2 once"),
        ("absorbing", {"num_orders": 2}, "requires order='random'"),
    ],
)
def test_evaluate_orders_rejects_invalid_arguments(process, options, message):
    with pytest.raises(ValueError, match=message):
        hd.evaluate_orders(build_model(process), [TOKENS], **options)
