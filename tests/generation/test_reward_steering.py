"""Reward steering with particles."""

import math
import re
from collections import Counter

import pytest
import torch
from helpers.factories import SAMPLING_CASES, build_model, build_pipeline, build_text_model, write_file
from transformers import TextIteratorStreamer

import hf_diffusion_lm as hd

BUCKETS = {"records": True, "length_buckets": [2, 3], "length_bucket_probs": [0.8, 0.2], "max_seq_length": 3}


def count_letter_a(texts):
    return [text.count("a") for text in texts]


def build_two_letter_model(process, **config_fields):
    tokenizer = hd.train_tokenizer("char", ["ab"])
    model = build_model(
        process, vocab_size=6, eos_token_id=3, mask_token_id=5, excluded_token_ids=[2, 4, 5], **config_fields
    )
    model.lm_head.weight.data /= 3
    model.tokenizer = tokenizer
    return model


def sample_distribution(model, count, **options):
    output = model.generate(max_new_tokens=3, num_inference_steps=3, num_return_sequences=count, seed=0, **options)
    texts = model.tokenizer.batch_decode(output, skip_special_tokens=True)
    return Counter({text: frequency / count for text, frequency in Counter(texts).items()})


def compute_total_variation(first, second):
    return sum(abs(first[text] - second[text]) for text in first | second) / 2


@pytest.mark.parametrize(
    ("process", "config_fields"),
    [("absorbing", {}), ("uniform", {}), ("absorbing", {"block_size": 2}), ("absorbing", BUCKETS)],
)
def test_samples_approach_the_tilted_distribution(process, config_fields):
    model = build_two_letter_model(process, num_hidden_layers=1, **config_fields)
    untilted = sample_distribution(model, 20000)
    weights = {text: prob * math.exp(text.count("a") / 0.6) for text, prob in untilted.items()}
    target = Counter({text: weight / sum(weights.values()) for text, weight in weights.items()})
    options = {"reward_fn": count_letter_a, "reward_temperature": 0.6}
    one_particle = sample_distribution(model, 800, num_particles=1, **options)
    many_particles = sample_distribution(model, 1600, num_particles=64, **options)
    assert compute_total_variation(one_particle, untilted) < 0.08
    assert compute_total_variation(one_particle, target) > 0.3
    assert compute_total_variation(many_particles, target) < 0.09


@pytest.mark.parametrize(("process", "options"), SAMPLING_CASES.values(), ids=SAMPLING_CASES)
def test_every_sampler_gains_reward_from_batched_calls(process, options):
    model = build_two_letter_model(process, num_classes=2, num_hidden_layers=1)
    batch_sizes = []

    def reward_fn(texts):
        batch_sizes.append(len(texts))
        return torch.tensor([text.count("b") for text in texts])

    options = {"max_new_tokens": 8, "num_inference_steps": 6, "num_return_sequences": 12, "seed": 0, **options}
    steered = model.generate(reward_fn=reward_fn, reward_temperature=0.2, **options)
    assert (steered == 1).sum() > (model.generate(**options) == 1).sum()
    assert len(batch_sizes) <= 7
    assert max(batch_sizes) > 1


def test_pipeline_scores_the_returned_text_and_is_independent_of_batch_size():
    pipe = build_pipeline(build_text_model(block_size=4).double())
    scored_texts = set()

    def reward_fn(texts):
        scored_texts.update(texts)
        return count_letter_a(texts)

    options = {"reward_fn": reward_fn, "reward_temperature": 0.1, "num_particles": 4, "max_new_tokens": 8, "seed": 0}
    for extra_options in ({"regex": "[at]{6}", "return_full_text": False}, {"stop_strings": ["t", "e"]}):
        outputs = pipe(["the", "a cat"], **options, **extra_options)
        assert {output[0]["generated_text"] for output in outputs} <= scored_texts
        assert pipe(["the", "a cat"], batch_size=1, **options, **extra_options) == outputs


def test_streamer_and_trajectory_end_with_the_selected_particle():
    model = build_text_model()
    streamer = TextIteratorStreamer(model.tokenizer, skip_special_tokens=True)
    options = {"reward_fn": count_letter_a, "reward_temperature": 0.1, "max_new_tokens": 8, "min_new_tokens": 8}
    (output,) = build_pipeline(model)("the", streamer=streamer, return_trajectory=True, **options)
    assert "".join(streamer) == output["generated_text"] == output["trajectory"].texts[-1]


def test_cli_loads_the_reward_function_from_a_file(command):
    build_text_model().save_pretrained("model")
    write_file("rewards.py", "def count_ones(texts):\n    return [text.count('1') for text in texts]\n")
    flags = ("--reward_fn", "rewards.py:count_ones", "--num_particles", 64, "--reward_temperature", 0.01, "--seed", 0)
    assert re.fullmatch(r"11\n", command("generate", "model", "--regex", "[12]{2}", "--temperature", 9, *flags))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_fn": lambda texts: [math.nan] * len(texts)}, "must return finite numbers, got nan for the text"),
        ({"reward_fn": lambda texts: [None] * len(texts)}, "must return finite numbers, got None"),
        ({"reward_fn": lambda texts: [0.0] * (len(texts) + 1)}, r"returned \d+ rewards for \d+ texts"),
        ({"reward_fn": lambda texts: 1.0}, "must return a list"),
        ({"reward_fn": "length"}, "reward_fn must be a function"),
        ({"reward_fn": count_letter_a, "reward_temperature": 0}, "reward_temperature must be a finite number above 0"),
        ({"reward_fn": count_letter_a, "num_particles": 0}, "num_particles must be an integer"),
        ({"num_particles": 4}, "num_particles goes with reward_fn"),
    ],
)
def test_invalid_reward_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        build_pipeline(build_text_model())(max_new_tokens=4, **options)
