"""The time to reach a given standard error: `evaluate_nelbo` against dense.py's estimator, on the "mini" cases.

The variance depends on the model, so both estimators score the same one, trained briefly on the text file.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import torch
from dense import Dense
from timing import measure_seconds
from transformers import AutoTokenizer
from workloads import CASES, build_model, run_trainer

import hf_diffusion_lm as hd

TOKENIZER_NAMES = {"absorbing": "openai-community/gpt2", "uniform": "google-bert/bert-base-uncased"}
NUM_SAMPLES = 32


@torch.no_grad()
def compare_estimators(model, shape, input_ids):
    dense = Dense(shape)
    dense_seconds = measure_seconds(partial(dense.loss, input_ids), 3)

    def compute_log_probs(noisy_ids, timesteps):
        logits = model.process.mask_excluded_logits_(model(noisy_ids, timesteps=timesteps).logits)
        log_probs = logits.log_softmax(-1)
        return log_probs.mul_((noisy_ids == dense.mask)[..., None]) if dense.absorbing else log_probs

    dense.log_probs = compute_log_probs
    dense_variance = statistics.variance(dense.loss(input_ids).item() for _ in range(NUM_SAMPLES))

    start_time = time.perf_counter()
    bound = hd.evaluate_nelbo(model, input_ids, NUM_SAMPLES)
    seconds = (time.perf_counter() - start_time) / NUM_SAMPLES
    variance = bound.stderr**2 * NUM_SAMPLES
    print(
        f"{shape.process}: one noise sample takes {dense_seconds:.2f} s in dense.py and {seconds:.2f} s here, "
        f"with standard errors {dense_variance**0.5:.3f} and {variance**0.5:.3f}. "
        f"Speedup at equal error: {dense_seconds * dense_variance / (seconds * variance):.1f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", type=Path)
    text = parser.parse_args().text_file.read_text()
    for case in CASES["mini"]:
        shape = case.shape
        token_ids = AutoTokenizer.from_pretrained(TOKENIZER_NAMES[shape.process])(text)["input_ids"]
        sequences = torch.tensor(token_ids).unfold(0, shape.length, shape.length)
        model = build_model(shape, training_loss="cross_entropy")
        run_trainer(model, sequences[: -case.training_batch_size], max_minutes=0.5, per_device_train_batch_size=4)
        compare_estimators(model.eval(), shape, sequences[-case.training_batch_size :])


if __name__ == "__main__":
    main()
