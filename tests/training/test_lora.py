"""LoRA and QLoRA runs."""

from pathlib import Path

import pytest
import torch
from helpers.factories import (
    build_backbone,
    build_pipeline,
    make_sentences,
    read_results,
    write_file,
    write_jsonl_file,
    write_text_file,
)
from helpers.training import build_trainer
from safetensors.torch import load_file
from torch.testing import assert_close

import hf_diffusion_lm as hd

LORA_FLAGS = ("--model_name_or_path", "base", "--use_peft", "--lora_r", 2, "--learning_rate", 0.02, "--bf16", "false")


@pytest.mark.parametrize("flags", [("--process", "uniform"), ("--block_size", 4)], ids=str)
def test_load_lora_restores_settings_of_run(train, flags):
    build_backbone("llama", "base")
    rows = [{"text": text, "label": "ab"[index % 2]} for index, text in enumerate(make_sentences(30))]
    output = train(*LORA_FLAGS, "--train_file", write_jsonl_file(rows), "--label_column", "label", *flags)
    trainable_count = sum(value.numel() for value in load_file("run/adapter/adapter_model.safetensors").values())
    assert f"{trainable_count:,} trainable parameters" in output

    expected = hd.DiffusionLM.from_pretrained("run")
    actual = hd.load_lora("run/adapter").merge_and_unload()
    assert_close(actual.state_dict(), expected.state_dict())
    assert build_pipeline(actual)(label="b", seed=0) == build_pipeline(expected)(label="b", seed=0)


def test_resumed_lora_run_matches_uninterrupted_run(train):
    build_backbone("gpt2", "base")
    flags = (*LORA_FLAGS, "--train_file", write_text_file(), "--save_strategy", "steps", "--save_steps", 2)
    train(*flags, "--process", "uniform")
    train(*flags, "--process", "uniform", "--output_dir", "resumed", "--resume_from_checkpoint", "run/checkpoint-2")
    assert_close(load_file("resumed/model.safetensors"), load_file("run/model.safetensors"), rtol=0, atol=0)


def test_saving_adapter_keeps_readme():
    model = hd.add_lora(hd.DiffusionLM.from_backbone(*build_backbone("gpt2")), 2)
    write_file("run/README.md", "My notes")
    build_trainer(model).save_model()
    assert Path("run/README.md").read_text() == "My notes"
    assert Path("run/adapter_model.safetensors").exists()


@pytest.mark.parametrize("flag", ["--load_in_4bit", "--load_in_8bit"])
def test_qlora_lowers_nelbo_and_saves_equivalent_merged_model(train, flag):
    pytest.importorskip("bitsandbytes")
    build_backbone("llama", "base")
    held_out_text = "\n".join(make_sentences(20, seed=1))
    flags = (*LORA_FLAGS, flag, "--train_file", write_text_file(), "--max_seq_length", 16)
    flags += ("--validation_file", write_file("held_out.txt", held_out_text), "--per_device_train_batch_size", 8)
    train(*flags, "--max_steps", 20)
    assert hd.load_lora("run/adapter").is_quantized
    merged_model = hd.DiffusionLM.from_pretrained("run")
    assert all(value.dtype == torch.float32 for value in merged_model.parameters())
    nelbo = hd.evaluate_nelbo(merged_model, held_out_text, 4, seed=42).nelbo
    assert nelbo == pytest.approx(read_results()["eval_nelbo"], rel=0.01)
    assert nelbo < hd.evaluate_nelbo(hd.DiffusionLM.from_backbone("base"), held_out_text).nelbo - 0.2
