"""`diffusion-lm train` starting from backbones, published checkpoints and our own models."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers.factories import (
    build_backbone,
    build_bpe_tokenizer,
    build_pipeline,
    make_sentences,
    read_results,
    write_text_file,
)
from helpers.published_checkpoints import write_published_checkpoint
from torch.testing import assert_close

import hf_diffusion_lm as hd


@pytest.mark.parametrize(
    ("model_type", "process"), [("distilbert", "absorbing"), ("llama", "absorbing"), ("gpt2", "uniform")]
)
def test_fine_tuning_backbone_lowers_nelbo(train, model_type, process):
    build_backbone(model_type, "source")
    initial_model = hd.DiffusionLM.from_backbone("source", process=process)
    initial_nelbo = hd.evaluate_nelbo(initial_model, "\n".join(make_sentences(10))).nelbo
    flags = ("--process", process, "--max_steps", 20, "--learning_rate", 0.01, "--per_device_train_batch_size", 8)
    train("--model_name_or_path", "source", "--train_file", write_text_file(), *flags)
    assert read_results()["eval_nelbo"] < 0.9 * initial_nelbo
    assert build_pipeline("run")("the cat", seed=0)[0]["generated_text"].startswith("the cat")


@pytest.mark.parametrize("model_type", ["bert", "gpt2", "llama"])
def test_lora_trains_only_mask_embedding_and_adapter_matches_merged_model(train, model_type):
    build_backbone(model_type, "source")
    flags = ("--use_peft", "--lora_r", 2, "--learning_rate", 0.02, "--save_strategy", "steps", "--sample_steps", 2)
    train("--model_name_or_path", "source", "--train_file", write_text_file(), *flags)
    base_model = hd.DiffusionLM.from_backbone("source")
    merged_model = transformers.AutoModel.from_pretrained("run")
    mask_token_id = base_model.config.mask_token_id
    is_updated = (merged_model.get_input_embeddings().weight != base_model.get_input_embeddings().weight).any(1)
    assert is_updated.nonzero().tolist() == [[mask_token_id]]

    input_ids = torch.tensor([[7, mask_token_id, 9, mask_token_id]])
    expected = merged_model(input_ids).logits
    assert not torch.allclose(base_model(input_ids).logits, expected, atol=1e-2)
    peft_model = peft.PeftModel.from_pretrained(base_model, "run/adapter")
    is_predicted = torch.arange(base_model.config.vocab_size) != mask_token_id
    assert_close(peft_model(input_ids).logits[..., is_predicted], expected[..., is_predicted], rtol=1e-4, atol=1e-4)
    assert_close(peft_model.merge_and_unload()(input_ids).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("initial_model", ["none", "native", "gpt2", "gpt2_lora"])
def test_train_with_block_size_produces_block_model(initial_model, train):
    flags = ["--train_file", write_text_file(), "--max_seq_length", "22"]
    if initial_model == "native":
        train(*flags, "--output_dir", "source")
    if initial_model.startswith("gpt2"):
        build_backbone("gpt2", "source")
    if initial_model != "none":
        flags += ["--model_name_or_path", "source"]
    if initial_model == "gpt2_lora":
        flags.append("--use_peft")
    train(*flags, "--block_size", "4")
    model = hd.DiffusionLM.from_pretrained("run")
    assert model.config.block_size == 4
    assert read_results()["eval_nelbo"] > 0
    if initial_model.startswith("gpt2"):
        assert model.trunk.block_start.weight.any()
    assert model.generate(max_new_tokens=50, eos_token_id=[]).shape[1] >= 50


def test_mdlm_owt_loads_gpt2_tokenizer_then_generates_evaluates_and_fine_tunes(hub, train, command):
    repo_id = "kuleshov-group/mdlm-owt"
    write_published_checkpoint("published", "mdlm", 50_258)
    tokenizer = build_bpe_tokenizer()
    tokenizer.add_tokens([f"<{token_id}>" for token_id in range(len(tokenizer), 300)])
    tokenizer.save_pretrained("gpt2")
    hub.publish(repo_id, Path("published"))
    hub.publish("openai-community/gpt2", Path("gpt2"))
    assert build_pipeline(repo_id)("the [MASK*2] sat", seed=0)[0]["generated_text"].endswith(" sat")

    initial_results = json.loads(command("evaluate", repo_id, "--data", write_text_file(count=20), "--json"))
    flags = ("--per_device_train_batch_size", 8, "--max_steps", 10, "--learning_rate", 0.05)
    train("--model_name_or_path", repo_id, "--train_file", write_text_file(), *flags)
    assert read_results()["eval_nelbo"] < initial_results["nelbo"] - 1
    assert build_pipeline("run").tokenizer.get_vocab() == tokenizer.get_vocab()
