"""The defaults that follow from the data, the budget and the device."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import QUICK_RUN_FLAGS, build_model, write_file, write_text_file
from helpers.training import QUIET_OPTIONS, ROWS, build_trainer, call_before_step, send_sigint
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.training.plan import NETWORK_SIZES, TrainingPlan


def build_plan(sequence_count=10**6, **options):
    return TrainingPlan(hd.DiffusionTrainingArguments("run", **QUIET_OPTIONS | options), sequence_count, 128, 100)


def choose_regularization(plan):
    size = plan.choose_size()
    inputs = (size.parameter_count, size.hidden_size)
    return plan.choose_dropout(*inputs), plan.choose_weight_decay(*inputs, 0.01)


def test_size_and_batch_grow_with_the_time():
    plans = [build_plan(max_minutes=minutes) for minutes in (0.1, 1, 10, 100, 10_000)]
    for shorter, longer in pairwise(plans):
        assert shorter.choose_size() <= longer.choose_size()
        assert shorter.batch_size <= longer.batch_size
    assert plans[0].choose_size() == NETWORK_SIZES[0]
    assert plans[-1].choose_size().hidden_size >= 256
    assert plans[0].batch_size < plans[-1].batch_size


def test_learning_rate_has_no_jump_at_one_minute():
    rates = [build_plan(max_minutes=minutes).choose_learning_rate(10**5, 64) for minutes in (0.99, 1.01, 100)]
    assert rates[0] == pytest.approx(rates[1], rel=0.1)
    assert rates[2] < 0.7 * rates[0]


def test_small_data_gets_a_small_regularized_network():
    small_plan = build_plan(100, max_minutes=100)
    large_plan = build_plan(10**7, max_minutes=100)
    assert small_plan.choose_size() == NETWORK_SIZES[0] < large_plan.choose_size()
    assert min(choose_regularization(small_plan)) > 0
    assert choose_regularization(large_plan) == (0, 0)


def test_steps_alone_select_no_large_network_on_a_cpu():
    assert build_plan(max_steps=10**8).choose_size().hidden_size == 128


@pytest.mark.parametrize("size", NETWORK_SIZES[:3])
def test_planned_parameter_count_equals_that_of_the_created_model(size):
    data = hd.prepare_data(hd.DataArguments(train_file=write_text_file()))
    model = hd.create_model(data, hd.DiffusionTrainingArguments("run", **QUIET_OPTIONS), **size._asdict())
    linear_layers = [module for module in model.trunk.modules() if isinstance(module, torch.nn.Linear)]
    assert sum(layer.weight.numel() for layer in linear_layers) == size.parameter_count


@pytest.mark.parametrize(
    ("alphabet", "separator", "count", "is_bpe"),
    [("abcdef", " ", 9000, True), ("abcdef", " ", 900, False), ("ACGT", "\n", 9000, False), ("0123", " ", 9000, False)],
)
def test_default_tokenizer_is_bpe_for_enough_prose_only(alphabet, separator, count, is_bpe):
    rng = random.Random(0)
    text = separator.join("".join(rng.choices(alphabet, k=5)) for _ in range(count))
    data = hd.prepare_data(hd.DataArguments(train_file=write_file("data.txt", text)))
    assert (len(data.tokenizer) > 256) == is_bpe
    assert any(line.startswith("Tokenizer: bpe" if is_bpe else "Tokenizer: char") for line in data.summary)
    legacy_data = hd.prepare_data(hd.DataArguments(train_file="data.txt"), legacy_seed=42)
    assert len(legacy_data.tokenizer) < 20


def test_matrix_noise_keeps_characters_for_prose(train):
    train("--train_file", write_text_file(count=2500), "--matrix", "gaussian", "--validation_fraction", 0.002)
    assert hd.DiffusionLM.from_pretrained("run").config.vocab_size < 40


@pytest.mark.parametrize("packing", [True, False])
def test_command_and_python_api_train_the_same_model(command, packing):
    output = command("train", "--train_file", write_text_file(count=200), "--packing", packing, *QUICK_RUN_FLAGS)
    assert all(label in output for label in ("Tokenizer:", "Width 64", "Batch size", "Learning rate", "Dropout"))
    args = hd.DiffusionTrainingArguments("python", max_steps=3, disable_tqdm=True, sample_steps=0, save_strategy="no")
    data = hd.prepare_data(hd.DataArguments(train_file="text.txt", packing=packing))
    transformers.set_seed(args.seed)
    model = hd.create_model(data, args)
    hd.DiffusionTrainer(model, args, train_dataset=data.train, processing_class=data.tokenizer).train()
    saved_model = hd.DiffusionLM.from_pretrained("run")
    assert saved_model.lm_head.weight is saved_model.get_input_embeddings().weight
    assert_close(saved_model.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)
    assert saved_model.generation_config.to_diff_dict() == model.generation_config.to_diff_dict()


def test_paper_network_gets_none_of_the_small_network_defaults():
    data = hd.prepare_data(hd.DataArguments(train_file=write_text_file()))
    args = hd.DiffusionTrainingArguments("run", **QUIET_OPTIONS)
    config = hd.create_model(data, args, "tiny", local_mixing=0, training_loss="nelbo").config
    assert (config.attention_interval, config.embedding_scale, config.tie_word_embeddings) == (1, 1, False)
    assert config.training_noise_range is None


def test_resumed_run_keeps_its_batch_size_where_another_would_be_planned(train, monkeypatch):
    flags = ("--train_file", write_text_file(), "--max_seq_length", 16, "--max_steps", 6, "--save_strategy", "steps")
    train(*flags, "--output_dir", "expected")
    call_before_step(monkeypatch, 2, send_sigint)
    with pytest.raises(AssertionError, match="resume"):
        train(*flags)
    call_before_step(monkeypatch, None, None)
    monkeypatch.setattr("hf_diffusion_lm.training.plan._CPU_BATCH_TOKENS", 4096)
    train(*flags)
    assert json.loads(Path("run/run.json").read_text())["settings"]["per_device_train_batch_size"] == 128
    assert Path("run/model.safetensors").read_bytes() == Path("expected/model.safetensors").read_bytes()


def build_overfitting_trainer(**options):
    """The validation rows have the training rows' tokens in another order, so their loss rises as training goes on."""
    defaults = {"max_steps": 160, "learning_rate": 0.003, "weight_decay": 0.0}
    trainer = build_trainer(build_model(num_hidden_layers=1), ROWS[:8], **defaults | options)
    trainer.eval_dataset = [{"input_ids": row["input_ids"][::-1]} for row in ROWS[:8]]
    return trainer


def test_overfitting_run_ends_on_its_best_weights_also_when_resumed():
    trainer = build_overfitting_trainer(save_strategy="steps", save_steps=130)
    trainer.train()
    losses = {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry}
    assert list(losses) == [100, 125, 157, 160]
    assert trainer.evaluate()["eval_loss"] == min(losses.values()) < losses[160]

    resumed = build_overfitting_trainer(output_dir="resumed")
    resumed.train("run/checkpoint-130")
    assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)

    unprotected = build_overfitting_trainer(output_dir="unprotected", keep_best_weights=False)
    unprotected.train()
    assert unprotected.evaluate()["eval_loss"] == losses[160]
