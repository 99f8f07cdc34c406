"""Maximize logP by reward steering and by best-of-N sampling, and draw reward_steering.png. Needs RDKit."""

import argparse

import numpy as np
import transformers
from matplotlib.figure import Figure
from rdkit import Chem, RDLogger
from rdkit.Chem.Crippen import MolLogP

import hf_diffusion_lm  # noqa: F401  (registers the pipeline)

INVALID_REWARD = -1.0


def compute_logp(smiles):
    """Return the molecule's logP, or None if `smiles` is invalid."""
    molecule = Chem.MolFromSmiles(smiles) if smiles else None
    return None if molecule is None else MolLogP(molecule)


def score_logp(texts):
    return [INVALID_REWARD if logp is None else logp for logp in map(compute_logp, texts)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=64, help="Samples per point. Default: 64.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 8, 16, 32], help="The numbers of particles.")
    args = parser.parse_args()
    RDLogger.DisableLog("rdApp.*")
    pipe = transformers.pipeline("discrete-diffusion-generation", model=args.model, num_inference_steps=24, seed=0)
    batch_sizes = []
    pipe.model.trunk.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(inputs[0])))

    def generate_texts(count, **options):
        """Return the texts, and the forward passes of one sequence that each took on average."""
        batch_sizes.clear()
        texts = [output["generated_text"] for output in pipe(num_return_sequences=count, **options)]
        return texts, sum(batch_sizes) / count

    pool, passes_per_candidate = generate_texts(args.count * max(args.sizes))
    pool_rewards = np.array(score_logp(pool))
    points = {"best-of-N": [], "reward steering": []}
    print("| Method | N | Forward passes per sample | Mean reward | Distinct |")
    for size in args.sizes:
        best_indices = pool_rewards[: args.count * size].reshape(-1, size).argmax(1) + size * np.arange(args.count)
        results = {
            "best-of-N": ([pool[index] for index in best_indices], size * passes_per_candidate),
            "reward steering": generate_texts(
                args.count, reward_fn=score_logp, num_particles=size, reward_temperature=0.1
            ),
        }
        for method, (texts, passes) in results.items():
            rewards = score_logp(texts)
            stderr = np.std(rewards, ddof=1) / len(rewards) ** 0.5
            points[method].append((passes, np.mean(rewards), stderr))
            reward = f"{np.mean(rewards):.2f} ± {stderr:.2f}"
            print(f"| {method} | {size} | {passes:.0f} | {reward} | {len(set(texts))} of {len(texts)} |", flush=True)

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for method, method_points in points.items():
        axes.errorbar(*zip(*method_points, strict=True), marker="o", capsize=3, label=method)
    axes.set(xscale="log", xlabel="forward passes per sample", ylabel="mean logP, ± standard error")
    axes.legend(frameon=False)
    figure.savefig("reward_steering.png", dpi=100)


if __name__ == "__main__":
    main()
