"""The validation bound of the default recipe, and of that recipe with each part removed, at equal CPU time.

python benchmarks/ablations.py --seconds 60 -- --train_file my.txt --process uniform
"""

import argparse
import tempfile

import torch
from tables import print_table
from time_to_quality import train_with_cli
from timing import map_in_subprocesses

ABLATIONS = {
    "none": (),
    "noise_range": ("--training_noise_range", "0", "1"),
    "attention_interval": ("--attention_interval=1",),
    "embeddings": ("--tie_word_embeddings=false", "--embedding_scale=1"),
    "token_counts": ("--max_token_count=0",),
    "regularization": ("--dropout=0", "--weight_decay=0"),
    "size": ("--model_size=tiny",),
}
ABLATIONS["all"] = tuple(flag for flags in ABLATIONS.values() for flag in flags)


def train_without(name, seconds, flags):
    with tempfile.TemporaryDirectory() as output_directory:
        return train_with_cli(output_directory, None, seconds, *flags, *ABLATIONS[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60, help="The CPU time of each run. Default: 60.")
    parser.add_argument("--remove", nargs="+", choices=ABLATIONS, default=list(ABLATIONS), help="Default: each.")
    parser.add_argument("flags", nargs="*", help="After --, flags of diffusion-lm train.")
    args = parser.parse_args()
    runs = [(name, args.seconds, args.flags) for name in args.remove]
    nelbos = map_in_subprocesses(train_without, runs, torch.get_num_threads())
    rows = [(name, f"{nelbo:.4f}") for name, nelbo in zip(args.remove, nelbos, strict=True)]
    print_table(["Removed", "NELBO in nats per token"], rows)


if __name__ == "__main__":
    main()
