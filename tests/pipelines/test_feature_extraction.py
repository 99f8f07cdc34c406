import pytest
import torch
import transformers
from helpers.factories import build_backbone, build_text_model
from torch.testing import assert_close

import hf_diffusion_lm as hd

TEXTS = ["the cat sat", "a dog"]


@pytest.mark.parametrize("load_by_name", [False, True])
@pytest.mark.parametrize("model_kind", ["absorbing", "uniform", "blocks", "bert"])
def test_feature_extraction_returns_input_of_output_head(model_kind, load_by_name):
    if model_kind == "bert":
        model = hd.DiffusionLM.from_backbone(*build_backbone("bert"))
    else:
        model = build_text_model(block_size=4) if model_kind == "blocks" else build_text_model(model_kind)
    model.save_pretrained("model")
    pipe = transformers.pipeline("feature-extraction", model="model" if load_by_name else model)
    for text, batched_features in zip(TEXTS, pipe(TEXTS, batch_size=2, return_tensors=True), strict=True):
        input_ids = model.tokenizer(text, return_tensors="pt").input_ids
        features = torch.tensor(pipe(text))
        assert features.shape == (*input_ids.shape, model.config.hidden_size)
        assert_close(model(head_inputs=features).logits, model(input_ids, timesteps=0.0).logits)
        assert_close(batched_features[:, : input_ids.shape[1]], features, atol=1e-5, rtol=1e-4)


def test_feature_extraction_is_unchanged_for_other_models():
    build_backbone("gpt2", "gpt2")
    pipe = transformers.pipeline("feature-extraction", model="gpt2")
    assert pipe(TEXTS) == transformers.FeatureExtractionPipeline(pipe.model, pipe.tokenizer)(TEXTS)
    pipe.save_pretrained("saved")
    assert not hasattr(transformers.AutoConfig.from_pretrained("saved"), "custom_pipelines")


def test_feature_extraction_without_saved_tokenizer_raises_error():
    model = build_text_model()
    model.tokenizer = None
    model.save_pretrained("model")
    with pytest.raises(ValueError, match="pass tokenizer="):
        transformers.pipeline("feature-extraction", model="model")
