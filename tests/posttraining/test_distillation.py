"""`DistillationTrainer` and `diffusion-lm distill`."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import QUICK_RUN_FLAGS, build_model, read_results, write_text_file
from helpers.training import QUIET_OPTIONS, ROWS, build_trainer
from torch.testing import assert_close

import hf_diffusion_lm as hd


def build_distillation_trainer(model, rows=ROWS, **options):
    defaults = QUIET_OPTIONS | {"output_dir": "run", "per_device_train_batch_size": 8, "max_steps": 6}
    return hd.DistillationTrainer(model, hd.DistillationConfig(**defaults | options), train_dataset=rows)


def test_distillation_makes_one_step_samples_consistent():
    """Each row repeats one token, which independent draws cannot reproduce."""
    rows = [{"input_ids": [token] * 4} for token in (0, 0, 1) * 64]
    model = build_model(vocab_size=3, max_position_embeddings=4, num_hidden_layers=1)
    build_trainer(model, rows, max_steps=60, per_device_train_batch_size=32, output_dir="teacher").train()

    def compute_consistent_fraction(**options):
        samples = model.generate(num_return_sequences=1000, seed=0, **options)
        return (samples == samples[:, :1]).all(1).float().mean()

    initial_fraction = compute_consistent_fraction(num_inference_steps=1)
    options = {"max_steps": 60, "per_device_train_batch_size": 32, "learning_rate": 0.02}
    build_distillation_trainer(model, rows, num_inference_steps=1, num_rounds=2, **options).train()
    assert model.generation_config.num_inference_steps == 1
    assert compute_consistent_fraction() > initial_fraction + 0.15


def test_each_round_halves_the_steps_and_takes_the_student_as_its_teacher():
    model = build_model(dropout=0.5)
    initial_weight = model.lm_head.weight.detach().clone()
    trainer = build_distillation_trainer(model, num_inference_steps=8, num_rounds=3, warmup_steps=0, use_ema=False)
    records = []

    def record_step(module, args, inputs):
        teacher_weight = inputs["loss_fn"].teacher.lm_head.weight
        is_student = torch.equal(teacher_weight, module.lm_head.weight)
        records.append((inputs["loss_fn"].num_inference_steps, is_student, module.trunk.layers[0].dropout))

    model.register_forward_pre_hook(record_step, with_kwargs=True)
    trainer.train()
    assert records == [(steps, is_student, 0) for steps in (16, 8, 4) for is_student in (True, False)]
    assert not torch.equal(trainer.teacher.lm_head.weight, initial_weight)
    assert model.trunk.layers[0].dropout == 0.5


@pytest.mark.parametrize("step", [3, 4])
def test_resumed_distillation_ends_on_the_same_weights(step):
    trainer = build_distillation_trainer(build_model(), save_strategy="steps", save_steps=1, save_total_limit=None)
    trainer.train()
    resumed = build_distillation_trainer(build_model(), output_dir="resumed")
    resumed.train(f"run/checkpoint-{step}")
    assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_distillation_with_lora_changes_only_the_adapter():
    model = hd.add_lora(build_model(), 2)
    initial_weights = copy.deepcopy(model.state_dict())
    build_distillation_trainer(model).train()
    changed_names = [name for name, value in model.state_dict().items() if not value.equal(initial_weights[name])]
    assert any("lora_B" in name for name in changed_names)
    assert not any("base_layer" in name for name in changed_names)


def test_distillation_refuses_uniform_noise_and_an_ordinary_checkpoint():
    with pytest.raises(ValueError, match="needs absorbing noise"):
        build_distillation_trainer(build_model("uniform"))
    build_trainer(build_model(), max_steps=2, save_strategy="steps", save_steps=1, output_dir="plain").train()
    with pytest.raises(ValueError, match="not a distillation"):
        build_distillation_trainer(build_model()).train("plain/checkpoint-1")


@pytest.mark.parametrize(
    "model_flags", [("--packing", False, "--max_seq_length", 48), ("--block_size", 8, "--max_seq_length", 48)]
)
def test_distill_command_saves_a_model_that_samples_in_its_steps(train, command, model_flags):
    train("--train_file", write_text_file(), "--output_dir", "teacher", *model_flags)
    assert "--train_file" in command("distill", "teacher", fails=True)
    command("distill", "teacher", "--train_file", "text.txt", "--num_inference_steps", 2, *QUICK_RUN_FLAGS)
    model = transformers.AutoModel.from_pretrained("run")
    assert model.config.sequence_length == 48
    assert model.config.records == ("--packing" in model_flags)
    assert model.config.training_loss == "cross_entropy"
    assert model.generation_config.num_inference_steps == (None if model.config.block_size else 2)
    assert read_results()["eval_nelbo"] > 0
    assert "SDTT" in Path("run/README.md").read_text()
