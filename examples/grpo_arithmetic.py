"""Improve a weak model of addition with GRPO, under the ELBO and under diffu-GRPO's one-step likelihood.

Both get the same CPU time. The held-out accuracies are plotted in grpo_arithmetic.png.
"""

import argparse
import copy
import random
import time
from dataclasses import replace

import datasets
import matplotlib.pyplot as plt
import torch
import transformers

import hf_diffusion_lm as hd
from hf_diffusion_lm.posttraining.estimators import stack_copies


class OneStepGRPOTrainer(hd.DiffusionGRPOTrainer):
    """Scores each completion with all of its tokens masked at once, as if they were independent."""

    def build_estimator(self, batch, rng):
        layout = self.policy.corrupt(**batch, generator=rng)
        ones = torch.ones_like(layout.noise_levels)
        noisy_ids = layout.clean_ids.masked_fill(layout.loss_mask, self.policy.config.mask_token_id)
        masked_copy = replace(layout, noisy_ids=noisy_ids, noise_levels=ones, nelbo_weights=ones)
        return stack_copies(self.policy, layout, [masked_copy])


class CpuTimeBudget(transformers.TrainerCallback):
    """Decays the learning rate to 0 over `seconds` of CPU time, which other jobs on the machine do not affect."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.deadline = time.process_time() + seconds

    def on_step_begin(self, args, state, control, optimizer, **kwargs):
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(self.deadline - time.process_time(), 0) / self.seconds

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= time.process_time() > self.deadline


def reward_correct_sum(completions, completion, **columns):
    return [float(actual == expected) for actual, expected in zip(completions, completion, strict=True)]


def measure_accuracy(model, rows):
    pipe = transformers.pipeline("discrete-diffusion-generation", model=model)
    outputs = pipe([row["prompt"] for row in rows], return_full_text=False, seed=0)
    completions = [samples[0]["generated_text"] for samples in outputs]
    return sum(reward_correct_sum(completions, [row["completion"] for row in rows])) / len(rows)


def train_initial_model(rows, steps):
    data = hd.prepare_data(datasets.Dataset.from_list(rows))
    fields = {"num_hidden_layers": 2, "absolute_positions": 16, "training_loss": "cross_entropy"}
    model = hd.DiffusionLM(hd.DiffusionLMConfig.from_size("tiny", **fields, **data.settings))
    model.tokenizer = data.tokenizer
    options = {"per_device_train_batch_size": 32, "learning_rate": 0.01, "weight_decay": 0.0}
    args = hd.DiffusionTrainingArguments(
        "runs/addition", max_steps=steps, save_strategy="no", sample_steps=0, **options
    )
    hd.DiffusionTrainer(model, args, train_dataset=data.train).train()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--initial_steps", type=int, default=200, help="Supervised steps before GRPO. Default: 200.")
    parser.add_argument("--seconds", type=float, default=60, help="CPU seconds of each GRPO run. Default: 60.")
    args = parser.parse_args()
    transformers.set_seed(0)
    rows = [{"prompt": f"{a:02}+{b:02}=", "completion": f"{a + b:03}"} for a in range(100) for b in range(100)]
    random.shuffle(rows)
    held_out_rows = rows[:1000]
    training_rows = rows[1000:]
    initial_model = train_initial_model(training_rows, args.initial_steps)
    accuracies = {"Before": measure_accuracy(initial_model, held_out_rows)}
    for name, trainer_class in (("One-step likelihood", OneStepGRPOTrainer), ("ELBO", hd.DiffusionGRPOTrainer)):
        model = copy.deepcopy(initial_model)
        options = {"max_steps": 10**6, "warmup_steps": 0, "lr_scheduler_type": "constant", "logging_steps": 100}
        config = hd.DiffusionGRPOConfig("runs/grpo-addition", save_strategy="no", **options)
        trainer = trainer_class(
            model, reward_correct_sum, config, training_rows, callbacks=[CpuTimeBudget(args.seconds)]
        )
        trainer.train()
        accuracies[name] = measure_accuracy(model, held_out_rows)
        print(f"{name}: {accuracies['Before']:.1%} -> {accuracies[name]:.1%} in {trainer.state.global_step} steps")
    figure, axes = plt.subplots(figsize=(5, 2), layout="constrained")
    axes.bar_label(axes.barh(list(accuracies), list(accuracies.values())), fmt="{:.1%}", padding=3)
    axes.set(xlabel="Held-out accuracy of two-digit addition", xlim=(0, 1.15))
    axes.invert_yaxis()
    figure.savefig("grpo_arithmetic.png", dpi=130)


if __name__ == "__main__":
    main()
