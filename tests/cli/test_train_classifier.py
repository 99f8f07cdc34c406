"""`diffusion-lm train-classifier`."""

import json
from pathlib import Path

from helpers.factories import QUICK_RUN_FLAGS, SMALL_MODEL_FLAGS, read_results, write_jsonl_file
from helpers.training import call_before_step


def test_load_best_model_at_end_selects_highest_accuracy(train, command, monkeypatch):
    rows = [{"text": f"{label * 6}{index}", "label": label} for index in range(40) for label in "ab"]
    data_flags = ("--train_file", write_jsonl_file(rows), "--label_column", "label", "--validation_fraction", 0.3)
    train(*data_flags, "--output_dir", "model")
    call_before_step(monkeypatch, 20, lambda classifier: classifier.score.weight.data.mul_(-30))
    flags = ("--max_steps", 24, "--eval_strategy", "steps", "--eval_steps", 4, "--save_strategy", "steps")
    flags += ("--load_best_model_at_end", "--metric_for_best_model", "accuracy_at_0")
    command("train-classifier", "model", *data_flags, *QUICK_RUN_FLAGS, *SMALL_MODEL_FLAGS, *flags)
    history = json.loads(Path("run/checkpoint-24/trainer_state.json").read_text())["log_history"]
    accuracies = [entry["eval_accuracy_at_0"] for entry in history if "eval_accuracy_at_0" in entry]
    assert accuracies[-1] < max(accuracies) == read_results()["eval_accuracy_at_0"] == 1


def test_missing_label_column_fails(command):
    assert "--label_column" in command("train-classifier", "model", fails=True)
