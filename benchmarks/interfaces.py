"""The overhead of each interface over the call that it wraps, on a small and a large input."""

import contextlib
import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tables import print_table
from timing import measure_seconds, measure_time_ratio
from workloads import build_character_model, run_trainer, sample_with_scheduler

import hf_diffusion_lm as hd
import hf_diffusion_lm_cli
from hf_diffusion_lm.training.optimizer import MuonAdamW

LEARNING_RATE = 1e-4


class Size(NamedTuple):
    preset: str
    num_characters: int
    length: int
    num_batches: int
    training_batch_size: int
    sampling_batch_size: int
    num_steps: int
    num_rounds: int


SIZES = {"Small": Size("tiny", 300, 96, 60, 20, 1, 48, 5), "Large": Size("small", 8000, 200, 4, 4, 3, 12, 3)}


def train_with_plain_loop(model, batches):
    """Loss, gradient, clipping and the Trainer's optimizer, without EMA."""
    optimizer = MuonAdamW(model.train(), LEARNING_RATE, (0.9, 0.99), 1e-8, 0.0)
    for input_ids in batches:
        model(input_ids, labels=input_ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()


def train_with_trainer(model, batches):
    run_trainer(
        model,
        batches.flatten(0, 1),
        max_steps=len(batches),
        per_device_train_batch_size=batches.shape[1],
        learning_rate=LEARNING_RATE,
        use_cpu=True,
        bf16=False,
    )


@torch.no_grad()
def compute_losses(model, batches):
    model.eval()
    for input_ids in batches:
        model(input_ids, labels=input_ids)


def run_cli(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as stderr:
        if hf_diffusion_lm_cli.main(list(arguments)):
            raise RuntimeError(f"diffusion-lm {arguments[0]} failed: {stderr.getvalue()}")


def build_comparisons(size, model_directory):
    """Return a description -> (interface, wrapped call) dictionary."""
    model = build_character_model(size.preset, size.num_characters, size.length)
    model.save_pretrained(model_directory)
    batches = torch.randint(10, size.num_characters, (size.num_batches, size.training_batch_size, size.length))
    options = {"num_return_sequences": size.sampling_batch_size, "num_inference_steps": size.num_steps}
    flags = [f"--{name}={value}" for name, value in options.items()]
    generate = partial(model.generate, **options)
    scheduler_loop = partial(sample_with_scheduler, model, size.sampling_batch_size, size.num_steps)
    pipe = transformers.pipeline("discrete-diffusion-generation", model, device="cpu")
    # The first calls import modules.
    generate()
    train_with_trainer(model, batches[:1])
    return {
        "Trainer / plain loop": (
            partial(train_with_trainer, model, batches),
            partial(train_with_plain_loop, model, batches),
        ),
        "`evaluate_nelbo` / as many calls of `forward`": (
            partial(hd.evaluate_nelbo, model, batches.flatten(0, 1), 1, batch_size=size.training_batch_size),
            partial(compute_losses, model, batches),
        ),
        "Pipeline / `generate`": (partial(pipe, **options), generate),
        "Scheduler loop on `predict` / `generate`": (partial(scheduler_loop, use_predict=True), generate),
        "Scheduler loop on dense logits / `generate`": (partial(scheduler_loop, use_predict=False), generate),
        "CLI, with loading but not imports / `generate`": (
            partial(run_cli, "generate", model_directory, "--device=cpu", *flags),
            generate,
        ),
    }


def measure_command_seconds(*command):
    return measure_seconds(partial(subprocess.run, command, capture_output=True, check=True))


def run_benchmark(args):
    sizes = {"Small": SIZES["Small"]._replace(num_rounds=1)} if args.quick else SIZES
    rows = {}
    for size in sizes.values():
        with tempfile.TemporaryDirectory() as model_directory:
            for description, pair in build_comparisons(size, model_directory).items():
                ratio = measure_time_ratio(*pair, size.num_rounds)
                rows.setdefault(description, [description]).append(f"{ratio:.2f}")
    table = print_table(["Time ratio", *sizes], rows.values())
    help_seconds = measure_command_seconds(Path(sys.executable).with_name("diffusion-lm"), "train", "--help")
    import_seconds = measure_command_seconds(sys.executable, "-c", "import hf_diffusion_lm")
    return (
        f"{table}\n`--help` takes {help_seconds:.2f} s, "
        f"and importing the library, with torch, {import_seconds:.1f} s.\n"
    )
