"""Train a text model with DPO to prefer continuations with more of one letter, and plot the result in dpo_text.png.

Also reports the bound on ordinary text, and how much shared noise lowers the variance of the gradient.
"""

import argparse
import random
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import transformers

import hf_diffusion_lm as hd
from hf_diffusion_lm.diffusion.rng import PerSequenceRNG, create_rng
from hf_diffusion_lm.posttraining.estimators import build_elbo_estimator

PROMPT_LENGTH = 16
COMPLETION_LENGTH = 32


def build_pairs(text, count):
    """Pair a passage's true continuation with another passage, and let the rule choose."""
    pairs = []
    while len(pairs) < count:
        starts = [random.randrange(PROMPT_LENGTH, len(text) - COMPLETION_LENGTH) for _ in range(2)]
        completions = [text[start : start + COMPLETION_LENGTH] for start in starts]
        rejected, chosen = sorted(completions, key=lambda completion: completion.count("e"))
        if chosen.count("e") > rejected.count("e"):
            pairs.append(
                {"prompt": text[starts[0] - PROMPT_LENGTH : starts[0]], "chosen": chosen, "rejected": rejected}
            )
    return pairs


def flatten_gradients(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients])


def measure_variance_ratio(trainer, pair, count):
    """Return the variance of one pair's gradient under independent noise, over that under the trainer's noise.

    Both take two forward passes for each sequence and model.
    """
    model = trainer.model.eval()
    batch = trainer.data_collator([pair])

    def compute_independent_loss():
        log_probs = [network.compute_log_probs(**batch, num_samples=2) for network in (model, trainer.ref_model)]
        chosen, rejected = trainer.args.beta * (log_probs[0] - log_probs[1])
        return -torch.nn.functional.logsigmoid(chosen - rejected)

    def compute_shared_loss():
        rng = PerSequenceRNG(create_rng(None, 1).keys.repeat(2))
        return trainer.compute_loss(model, {"estimator": build_elbo_estimator(model, batch, rng, 1)})

    def measure_variance(compute_loss):
        gradients = (torch.autograd.grad(compute_loss(), [*model.parameters()]) for _ in range(count))
        return float(torch.stack([*map(flatten_gradients, gradients)]).var(0).sum())

    return measure_variance(compute_independent_loss) / measure_variance(compute_shared_loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text_file", help="The last tenth is held out.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--variance_samples", type=int, default=24)
    args = parser.parse_args()
    transformers.set_seed(0)
    text = Path(args.text_file).read_text()
    held_out_text = text[len(text) * 9 // 10 :]
    model = transformers.AutoModel.from_pretrained(args.model)
    config = hd.DiffusionDPOConfig(
        "runs/dpo-text",
        max_steps=args.steps,
        eval_strategy="steps",
        eval_steps=0.25,
        eval_on_start=True,
        sample_steps=0,
    )
    trainer = hd.DiffusionDPOTrainer(
        model,
        args=config,
        train_dataset=build_pairs(text[: len(text) * 9 // 10], 32 * args.steps),
        eval_dataset=build_pairs(held_out_text, 128),
    )
    initial_bound = hd.evaluate_nelbo(model, held_out_text[:8192], 4)
    trainer.train()
    final_bound = hd.evaluate_nelbo(model, held_out_text[:8192], 4)
    entries = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    accuracies = [entry["eval_rewards/accuracies"] for entry in entries]
    print(f"Held-out preference accuracy: {accuracies[0]:.1%} -> {accuracies[-1]:.1%}")
    print(f"Bound on ordinary text: {initial_bound.nelbo:.3f} -> {final_bound.nelbo:.3f} nats per token")
    ratios = [measure_variance_ratio(trainer, pair, args.variance_samples) for pair in trainer.train_dataset[:6]]
    print(f"Gradient variance, independent over shared noise: {', '.join(f'{ratio:.1f}' for ratio in ratios)}")
    figure, axes = plt.subplots(figsize=(5, 3.2), layout="constrained")
    axes.plot([entry["step"] for entry in entries], accuracies, marker="o")
    axes.set(xlabel="Step", ylabel="Held-out preference accuracy", ylim=(0.4, 1))
    figure.savefig("dpo_text.png", dpi=130)


if __name__ == "__main__":
    main()
