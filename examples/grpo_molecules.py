"""Raise the logP of a SMILES model's molecules with GRPO, and plot the result in grpo_molecules.png. Needs RDKit."""

import argparse
import time

import matplotlib.pyplot as plt
import transformers
from molecules import canonicalize_valid_smiles
from prepare_logp import get_logp_label
from rdkit import RDLogger

import hf_diffusion_lm as hd


def reward_high_logp(completions, **columns):
    return [float(get_logp_label(smiles) == "high") for smiles in completions]


def measure_samples(model, count):
    """Return the fraction of samples that are valid with a high logP, and the fraction of those that are unique."""
    pipe = transformers.pipeline("discrete-diffusion-generation", model=model)
    samples = [output["generated_text"] for output in pipe(num_return_sequences=count, seed=0)]
    hits = canonicalize_valid_smiles(smiles for smiles in samples if get_logp_label(smiles) == "high")
    return len(hits) / count, len(set(hits)) / max(len(hits), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--count", type=int, default=512, help="Samples in each measurement. Default: 512.")
    args = parser.parse_args()
    RDLogger.DisableLog("rdApp.*")
    figure, axes = plt.subplots(figsize=(5, 3.2), layout="constrained")
    for seed in args.seeds:
        model = transformers.AutoModel.from_pretrained(args.model)
        initial_rate, _ = measure_samples(model, args.count)
        config = hd.DiffusionGRPOConfig(f"runs/grpo-molecules-{seed}", max_steps=args.steps, seed=seed)
        trainer = hd.DiffusionGRPOTrainer(model, reward_funcs=[reward_high_logp], args=config)
        start_time = time.process_time()
        trainer.train()
        minutes = (time.process_time() - start_time) / 60
        rate, uniqueness = measure_samples(model, args.count)
        print(f"Seed {seed}: {initial_rate:.1%} -> {rate:.1%}, {uniqueness:.1%} unique, {minutes:.1f} CPU minutes")
        entries = [entry for entry in trainer.state.log_history if "reward" in entry]
        axes.plot([entry["step"] for entry in entries], [entry["reward"] for entry in entries], label=f"seed {seed}")
    axes.set(xlabel="Step", ylabel="Valid, with logP of 1.5 or more", ylim=(0, 1))
    axes.legend()
    figure.savefig("grpo_molecules.png", dpi=130)


if __name__ == "__main__":
    main()
