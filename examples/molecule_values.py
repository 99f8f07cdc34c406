"""Condition on logP: write its values for training, or draw requested against measured logP. Needs RDKit."""

import argparse
import csv
import random

import numpy as np
import transformers
from matplotlib.figure import Figure
from molecule_rewards import compute_logp
from rdkit import RDLogger

import hf_diffusion_lm  # noqa: F401  (registers the pipeline)


def write_values(args):
    with open(args.qm9_csv, newline="") as file:
        molecules = [row["smiles"] for row in csv.DictReader(file)]
    molecules = random.Random(0).sample(molecules, min(args.count, len(molecules)))
    rows = [(smiles, round(logp, 4)) for smiles in molecules if (logp := compute_logp(smiles)) is not None]
    with open("logp_values.csv", "w", newline="") as file:
        csv.writer(file).writerows([("smiles", "logp"), *rows])


def plot_values(args):
    pipe = transformers.pipeline("discrete-diffusion-generation", model=args.model, num_inference_steps=24, seed=0)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color="gray", linestyle=":", label="requested")
    print("| Guidance scale | Requested | Measured, mean ± standard deviation | Valid |")
    for offset, scale in ((-0.03, 1), (0.03, 2)):
        points = []
        outputs = pipe(value=args.values, guidance_scale=scale, num_return_sequences=args.count)
        for value, samples in zip(args.values, outputs, strict=True):
            measured = [logp for sample in samples if (logp := compute_logp(sample["generated_text"])) is not None]
            mean, deviation = (np.mean(measured), np.std(measured)) if measured else (np.nan, np.nan)
            points.append((value + offset, mean, deviation))
            print(f"| {scale} | {value:g} | {mean:.2f} ± {deviation:.2f} | {len(measured) / args.count:.0%} |")
        axes.errorbar(*zip(*points, strict=True), marker="o", capsize=3, label=f"guidance_scale={scale}")
    axes.set(xlabel="requested logP", ylabel="measured logP, mean ± standard deviation")
    axes.legend(frameon=False)
    figure.savefig("value_conditioning.png", dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    prepare_parser = commands.add_parser("prepare", help="Write logp_values.csv.")
    prepare_parser.add_argument("qm9_csv", help="A CSV file with the column smiles.")
    prepare_parser.add_argument("--count", type=int, default=40000, help="The number of molecules. Default: 40000.")
    prepare_parser.set_defaults(run=write_values)
    plot_parser = commands.add_parser("plot", help="Draw value_conditioning.png.")
    plot_parser.add_argument("model")
    plot_parser.add_argument("--values", type=float, nargs="+", default=[-2, -1, 0, 1, 2, 3])
    plot_parser.add_argument("--count", type=int, default=96, help="Samples per point. Default: 96.")
    plot_parser.set_defaults(run=plot_values)
    args = parser.parse_args()
    RDLogger.DisableLog("rdApp.*")
    args.run(args)


if __name__ == "__main__":
    main()
