"""Measure the validity, uniqueness and novelty of a SMILES model's samples, and draw molecules.png. Needs RDKit."""

import argparse
import csv

import transformers
from rdkit import Chem, RDLogger
from rdkit.Chem import Draw

import hf_diffusion_lm  # noqa: F401  (registers the pipeline)

SAMPLING_OPTIONS = (
    {},
    {"sampler": "confidence"},
    {"temperature": 0.6},
    {"block_length": 1},
    {"block_length": 1, "min_p": 0.1},  # molecules.png shows samples of the last entry.
)


def canonicalize_valid_smiles(smiles_strings):
    molecules = (Chem.MolFromSmiles(smiles) for smiles in smiles_strings if smiles)
    return [Chem.MolToSmiles(molecule) for molecule in molecules if molecule]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("training_csv")
    parser.add_argument("smiles_column")
    parser.add_argument("--count", type=int, default=1024, help="Samples per row of the table. Default: 1024.")
    args = parser.parse_args()
    RDLogger.DisableLog("rdApp.*")
    pipe = transformers.pipeline("discrete-diffusion-generation", model=args.model)
    with open(args.training_csv, newline="") as file:
        training_smiles = set(canonicalize_valid_smiles(row[args.smiles_column] for row in csv.DictReader(file)))

    print(f"| Options | Valid, of {args.count} | Unique, of those | Novel, of those |")
    for options in SAMPLING_OPTIONS:
        outputs = pipe(num_return_sequences=args.count, seed=0, **options)
        valid_smiles = canonicalize_valid_smiles(output["generated_text"] for output in outputs)
        unique_smiles = set(valid_smiles)
        validity = len(valid_smiles) / args.count
        uniqueness = len(unique_smiles) / max(len(valid_smiles), 1)
        novelty = len(unique_smiles - training_smiles) / max(len(unique_smiles), 1)
        print(f"| {options} | {validity:.1%} | {uniqueness:.1%} | {novelty:.1%} |", flush=True)
    if legends := valid_smiles[:18]:
        molecules = [Chem.MolFromSmiles(smiles) for smiles in legends]
        Draw.MolsToGridImage(molecules, molsPerRow=6, subImgSize=(150, 130), legends=legends).save("molecules.png")


if __name__ == "__main__":
    main()
