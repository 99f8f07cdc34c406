"""Shared fixtures. No test uses the network: the Hub is a loopback server, and all caches are temporary."""

import os
import tempfile

import pytest
from helpers.loopback_hub import TOKEN, Hub

_HUB = Hub()
_CACHE_DIRECTORY = tempfile.TemporaryDirectory()

# The Hugging Face libraries read these variables at import time, so the fixtures below import lazily.
for _name in [name for name in os.environ if name.startswith("HF_")]:
    del os.environ[_name]
os.environ.update(
    HF_ENDPOINT=_HUB.url,
    HF_HOME=_CACHE_DIRECTORY.name,
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The models are tiny, and pytest workers run in parallel.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # Set it to 0 to enable the CUDA tests.


@pytest.fixture
def hub(monkeypatch):
    """The loopback Hub server, with a valid token in the environment. It is reset after the test."""
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield _HUB
    _HUB.repos.clear()
    _HUB.private.clear()
    _HUB.refuse_commits.clear()


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Seed torch's global generator, and change to an empty working directory."""
    import torch

    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    """A function that runs `diffusion-lm` in this process and returns its stdout, or its stderr if `fails=True`."""
    from hf_diffusion_lm_cli import main

    def run_command(*arguments, fails=False):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert exit_code == int(fails), captured.err
        return captured.err if fails else captured.out

    return run_command


@pytest.fixture
def train(command):
    """A function that runs `diffusion-lm train` on a tiny model for three steps, with `--output_dir run`."""
    from helpers.factories import QUICK_RUN_FLAGS, SMALL_MODEL_FLAGS

    def run_training(*arguments, fails=False):
        model_flags = () if "--model_name_or_path" in arguments else SMALL_MODEL_FLAGS
        return command("train", *QUICK_RUN_FLAGS, *model_flags, *arguments, fails=fails)

    return run_training
