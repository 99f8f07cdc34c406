"""DDP and FSDP2, with two CPU processes on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from helpers.factories import (
    ROOT,
    build_backbone,
    build_text_model,
    find_free_port,
    read_jsonl,
    read_results,
    write_text_file,
)
from helpers.two_ranks import (
    EVALUATE_COMMAND,
    GENERATE_COMMAND,
    MODELS,
    OPTIMIZERS,
    RESUMABLE_FLAGS,
    TRAIN_COMMAND,
    run_post_training,
    train_and_evaluate,
)
from safetensors.torch import load_file
from torch.testing import assert_close

import hf_diffusion_lm as hd

pytestmark = [
    pytest.mark.xdist_group("distributed"),
    pytest.mark.skipif(sys.platform != "linux", reason="uses the name of Linux's loopback interface"),
]
STRATEGIES = ("ddp", "fsdp")


def launch_ranks(config_name, port, *arguments):
    flags = ["--config_file", ROOT / "training/accelerate" / config_name, "--num_processes", "2"]
    flags += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    command = [sys.executable, "-m", "accelerate.commands.launch", *flags, *arguments]
    return subprocess.Popen(command, env=os.environ | environment)


def wait_for_launchers(*launchers):
    try:
        return [launcher.wait(400) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()


@pytest.fixture(scope="module")
def launch_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        write_text_file(count=30)
        build_text_model(records=True).double().save_pretrained("model")
        build_backbone("gpt2", "backbone")
        assert wait_for_launchers(launch_ranks("ddp.yaml", find_free_port(), "-m", "helpers.two_ranks")) == [0]
    return directory


@pytest.fixture
def rank_results(launch_directory, monkeypatch):
    monkeypatch.chdir(launch_directory)
    return [torch.load(f"results-{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("model_name", MODELS)
def test_two_ranks_with_equal_noise_match_one_process(rank_results, model_name, optimizer_name):
    expected = train_and_evaluate(model_name, optimizer_name, per_device_train_batch_size=8)
    tolerance = 1e-6 if optimizer_name == "gradient" else 1e-3  # Muon uses bf16 on processors that support it
    for results in rank_results:
        for strategy in STRATEGIES:
            assert_close(results[strategy, model_name, optimizer_name], expected, rtol=1e-4, atol=tolerance)


def test_ranks_with_equal_seeds_draw_different_noise(rank_results):
    assert not torch.equal(rank_results[0]["noise"], rank_results[1]["noise"])


def test_fsdp_rank_holds_half_of_weights_ema_and_optimizer_state(rank_results):
    expected = dict.fromkeys(("weights", "ema", "optimizer", "final weights"), 0.5)
    for results in rank_results:
        assert results["local fractions"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_signal_to_one_rank_stops_both_and_run_resumes_exactly(rank_results, strategy):
    assert [results[strategy, "statuses"] for results in rank_results] == [[0, 143, 0, 0, 0]] * 2
    assert Path(f"{strategy}-resumed/checkpoint-7").exists()
    expected = load_file(f"{strategy}-uninterrupted/model.safetensors")
    assert_close(load_file(f"{strategy}-resumed/model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_distributed_model_and_checkpoint_load_in_one_process(rank_results, strategy, command):
    assert hd.DiffusionLM.from_pretrained(f"{strategy}-timed").generate().shape[0] == 1
    assert read_results(f"{strategy}-timed")["eval_nelbo"] > 0
    flags = ("--resume_from_checkpoint", f"{strategy}-resumed/checkpoint-12", "--output_dir", f"{strategy}-single")
    command(*TRAIN_COMMAND, *RESUMABLE_FLAGS, *flags)
    expected = pytest.approx(read_results(f"{strategy}-resumed")["eval_nelbo"], rel=1e-5)
    assert read_results(f"{strategy}-single")["eval_nelbo"] == expected


def test_lora_under_fsdp_saves_same_merged_model_as_under_ddp(rank_results):
    assert_close(load_file("fsdp-lora/model.safetensors"), load_file("ddp-lora/model.safetensors"), rtol=0, atol=1e-3)
    assert read_results("fsdp-lora")["eval_nelbo"] == pytest.approx(read_results("ddp-lora")["eval_nelbo"], rel=1e-4)


def test_generate_and_evaluate_on_two_ranks_match_one_process(rank_results, command):
    command(*GENERATE_COMMAND, "samples-1.jsonl")
    command(*EVALUATE_COMMAND, "scores-1.jsonl")
    assert [results["inference statuses"] for results in rank_results] == [[0, 0]] * 2
    assert sorted(read_jsonl("samples-2.jsonl"), key=str) == sorted(read_jsonl("samples-1.jsonl"), key=str)
    assert read_jsonl("scores-2.jsonl") == [pytest.approx(line) for line in read_jsonl("scores-1.jsonl")]


def test_multi_node_fsdp_config_trains_with_two_launchers():
    write_text_file(count=30)
    port = find_free_port()
    arguments = [ROOT / "training/train.py", *TRAIN_COMMAND[1:]]
    launchers = [launch_ranks("fsdp_multi_node.yaml", port, "--machine_rank", rank, *arguments) for rank in "01"]
    assert wait_for_launchers(*launchers) == [0, 0]
    assert "2 x cpu, sharded" in Path("run/README.md").read_text()


@pytest.mark.parametrize("path", sorted((ROOT / "training/accelerate").iterdir()), ids=lambda path: path.stem)
def test_accelerate_config_matches_its_file_name(path):
    config = load_config_from_file(str(path))
    assert (config.num_machines > 1) == ("multi" in path.stem)
    assert bool(config.fsdp_config) == ("fsdp" in path.stem)


@pytest.mark.parametrize("algorithm", ["grpo", "dpo"])
def test_post_training_on_two_ranks_equals_one_process(launch_directory, algorithm):
    expected = run_post_training(algorithm, 8)
    for rank in range(2):
        assert_close(torch.load(launch_directory / f"results-{rank}.pt", weights_only=False)[algorithm], expected)
