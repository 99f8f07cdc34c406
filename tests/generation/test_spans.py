"""Masked spans of variable length."""

import math
import re
from itertools import product

import pytest
import torch
from helpers.enumeration import assert_follows_distribution
from helpers.factories import build_model, build_pipeline, build_text_model

import hf_diffusion_lm as hd

EOS = 2
MASK = 3
BUCKETS = {"length_buckets": [4, 8, 16], "length_bucket_probs": [0.8, 0.1, 0.1], "max_seq_length": 16}


def generate_texts(model, prompt, **options):
    outputs = build_pipeline(model)(prompt, **{"num_return_sequences": 32, "seed": 0} | options)
    return [output["generated_text"] for output in outputs]


@pytest.mark.parametrize("suffix", [(), (1,), (0, 1)])
def test_length_distribution_of_an_exact_model_equals_the_data_posterior(suffix):
    """The model's logits are replaced by the true conditionals of a random distribution over records."""
    texts = [text for length in range(7) for text in product(range(2), repeat=length)]
    records = torch.tensor([text + (EOS,) * (7 - len(text)) for text in texts])
    probs = torch.rand(len(texts)) ** 3 / torch.tensor([2.0 ** len(text) for text in texts])
    model = build_model(vocab_size=4, eos_token_id=EOS, records=True, max_position_embeddings=7)

    def predict_exactly(input_ids, timesteps, class_labels):
        weights = ((input_ids[:, None] == records) | (input_ids[:, None] == MASK)).all(-1) * probs
        marginals = torch.einsum("br,rlv->blv", weights, torch.nn.functional.one_hot(records, 4).float())
        return lambda positions: [marginals[positions].log()]

    model.predict = predict_exactly
    input_ids = [1, *[MASK] * 3, *suffix, *[EOS] * (3 - len(suffix))]
    output = model.generate([input_ids], min_span_lengths=1, num_return_sequences=3000, num_inference_steps=1, seed=0)
    weights = dict.fromkeys(range(1, 4), 0.0)
    for text, prob in zip(texts, probs.tolist(), strict=True):
        length = len(text) - 1 - len(suffix)
        if length in weights and text[0] == 1 and text[1 + length :] == suffix:
            weights[length] += prob
    assert_follows_distribution(((output != EOS).sum(1) - 1 - len(suffix)).tolist(), weights)


def test_length_distribution_in_running_text_equals_left_to_right_likelihood():
    model = build_model(vocab_size=4)
    weights = {}
    for length in range(2, 6):
        first_logits = model(torch.tensor([[1, *[MASK] * length, MASK, MASK]])).logits[0, -2, :MASK]
        second_logits = model(torch.tensor([[1, *[MASK] * length, 0, MASK]])).logits[0, -1, :MASK]
        weights[length] = math.prod([first_logits.softmax(-1)[0].item(), second_logits.softmax(-1)[1].item()])
    request = hd.GenerationRequest([1, *[MASK] * 5, 0, 1], min_span_lengths=[2])
    outputs = model.generate_batch([request], num_return_sequences=1000, num_inference_steps=1, max_batch_size=1000)
    assert_follows_distribution([len(output) - 3 for output in outputs], weights)


@pytest.mark.parametrize("config_fields", [{}, {"records": True}, {"records": True, **BUCKETS}, {"block_size": 4}])
def test_pipeline_fills_each_span_with_a_length_in_its_range(config_fields):
    model = build_text_model(**{"max_position_embeddings": 16} | config_fields)
    model.lm_head.weight.data /= 10
    model.lm_head.bias.data[model.config.eos_token_id] = 3
    for prompt, pattern in {"a[MASK*4-8]": "a.{4,8}", "a[MASK*1-3]:[MASK*2-3]t": "a.{1,3}:.{2,3}t"}.items():
        texts = generate_texts(model, prompt, num_inference_steps=4)
        assert all(re.fullmatch(pattern, text, re.DOTALL) for text in texts)
        assert len(set(map(len, texts))) > 1


def test_span_takes_only_lengths_that_satisfy_the_constraint():
    options = {"regex": r"\d{3}|\d{5}", "negative_prompt": "t[MASK*2-6]", "guidance_scale": 2.0}
    texts = generate_texts(build_text_model(), "a[MASK*2-6]t", **options)
    assert all(re.fullmatch(r"a(\d{3}|\d{5})t", text) for text in texts)


def test_cli_fills_a_span_of_variable_length(command):
    build_text_model().save_pretrained("model")
    assert re.fullmatch(r"a.{2,4}t\n", command("generate", "model", "--prompt", "a[MASK*2-4]t"), re.DOTALL)


@pytest.mark.parametrize(
    ("process", "prompt", "options", "message"),
    [
        ("absorbing", "[MASK*5-2]", {}, "an increasing range"),
        ("absorbing", "[MASK*0-2]", {}, "an increasing range"),
        ("absorbing", "[MASK*1-20]a[MASK*1-20]a", {}, "combinations of span lengths"),
        ("absorbing", "[MASK*1-2]a", {"max_new_tokens": 2}, "max_new_tokens or a span of variable length"),
        ("absorbing", "[MASK*1-2]a", {"allowed_tokens": {0: ["a"]}}, "allowed_tokens or a span of variable length"),
        ("absorbing", "[MASK*1-2]a", {"regex": "aaa"}, "No text with these span lengths satisfies regex"),
        ("uniform", "[MASK*1-2]a", {}, "needs absorbing noise"),
    ],
)
def test_invalid_span_is_refused(process, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        generate_texts(build_text_model(process), prompt, **options)
