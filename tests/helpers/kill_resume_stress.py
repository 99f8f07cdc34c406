"""Kills a training command at random times, reruns it, and counts the runs that end on the uninterrupted run's bytes.

cd tests && python -m helpers.kill_resume_stress [TRIAL_COUNT]
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from helpers.factories import write_text_file
from helpers.training import RESUMABLE_COMMAND, read_weight_bytes
from hf_diffusion_lm.training.output_directory import STAGING_DIRECTORY
from hf_diffusion_lm_cli import main

# Forks of a process that has already imported the package start quickly.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["hf_diffusion_lm.cli.train"])


class Trial(NamedTuple):
    was_saving: bool
    is_exact: bool


def _run_command(working_directory, arguments):
    os.chdir(working_directory)
    with open("log.txt", "a") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        sys.exit(main(arguments))


def start_run(output_directory, *flags):
    """Start the command in a process, and return that once the run has begun."""
    arguments = [*RESUMABLE_COMMAND, "--output_dir", output_directory, *flags]
    process = _CONTEXT.Process(target=_run_command, args=(os.getcwd(), arguments))
    process.start()
    while process.is_alive() and not Path(output_directory, "run.json").exists():
        time.sleep(0.001)
    return process


def _finish_run(output_directory):
    process = start_run(output_directory)
    process.join()
    assert process.exitcode == 0, Path("log.txt").read_text()
    return read_weight_bytes(output_directory)


def _wait_for_save(process, staging_directory):
    while process.is_alive() and not any(
        (staging_directory / name).exists() for name in ("optimizer.pt", "config.json")
    ):
        time.sleep(0.0002)


def iter_trials(seed=0):
    """Yield a `Trial` for each killed run. Every second one is killed during a save."""
    write_text_file(count=40)
    rng = random.Random(seed)
    process = start_run("uninterrupted")
    start_time = time.monotonic()
    process.join()
    duration = time.monotonic() - start_time
    expected_weights = _finish_run("uninterrupted")
    for index in itertools.count():
        output_directory = f"run-{index}"
        staging_directory = Path(output_directory, STAGING_DIRECTORY)
        process = start_run(output_directory)
        time.sleep(rng.uniform(0, 0.9 * duration))
        if index % 2:
            _wait_for_save(process, staging_directory)
        process.kill()
        process.join()
        if process.exitcode:  # otherwise it finished before the kill
            yield Trial(staging_directory.exists(), _finish_run(output_directory) == expected_weights)


if __name__ == "__main__":
    trial_count = int(sys.argv[1]) if len(sys.argv) > 1 else 30
    with tempfile.TemporaryDirectory() as scratch_directory, contextlib.chdir(scratch_directory):
        saving_count, exact_count = map(sum, zip(*itertools.islice(iter_trials(), trial_count), strict=True))
    print(f"Of {trial_count} killed runs, {saving_count} were saving, and {exact_count} ended on the expected bytes.")
