"""`evaluate_samples`, and the `evaluate` metrics."""

import math

import evaluate
import pytest
import torch
from helpers.factories import build_backbone, build_text_model, make_sentences

import hf_diffusion_lm as hd


def test_generative_perplexity_metric_scores_every_token_of_every_sample():
    judge, tokenizer = build_backbone("gpt2", "judge")
    texts = make_sentences(6)
    total_loss = 0
    token_count = 0
    for token_ids in tokenizer(texts)["input_ids"]:
        input_ids = torch.tensor([[tokenizer.bos_token_id, *token_ids]])
        total_loss += judge(input_ids, labels=input_ids).loss.item() * len(token_ids)
        token_count += len(token_ids)
    metric = evaluate.load(hd.metric_path("generative_perplexity"))
    results = metric.compute(predictions=[*texts, ""], judge="judge", batch_size=4)
    assert results["generative_perplexity"] == pytest.approx(math.exp(total_loss / token_count), rel=1e-4)
    assert (results["num_tokens"], results["num_samples"], results["num_empty"]) == (token_count, 7, 1)


def test_repeated_token_has_zero_entropy_and_high_repetition():
    quality = hd.evaluate_samples([" the" * 103], *build_backbone("gpt2"))
    assert (quality.entropy, quality.repetition, quality.num_tokens) == (0, pytest.approx(0.99), 103)


def test_sample_quality_counts_the_unknown_tokens_of_the_judge():
    judge, _ = build_backbone("gpt2")
    assert hd.evaluate_samples(["a ☃ cat ☃"], judge, build_text_model().tokenizer).num_unknown_tokens == 2


def test_nelbo_metric_matches_evaluate_nelbo():
    model = build_text_model()
    texts = make_sentences(4)
    model.save_pretrained("saved")
    results = evaluate.load(hd.metric_path("nelbo")).compute(predictions=texts, model="saved", num_samples=4)
    assert results == hd.evaluate_nelbo(model, texts, 4).to_dict()
