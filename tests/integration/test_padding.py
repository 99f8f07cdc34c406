"""Training without padding waste: length buckets, blocks after EOS, and batch padding."""

import itertools
import json
import math
import random
from pathlib import Path

import pytest
import torch
from helpers.exact_reference import ExactReference, compute_p_value
from helpers.factories import (
    build_model,
    build_pipeline,
    compute_loss_and_gradients,
    record_forward_lengths,
    write_jsonl_file,
)
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.data.collator import SequenceTemplate
from hf_diffusion_lm.models import network_inputs

EOS = 2
WIDTHS = [2, 3]
WIDTH_PROBS = [0.7, 0.3]


def build_bucket_model(process="absorbing", **config_fields):
    fields = {"records": True, "eos_token_id": EOS, "length_buckets": WIDTHS, "length_bucket_probs": WIDTH_PROBS}
    fields |= {"vocab_size": 4, "mask_token_id": 3, "max_position_embeddings": 3, "num_train_timesteps": 3}
    return build_model(process, **fields | config_fields).double()


def strip_eos(token_ids):
    return tuple(itertools.takewhile(lambda token_id: token_id != EOS, token_ids))


def enumerate_string_probs(model):
    """The distribution of the text before EOS, when a width is sampled and then denoised in 3 steps."""
    probs = {}
    for width, width_prob in zip(WIDTHS, WIDTH_PROBS, strict=True):
        reference = ExactReference(model, width)
        for state, prob in zip(reference.states.tolist(), reference.compute_sample_probs(3).tolist(), strict=True):
            probs[strip_eos(state)] = probs.get(strip_eos(state), 0) + width_prob * prob
    return probs


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_generation_with_buckets_matches_the_enumerated_mixture(process):
    model = build_bucket_model(process)
    probs = enumerate_string_probs(model)
    indices = {string: index for index, string in enumerate(probs)}
    sequences = model.generate(num_return_sequences=20_000, seed=0, couple_eos=False).tolist()
    samples = torch.tensor([indices[strip_eos(sequence)] for sequence in sequences])
    assert compute_p_value(samples, torch.tensor([*probs.values()], dtype=torch.float64)) > 1e-3


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
@pytest.mark.parametrize(("record", "width_index"), [((), 0), ((1,), 0), ((1, 0), 1)])
@torch.no_grad()
def test_the_bound_adds_the_width_term_and_bounds_the_enumerated_likelihood(process, record, width_index):
    model = build_bucket_model(process)
    row = SequenceTemplate.from_config(model.config).build_sequence(record)
    width = WIDTHS[width_index]
    width_loss = -math.log(WIDTH_PROBS[width_index])
    expected = float(sum(ExactReference(model, width).compute_nelbo_terms(row["input_ids"].tolist(), 3))) + width_loss
    bound = hd.evaluate_nelbo(model, [row], 4096, batch_size=4096)
    assert len(row["input_ids"]) == width
    assert bound.prior * bound.num_tokens == pytest.approx(width_loss)
    assert abs(bound.per_sequence[0] - expected) < 5 * bound.per_sequence_stderr[0]
    assert expected >= -math.log(enumerate_string_probs(model)[record])


def test_exact_likelihoods_with_buckets_sum_to_at_most_one():
    model = build_bucket_model(num_train_timesteps=None)
    rows = [list(ids) for width in WIDTHS for ids in itertools.product(range(3), repeat=width)]
    assert_close((-hd.evaluate_orders(model, rows).per_sequence).exp().sum().item(), 1.0)


@pytest.mark.parametrize(
    ("trained_on_prompts", "expected"),
    [(False, ([3, 11], [0.6, 0.4])), (True, ([4, 8, 11], [0.5, 0.3, 0.2]))],
)
def test_a_prompt_conditions_or_offsets_the_width(trained_on_prompts, expected):
    fields = {"length_buckets": [4, 8, 16], "length_bucket_probs": [0.5, 0.3, 0.2], "max_position_embeddings": 16}
    model = build_bucket_model(trained_on_prompts=trained_on_prompts, **fields)
    widths, probs = model.config.get_length_buckets().get_distribution(5)
    assert widths == expected[0]
    assert probs == pytest.approx(expected[1])
    options = {"suppress_tokens": [EOS], "num_return_sequences": 40, "seed": 0}
    results = model.generate_batch([[0, 1, 0, 1, 0]], **options)
    assert {len(result) - 5 for result in results} == set(widths)
    assert [strip_eos(row) for row in model.generate([[0, 1, 0, 1, 0]], **options).tolist()] == [
        tuple(result.tolist()) for result in results
    ]


def test_the_sampled_width_leaves_room_for_constraints():
    model = build_bucket_model()
    sequences = model.generate(allowed_tokens={0: [0], 1: [0], 2: [1]}, num_return_sequences=20, seed=0)
    assert sequences.tolist() == [[0, 0, 1]] * 20


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"length_buckets": [3, 2]}, "increasing"),
        ({"length_bucket_probs": [0.5, 0.4]}, "sum to 1"),
        ({"records": False}, "require records=True"),
    ],
)
def test_invalid_buckets_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        build_bucket_model(**fields)


def test_a_block_model_skips_the_blocks_after_eos_and_stays_normalized():
    fields = {"vocab_size": 4, "records": True, "eos_token_id": EOS, "block_size": 2, "max_position_embeddings": 6}
    model = build_model(**fields).double()
    lengths = record_forward_lengths(model)
    padded = torch.tensor([[0, 1, EOS, EOS, EOS, EOS]])
    log_probs = [
        model.compute_log_probs(ids, generator=torch.Generator().manual_seed(0)) for ids in (padded, padded[:, :4])
    ]
    assert_close(*log_probs)
    assert lengths[0] == lengths[1] < 10
    records = [list(ids) for length in range(6) for ids in itertools.product(range(2), repeat=length)]
    rows = [record + [EOS] * (6 - len(record)) for record in records]
    assert 0 < (-hd.evaluate_orders(model, rows).per_sequence).exp().sum() <= 1


@pytest.mark.parametrize("fields", [{}, {"process": "uniform", "num_classes": 2}, {"block_size": 4}])
def test_grouping_by_length_gives_the_gradient_of_one_padded_pass(fields, monkeypatch):
    model = build_model(**fields).double().train()
    input_ids = torch.randint(11, (32, 32))
    attention_mask = torch.arange(32) >= torch.tensor([28, 0, 27, 29]).repeat(8)[:, None]
    lengths = record_forward_lengths(model)
    grouped = compute_loss_and_gradients(model, input_ids, attention_mask=attention_mask)
    assert len(lengths) == 2
    assert 3 * lengths[0] < lengths[1]
    monkeypatch.setattr(network_inputs, "_CPU_FORWARD_COST_TOKENS", 10**9)
    assert_close(compute_loss_and_gradients(model, input_ids, attention_mask=attention_mask), grouped)


@pytest.mark.parametrize(
    ("flags", "has_buckets"), [((), True), (("--length_buckets", "false"), False), (("--block_size", 8), False)]
)
def test_long_tailed_records_train_in_buckets_and_generate(train, flags, has_buckets):
    chooser = random.Random(0)
    rows = [{"text": "".join(chooser.choices("acgt", k=99 if index % 20 == 0 else 9))} for index in range(100)]
    train("--train_file", write_jsonl_file(rows), *flags)
    config = json.loads(Path("run/config.json").read_text())
    assert config["length_buckets"] == ([20, 100] if has_buckets else None)
    outputs = build_pipeline("run")("ac", suppress_tokens=[config["eos_token_id"]], num_return_sequences=4, seed=0)
    assert min(len(output["generated_text"]) for output in outputs) == (20 if has_buckets else 100)
