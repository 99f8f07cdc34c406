"""Label each molecule by whether its logP (lipophilicity) is high, and write logp.csv. Needs RDKit."""

import argparse
import csv

from rdkit import Chem
from rdkit.Chem.Crippen import MolLogP

HIGH_LOGP_THRESHOLD = 1.5  # About the top tenth of QM9.


def get_logp_label(smiles):
    """Return "high" or "low", or None if `smiles` is invalid."""
    molecule = Chem.MolFromSmiles(smiles) if smiles else None
    if molecule is None:
        return None
    return "high" if MolLogP(molecule) >= HIGH_LOGP_THRESHOLD else "low"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qm9_csv", help="A CSV file with the column smiles.")
    with open(parser.parse_args().qm9_csv, newline="") as file:
        rows = [(row["smiles"], label) for row in csv.DictReader(file) if (label := get_logp_label(row["smiles"]))]
    with open("logp.csv", "w", newline="") as file:
        csv.writer(file).writerows([("smiles", "logp"), *rows])
    high_count = sum(label == "high" for _, label in rows)
    print(f"{high_count / len(rows):.1%} of {len(rows):,} molecules have a high logP.")


if __name__ == "__main__":
    main()
