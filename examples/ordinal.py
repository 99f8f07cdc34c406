"""Compare Gaussian and uniform noise on ordinal tokens, smooth curves with 64 levels, and plot ordinal.png."""

import argparse
import math
import tempfile

import torch
from matplotlib.figure import Figure

import hf_diffusion_lm as hd

NUM_LEVELS = 64
LENGTH = 64
PROCESS_FIELDS = {
    "gaussian": {
        "process": "matrix",
        "rate_matrix": hd.gaussian_rates(NUM_LEVELS),
        "noise_schedule": "mutual_information",
    },
    "uniform": {"process": "uniform"},
}


def generate_curves(count):
    """Return quantized sums of three low-frequency sinusoids and Gaussian noise."""
    phases = torch.rand(count, 3, 1) * 2 * math.pi
    angles = phases + torch.linspace(0, 2 * math.pi, LENGTH) * torch.arange(1, 4)[:, None]
    signal = 11 * (torch.rand(count, 3, 1) * angles.sin()).sum(1) + 0.5 * torch.randn(count, LENGTH)
    return (signal + NUM_LEVELS / 2).clamp(0, NUM_LEVELS - 1).long()


def train_model(process_fields, dataset, minutes):
    config = hd.DiffusionLMConfig.from_size(
        "tiny",
        vocab_size=NUM_LEVELS,
        max_position_embeddings=LENGTH,
        hidden_size=64,
        training_loss="cross_entropy",
        **process_fields,
    )
    model = hd.DiffusionLM(config)
    with tempfile.TemporaryDirectory() as output_directory:
        args = hd.DiffusionTrainingArguments(output_directory, max_minutes=minutes, save_strategy="no")
        hd.DiffusionTrainer(model, args, train_dataset=dataset).train()
    return model


def compute_jump_rate(curves):
    """Return the fraction of adjacent tokens that differ by more than 10 levels."""
    return (curves.diff().abs() > 10).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float, nargs="?", default=1, help="Training time per process. Default: 1.")
    parser.add_argument("--steps", type=int, default=256, help="Sampling steps. Default: 256.")
    args = parser.parse_args()
    torch.manual_seed(0)
    dataset = [{"input_ids": curve} for curve in generate_curves(50_000)]
    validation_curves = generate_curves(256)
    figure = Figure(figsize=(9, 2.5), layout="constrained")
    data_axes, *sample_axes = figure.subplots(1, 3, sharey=True)
    data_axes.plot(validation_curves[:4].T)
    data_axes.set_title("data")
    for (name, process_fields), axes in zip(PROCESS_FIELDS.items(), sample_axes, strict=True):
        model = train_model(process_fields, dataset, args.minutes)
        bound = hd.evaluate_nelbo(model, validation_curves)
        samples = model.generate(num_return_sequences=32, num_inference_steps=args.steps, seed=0).cpu()
        print(
            f"{name}: {bound.nelbo:.3f} ± {bound.stderr:.3f} nats per token; jumps over 10 levels: "
            f"{compute_jump_rate(samples):.2%} (data {compute_jump_rate(validation_curves):.2%})"
        )
        axes.plot(samples[:4].T)
        axes.set_title(f"{name} noise: {bound.nelbo:.2f} nats per token")
    figure.savefig("ordinal.png", dpi=100)


if __name__ == "__main__":
    main()
