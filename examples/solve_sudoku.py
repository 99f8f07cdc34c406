"""Measure the fraction of sudoku_test.csv that each sampler solves in 32 steps. Run prepare_sudoku.py first."""

import argparse
import csv
from statistics import fmean

import transformers

import hf_diffusion_lm  # noqa: F401  (registers the pipeline)

SAMPLING_OPTIONS = (
    *({"sampler": name} for name in ("ancestral", "remask", "threshold", "entropy_bound")),
    {"sampler": "threshold", "confidence_threshold": 0.999},
    {"sampler": "entropy_bound", "entropy_bound": 0.001},
    *({"sampler": "confidence", "confidence_by": metric} for metric in ("probability", "margin", "entropy")),
    {"sampler": "confidence", "block_length": 27},
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("count", type=int, nargs="?", help="The number of puzzles. Default: all.")
    args = parser.parse_args()
    with open("sudoku_test.csv", newline="") as file:
        rows = list(csv.DictReader(file))[: args.count]
    puzzles = [row["puzzle"] for row in rows]
    pipe = transformers.pipeline("discrete-diffusion-generation", model=args.model)
    batch_sizes = []
    embedding = pipe.model.get_input_embeddings()
    embedding.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))

    print(f"| Options | Solved, of {len(rows)} | Forward passes |")
    for options in SAMPLING_OPTIONS:
        batch_sizes.clear()
        outputs = pipe(puzzles, num_inference_steps=32, temperature=0, seed=0, return_full_text=False, **options)
        is_solved = [output["generated_text"] == row["solution"] for (output,), row in zip(outputs, rows, strict=True)]
        print(f"| {options} | {fmean(is_solved):.1%} | {sum(batch_sizes) / len(rows):.1f} |", flush=True)


if __name__ == "__main__":
    main()
