"""accelerate launch training/train.py [RECIPE.yaml] [flags], which is the same as `diffusion-lm train`."""

import sys

from hf_diffusion_lm_cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
