"""Train four noising processes on the characters of a text for equal times, and plot their NELBOs in processes.png."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import hf_diffusion_lm_cli

PROCESS_FLAGS = {
    "absorbing": ["--process", "absorbing"],
    "uniform": ["--process", "uniform"],
    "marginal": ["--process", "marginal"],
    "mask + uniform": ["--matrix", "mask_uniform"],
}


def train_and_evaluate(text_file, minutes, flags):
    """Return the validation NELBO in bits per byte, and its standard error."""
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = ["--train_file", text_file, "--max_minutes", str(minutes), "--output_dir", output_directory]
        if exit_code := hf_diffusion_lm_cli.main(["train", "--tokenizer_name", "char", *arguments, *flags]):
            sys.exit(exit_code)
        results = json.loads(Path(output_directory, "all_results.json").read_text())
    bits_per_byte = results["eval_bits_per_byte"]
    return bits_per_byte, bits_per_byte * results["eval_nelbo_stderr"] / results["eval_nelbo"]


def save_plot(results, title):
    figure = Figure(figsize=(6, 2.5), layout="constrained")
    axes = figure.subplots()
    for name, (bits_per_byte, stderr) in results.items():
        axes.errorbar([bits_per_byte], [name], xerr=2 * stderr, fmt="o", color="C0", capsize=4, markersize=4)
    axes.set(xlabel="Validation NELBO in bits per byte, with 2 standard errors", title=title)
    axes.set_ylim(len(results) - 0.5, -0.5)
    figure.savefig("processes.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file")
    parser.add_argument("minutes", type=float, nargs="?", default=1, help="Training time per process. Default: 1.")
    args = parser.parse_args()
    results = {name: train_and_evaluate(args.text_file, args.minutes, flags) for name, flags in PROCESS_FLAGS.items()}
    save_plot(results, f"{Path(args.text_file).name}, {args.minutes:g} min each")
    for name, (bits_per_byte, stderr) in results.items():
        print(f"| {name} | {bits_per_byte:.3f} ± {stderr:.3f} |")


if __name__ == "__main__":
    main()
