"""`DiffusionTrainer`: the objective, the logs, evaluation and the EMA."""

import copy
import inspect
import math
import time

import pytest
import torch
import transformers
from helpers.factories import build_backbone, build_model, build_text_model, make_sentences
from helpers.training import (
    GRADIENT_STEP_OPTIONS,
    QUIET_OPTIONS,
    ROWS,
    build_trainer,
    seed_noise_by_length,
    train_weights,
)
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.training.arguments import ACTIVATION_CHECKPOINTING_FIELD

PROCESSES = ["absorbing", "uniform"]


@pytest.mark.parametrize("process", PROCESSES)
@pytest.mark.parametrize("bf16", [False, True])
def test_training_lowers_nelbo(process, bf16):
    trainer = build_trainer(build_model(process, training_loss="cross_entropy"), max_steps=100, bf16=bf16)
    initial_nelbo = trainer.evaluate()["eval_nelbo"]
    trainer.train()
    assert trainer.evaluate()["eval_nelbo"] < min(1.5, initial_nelbo / 2)


@pytest.mark.parametrize("process", PROCESSES)
def test_gradient_accumulation_matches_one_large_batch(process):
    results = []
    for batch_size in (8, 2, 1):
        model = build_model(process).double()
        model.register_forward_pre_hook(seed_noise_by_length, with_kwargs=True)
        options = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
        results.append(train_weights(model, rows=ROWS[:8], **options, **GRADIENT_STEP_OPTIONS))
    assert_close(results[1:], results[:1] * 2)
    assert results[0]["lm_head.bias"].abs().max() > 1e-3


def test_passing_noised_batch_trains_like_passing_labels(monkeypatch):
    rows = [row | {"class_labels": index % 2} for index, row in enumerate(ROWS)]
    expected = train_weights(build_model("uniform", num_classes=2), rows=rows, max_steps=3)
    monkeypatch.setattr(hd.DiffusionTrainer, "_wrapper_moves_inputs", lambda trainer: True)
    assert_close(train_weights(build_model("uniform", num_classes=2), rows=rows, max_steps=3), expected, rtol=0, atol=0)


def test_transformers_trainer_trains_model():
    model = build_model()
    rows = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 8
    args = transformers.TrainingArguments("run", max_steps=30, learning_rate=0.02, use_cpu=True, save_strategy="no")
    transformers.Trainer(model, args, train_dataset=rows).train()
    assert hd.evaluate_nelbo(model, rows).nelbo < 1


@pytest.mark.parametrize("training_loss", ["cross_entropy", "nelbo"])
def test_logged_loss_of_uniform_predictions_is_log_of_token_count(training_loss):
    model = build_model(training_loss=training_loss)
    model.lm_head.weight.data.zero_()
    trainer = build_trainer(model, max_steps=4, logging_steps=2, learning_rate=0.0, gradient_accumulation_steps=2)
    output = trainer.train()
    logged_losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert [*logged_losses, output.training_loss, output.metrics["train_loss"]] == pytest.approx([math.log(11)] * 4)


@pytest.mark.parametrize("block_size", [None, 4])
def test_total_flos_counts_tokens_that_network_reads(block_size):
    model = build_model(block_size=block_size)
    token_counts = []
    model.trunk.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[:2].numel()))
    trainer = build_trainer(model, [{"input_ids": [1, 2, 3, 4] * 4}] * 8, max_steps=2)
    total_flos = trainer.train().metrics["total_flos"]
    assert total_flos == 6 * model.num_parameters(exclude_embeddings=True) * sum(token_counts)


def test_evaluation_and_sampling_do_not_change_training():
    model = build_text_model()
    rows = [{"input_ids": ids} for ids in model.tokenizer(make_sentences(30))["input_ids"]]
    expected = train_weights(copy.deepcopy(model), rows=rows, max_steps=6)
    actual = train_weights(model, rows=rows, max_steps=6, eval_strategy="steps", eval_steps=2, sample_steps=3)
    assert_close(actual, expected, rtol=0, atol=0)


def test_evaluate_returns_nelbo_regardless_of_training_loss_and_autocast():
    model = build_model("uniform", training_loss="cross_entropy")
    trainer = build_trainer(model, max_steps=3, bf16=True, eval_strategy="steps", eval_steps=3, seed=5)
    trainer.train()
    bound = hd.evaluate_nelbo(model, ROWS[:8], 4, batch_size=3, seed=5)
    logged_metrics = next(entry for entry in trainer.state.log_history if "eval_nelbo" in entry)
    for metrics in (logged_metrics, trainer.evaluate()):
        actual = [metrics["eval_nelbo"], metrics["eval_nelbo_stderr"]]
        assert actual == pytest.approx([bound.nelbo, bound.stderr], rel=1e-5)


def test_evaluate_applies_data_collator():
    def collate_with_prompt(rows):
        batch = hd.DiffusionCollator()([{"input_ids": row["tokens"]} for row in rows])
        batch["labels"][:, :3] = -100
        return batch

    model = build_model()
    rows = [{"tokens": row["input_ids"]} for row in ROWS[:8]]
    metrics = build_trainer(model, rows, data_collator=collate_with_prompt, remove_unused_columns=False).evaluate()
    labelled_rows = [row | {"labels": [-100] * 3 + row["input_ids"][3:]} for row in ROWS[:8]]
    expected = hd.evaluate_nelbo(model, labelled_rows, 4, seed=42)
    assert metrics["eval_num_tokens"] == expected.num_tokens
    assert metrics["eval_nelbo"] == pytest.approx(expected.nelbo, rel=1e-5)


def test_ema_weights_steps_by_power_of_step_index():
    history = []

    class RecordingCallback(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            history.append(model.lm_head.bias.detach().clone())

    weights = train_weights(build_model(), max_steps=10, ema_power=2, callbacks=[RecordingCallback()])
    assert_close(weights["lm_head.bias"], torch.linspace(0, 1, 11).pow(3).diff() @ torch.stack(history))


def test_max_minutes_excludes_evaluation_and_scales_schedule(monkeypatch):
    clock = [1.0]
    learning_rates = []

    class ClockCallback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, optimizer, **__):
            clock[0] += 1.5
            learning_rates.append(optimizer.param_groups[0]["lr"])

    def delay_evaluation(head, *_):
        clock[0] += 0 if head.training else 100

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    model = build_model()
    model.lm_head.register_forward_hook(delay_evaluation)
    options = {"learning_rate": 0.01, "warmup_steps": 0, "eval_strategy": "steps", "eval_steps": 0.25}
    trainer = build_trainer(model, max_minutes=0.5, callbacks=[ClockCallback()], **options)
    trainer.train()
    assert learning_rates == pytest.approx([0.01 * (1 - step / 20) for step in range(20)])
    assert [entry["step"] for entry in trainer.state.log_history if "eval_nelbo" in entry] == [5, 10, 15, 20]


@pytest.mark.parametrize("block_size", [None, 4])
@pytest.mark.parametrize(
    "options", [{ACTIVATION_CHECKPOINTING_FIELD: True}, {"torch_compile_backend": "eager"}], ids=str
)
def test_activation_checkpointing_and_compilation_do_not_change_weights(block_size, options):
    common_options = {"rows": ROWS[:8], "max_steps": 2, "optim": "sgd", "warmup_steps": 0}
    expected = train_weights(build_model("uniform", block_size=block_size), **common_options)
    assert_close(train_weights(build_model("uniform", block_size=block_size), **common_options, **options), expected)


def test_torch_compile_mode_reaches_model_compile_and_not_accelerate(monkeypatch):
    calls = []
    monkeypatch.setattr(hd.DiffusionLM, "compile", lambda model, **options: calls.append(options))
    trainer = build_trainer(build_model(), max_steps=1, torch_compile_mode="reduce-overhead")
    trainer.train()
    assert calls == [{"static_shapes": True, "backend": "inductor", "mode": "reduce-overhead"}]
    assert trainer.model_wrapped is trainer.model


def test_bfloat16_model_is_trained_in_float32():
    expected = train_weights(build_model().bfloat16().float(), max_steps=3, learning_rate=1e-5)
    assert_close(train_weights(build_model().bfloat16(), max_steps=3, learning_rate=1e-5), expected, rtol=0, atol=0)


def test_trainers_that_share_arguments_resolve_their_own_defaults():
    args = hd.DiffusionTrainingArguments("run", **QUIET_OPTIONS)
    original_values = args.to_dict()
    native_args = hd.DiffusionTrainer(build_model(), args).args
    backbone_args = hd.DiffusionTrainer(hd.DiffusionLM.from_backbone(*build_backbone("gpt2")), args).args
    assert (native_args.optim, native_args.learning_rate) == ("muon", 0.0085)
    assert (backbone_args.optim, backbone_args.learning_rate) == ("adamw_torch_fused", 1e-4)
    assert args.to_dict() == original_values


def test_training_keeps_eos_token_that_differs_from_tokenizer():
    model = build_text_model(records=True)
    eos_token_id = model.tokenizer.convert_tokens_to_ids(".")
    model.config.eos_token_id = eos_token_id
    model.generation_config.eos_token_id = eos_token_id
    build_trainer(model, [{"input_ids": [eos_token_id] * 4}], tokenizer=model.tokenizer, max_steps=1).train()
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (eos_token_id, eos_token_id)


def test_tokenizer_with_other_mask_id_raises():
    tokenizer = build_text_model().tokenizer
    with pytest.raises(ValueError, match="mask_token_id"):
        build_trainer(build_model(vocab_size=len(tokenizer), mask_token_id=5), tokenizer=tokenizer)


def test_overridden_private_trainer_methods_exist_with_same_parameters():
    """If transformers renames one of these, the override is silently no longer called."""
    classes = [cls for cls in hd.DiffusionTrainer.__mro__ if cls.__module__.startswith("hf_diffusion_lm")]
    private_names = {name for cls in classes for name in vars(cls) if name.startswith("_") and "__" not in name}
    overridden_names = {name for name in private_names if hasattr(transformers.Trainer, name)}
    assert overridden_names == {
        "_load_best_model",
        "_load_from_checkpoint",
        "_load_optimizer_and_scheduler",
        "_prepare_input",
        "_save_checkpoint",
    }
    trainer_source = inspect.getsource(transformers.Trainer)
    for name in overridden_names:
        assert f"self.{name}(" in trainer_source
        expected_parameters = inspect.signature(getattr(transformers.Trainer, name)).parameters
        assert list(inspect.signature(getattr(hd.DiffusionTrainer, name)).parameters) == list(expected_parameters)
    for name in ("_get_output_dir", "_save_rng_state", "_save_scaler", "_train_batch_size", "_created_lr_scheduler"):
        assert f"self.{name}" in trainer_source
