"""`from_backbone` on masked language models whose heads and embeddings differ from BERT's."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import hf_diffusion_lm as hd

MASK_TOKEN_ID = 4
ESM_FIELDS = {"mask_token_id": MASK_TOKEN_ID, "token_dropout": True}


def build_masked_lm(model_type, **config_fields):
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 24}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | config_fields, pad_token_id=1)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("model_type", "config_fields"),
    [
        ("esm", ESM_FIELDS | {"position_embedding_type": "rotary"}),
        ("esm", ESM_FIELDS | {"position_embedding_type": "absolute", "emb_layer_norm_before": True}),
        ("esmc", {}),
        ("albert", {"embedding_size": 16}),
        ("electra", {"embedding_size": 16}),
        ("deberta-v2", {}),
        ("mpnet", {}),
        ("bert", {"hidden_act": "relu"}),
    ],
)
@torch.no_grad()
def test_masked_lm_keeps_stock_logits_with_masks_and_padding_after_saving(model_type, config_fields):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This version of transformers has no {model_type} model.")
    stock_model = build_masked_lm(model_type, **config_fields)
    model = hd.DiffusionLM.from_backbone(stock_model, mask_token_id=MASK_TOKEN_ID)
    model.save_pretrained("saved")
    length = model.config.max_position_embeddings
    attention_mask = torch.arange(length) < torch.tensor([[length], [9]])
    input_ids = torch.randint(5, 40, (2, length)).masked_fill(torch.rand(2, length) < 0.4, MASK_TOKEN_ID)
    input_ids = input_ids.masked_fill(~attention_mask, 1)
    expected = stock_model(input_ids, attention_mask=attention_mask.long()).logits[attention_mask]
    for loaded_model in (model, transformers.AutoModel.from_pretrained("saved")):
        assert_close(loaded_model(input_ids, attention_mask).logits[attention_mask], expected, rtol=0, atol=1e-4)


def test_esm_with_fully_masked_input_gives_every_parameter_a_finite_gradient():
    stock_model = build_masked_lm("esm", position_embedding_type="rotary", **ESM_FIELDS).requires_grad_()
    model = hd.DiffusionLM.from_backbone(stock_model, mask_token_id=MASK_TOKEN_ID)
    model(torch.full((1, 8), MASK_TOKEN_ID)).logits.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("fnet", "padding changes the logits"), ("mobilebert", "does not end in a linear projection")],
)
def test_masked_lm_that_fails_conversion_check_raises(model_type, message):
    with pytest.raises(ValueError, match=f"{model_type}.*{message}"):
        hd.DiffusionLM.from_backbone(build_masked_lm(model_type, embedding_size=16), mask_token_id=MASK_TOKEN_ID)
