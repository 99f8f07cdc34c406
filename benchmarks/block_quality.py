"""Quality against speed for each block size. The models train for equal times on the last of `--texts`."""

import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from matplotlib.figure import Figure
from tables import print_table
from time_to_quality import DENSE_SHAPE_FLAGS, train_with_cli
from timing import map_in_subprocesses, measure_seconds

import hf_diffusion_lm as hd

LENGTH = 128
REFERENCE_MODEL = "distilbert/distilgpt2"
TOKENS_PER_STEP = {1: [1], 4: [1, 2, 4], 16: [1, 2, 4, 8], None: [1, 2, 4, 8]}  # By block size.


class Point(NamedTuple):
    tokens_per_step: int
    tokens_per_second: float
    perplexity: float
    entropy: float


def train_block_model(output_directory, block_size, text_path, seconds):
    flags = ["--tokenizer_name=bpe", "--bpe_vocab_size=1024", *DENSE_SHAPE_FLAGS]
    if block_size is not None:
        flags.append(f"--block_size={block_size}")
    return train_with_cli(output_directory, text_path, seconds, *flags)


def iter_points(model_directory, block_size, num_samples):
    pipe = transformers.pipeline("discrete-diffusion-generation", str(model_directory), device="cpu")
    for tokens_per_step in TOKENS_PER_STEP[block_size]:
        num_steps = LENGTH // tokens_per_step
        generate = partial(pipe, num_inference_steps=num_steps, max_new_tokens=LENGTH, eos_token_id=[], seed=0)
        texts = [output["generated_text"] for output in generate(num_return_sequences=num_samples)]
        quality = hd.evaluate_samples(texts, REFERENCE_MODEL)
        tokens_per_second = LENGTH / measure_seconds(generate, 3)
        yield Point(tokens_per_step, tokens_per_second, quality.generative_perplexity, quality.entropy)


def save_plot(results, path):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    nelbo_axes, perplexity_axes = figure.subplots(1, 2)
    for name, nelbo, points in results:
        nelbo_axes.plot([points[0].tokens_per_second], [nelbo], "o", label=name)
        coordinates = [(point.tokens_per_second, point.perplexity) for point in points]
        perplexity_axes.plot(*zip(*coordinates, strict=True), "o-")
        for point, coordinate in zip(points, coordinates, strict=True):
            perplexity_axes.annotate(point.tokens_per_step, coordinate, xytext=(4, 4), textcoords="offset points")
    nelbo_axes.set(xlabel="Tokens per second, at 1 token per step", ylabel="NELBO, nats per token")
    nelbo_axes.legend(title="Block size")
    perplexity_axes.set(xlabel="Tokens per second (labels: tokens per step)", ylabel="Generative perplexity")
    figure.savefig(path, dpi=100)


def format_row(name, nelbo, points):
    return (
        name,
        f"{nelbo:.3f}",
        " / ".join(f"{point.tokens_per_step}" for point in points),
        " / ".join(f"{point.tokens_per_second:.0f}" for point in points),
        " / ".join(f"{point.perplexity:.0f}" for point in points),
        " / ".join(f"{point.entropy:.2f}" for point in points),
    )


def run_benchmark(args):
    seconds = 3 if args.quick else 120
    num_samples = 2 if args.quick else 32
    with tempfile.TemporaryDirectory() as directory:
        runs = [(Path(directory, str(size)), size, args.texts[-1], seconds) for size in TOKENS_PER_STEP]
        nelbos = map_in_subprocesses(train_block_model, runs, num_workers=torch.get_num_threads())
        results = [
            (str(block_size or "full"), nelbo, list(iter_points(model_directory, block_size, num_samples)))
            for (model_directory, block_size, *_), nelbo in zip(runs, nelbos, strict=True)
        ]
    save_plot(results, args.docs_directory / "images/blocks.png")
    column_names = ["Block size", "NELBO", "Tokens per step", "Tokens/s", "Generative perplexity", "Entropy"]
    table = print_table(column_names, [format_row(*result) for result in results])
    return table + "\n![NELBO and sample quality against speed](images/blocks.png)\n"
