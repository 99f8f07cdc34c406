"""`DiffusionTrainingArguments`."""

import pytest
import torch

import hf_diffusion_lm as hd


@pytest.mark.parametrize(
    ("metric", "expected"),
    [(None, False), ("eval_loss", False), ("nelbo", False), ("perplexity", False), ("accuracy_at_0.5", True)],
)
def test_greater_is_better_follows_metric(metric, expected):
    assert hd.DiffusionTrainingArguments("run", metric_for_best_model=metric).greater_is_better is expected


def test_several_gpus_without_launcher_use_one():
    args = hd.DiffusionTrainingArguments("run", per_device_train_batch_size=8)
    args._n_gpu = 4  # as `TrainingArguments` sets it on such a machine
    assert (args.n_gpu, args.train_batch_size) == (1, 8)


def test_torch_compile_keeps_global_matmul_precision():
    precision = torch.get_float32_matmul_precision()
    assert hd.DiffusionTrainingArguments("run", torch_compile_backend="eager").torch_compile
    assert torch.get_float32_matmul_precision() == precision


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_minutes": 1, "num_train_epochs": 1}, "not both"),
        ({"max_minutes": 0}, "max_minutes"),
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ({"hub_strategy": "checkpoint"}, "hub_strategy"),
        ({"load_best_model_at_end": True}, "eval_strategy"),
        ({"deepspeed": "config.json"}, "DeepSpeed"),
        ({"fsdp": True, "fsdp_config": {"version": 1}}, "fsdp_version"),
        ({"fsdp": True, "fsdp_config": {"offload_params": True}}, "offload"),
        ({"fsdp": True, "fsdp_config": {"reshard_after_foward": True}}, "Did you mean"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        hd.DiffusionTrainingArguments("run", **options)
