"""The program of both ranks in test_distributed_training.py. One launch runs all cases, since startup dominates."""

import os
import signal

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor

import hf_diffusion_lm as hd
from helpers.factories import QUICK_RUN_FLAGS, SMALL_MODEL_FLAGS, build_backbone, build_model, build_text_model
from helpers.training import GRADIENT_STEP_OPTIONS, ROWS, build_trainer, call_before_step, seed_noise_by_length
from hf_diffusion_lm import distributed
from hf_diffusion_lm.training.sharding import gather_full_tensor, get_local_shard
from hf_diffusion_lm_cli import main

MODELS = {
    "absorbing": lambda: build_model(vocab_size=40_000),  # the head needs several chunks
    "uniform blocks": lambda: build_model("uniform", block_size=4, num_classes=2),
    "tied backbone": lambda: hd.DiffusionLM.from_backbone(*build_backbone("llama", tie_word_embeddings=True)),
}
OPTIMIZERS = {
    "gradient": GRADIENT_STEP_OPTIONS,
    "muon": {"optim": "muon", "learning_rate": 0.01, "warmup_steps": 0, "max_grad_norm": 0.1, "max_steps": 3},
}
_DATA_FLAGS = ("--train_file", "text.txt", "--use_cpu", "--per_device_train_batch_size", "4")
TRAIN_COMMAND = ("train", *QUICK_RUN_FLAGS, *SMALL_MODEL_FLAGS, *_DATA_FLAGS)
RESUMABLE_FLAGS = (
    *("--max_steps", "12", "--save_strategy", "steps", "--save_steps", "100"),
    *("--sample_steps", "7", "--dropout", "0.1", "--max_seq_length", "16", "--bf16", "false"),
)
LORA_COMMAND = (
    *("train", *QUICK_RUN_FLAGS, *_DATA_FLAGS, "--model_name_or_path", "backbone", "--use_peft", "--bf16", "false"),
    *("--learning_rate", "0.02", "--save_strategy", "steps", "--eval_strategy", "steps", "--eval_steps", "1"),
    *("--eval_on_start", "--load_best_model_at_end"),
)
GENERATE_COMMAND = ("generate", "model", "--seed", "0", "--num_return_sequences", "5", "--device", "cpu", "--output")
EVALUATE_COMMAND = ("evaluate", "model", "--data", "text.txt", "--batch_size", "5", "--device", "cpu", "--output")


def train_and_evaluate(model_name, optimizer_name, **options):
    """Return the weights and the NELBO after steps that each use the first 8 rows."""
    torch.manual_seed(0)
    model = MODELS[model_name]().double()
    model.register_forward_pre_hook(seed_noise_by_length, with_kwargs=True)
    # With this batch size the ranks have different numbers of evaluation batches.
    options |= {"output_dir": "scratch", "per_device_eval_batch_size": 7}
    trainer = build_trainer(model, ROWS[:8], **OPTIMIZERS[optimizer_name], **options)
    loss = trainer.train().training_loss
    weights = {name: gather_full_tensor(value) for name, value in model.state_dict().items()}
    return weights, loss, trainer.evaluate()["eval_nelbo"]


def measure_local_fractions():
    """Return the fraction of the weights, of the EMA and of the optimizer state that this rank holds under FSDP2."""
    fractions = {}

    def measure_fraction(tensors):
        tensors = [tensor for tensor in tensors if tensor.ndim]
        assert all(isinstance(tensor, DTensor) for tensor in tensors)
        return sum(get_local_shard(tensor).numel() for tensor in tensors) / sum(tensor.numel() for tensor in tensors)

    class MeasuringCallback(transformers.TrainerCallback):
        def on_save(self, *_, model, optimizer, **__):
            fractions["weights"] = measure_fraction(model.parameters())
            fractions["ema"] = measure_fraction(trainer.ema.averages.values())
            fractions["optimizer"] = measure_fraction(v for state in optimizer.state.values() for v in state.values())

    options = {"output_dir": "measured", "max_steps": 2, "save_strategy": "steps", "eval_strategy": "steps"}
    trainer = build_trainer(build_model(), callbacks=[MeasuringCallback()], fsdp=True, **options)
    trainer.train()
    return fractions | {"final weights": measure_fraction(trainer.model.parameters())}


def run_commands(strategy):
    """Return the exit statuses of an uninterrupted run, an interrupted one, its resumption, and two other runs."""
    strategy_flags = ["--fsdp"] if strategy == "fsdp" else []
    command = [*TRAIN_COMMAND, *RESUMABLE_FLAGS, *strategy_flags]
    statuses = [main([*command, "--output_dir", f"{strategy}-uninterrupted"])]
    with pytest.MonkeyPatch.context() as monkeypatch:
        if distributed.get_rank() == 1:
            call_before_step(monkeypatch, 6, lambda model: os.kill(os.getpid(), signal.SIGTERM))
        statuses.append(main([*command, "--output_dir", f"{strategy}-resumed"]))
    statuses.append(main([*command, "--output_dir", f"{strategy}-resumed"]))
    timed_flags = ["--max_steps", "-1", "--max_minutes", "0.005", "--bf16", "--output_dir", f"{strategy}-timed"]
    if strategy == "fsdp":
        timed_flags += ["--fsdp_config", '{"activation_checkpointing": true}']
    statuses.append(main([*command, *timed_flags]))
    statuses.append(main([*LORA_COMMAND, *strategy_flags, "--output_dir", f"{strategy}-lora"]))
    return statuses


def run_post_training(algorithm, batch_size):
    """Return the weights after GRPO or DPO steps of 8 completions or pairs in total."""
    model = build_text_model(num_hidden_layers=1).double()
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "sample_steps": 0}
    options |= {"output_dir": "scratch", "per_device_train_batch_size": batch_size, "use_cpu": True, "bf16": False}
    if algorithm == "grpo":
        args = hd.DiffusionGRPOConfig(max_completion_length=4, num_iterations=2, **options)
        trainer = hd.DiffusionGRPOTrainer(model, lambda completions: [text.count("a") for text in completions], args)
    else:
        pairs = [{"prompt": "the ", "chosen": "cat", "rejected": "dog"}] * 8
        trainer = hd.DiffusionDPOTrainer(model, args=hd.DiffusionDPOConfig(**options), train_dataset=pairs)
    trainer.train()
    return model.state_dict()


def run_all_cases():
    results = {}
    for strategy in ("ddp", "fsdp"):
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "fsdp": strategy == "fsdp"}
        for model_name in MODELS:
            for optimizer_name in OPTIMIZERS:
                results[strategy, model_name, optimizer_name] = train_and_evaluate(
                    model_name, optimizer_name, **options
                )
        results[strategy, "statuses"] = run_commands(strategy)
    for algorithm in ("grpo", "dpo"):
        results[algorithm] = run_post_training(algorithm, 4)
    results["local fractions"] = measure_local_fractions()
    torch.manual_seed(0)
    results["noise"] = build_model().corrupt(torch.ones(2, 30, dtype=torch.long)).noisy_ids
    results["inference statuses"] = [
        main([*GENERATE_COMMAND, "samples-2.jsonl"]),
        main([*EVALUATE_COMMAND, "scores-2.jsonl"]),
    ]
    return results


if __name__ == "__main__":
    torch.save(run_all_cases(), f"results-{os.environ['RANK']}.pt")
