"""`dtype`, `device_map` and `quantization_config` in `from_pretrained` and `from_backbone`."""

import pytest
import torch
from helpers.factories import build_backbone
from helpers.published_layouts import LAYOUTS, write_layout
from torch.testing import assert_close
from transformers import AutoModel, BitsAndBytesConfig, TorchAoConfig

import hf_diffusion_lm as hd

INPUT_IDS = torch.arange(5, 17).view(2, 6)


def write_source(name):
    """Write a published checkpoint or a backbone, and return a function that loads it."""
    if name in LAYOUTS:
        write_layout("source", name)
        return lambda **options: AutoModel.from_pretrained("source", **LAYOUTS[name].loading_options | options)
    build_backbone(name, "source")
    block_size = 2 if name == "llama" else None
    return lambda **options: hd.DiffusionLM.from_backbone("source", block_size=block_size, **options)


def test_from_backbone_keeps_stored_dtype_unless_dtype_is_passed():
    backbone, tokenizer = build_backbone("llama", "source")
    backbone.bfloat16().save_pretrained("source")
    for source in ("source", backbone):
        assert hd.DiffusionLM.from_backbone(source, tokenizer).dtype == torch.bfloat16
        assert hd.DiffusionLM.from_backbone(source, tokenizer, dtype="float32").dtype == torch.float32


def test_from_backbone_object_with_device_map_raises():
    with pytest.raises(ValueError, match="device_map applies while weights load"):
        hd.DiffusionLM.from_backbone(*build_backbone("llama"), device_map="auto")


@pytest.mark.parametrize("name", ["llada", "llada2", "a2d-mdlm", "llama", "gpt2", "bert"])
@torch.no_grad()
def test_disk_offloaded_model_matches_resident_model_and_saves(name):
    load = write_source(name)
    model = load()
    offloaded_model = load(device_map="auto", max_memory={"cpu": 1000}, offload_folder="offload")
    assert any(parameter.is_meta for parameter in offloaded_model.parameters())
    assert offloaded_model.device == torch.device("cpu")
    expected = model(INPUT_IDS).logits
    assert_close(offloaded_model(INPUT_IDS).logits, expected, rtol=0, atol=1e-4)
    options = {"max_new_tokens": 2, "seed": 0}
    assert torch.equal(offloaded_model.generate(INPUT_IDS, **options), model.generate(INPUT_IDS, **options))
    assert hd.evaluate_nelbo(offloaded_model, INPUT_IDS.tolist(), 2).nelbo == pytest.approx(
        hd.evaluate_nelbo(model, INPUT_IDS.tolist(), 2).nelbo, abs=1e-4
    )
    offloaded_model.save_pretrained("saved")
    assert_close(AutoModel.from_pretrained("saved")(INPUT_IDS).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "bits"), [("llada", 8), ("llada2", 4), ("llada2", 8), ("llama", 4), ("llama", 8), ("bert", 4)]
)
def test_quantized_model_generates_reloads_and_backpropagates_to_lora(name, bits):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    load = write_source(name)
    model = load(quantization_config=BitsAndBytesConfig(**{f"load_in_{bits}bit": True}), device_map="cpu")
    quantized_classes = (bitsandbytes.nn.Linear4bit, bitsandbytes.nn.Linear8bitLt)
    assert any(isinstance(module, quantized_classes) for module in model.trunk.modules())
    assert model.is_quantized and not isinstance(model.lm_head, quantized_classes)
    logits = model(INPUT_IDS).logits
    assert torch.cosine_similarity(logits.flatten(), load()(INPUT_IDS).logits.flatten(), 0) > 0.8
    assert model.config.mask_token_id not in model.generate(INPUT_IDS, max_new_tokens=4, seed=0)

    model.save_pretrained("saved")
    assert_close(AutoModel.from_pretrained("saved", device_map="cpu")(INPUT_IDS).logits, logits, rtol=0, atol=1e-4)
    lora_model = hd.add_lora(model, r=2).train()
    lora_model(input_ids=INPUT_IDS, labels=INPUT_IDS).loss.backward()
    gradients = [parameter.grad for key, parameter in lora_model.named_parameters() if "lora_B" in key]
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients)
    assert gradients[0].any()


def test_torchao_quantized_model_stays_close_to_unquantized_model():
    quantization = pytest.importorskip("torchao.quantization")
    for name in ("llada2", "llama"):
        load = write_source(name)
        model = load(quantization_config=TorchAoConfig(quantization.Int8WeightOnlyConfig()), device_map="cpu")
        assert "torchao" in type(model.trunk.body.layers[0].self_attn.k_proj.weight).__module__
        assert torch.cosine_similarity(model(INPUT_IDS).logits.flatten(), load()(INPUT_IDS).logits.flatten(), 0) > 0.95
        assert model.config.mask_token_id not in model.generate(INPUT_IDS, max_new_tokens=4, seed=0)
