"""The training command after a kill, a signal, a full disk, a corrupt checkpoint or a diverging loss."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import write_file, write_text_file
from helpers.kill_resume_stress import iter_trials, start_run
from helpers.training import RESUMABLE_COMMAND, call_before_step, read_weight_bytes, send_sigint, snapshot_directory
from safetensors.torch import load_file

import hf_diffusion_lm as hd
from hf_diffusion_lm.data import stream
from hf_diffusion_lm_cli import main

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
SHORT_COMMAND = (*RESUMABLE_COMMAND, "--max_steps", "9")


@pytest.fixture(autouse=True)
def _write_training_text(_isolate_test):
    write_text_file(count=40)


@pytest.fixture
def interrupt_run(monkeypatch):
    """A function that runs a command until SIGINT stops it after `step` steps."""

    def run_until_step(step, *arguments):
        call_before_step(monkeypatch, step - 1, send_sigint)
        assert main([str(argument) for argument in arguments]) == 130
        call_before_step(monkeypatch, None, None)

    return run_until_step


@pytest.mark.xdist_group("forkserver")
def test_killed_run_resumes_to_bytes_of_uninterrupted_run():
    assert [trial.is_exact for trial in islice(iter_trials(), 4)] == [True] * 4


@pytest.mark.xdist_group("forkserver")
def test_second_process_is_refused_and_sigterm_saves_checkpoint(command):
    flags = ["--max_steps", "1000000", "--save_steps", "1000000", "--save_minutes", "0.001"]
    process = start_run("run", *flags)
    try:
        while process.is_alive() and not any(Path("run").glob("checkpoint-*")):  # only save_minutes can save one
            time.sleep(0.01)
        assert "Another run is writing to run" in command(*RESUMABLE_COMMAND, *flags, "--output_dir", "run", fails=True)
    finally:
        process.terminate()
        process.join()
    assert process.exitcode == 143
    assert "Stopped by SIGTERM. The run is saved in" in Path("log.txt").read_text()


@pytest.mark.parametrize("flags", [(), ("--streaming",), ("--use_ema", "false", "--optim", "adamw_torch")])
def test_repeated_command_without_output_dir_finishes_interrupted_run(interrupt_run, command, flags):
    arguments = (*RESUMABLE_COMMAND, *flags, "--save_steps", 100)
    command(*arguments, "--output_dir", "uninterrupted")
    handler = signal.getsignal(signal.SIGINT)
    interrupt_run(10, *arguments)
    assert signal.getsignal(signal.SIGINT) is handler
    assert "checkpoint-10" in command(*arguments)
    (directory,) = Path("runs").iterdir()
    assert read_weight_bytes(directory) == read_weight_bytes("uninterrupted")


def test_resumed_stream_loads_its_position_instead_of_skipping_batches(interrupt_run, command, monkeypatch):
    arguments = (*SHORT_COMMAND, "--streaming", "--output_dir", "run")
    interrupt_run(4, *arguments)
    states = []
    load_state_dict = stream.StreamLoader.load_state_dict

    def record_state(loader, state):
        states.append(state)
        load_state_dict(loader, state)

    monkeypatch.setattr(stream.StreamLoader, "load_state_dict", record_state)
    command(*arguments)
    assert [(state["num_batches"], "positions" in state) for state in states] == [(8, True)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigwaitinfo")
@pytest.mark.parametrize("flags", [(), ("--streaming",)])
def test_data_loader_workers_survive_external_sigterm(monkeypatch, flags):
    def signal_workers_and_trainer(model):
        worker_pids = [str(child.pid) for child in multiprocessing.active_children()]
        subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", *worker_pids], check=True)
        time.sleep(0.2)  # lets torch detect a worker's exit
        send_sigint()

    call_before_step(monkeypatch, 1, signal_workers_and_trainer)
    assert main([*RESUMABLE_COMMAND, *flags, "--dataloader_num_workers", "1", "--output_dir", "run"]) == 130
    assert Path("run/checkpoint-2").exists()


def test_resumed_run_continues_its_time_budget(interrupt_run, command, monkeypatch):
    clock = [1.0]

    def advance_clock(*_, **__):
        clock[0] += 1.5

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(transformers.DefaultFlowCallback, "on_pre_optimizer_step", advance_clock, raising=False)
    arguments = (*RESUMABLE_COMMAND, "--max_steps", -1, "--max_minutes", 0.5, "--save_steps", 0.25)
    command(*arguments, "--output_dir", "uninterrupted")
    interrupt_run(13, *arguments, "--output_dir", "run")
    command(*arguments, "--output_dir", "run")
    assert read_weight_bytes("run") == read_weight_bytes("uninterrupted")
    assert Path("run/checkpoint-20").exists()


def test_changed_settings_are_refused_by_name_and_finished_run_is_unchanged(interrupt_run, command):
    arguments = (*RESUMABLE_COMMAND, "--output_dir", "run", "--hub_token", "hf_secret")
    interrupt_run(5, *arguments)
    snapshot = snapshot_directory("run")
    other_file = write_text_file("other.txt", 41)
    assert "learning_rate was None and is now 0.5" in command(*arguments, "--learning_rate", 0.5, fails=True)
    assert "per_device_train_batch_size was 4" in command(*arguments, "--per_device_train_batch_size", 5, fails=True)
    assert "the data is not the same" in command(*arguments, "--train_file", other_file, fails=True)
    assert "already holds a run" in command(*arguments, "--resume_from_checkpoint", "run/checkpoint-3", fails=True)
    assert snapshot_directory("run") == snapshot

    command(*arguments, "--save_steps", 22, "--train_file", write_file("moved.txt", Path("text.txt").read_text()))
    assert Path("run/checkpoint-22").exists()
    snapshot = snapshot_directory("run")
    assert "is finished" in command(*arguments)
    assert snapshot_directory("run") == snapshot
    assert not any(b"hf_secret" in contents for contents, _ in snapshot.values())


def test_checkpoint_from_other_directory_with_changed_data_needs_ignore_data_skip(command):
    command(*SHORT_COMMAND, "--output_dir", "first")
    arguments = (*SHORT_COMMAND, "--resume_from_checkpoint", "first/checkpoint-6", "--output_dir", "second")
    arguments += ("--train_file", write_text_file("other.txt", 41))
    assert "the data is not the same" in command(*arguments, fails=True)
    assert "Resuming from" in command(*arguments, "--ignore_data_skip")


def test_run_interrupted_after_last_step_takes_no_further_step(interrupt_run, command):
    arguments = (*RESUMABLE_COMMAND, "--max_steps", 7)
    command(*arguments, "--output_dir", "uninterrupted")
    interrupt_run(7, *arguments, "--output_dir", "run")
    command(*arguments, "--output_dir", "run")
    assert read_weight_bytes("run") == read_weight_bytes("uninterrupted")


def test_corrupt_last_checkpoint_falls_back_to_previous_and_is_kept(interrupt_run, command):
    command(*SHORT_COMMAND, "--output_dir", "uninterrupted")
    interrupt_run(6, *SHORT_COMMAND, "--output_dir", "run")
    write_file("run/checkpoint-6/optimizer.pt", b"truncated")
    assert "Resuming from run/checkpoint-3" in command(*SHORT_COMMAND, "--output_dir", "run")
    assert read_weight_bytes("run") == read_weight_bytes("uninterrupted")
    assert Path("run/invalid-checkpoint-6/optimizer.pt").read_bytes() == b"truncated"


@pytest.mark.parametrize("diverged", ["loss", "weights"])
def test_diverging_run_stops_and_keeps_last_finite_checkpoint(monkeypatch, command, diverged):
    def inject_nan(model):
        if diverged == "loss":
            model.lm_head.bias.data.fill_(torch.nan)
        else:
            model.lm_head.bias.register_hook(lambda gradient: gradient * torch.nan)

    call_before_step(monkeypatch, 5, inject_nan)
    message = command(*RESUMABLE_COMMAND, "--output_dir", "run", fails=True)
    assert f"step 6: the {diverged}" in message
    assert "not finite" in message
    assert [path.name for path in Path("run").iterdir() if path.is_dir()] == ["checkpoint-3"]
    assert all(tensor.isfinite().all() for tensor in load_file("run/checkpoint-3/model.safetensors").values())


@pytest.mark.parametrize("last_checkpoint", ["checkpoint-6", "checkpoint-9"], ids=["checkpoint", "final save"])
def test_full_disk_reports_cause_and_leaves_no_partial_files(command, monkeypatch, last_checkpoint):
    command(*SHORT_COMMAND, "--output_dir", "uninterrupted")
    save_pretrained = hd.DiffusionLM.save_pretrained

    def save_until_disk_is_full(model, directory, **options):
        save_pretrained(model, directory, **options)
        if Path("run", last_checkpoint).exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(hd.DiffusionLM, "save_pretrained", save_until_disk_is_full)
        message = command(*SHORT_COMMAND, "--output_dir", "run", "--save_total_limit", 1, fails=True)
    assert "No space left on device" in message
    assert f"{last_checkpoint} is intact" in message
    assert {path.name for path in Path("run").iterdir()} - {".lock"} == {last_checkpoint, "run.json"}
    assert not json.loads(Path("run/run.json").read_text())["finished"]
    command(*SHORT_COMMAND, "--output_dir", "run")
    assert read_weight_bytes("run") == read_weight_bytes("uninterrupted")


def test_best_checkpoint_survives_interruption_and_moved_directory(monkeypatch, command):
    def damage_weights_and_interrupt(model):
        model.lm_head.bias.data.normal_(std=30)
        send_sigint()

    arguments = (*SHORT_COMMAND, "--eval_strategy", "steps", "--eval_steps", "2", "--load_best_model_at_end")
    arguments += ("--save_total_limit", "1")
    call_before_step(monkeypatch, 4, damage_weights_and_interrupt)
    assert main([*arguments, "--output_dir", "original"]) == 130
    shutil.move("original", "run")
    assert "checkpoint-5" in command(*arguments, "--output_dir", "run")
    assert read_weight_bytes("run") == read_weight_bytes("run/checkpoint-4")
