"""Loading LLaDA, Dream, SDAR and the other families whose network is a stock transformers class."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import write_file
from helpers.published_checkpoints import compute_published_logits, write_published_checkpoint
from helpers.published_layouts import (
    END_OF_TURN_TOKEN_ID,
    EOS_TOKEN_ID,
    LAYOUTS,
    MASK_TOKEN_ID,
    compute_reference_logits,
    load_layout,
    run_stock_model,
    update_json,
    write_layout,
)
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel

import hf_diffusion_lm as hd

TOLERANCE = {"rtol": 0, "atol": 1e-4}
INPUT_IDS = torch.randint(MASK_TOKEN_ID + 1, (2, 22), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", LAYOUTS)
@torch.no_grad()
def test_layout_gives_reference_logits_before_and_after_saving_without_remote_code(name):
    model, stock_model = load_layout(name, trust_remote_code=True)
    expected = compute_reference_logits(name, stock_model, INPUT_IDS)
    model.save_pretrained("saved")
    reloaded_model = AutoModel.from_pretrained("saved")
    for loaded_model in (model, reloaded_model):
        assert_close(loaded_model(INPUT_IDS).logits, expected, **TOLERANCE)
        assert loaded_model.config.mask_token_id == loaded_model.tokenizer.mask_token_id == MASK_TOKEN_ID
    assert reloaded_model.generation_config.to_diff_dict() == model.generation_config.to_diff_dict()
    assert not any("remote." in path.read_text() for path in Path("saved").glob("*.json"))

    padded_logits = model(INPUT_IDS, torch.arange(22) >= torch.tensor([[0], [9]])).logits
    assert_close(padded_logits[1, 9:], compute_reference_logits(name, stock_model, INPUT_IDS[1:, 9:])[0], **TOLERANCE)


@pytest.mark.parametrize("name", ["llada", "llada2"])
def test_sharded_bfloat16_layout_loads_in_stored_dtype(name):
    stock_model = write_layout("published", name, dtype=torch.bfloat16, is_sharded=True)
    model = AutoModel.from_pretrained("published", **LAYOUTS[name].loading_options)
    assert model.dtype == torch.bfloat16
    assert model(INPUT_IDS).logits.isfinite().all()
    for key, weight in stock_model.model.state_dict().items():
        assert torch.equal(model.trunk.body.state_dict()[key].bfloat16(), weight.bfloat16())


def test_duo_layout_reads_time_although_config_has_no_time_conditioning():
    weights = write_published_checkpoint("published", "DUO")
    input_ids = torch.randint(23, (3, 16))
    timesteps = torch.rand(3)
    model = AutoModel.from_pretrained("published")
    expected = compute_published_logits(weights, input_ids, timesteps, None, 16)
    assert_close(model(input_ids, timesteps=timesteps).logits, expected, **TOLERANCE)
    assert model.config.process == "uniform"


def test_unknown_mask_id_and_block_size_raise_until_passed():
    write_layout("published", "sdar", has_tokenizer=False)
    with pytest.raises(ValueError, match=r"Pass mask_token_id=.*Pass block_size="):
        AutoModel.from_pretrained("published")
    with pytest.raises(ValueError, match="block_size of this sdar checkpoint is unknown"):
        AutoModel.from_pretrained("published", mask_token_id=7)
    with pytest.raises(ValueError, match="mask_token_id of this sdar checkpoint is unknown"):
        AutoModel.from_config(transformers.AutoConfig.from_pretrained("published", block_size=4))
    config = transformers.AutoConfig.from_pretrained("published")
    model = AutoModel.from_pretrained("published", config=config, mask_token_id=7, block_size=None)
    assert (model.config.mask_token_id, model.config.block_size) == (7, None)
    assert model.config.get_excluded_token_ids() == [7]


def test_mask_id_that_contradicts_tokenizer_raises():
    write_layout("published", "sdar")
    with pytest.raises(ValueError, match=f"tokenizer's mask token has id {MASK_TOKEN_ID}"):
        AutoModel.from_pretrained("published", mask_token_id=7, block_size=4)


@pytest.mark.parametrize("name", ["sdar", "fast-dllm-v2", "nemotron"])
def test_explicit_block_size_none_selects_full_attention(name):
    model, stock_model = load_layout(name, block_size=None)
    expected = run_stock_model(stock_model, INPUT_IDS, torch.zeros(22))
    shift = int(LAYOUTS[name].is_shifted)
    assert_close(model(INPUT_IDS).logits[:, shift:], expected[:, : 22 - shift], **TOLERANCE)


@pytest.mark.parametrize(
    ("name", "repo_id", "block_size"),
    [
        ("sdar", "JetLM/SDAR-4B-Chat", 4),
        ("sdar", "JetLM/SDAR-8B-Chat-b16", 16),
        ("llada2", "inclusionAI/LLaDA2.1-mini", 32),
        ("a2d-mdlm", "dllm-hub/Qwen3-0.6B-diffusion-mdlm-v0.1", None),
        ("a2d-mdlm", "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1", 32),
    ],
)
def test_known_repository_supplies_block_size(hub, name, repo_id, block_size):
    directory = repo_id.partition("/")[2]
    write_layout(directory, name)
    hub.publish(repo_id, Path(directory))
    hub.publish(f"someone/{directory}", Path(directory))
    for name_or_path in (repo_id, directory):
        assert AutoModel.from_pretrained(name_or_path).config.block_size == block_size
    with pytest.raises(ValueError, match="Pass block_size="):
        AutoModel.from_pretrained(f"someone/{directory}")


def test_generation_defaults_take_only_token_ids_from_stored_generation_config():
    write_layout("published", "dream")
    stored_options = {"eos_token_id": [9], "temperature": 0.6, "top_k": 20, "steps": 512, "mask_token_id": None}
    write_file("published/generation_config.json", json.dumps(stored_options))
    generation_config = AutoModel.from_pretrained("published").generation_config
    assert generation_config.eos_token_id == [EOS_TOKEN_ID, 9, END_OF_TURN_TOKEN_ID]
    assert (generation_config.temperature, generation_config.top_k) == (0, None)


@pytest.mark.parametrize(
    ("name", "config_fields", "message"),
    [
        ("llada2", {"expert_capacity": 48}, r"LLaDA2\.2's block routing.*Use inclusionAI/LLaDA2\.1-mini"),
        ("llada", {"alibi": True}, "variant of LLaDA is unsupported.*alibi=True"),
        ("llada-moe", {"moe_layer_freq": [0, 1]}, "variant of LLaDA-MoE is unsupported.*moe_layer_freq"),
        ("llada", {"model_type": "diffusion_gemma"}, "DiffusionGemma.*DiffusionGemmaForBlockDiffusion"),
        ("llada", {"model_type": "mmada"}, "'mmada', which is unsupported.*register_checkpoint_adapter"),
    ],
)
@pytest.mark.parametrize("load", [hd.DiffusionLM.from_pretrained, hd.DiffusionLM.from_backbone])
def test_unsupported_family_or_variant_is_refused_by_name(name, config_fields, message, load):
    write_file("published/config.json", json.dumps(LAYOUTS[name].published_fields | config_fields))
    with pytest.raises(ValueError, match=message) as error:
        load("published")
    assert "trust_remote_code" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "key", "is_added", "message"),
    [
        ("llada", "model.transformer.ln_f.weight", False, r"Missing weights: trunk\.body\.norm\.weight"),
        ("llada", "model.transformer.blocks.0.q_proj.bias", True, r"Unexpected weights: .*q_proj\.bias"),
        ("llada2", "model.layers.1.mlp.gate.expert_bias", False, "Missing weights: .*e_score_correction_bias"),
        ("llada-moe", "model.layers.0.mlp.experts.3.down_proj.weight", False, "Misshapen weights: .*down_proj"),
    ],
)
def test_missing_or_unexpected_weight_raises(name, key, is_added, message):
    write_layout("published", name)
    weights = {name: weight.clone() for name, weight in load_file("published/model.safetensors").items() if name != key}
    save_file(weights | ({key: torch.zeros(32)} if is_added else {}), "published/model.safetensors")
    with pytest.raises(ValueError, match=message):
        AutoModel.from_pretrained("published", **LAYOUTS[name].loading_options)


def test_registered_adapter_loads_custom_layout():
    stock_model = write_layout("published", "dream")
    update_json("published/config.json", model_type="my_dream")
    adapter = hd.CheckpointAdapter(
        translate_config=lambda config: {"backbone": config | {"model_type": "qwen2"}, "shift_logits": True},
        generation_defaults={"sampler": "threshold"},
        tokenizer_class="Qwen2Tokenizer",
    )
    hd.register_checkpoint_adapter("my_dream", adapter)
    model = AutoModel.from_pretrained("published")
    assert_close(model(INPUT_IDS).logits, compute_reference_logits("dream", stock_model, INPUT_IDS), **TOLERANCE)
    assert model.generation_config.sampler == "threshold"
    for model_type in ("llama", "llada"):
        with pytest.raises(ValueError, match=f"{model_type}.*cannot"):
            hd.register_checkpoint_adapter(model_type, adapter)


def test_causal_context_loss_reads_same_logits_as_forward():
    model, _ = load_layout("nemotron")
    batch = model.corrupt(INPUT_IDS[:, :20] % MASK_TOKEN_ID, generator=torch.Generator().manual_seed(0))
    block_losses = model.compute_block_losses(batch)
    for index, start in enumerate(range(0, 20, 4)):
        noisy_ids = batch.noisy_ids[:, start : start + 4]
        logits = model(torch.cat([batch.clean_ids[:, :start], noisy_ids], 1)).logits[:, start:]
        log_probs = logits.index_fill(-1, torch.tensor(MASK_TOKEN_ID), -torch.inf).log_softmax(-1)
        token_losses = -log_probs.gather(-1, batch.clean_ids[:, start : start + 4, None])[..., 0]
        expected = (token_losses * (noisy_ids == MASK_TOKEN_ID)).sum(1) * (batch.nelbo_weights / batch.noise_levels)[
            :, index
        ]
        assert_close(block_losses[:, index], expected, rtol=1e-4, atol=1e-4, check_dtype=False)
    with pytest.raises(ValueError, match="past_key_values is unsupported with causal_context"):
        model(INPUT_IDS[:, :4], use_cache=True)


@pytest.mark.parametrize("name", ["llada-moe", "llada2"])
def test_router_loss_is_added_in_training_only_and_ignores_padding(name):
    model, stock_model = load_layout(name, block_size=None)
    assert model.config.router_aux_loss_coef == LAYOUTS[name].published_fields.get("router_aux_loss_coef", 0)
    lengths = [22, 10]
    batch = model.corrupt(INPUT_IDS % MASK_TOKEN_ID, torch.arange(22) < torch.tensor(lengths)[:, None])

    def compute_added_loss(**options):
        model.config.router_aux_loss_coef = 0.0
        plain_loss = model(noised_batch=batch, **options).loss
        model.config.router_aux_loss_coef = 0.5
        return model(noised_batch=batch, **options).loss - plain_loss

    stock_model.config.is_causal = False
    outputs = [
        stock_model.model(batch.noisy_ids[index, None, :length], output_router_logits=True)
        for index, length in enumerate(lengths)
    ]
    if "router_logits" not in outputs[0]:  # LLaDA2's stock class, in transformers 5.17
        model.train()
        with pytest.raises(ValueError, match="returns no router logits"):
            compute_added_loss()
        return
    probs = torch.cat([logits for output in outputs for logits in output.router_logits]).softmax(-1)
    selection_rates = torch.zeros_like(probs).scatter_(1, probs.topk(2).indices, 1).mean(0)
    expected = 0.5 * probs.shape[1] * selection_rates @ probs.mean(0)
    assert compute_added_loss() == 0
    model.train().gradient_checkpointing_enable()
    assert_close(compute_added_loss(), expected, **TOLERANCE)
    assert_close(compute_added_loss(num_items_in_batch=2 * sum(lengths)), expected / 2, **TOLERANCE)
    (gradient,) = torch.autograd.grad(compute_added_loss(), model.trunk.body.layers[1].mlp.gate.weight)
    assert gradient.abs().max() > 1e-3
