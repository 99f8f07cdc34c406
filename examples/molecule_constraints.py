"""Measure a SMILES model's samples with and without the SMILES automaton, and decorate a scaffold. Needs RDKit."""

import argparse
import csv
import time
from collections import Counter

import transformers
from molecules import canonicalize_valid_smiles
from rdkit import RDLogger

import hf_diffusion_lm as hd

SCAFFOLD = "C1CC1[MASK*2-8]"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("training_csv", help="A CSV file with the column smiles.")
    parser.add_argument("--count", type=int, default=400, help="Samples per row of the table. Default: 400.")
    args = parser.parse_args()
    RDLogger.DisableLog("rdApp.*")
    pipe = transformers.pipeline("discrete-diffusion-generation", model=args.model)
    with open(args.training_csv, newline="") as file:
        training_smiles = set(canonicalize_valid_smiles(row["smiles"] for row in csv.DictReader(file)))

    automata = {
        "none": None,
        "check_valence=False": hd.build_smiles_automaton(pipe.tokenizer, check_valence=False),
        "smiles": hd.build_smiles_automaton(pipe.tokenizer),
    }
    print(f"| Steps | Automaton | Valid, of {args.count} | Unique, of those | Novel, of those | CPU ms per sample |")
    for num_steps in (4, 24):
        for name, automaton in automata.items():
            start_time = time.process_time()
            outputs = pipe(num_return_sequences=args.count, num_inference_steps=num_steps, automaton=automaton, seed=0)
            milliseconds = 1000 * (time.process_time() - start_time) / args.count
            valid_smiles = canonicalize_valid_smiles(output["generated_text"] for output in outputs)
            unique_smiles = set(valid_smiles)
            validity = len(valid_smiles) / args.count
            uniqueness = len(unique_smiles) / max(len(valid_smiles), 1)
            novelty = len(unique_smiles - training_smiles) / max(len(unique_smiles), 1)
            rates = f"{validity:.1%} | {uniqueness:.1%} | {novelty:.1%}"
            print(f"| {num_steps} | {name} | {rates} | {milliseconds:.0f} |", flush=True)

    outputs = pipe(SCAFFOLD, automaton="smiles", num_return_sequences=min(args.count, 100), seed=0)
    texts = [output["generated_text"] for output in outputs]
    valid_smiles = canonicalize_valid_smiles(texts)
    print(f"{SCAFFOLD}: {len(valid_smiles)} of {len(texts)} valid, {len(set(valid_smiles))} distinct:", *texts[:5])
    scaffold_length = len(pipe.tokenizer.encode(SCAFFOLD.partition("[MASK")[0]))
    print(
        "Span lengths:", sorted(Counter(len(pipe.tokenizer.encode(text)) - scaffold_length for text in texts).items())
    )


if __name__ == "__main__":
    main()
