"""`DiffusionGRPOTrainer`, `DiffusionDPOTrainer` and their commands."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import build_text_model, read_results, write_file, write_jsonl_file
from torch.testing import assert_close

import hf_diffusion_lm as hd

QUIET_OPTIONS = {"output_dir": "run", "disable_tqdm": True, "save_strategy": "no", "sample_steps": 0, "bf16": False}
CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }}:{% endfor %}"
MODELS = {
    "absorbing": {},
    "uniform": {"process": "uniform"},
    "blocks": {"block_size": 2},
    "records": {"records": True, "max_position_embeddings": 8},
    "buckets": {"records": True, "length_buckets": [4, 8], "length_bucket_probs": [0.5, 0.5]},
}
PAIRS = [
    {"prompt": "the ", "chosen": "cat", "rejected": "dog"},
    {"prompt": "a ", "chosen": "cats", "rejected": "do"},
] * 4


def count_vowels(completions, **columns):
    return [sum(map(completion.count, "aeou")) for completion in completions]


def build_small_model(**config_fields):
    return build_text_model(num_hidden_layers=1, **config_fields)


def build_grpo_trainer(model, reward_funcs=count_vowels, train_dataset=None, **options):
    defaults = {"max_steps": 2, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 4}
    args = hd.DiffusionGRPOConfig(**QUIET_OPTIONS | defaults | options)
    return hd.DiffusionGRPOTrainer(model, reward_funcs=reward_funcs, args=args, train_dataset=train_dataset)


def build_dpo_trainer(model, train_dataset=PAIRS, **options):
    args = hd.DiffusionDPOConfig(**QUIET_OPTIONS | {"max_steps": 2, "per_device_train_batch_size": 4} | options)
    return hd.DiffusionDPOTrainer(model, args=args, train_dataset=train_dataset, processing_class=model.tokenizer)


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in MODELS), ("records", {"likelihood": "left_to_right"})]
)
def test_grpo_raises_the_reward(name, options):
    options = options | {"max_steps": 12, "per_device_train_batch_size": 32, "learning_rate": 0.03, "warmup_steps": 0}
    trainer = build_grpo_trainer(build_small_model(**MODELS[name]), train_dataset=["the ", "a"], **options)
    prompts = ["the ", "a"] * 16
    initial_reward = trainer.evaluate(prompts)["eval_reward"]
    trainer.train()
    assert trainer.evaluate(prompts)["eval_reward"] > initial_reward + 0.4
    entry = next(entry for entry in reversed(trainer.state.log_history) if "reward" in entry)
    # A difference of ELBOs estimates the KL divergence, and can be negative at any one step.
    assert max(logged.get("kl", 0) for logged in trainer.state.log_history) > 1
    assert 0 < entry["completions/mean_length"] <= 4
    assert 0 < entry["completions/unique_fraction"] <= 1


@pytest.mark.parametrize("name", MODELS)
def test_dpo_starts_at_log_2_and_learns_the_preference(name):
    trainer = build_dpo_trainer(build_small_model(dropout=0.2, **MODELS[name]), max_steps=10, learning_rate=0.02)
    initial_metrics = trainer.evaluate(PAIRS)
    trainer.train()
    metrics = trainer.evaluate(PAIRS)
    assert initial_metrics["eval_loss"] == pytest.approx(math.log(2))
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert metrics["eval_rewards/accuracies"] == 1
    assert metrics["eval_loss"] < 0.65


@pytest.mark.parametrize("build_trainer", [build_grpo_trainer, build_dpo_trainer])
def test_with_lora_the_reference_is_the_model_without_its_adapter(build_trainer):
    def train(ref_model):
        trainer = build_trainer(hd.add_lora(build_small_model(), r=2), max_steps=3, learning_rate=0.05, save_steps=9)
        assert trainer.ref_model is None
        trainer.ref_model = ref_model
        trainer.train()
        return trainer.model.state_dict()

    weights = train(None)
    assert_close(weights, train(build_small_model()))
    assert any(value.any() for name, value in weights.items() if "lora_B" in name)


@pytest.mark.parametrize(
    ("build_trainer", "options"),
    [
        (build_grpo_trainer, {"train_dataset": ["the", "a", "on"]}),
        (build_grpo_trainer, {"num_iterations": 2, "gradient_accumulation_steps": 2}),
        (build_dpo_trainer, {}),
    ],
)
def test_a_resumed_run_ends_on_the_same_weights(build_trainer, options):
    options = options | {"max_steps": 5, "save_strategy": "steps", "save_steps": 3, "learning_rate": 0.02}
    trainer = build_trainer(build_small_model(), **options)
    trainer.train()
    resumed = build_trainer(build_small_model(), **options | {"output_dir": "resumed"})
    resumed.train("run/checkpoint-3")
    assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_grpo_gradient_accumulation_equals_one_large_batch():
    weights = []
    for batch_size in (8, 2):
        options = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
        trainer = build_grpo_trainer(build_small_model().double(), optim="sgd", learning_rate=0.5, **options)
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert_close(*weights)


def test_reward_functions_get_chats_and_columns_and_may_not_apply():
    model = build_small_model()
    model.tokenizer.chat_template = CHAT_TEMPLATE
    rows = [{"prompt": [{"role": "user", "content": word}], "answer": word} for word in ("cat", "dog")]
    calls = []

    def reward_cats(prompts, completions, answer, completion_ids, **other_arguments):
        calls.append((prompts, completions, answer))
        return [2.0 if word == "cat" else None for word in answer]

    def reward_all(completions):
        return torch.ones(len(completions))

    trainer = build_grpo_trainer(model, [reward_cats, reward_all], rows, max_steps=1, reward_weights=[3, 1])
    trainer.train()
    prompts, completions, answers = calls[0]
    entry = trainer.state.log_history[0]
    assert sorted(answers) == ["cat"] * 4 + ["dog"] * 4
    assert [prompt[0]["content"] for prompt in prompts] == answers
    assert {completion[0]["role"] for completion in completions} == {"assistant"}
    assert (entry["reward"], entry["rewards/reward_cats/mean"], entry["grad_norm"]) == (4, 2, 0)


@pytest.mark.parametrize(
    ("compute_rewards", "message"),
    [
        (lambda count: 1 / 0, "raised ZeroDivisionError"),
        (lambda count: [1.0], "returned 1 rewards for 8 completions"),
        (lambda count: [math.inf] * count, "returned the non-finite value inf"),
        (lambda count: ["good"] * count, "must return a list of numbers"),
    ],
)
def test_a_failing_reward_function_is_named_and_the_checkpoint_is_kept(compute_rewards, message):
    def fail_in_second_step(completions, trainer_state):
        return compute_rewards(len(completions)) if trainer_state.global_step else count_vowels(completions)

    trainer = build_grpo_trainer(build_small_model(), fail_in_second_step, save_strategy="steps", save_steps=1)
    with pytest.raises(ValueError, match=f"fail_in_second_step {message}"):
        trainer.train()
    assert_close(transformers.AutoModel.from_pretrained("run/checkpoint-1").state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize(
    ("config_fields", "options", "message"),
    [
        ({}, {"num_generations": 3}, "multiple of num_generations=3"),
        ({}, {"max_steps": -1}, "set max_steps or max_minutes"),
        ({}, {"reward_weights": [1, 2]}, "2 weights for 1 functions"),
        ({}, {"train_dataset": ["a", "a" * 70]}, "Row 1 of the dataset.*70 tokens"),
        ({}, {"generation_kwargs": {"stepz": 4}}, "stepz"),
        ({"process": "uniform"}, {"likelihood": "left_to_right"}, "not exact with process='uniform'"),
    ],
)
def test_invalid_grpo_options_are_refused_before_training(config_fields, options, message):
    with pytest.raises(ValueError, match=message):
        build_grpo_trainer(build_small_model(**config_fields), **options)


def test_dpo_counts_long_pairs_and_reads_every_trl_format():
    model = build_small_model()
    model.tokenizer.chat_template = CHAT_TEMPLATE
    user = [{"role": "user", "content": "the"}]
    replies = {side: [{"role": "assistant", "content": PAIRS[0][side]}] for side in ("chosen", "rejected")}
    rows = [
        {"Prompt": "the:", "Chosen": "cat:", "Rejected": "dog:"},
        {"prompt": user, **replies},
        {side: user + reply for side, reply in replies.items()},
        {"prompt": "the", **{side: user + reply for side, reply in replies.items()}},
        {"chosen": "cat", "rejected": "dog" * 30},
    ]
    trainer = build_dpo_trainer(model, rows)
    sequences = [[pair[side]["labels"].tolist() for side in pair] for pair in trainer.train_dataset]
    assert trainer.num_dropped_pairs == 1
    assert sequences == [sequences[0]] * 4
    assert model.tokenizer.decode(sequences[0][0][4:]) == "cat:"
    with pytest.raises(ValueError, match="Row 0 of the dataset: there is no column 'rejected'"):
        build_dpo_trainer(model, [{"chosen": "cat"}])
    with pytest.raises(ValueError, match="all 8 are longer than 3 tokens"):
        build_dpo_trainer(model, max_length=3)


@pytest.mark.parametrize("flags", [(), ("--use_peft", "--lora_r", 2)])
def test_the_commands_train_save_and_write_a_card(command, flags):
    build_small_model().save_pretrained("model")
    write_file(
        "rewards.py", "def match(completions, letter, **_):\n    return list(map(str.count, completions, letter))\n"
    )
    write_file("prompts.csv", "Prompt;letter\nthe ;a\na ;o\n")
    flags = ("--max_steps", 2, "--per_device_train_batch_size", 8, "--disable_tqdm", *flags)
    grpo_flags = (
        "--reward_funcs",
        "rewards.py:match",
        "--train_file",
        "prompts.csv",
        "--validation_file",
        "prompts.csv",
    )
    grpo_flags += ("--max_completion_length", 4, "--generation_kwargs", json.dumps({"num_inference_steps": 2}))
    output = command("grpo", "model", *grpo_flags, *flags, "--output_dir", "grpo")
    assert "  reward " in output
    assert "eval_reward" in read_results("grpo")
    assert "finished" in command("grpo", "model", *grpo_flags, *flags, "--output_dir", "grpo")
    pairs = write_jsonl_file(PAIRS)
    command("dpo", "grpo", "--train_file", pairs, "--validation_file", pairs, *flags, "--output_dir", "dpo")
    assert read_results("dpo")["eval_rewards/margins"] > 0
    assert "`GRPO`" in Path("grpo/README.md").read_text()
    assert "final eval_rewards/accuracies" in Path("dpo/README.md").read_text()
    assert command("generate", "dpo", "--prompt", "the", "--max_new_tokens", 2).startswith("the")
    assert "defines no function 'missing'" in command(
        "grpo", "model", "--reward_funcs", "rewards.py:missing", fails=True
    )
