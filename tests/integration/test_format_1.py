"""Backward compatibility with format 1. The files in tests/format_1/ were written by 0.1.0 and must never change.

Each directory named in `RUNS` holds a training command, its output directory as of step 4 of 8, the logits of that
checkpoint, and the final weights of the uninterrupted run. The commands read `text.txt` and `inputs/`.
"""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import ROOT, build_pipeline
from safetensors.torch import load_file
from torch.testing import assert_close

FIXTURES = ROOT / "tests/format_1"
RUNS = [
    "blocks",
    "backbone_blocks",
    "backbone_masked",
    "backbone_causal",
    "classes",
    "matrix",
    "streaming",
    "classifier",
]
UNIFORM_ARGUMENTS = (
    *("train", "--train_file", FIXTURES / "text.txt", "--process", "uniform", "--max_seq_length", 16),
    *("--hidden_size", 8, "--num_hidden_layers", 1, "--num_attention_heads", 2),
    *("--resume_from_checkpoint", FIXTURES / "checkpoint-4"),
)


@pytest.fixture
def fixture_copy():
    """Copy the fixtures into the working directory, since resuming writes to the output directory."""
    shutil.copytree(FIXTURES, Path.cwd(), dirs_exist_ok=True)


def read_arguments(run_name):
    return (FIXTURES / run_name / "command.txt").read_text().split()[1:]


def assert_weights_close(actual_path, expected_path):
    # Muon orthogonalizes in bf16 on processors that support it. Steps 5 to 8 move a weight by 0.01 to 0.03.
    assert_close(load_file(actual_path), load_file(expected_path), rtol=0, atol=1e-3)


def test_saved_uniform_model_gives_expected_logits_and_generates():
    expected = load_file(FIXTURES / "expected.safetensors")
    model = transformers.AutoModel.from_pretrained(FIXTURES / "model")
    assert_close(model(expected["input_ids"], timesteps=0.5).logits, expected["logits"])
    assert build_pipeline(str(FIXTURES / "model"))("the ")[0]["generated_text"].startswith("the ")


@pytest.mark.parametrize("run_name", RUNS)
@torch.no_grad()
def test_saved_model_gives_expected_logits_before_and_after_saving_again(run_name):
    inputs = load_file(FIXTURES / run_name / "expected_logits.safetensors")
    expected = inputs.pop("logits")
    is_classifier = run_name == "classifier"
    auto_class = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModel
    # The logits at padding positions are unspecified.
    compared = slice(None) if is_classifier else inputs["attention_mask"].bool()
    model = auto_class.from_pretrained(FIXTURES / run_name / "run/checkpoint-4")
    assert_close(model(**inputs).logits[compared], expected[compared])

    model.save_pretrained("saved")
    assert_close(auto_class.from_pretrained("saved")(**inputs).logits[compared], expected[compared])


def test_saved_classifier_guides_saved_model():
    pipe = build_pipeline(str(FIXTURES / "classes/run/checkpoint-4"), num_return_sequences=8, seed=0)
    classifier_directory = FIXTURES / "classifier/run/checkpoint-4"
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(classifier_directory)
    unguided = pipe(label="a", classifier=classifier, guidance_scale=0)
    assert pipe(label="a", classifier=classifier, guidance_scale=100) != unguided


def test_uniform_checkpoint_resumes_to_expected_weights(command):
    options = ("--per_device_train_batch_size", 4, "--max_steps", 8, "--bf16", "false", "--output_dir", "run")
    command(*UNIFORM_ARGUMENTS, *options)
    assert_weights_close("run/model.safetensors", FIXTURES / "model/model.safetensors")


@pytest.mark.parametrize("run_name", RUNS)
def test_repeated_command_resumes_interrupted_run_to_expected_weights(run_name, command, fixture_copy):
    assert "checkpoint-4" in command(*read_arguments(run_name))
    assert_weights_close(f"{run_name}/run/model.safetensors", FIXTURES / run_name / "expected_weights.safetensors")


def test_checkpoint_without_run_manifest_resumes_with_its_original_split(command, fixture_copy):
    """This run's `--seed 7` also seeded its validation split. Another split changes the final weights by 0.04."""
    shutil.move("classes/run/checkpoint-4", "checkpoint")
    shutil.rmtree("classes/run")
    command(*read_arguments("classes"), "--resume_from_checkpoint", "checkpoint")
    assert_weights_close("classes/run/model.safetensors", FIXTURES / "classes/expected_weights.safetensors")


def test_resuming_with_different_activation_raises(command):
    assert "hidden_act='gelu'" in command(*UNIFORM_ARGUMENTS, "--hidden_act", "relu2", fails=True)
