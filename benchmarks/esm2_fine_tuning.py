"""Fine-tune ESM-2 as a diffusion model, and compare its bound and its motif infilling before and after.

python benchmarks/esm2_fine_tuning.py proteins.fasta [--minutes 5] [--output_dir runs/esm2]

The results are in docs/pretrained.md. If the output directory has a finished model, only the comparison runs.
"""

import argparse
import random
from pathlib import Path

import transformers
from Bio import SeqIO

import hf_diffusion_lm as hd
import hf_diffusion_lm_cli

MODEL_NAME = "facebook/esm2_t6_8M_UR50D"
MAX_RESIDUES = 250
TEST_COUNT = 24
NUM_SAMPLES = 4
# The first 80 residues of human KRAS, with its P-loop (GAGGVGKS) masked.
MOTIF_PROMPT = "MTEYKLVVV[MASK*8]ALTIQLIQNHFVDEYDPTIEDSYRKQVVIDGETCLLDILDTAGQEEYSAMRDQYMRTGEGFLC"
SCAFFOLD_PROMPT = "M[MASK*20]GAGGVGKS[MASK*20]A"


def read_sequences(path):
    """Return the distinct short sequences of a FASTA file, shuffled."""
    sequences = sorted({str(record.seq) for record in SeqIO.parse(path, "fasta") if len(record) <= MAX_RESIDUES})
    random.Random(0).shuffle(sequences)
    return sequences


def train_model(sequences, minutes, output_directory):
    train_file = output_directory.with_suffix(".fasta")
    train_file.parent.mkdir(parents=True, exist_ok=True)
    train_file.write_text("".join(f">{index}\n{sequence}\n" for index, sequence in enumerate(sequences)))
    flags = {
        "model_name_or_path": MODEL_NAME,
        "train_file": train_file,
        "max_seq_length": 256,
        "max_minutes": minutes,
        "per_device_train_batch_size": 8,
        "validation_fraction": 0.004,
        "sample_steps": 0,
        "disable_tqdm": True,
        "output_dir": output_directory,
    }
    if exit_status := hf_diffusion_lm_cli.main(["train", *(f"--{name}={value}" for name, value in flags.items())]):
        raise SystemExit(exit_status)


def print_results(label, model, sequences):
    rows = [
        {"input_ids": token_ids, "labels": [-100, *token_ids[1:-1], -100]}
        for token_ids in model.tokenizer(sequences)["input_ids"]
    ]
    for protocol, inputs in (("residues, given the length", rows), ("records, with the length", sequences)):
        bound = hd.evaluate_nelbo(model, inputs, NUM_SAMPLES)
        print(f"{label}, {protocol}: {bound.nelbo:.3f} ± {bound.stderr:.3f} nats per token", flush=True)
    pipe = transformers.pipeline("discrete-diffusion-generation", model=model)
    print(f"{label}, motif:", pipe(MOTIF_PROMPT, sampler="confidence", temperature=0)[0]["generated_text"])
    print(f"{label}, scaffold:", pipe(SCAFFOLD_PROMPT, temperature=1, seed=0)[0]["generated_text"], flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fasta_file")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/esm2"))
    args = parser.parse_args()
    sequences = read_sequences(args.fasta_file)
    print(f"{len(sequences) - TEST_COUNT} sequences for training, {TEST_COUNT} held out")
    if not (args.output_dir / "config.json").exists():
        train_model(sequences[TEST_COUNT:], args.minutes, args.output_dir)
    model = transformers.AutoModel.from_pretrained(args.output_dir)
    print_results("after", model, sequences[:TEST_COUNT])
    # The pretrained weights are scored in the same record layout.
    model.load_state_dict(hd.DiffusionLM.from_backbone(MODEL_NAME).state_dict())
    print_results("before", model, sequences[:TEST_COUNT])


if __name__ == "__main__":
    main()
