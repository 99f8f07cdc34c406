"""Download the published checkpoints, and check that each has a NELBO far below ln(vocab_size) on text of its domain.

Incorrectly loaded weights would score about ln(vocab_size).

python examples/check_published.py
"""

import math
import sys

import transformers

import hf_diffusion_lm as hd

PROSE = ["the company said on tuesday that it would raise prices next year, after a long fall in its profits. " * 2]
MOLECULES = ["CC(=O)OCC1CO1", "CC1CC(O)C1C#N", "O=CC1CC2OC2C1"]
TEXTS = {
    "kuleshov-group/mdlm-owt": PROSE,
    "kuleshov-group/udlm-lm1b": PROSE,
    "kuleshov-group/udlm-qm9": MOLECULES,
    "kuleshov-group/bd3lm-owt-block_size16": PROSE,
}
MAX_NELBO_FRACTION = 0.7


def main():
    failed_names = []
    for name, texts in TEXTS.items():
        pipe = transformers.pipeline("discrete-diffusion-generation", model=name)
        bound = hd.evaluate_nelbo(pipe.model, texts, num_samples=64)
        uniform_nelbo = math.log(pipe.model.config.vocab_size)
        print(f"{name}: {bound.nelbo:.2f} ± {bound.stderr:.2f} nats per token; ln(vocab_size) is {uniform_nelbo:.2f}")
        print(pipe(num_inference_steps=64, seed=0)[0]["generated_text"][:300])
        if not bound.nelbo < MAX_NELBO_FRACTION * uniform_nelbo:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"NELBO above {MAX_NELBO_FRACTION} ln(vocab_size): {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
