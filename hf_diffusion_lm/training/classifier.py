"""`ClassifierTrainer`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.collator import DiffusionCollator
from ..evaluation.sequences import read_sequences
from ..generation.scheduler import DiscreteDiffusionScheduler
from ..models.classifier import DiffusionClassifier
from ..models.configuration import DiffusionLMConfig
from ..models.eval_mode import eval_mode
from ..models.modeling import IGNORE_INDEX
from .arguments import DiffusionTrainingArguments
from .trainer import DiffusionTrainer

EVALUATION_TIMES = (0.0, 0.25, 0.5, 0.75)


@dataclass
class _ClassifierCollator:
    """Converts a language model's labelled rows to a classifier's batch."""

    config: DiffusionLMConfig

    def __call__(self, rows: Sequence[Any]) -> dict[str, Tensor]:
        batch = DiffusionCollator()(rows)
        if "class_labels" not in batch:
            raise ValueError("A classifier's rows need class_labels.")
        input_ids = batch["input_ids"]
        editable_mask = batch["labels"] != IGNORE_INDEX
        attention_mask = batch.get("attention_mask", torch.ones_like(input_ids)) != 0
        if not self.config.records:  # a model of running text generates no EOS padding
            attention_mask &= ~(editable_mask & (input_ids == self.config.eos_token_id))
        return {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "editable_mask": editable_mask,
            "labels": batch["class_labels"],
        }


class ClassifierTrainer(DiffusionTrainer):
    """Trains a `DiffusionClassifier` on the labelled rows that train a class-conditional language model.

    `evaluate` returns the accuracy at t = 0, 0.25, 0.5 and 0.75, and the mean loss over those times.

    Args:
        model (`DiffusionClassifier`): The classifier.
        args (`DiffusionTrainingArguments`): The training arguments.
        options: The keyword arguments of `DiffusionTrainer`, except `data_collator`.
    """

    def __init__(self, model: DiffusionClassifier, args: DiffusionTrainingArguments, **options: object) -> None:
        if args.push_to_hub:
            raise ValueError("push_to_hub is for language models. After training, call classifier.push_to_hub.")
        super().__init__(model, args, _ClassifierCollator(model.config), **options)
        self.args.remove_unused_columns = False  # the collator reads class_labels, which `forward` does not take

    def iter_samples(self, count: int, *, timeout: float | None = None) -> Iterator[str]:
        """Yield nothing, since a classifier does not generate."""
        return iter(())

    def render_model_card(self, model_name: str | None = None, **options: Any) -> str:
        """Return a classifier's card, which has no generation snippet."""
        return super().render_model_card(model_name, is_classifier=True, **options)

    def _wrapper_moves_inputs(self) -> bool:
        return False  # a classifier takes no `NoisedBatch`

    def compute_evaluation_metrics(self, dataset: Any) -> dict[str, Any]:
        """Return the accuracy at each evaluation time, and the mean loss. Every call uses the same noise."""
        model = self.model
        batch_size = self.args.eval_batch_size
        num_timesteps = model.config.num_train_timesteps
        rows = [window.row for window in read_sequences(model, dataset, self.processing_class).windows]
        scheduler = DiscreteDiffusionScheduler.from_model(model)
        generator = torch.Generator().manual_seed(0)
        correct_counts = dict.fromkeys(EVALUATION_TIMES, 0)
        loss_sum = 0.0
        with eval_mode(model):
            for start in range(0, len(rows), batch_size):
                batch = self.data_collator(rows[start : start + batch_size])
                clean_ids = batch.pop("input_ids")
                editable_mask = batch.pop("editable_mask")
                for t in EVALUATION_TIMES:
                    grid_time = round(t * num_timesteps) / num_timesteps if num_timesteps else t
                    timesteps = editable_mask.double() * grid_time
                    noisy_ids = scheduler.add_noise(clean_ids, timesteps, generator, editable_mask)
                    output = model(noisy_ids, timesteps=timesteps, **batch)
                    correct_counts[t] += int((output.logits.argmax(-1).cpu() == batch["labels"]).sum())
                    loss_sum += float(output.loss) * len(clean_ids) / len(EVALUATION_TIMES)
        accuracies = {f"accuracy_at_{t:g}": count / len(rows) for t, count in correct_counts.items()}
        return {"loss": loss_sum / len(rows), **accuracies}
