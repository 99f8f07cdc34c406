"""Saving, resuming and best-model selection in `DiffusionTrainer`."""

import json
from pathlib import Path

import pytest
import torch
from helpers.factories import build_model, build_text_model, write_file
from helpers.training import ROWS, build_trainer, call_before_step, read_weight_bytes, snapshot_directory, train_weights
from torch.testing import assert_close

import hf_diffusion_lm as hd

SAVING_OPTIONS = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
CHECKPOINT_FILES = (
    *("model.safetensors", "training_state.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"),
    *("trainer_state.json", "config.json", "checkpoint.json"),
)


def resume_training(model=None, **options):
    build_trainer(model or build_model(), output_dir="resumed", **SAVING_OPTIONS | options).train("run/checkpoint-2")


@pytest.mark.parametrize("optim", ["muon", "adamw_torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_resumed_run_matches_uninterrupted_run(optim, dtype):
    options = {"max_steps": 12, "optim": optim, "save_strategy": "steps", "save_steps": 7, "upcast_weights": False}
    expected = train_weights(build_model("uniform").to(dtype), **options)
    trainer = build_trainer(build_model("uniform").to(dtype), output_dir="resumed", **options)
    trainer.train("run/checkpoint-7")
    assert_close(trainer.model.state_dict(), expected, rtol=0, atol=0)


def test_missing_or_truncated_checkpoint_file_is_named():
    train_weights(build_model(), **SAVING_OPTIONS)
    for name in CHECKPOINT_FILES:
        path = Path("run/checkpoint-2", name)
        contents = path.read_bytes()
        path.unlink()
        with pytest.raises(ValueError, match=f"lacks {name}"):
            resume_training()
        path.write_bytes(contents[: len(contents) // 2])
        with pytest.raises(ValueError, match=f"{name} is truncated"):
            resume_training()
        path.write_bytes(contents)


def test_flipped_bit_in_checkpoint_weights_raises():
    train_weights(build_model(), **SAVING_OPTIONS)
    contents = bytearray(read_weight_bytes("run/checkpoint-2"))
    contents[-1] ^= 1
    write_file("run/checkpoint-2/model.safetensors", bytes(contents))
    with pytest.raises(ValueError, match="does not match its checksum"):
        resume_training()


def test_resuming_from_save_only_model_checkpoint_raises():
    train_weights(build_model(), save_only_model=True, **SAVING_OPTIONS)
    with pytest.raises(ValueError, match="save_only_model"):
        resume_training()


def test_resuming_with_changed_data_or_architecture_raises():
    train_weights(build_model(), **SAVING_OPTIONS)
    with pytest.raises(ValueError, match="the data is not the same"):
        resume_training(rows=[*ROWS[:-1], ROWS[0]])
    with pytest.raises(ValueError, match="block_size=None"):
        resume_training(build_model(block_size=4))


@pytest.mark.parametrize(
    ("options", "best_step"),
    [
        ({"eval_strategy": "steps", "eval_steps": 2, "save_steps": 100}, 4),
        ({"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "best"}, 4),
        ({"eval_strategy": "epoch", "save_steps": 5}, 5),  # step 5 is saved before it is evaluated
    ],
    ids=["steps", "best", "epoch"],
)
def test_load_best_model_at_end_loads_best_evaluated_step(monkeypatch, options, best_step):
    call_before_step(monkeypatch, 5, lambda model: model.lm_head.bias.data.normal_(std=30))
    options = {"max_steps": 10, "save_strategy": "steps", "load_best_model_at_end": True} | options
    trainer = build_trainer(build_model(), **options)
    trainer.train()
    assert trainer.state.best_model_checkpoint == f"run/checkpoint-{best_step}"
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_training_into_directory_of_saved_model_raises():
    build_model().save_pretrained("run")
    snapshot = snapshot_directory("run")
    with pytest.raises(ValueError, match="already holds a run"):
        train_weights(build_model(), max_steps=1)
    assert snapshot_directory("run") == snapshot


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json", "all_results.json", ".lock"])
def test_training_into_directory_with_users_file_raises(name):
    write_file(f"run/{name}", '{"mine": 1}')
    with pytest.raises(FileExistsError, match=name):
        train_weights(build_text_model(), max_steps=1)
    assert Path("run", name).read_text() == '{"mine": 1}'


def test_save_model_keeps_unrelated_files_and_accepts_identical_tokenizer():
    model = build_text_model()
    model.tokenizer.save_pretrained("run")
    write_file("run/.unfinished/draft.txt", "mine")
    trainer = build_trainer(model, [{"input_ids": [5, 6, 7]}], **SAVING_OPTIONS)
    trainer.train()
    trainer.save_model()
    trainer.save_model()
    assert Path("run/.unfinished/draft.txt").read_text() == "mine"
    assert_close(hd.DiffusionLM.from_pretrained("run").state_dict(), model.state_dict())


def test_saving_refuses_file_that_appeared_during_training():
    trainer = build_trainer(build_model(), max_steps=1)
    trainer.train()
    write_file("run/generation_config.json", "{}")
    write_file("run/eval_results.json", "{}")
    snapshot = snapshot_directory("run")
    with pytest.raises(FileExistsError, match=r"generation_config\.json"):
        trainer.save_model()
    with pytest.raises(FileExistsError, match=r"eval_results\.json"):
        trainer.save_metrics("eval", {"eval_loss": 1.0})
    assert snapshot_directory("run") == snapshot


def test_save_metrics_merges_splits():
    trainer = build_trainer(build_model())
    trainer.save_metrics("train", {"train_loss": 2.0})
    trainer.save_metrics("eval", {"eval_loss": 1.0})
    assert json.loads(Path("run/all_results.json").read_text()) == {"train_loss": 2.0, "eval_loss": 1.0}
