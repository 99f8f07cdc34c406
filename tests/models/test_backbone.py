"""`DiffusionLM.from_backbone` on masked and causal language models."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers.factories import build_backbone, build_pipeline
from torch.testing import assert_close

import hf_diffusion_lm as hd

MODEL_TYPES = pytest.mark.parametrize(
    "model_type", ["bert", "roberta", "distilbert", "modernbert", "gpt2", "llama", "qwen2", "qwen3"]
)
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


@MODEL_TYPES
@torch.no_grad()
def test_converted_model_keeps_backbone_logits_and_attends_bidirectionally(model_type):
    backbone, _ = build_backbone(model_type, "source")
    model = hd.DiffusionLM.from_backbone("source")
    input_ids = torch.randint(5, 15, (2, 20))
    backbone.config.is_causal = False
    expected = backbone(input_ids).logits
    logits = model(input_ids).logits
    actual = logits[..., : expected.shape[-1]]
    if "bert" in model_type:
        assert_close(actual, expected, **TOLERANCE)
    else:  # A causal model predicts the next position.
        assert_close(actual[:, 1:], expected[:, :-1], **TOLERANCE)
    assert not torch.allclose(model(input_ids + (torch.arange(20) == 6)).logits[:, 3], logits[:, 3])
    assert model.config.mask_token_id == model.tokenizer.mask_token_id != model.tokenizer.pad_token_id


@MODEL_TYPES
@torch.no_grad()
def test_converted_model_ignores_left_and_right_padding(model_type):
    model = hd.DiffusionLM.from_backbone(*build_backbone(model_type))
    input_ids = torch.randint(5, 15, (2, 20))
    padded_logits = model(F.pad(input_ids, (3, 2)), F.pad(torch.ones_like(input_ids), (3, 2))).logits
    assert_close(padded_logits[:, 3:-2], model(input_ids).logits, **TOLERANCE)
    ragged_logits = model(input_ids, torch.arange(20) < torch.tensor([[20], [9]])).logits
    assert_close(ragged_logits[1, :9], model(input_ids[1:, :9]).logits[0], **TOLERANCE)


@MODEL_TYPES
@torch.no_grad()
def test_converted_model_reloads_without_the_source_directory(model_type):
    build_backbone(model_type, "source")
    model = hd.DiffusionLM.from_backbone("source")
    model.save_pretrained("saved")
    shutil.rmtree("source")
    input_ids = torch.randint(5, 15, (2, 20))
    assert torch.equal(transformers.AutoModel.from_pretrained("saved")(input_ids).logits, model(input_ids).logits)
    assert build_pipeline("saved")("the cat", seed=0) == build_pipeline(model)("the cat", seed=0)


def test_backbone_without_bidirectional_attention_raises():
    with pytest.raises(ValueError, match=r"gpt_neo.*causal"):
        hd.DiffusionLM.from_backbone(*build_backbone("gpt_neo"))


def test_masked_backbone_with_block_size_raises():
    with pytest.raises(ValueError, match=r"block_size.*causal backbone"):
        hd.DiffusionLM.from_backbone(*build_backbone("bert"), block_size=4)


def test_backbone_without_lm_head_raises_error_naming_missing_weights():
    backbone, tokenizer = build_backbone("bert")
    backbone.bert.save_pretrained("encoder")
    tokenizer.save_pretrained("encoder")
    with pytest.raises(ValueError, match=r"Missing weights: cls\.predictions"):
        hd.DiffusionLM.from_backbone("encoder")


def test_from_pretrained_on_backbone_directory_suggests_from_backbone():
    build_backbone("bert", "source")
    with pytest.raises(ValueError, match="from_backbone"):
        hd.DiffusionLM.from_pretrained("source")


def test_mask_token_id_of_added_token_becomes_the_tokenizers_mask_token():
    backbone, tokenizer = build_backbone("llama", "source")
    tokenizer.add_tokens(["<reserved>"], special_tokens=True)
    tokenizer.save_pretrained("source")
    model = hd.DiffusionLM.from_backbone("source", mask_token_id=backbone.config.vocab_size)
    assert model.tokenizer.mask_token == "<reserved>"
    assert hd.DiffusionLM.from_backbone("source", mask_token_id=40).tokenizer is None
