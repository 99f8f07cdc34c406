"""Training throughput on long-tailed records, in non-padding tokens per second, with and without length buckets.

Without buckets, every record is padded with EOS to the sequence length.
"""

import argparse
from itertools import islice

import torch
from timing import measure_interleaved

import hf_diffusion_lm as hd
from hf_diffusion_lm.training.optimizer import MuonAdamW

BATCH_TOKENS = 2048  # the training command's default on a CPU
MIN_BATCH_SIZE = 4


def build_workload(data_options, num_steps):
    """Return a function that takes `num_steps` optimizer steps, and the number of non-padding tokens in them."""
    data = hd.prepare_data(hd.DataArguments(**data_options))
    config = hd.DiffusionLMConfig.from_size("tiny", training_loss="cross_entropy", **data.settings)
    model = hd.DiffusionLM(config).train()
    optimizer = MuonAdamW(model, 0.01, (0.9, 0.99), 1e-8, 0)
    batch_size = max(BATCH_TOKENS // data.mean_sequence_length, MIN_BATCH_SIZE)
    options = {"shuffle": True, "collate_fn": hd.DiffusionCollator(), "generator": torch.Generator().manual_seed(0)}
    batches = list(islice(torch.utils.data.DataLoader(data.train, batch_size, **options), num_steps))
    token_count = 0
    for batch in batches:
        is_text = (batch["input_ids"] != config.eos_token_id) & (batch.get("attention_mask", 1) != 0)
        token_count += int(is_text.sum()) + len(is_text)

    def train():
        for batch in batches:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train, token_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("--prompt_column")
    parser.add_argument("--completion_column")
    parser.add_argument("--steps", type=int, default=16)
    data_options = vars(parser.parse_args())
    num_steps = data_options.pop("steps")
    workloads = [build_workload(data_options | {"length_buckets": value}, num_steps) for value in (False, None)]
    durations = measure_interleaved([train for train, _ in workloads], 2)
    rates = [token_count / seconds for (_, token_count), seconds in zip(workloads, durations, strict=True)]
    print(f"{rates[0]:,.0f} tokens/s without buckets, {rates[1]:,.0f} by default: {rates[1] / rates[0]:.2f}x")


if __name__ == "__main__":
    main()
