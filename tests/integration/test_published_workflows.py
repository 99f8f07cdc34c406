"""Published checkpoints through the pipeline and the commands: chat, check, fine-tune, reload and push."""

import json
import math

import pytest
import torch
from helpers.factories import build_pipeline, make_sentences, write_jsonl_file, write_text_file
from helpers.published_layouts import LAYOUTS, load_layout, write_layout
from helpers.training import build_trainer
from transformers import AutoModel

import hf_diffusion_lm as hd
from hf_diffusion_lm.training.lora import load_lora

CHAT = [{"role": "user", "content": "the cat"}]
INPUT_IDS = torch.arange(5, 21).view(2, 8)


def get_loading_flags(name):
    return ("--block_size", 4) if LAYOUTS[name].loading_options else ()


@pytest.mark.parametrize("name", LAYOUTS)
def test_pipeline_chats_and_bound_is_finite(name):
    write_layout("published", name)
    pipe = build_pipeline("published", model_kwargs=dict(LAYOUTS[name].loading_options), trust_remote_code=True)
    prompt_ids = pipe.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    options = {"max_new_tokens": 6, "temperature": 0}
    expected_ids = pipe.model.generate(prompt_ids, **options)[0, prompt_ids.shape[1] :]
    reply = pipe(CHAT, **options)[0]["generated_text"][-1]
    assert reply["content"].strip() == pipe.tokenizer.decode(expected_ids).strip()
    assert math.isfinite(hd.evaluate_nelbo(pipe.model, make_sentences(2), 2).nelbo)


@pytest.mark.parametrize("name", ["llada", "dream", "llada2", "fast-dllm-v2", "nemotron"])
@pytest.mark.parametrize("flags", [(), ("--use_peft",)], ids=["full", "lora"])
def test_fine_tuning_keeps_layout_context_and_sampling_defaults(train, name, flags):
    model, _ = load_layout(name)
    chats = [{"messages": [*CHAT, {"role": "assistant", "content": text}]} for text in make_sentences(40)]
    train_file = write_jsonl_file(chats) if flags else write_text_file()
    train("--model_name_or_path", "published", "--train_file", train_file, *get_loading_flags(name), *flags)
    tuned_model = AutoModel.from_pretrained("run")
    for field in ("max_position_embeddings", "vocab_size", "mask_token_id", "block_size", "shift_logits"):
        assert getattr(tuned_model.config, field) == getattr(model.config, field)
    assert tuned_model.generation_config.sampler == model.generation_config.sampler
    assert set(model.generation_config.end_markers) <= set(tuned_model.generation_config.end_markers)
    logits = tuned_model(INPUT_IDS).logits
    assert not torch.equal(logits, model(INPUT_IDS).logits)
    if flags:
        torch.testing.assert_close(load_lora("run/adapter")(input_ids=INPUT_IDS).logits, logits, rtol=0, atol=1e-3)


def test_pushed_checkpoint_loads_without_options(hub):
    model, _ = load_layout("llada2")
    model.push_to_hub("someone/tuned")
    pipe = build_pipeline("someone/tuned")
    assert pipe(CHAT, max_new_tokens=6) == build_pipeline(model)(CHAT, max_new_tokens=6)


def test_check_reports_random_weights_as_implausible(command):
    model, _ = load_layout("sdar")
    output = command("check", "published", "--block_size", 4, "--num_samples", 2, "--max_new_tokens", 4)
    assert "nats per token" in output and "are wrong" in output and "Sample: What is the capital" in output
    arguments = ("check", "published", "--block_size", 4, "--json", "--text", "the cat sat", "--num_samples", 2)
    result = json.loads(command(*arguments))
    assert result["nelbo"] == pytest.approx(hd.evaluate_nelbo(model, ["the cat sat"], 2).nelbo)
    assert result["sample"].startswith("the cat sat") and not result["is_plausible"]


def test_check_without_block_size_or_tokenizer_names_the_cause(command):
    write_layout("published", "sdar", has_tokenizer=False)
    assert "block_size of this sdar checkpoint is unknown" in command("check", "published", fails=True)
    assert "no tokenizer" in command("check", "published", "--block_size", 4, "--mask_token_id", 7, fails=True)


@pytest.mark.parametrize("name", ["llada-moe", "a2d-mdlm", "sdar"])
def test_qlora_command_saves_adapter_and_merged_model(train, name):
    pytest.importorskip("bitsandbytes")
    write_layout("published", name, dtype=torch.bfloat16)
    flags = ("--use_peft", "--load_in_4bit", *get_loading_flags(name))
    train("--model_name_or_path", "published", "--train_file", write_text_file(), *flags)
    adapter_logits = load_lora("run/adapter")(input_ids=INPUT_IDS).logits.float()
    merged_logits = AutoModel.from_pretrained("run")(INPUT_IDS).logits.float()
    assert torch.cosine_similarity(adapter_logits.flatten(), merged_logits.flatten(), 0) > 0.95


def test_adapter_trained_in_python_reloads_with_the_passed_mask_id_and_block_size():
    write_layout("published", "sdar", has_tokenizer=False)
    model = hd.add_lora(AutoModel.from_pretrained("published", mask_token_id=30, block_size=4), r=2)
    trainer = build_trainer(model, max_steps=2, save_strategy="steps", save_steps=2)
    trainer.train()
    config = load_lora("run/checkpoint-2").config
    assert (config.mask_token_id, config.block_size) == (30, 4)


@pytest.mark.parametrize("name", ["llada", "dream"])
@pytest.mark.parametrize("cache_policy", ["prefix", "dual"])
def test_approximate_cache_is_exact_at_one_step_per_block(name, cache_policy):
    model, _ = load_layout(name)
    options = {"max_new_tokens": 8, "block_length": 4, "num_inference_steps": 2}
    expected = model.generate(INPUT_IDS, **options)
    assert torch.equal(model.generate(INPUT_IDS, cache_policy=cache_policy, **options), expected)
