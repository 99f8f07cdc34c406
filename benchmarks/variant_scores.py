"""Compare `score_variants` with ESM-2's own masked marginals on real proteins. docs/variants.md has the results.

python benchmarks/variant_scores.py PROTEINS.fasta
"""

import argparse
import time
from itertools import islice

import torch
from Bio import SeqIO
from tables import print_table
from transformers import AutoModelForMaskedLM, AutoTokenizer

import hf_diffusion_lm as hd

MODEL_NAME = "facebook/esm2_t6_8M_UR50D"


@torch.no_grad()
def compute_reference_scores(model, tokenizer, sequence, variants):
    """Mask one position per forward pass of the stock model."""
    input_ids = tokenizer(sequence, return_tensors="pt").input_ids
    log_probs = {}
    for position in range(1, len(sequence) + 1):
        masked_ids = input_ids.index_fill(1, torch.tensor(position), tokenizer.mask_token_id)
        log_probs[position] = model(masked_ids).logits[0, position].log_softmax(0)
    scores = []
    for variant in variants:
        wild_type_id, mutant_id = tokenizer.convert_tokens_to_ids([variant[0], variant[-1]])
        position_log_probs = log_probs[int(variant[1:-1])]
        scores.append(position_log_probs[mutant_id] - position_log_probs[wild_type_id])
    return torch.stack(scores)


def compare_scans(sequences):
    reference = AutoModelForMaskedLM.from_pretrained(MODEL_NAME)
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = hd.DiffusionLM.from_backbone(MODEL_NAME)
    for sequence in sequences:
        variants = hd.list_substitutions(sequence)
        start_time = time.perf_counter()
        actual = hd.score_variants(model, sequence, variants)
        seconds = time.perf_counter() - start_time
        difference = (actual - compute_reference_scores(reference, tokenizer, sequence, variants)).abs().max()
        yield str(len(sequence)), f"{len(variants):,}", f"{difference:.1e}", f"{seconds:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fasta")
    parser.add_argument("--num_proteins", type=int, default=3)
    parser.add_argument("--max_length", type=int, default=130, help="Longer proteins are skipped.")
    args = parser.parse_args()
    sequences = (str(record.seq) for record in SeqIO.parse(args.fasta, "fasta") if len(record) <= args.max_length)
    column_names = ["Residues", "Variants", "Largest difference, nats", "Seconds"]
    print_table(column_names, compare_scans(islice(sequences, args.num_proteins)))


if __name__ == "__main__":
    main()
