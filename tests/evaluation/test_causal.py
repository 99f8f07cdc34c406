"""`evaluate_nelbo` on stock causal language models."""

import pytest
import torch
import transformers
from helpers.factories import build_backbone, make_sentences
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.evaluation import causal


@torch.no_grad()
def test_causal_model_gets_its_own_loss_with_zero_stderr():
    _, tokenizer = build_backbone("gpt2", "saved")
    model = transformers.AutoModelForCausalLM.from_pretrained("saved")
    texts = make_sentences(3)
    token_ids = tokenizer(texts)["input_ids"]
    expected = []
    for ids in token_ids:
        input_ids = torch.tensor([[tokenizer.bos_token_id, *ids]])
        expected.append(model(input_ids, labels=input_ids).loss.item() * len(ids))
    for sequences in (texts, token_ids):
        bound = hd.evaluate_nelbo(model, sequences, batch_size=2)
        assert bound.per_sequence.tolist() == pytest.approx(expected, rel=1e-5)
        assert bound.nelbo == pytest.approx(sum(expected) / sum(map(len, token_ids)), rel=1e-5)
        assert bound.stderr == 0


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
@pytest.mark.parametrize("max_forward_tokens", [2048, 7])
def test_causal_model_scores_the_same_windows_as_its_conversion(model_type, max_forward_tokens, monkeypatch):
    monkeypatch.setattr(causal, "MAX_FORWARD_TOKENS", max_forward_tokens)
    model, tokenizer = build_backbone(model_type)
    texts = ["sat on a mat.", " ".join(make_sentences(30))]
    actual = hd.evaluate_nelbo(model, texts, prompts="the cat ", tokenizer=tokenizer)
    converted = hd.DiffusionLM.from_backbone(model, tokenizer, block_size=1)
    expected = hd.evaluate_nelbo(converted, texts, 2, prompts="the cat ")
    assert (actual.num_tokens, actual.num_bytes) == (expected.num_tokens, expected.num_bytes)
    assert_close(actual.per_sequence, expected.per_sequence, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("model_type", "sequences", "options", "message"),
    [
        ("bert", [[5]], {}, "causal language model, got BertForMaskedLM"),
        ("gpt2", ["a cat"], {}, "pass tokenizer="),
        ("gpt2", [[5, 9999]], {}, "9999"),
        ("gpt2", [[5]], {"num_timesteps": 4}, "num_timesteps=4"),
    ],
)
def test_evaluate_nelbo_rejects_invalid_input_for_stock_models(model_type, sequences, options, message):
    with pytest.raises(ValueError, match=message):
        hd.evaluate_nelbo(build_backbone(model_type)[0], sequences, **options)
