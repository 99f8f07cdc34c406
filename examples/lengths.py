"""Compare the lengths of a protein model's samples with those of the records that fit its context."""

import argparse
from itertools import product

import numpy as np
import transformers
from Bio import SeqIO
from scipy.stats import ks_2samp

import hf_diffusion_lm  # noqa: F401  (registers the pipeline)

PERCENTILES = [10, 50, 90]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("fasta_file")
    parser.add_argument("--count", type=int, default=500, help="Samples per row. Default: 500.")
    parser.add_argument("--steps", type=int, nargs="+", default=[64], help="Sampling steps. Default: 64.")
    args = parser.parse_args()
    pipe = transformers.pipeline("discrete-diffusion-generation", model=args.model)
    context_length = pipe.model.config.max_position_embeddings
    data_lengths = [len(record) for record in SeqIO.parse(args.fasta_file, "fasta") if len(record) < context_length]
    print(f"| Lengths | Percentiles {PERCENTILES} | Kolmogorov-Smirnov distance |")
    print(f"| Data | {np.percentile(data_lengths, PERCENTILES).round().tolist()} | |")
    for step_count, couple_eos in product(args.steps, (True, False)):
        outputs = pipe(num_return_sequences=args.count, num_inference_steps=step_count, couple_eos=couple_eos, seed=0)
        lengths = [len(output["generated_text"]) for output in outputs]
        percentiles = np.percentile(lengths, PERCENTILES).round().tolist()
        distance = ks_2samp(data_lengths, lengths).statistic
        print(f"| {step_count} steps, {couple_eos=} | {percentiles} | {distance:.3f} |", flush=True)


if __name__ == "__main__":
    main()
