"""`DiffusionDPOTrainer`: direct preference optimization with ELBO differences."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from .. import distributed
from ..data.collator import DiffusionCollator
from ..diffusion.rng import PerSequenceRNG, splitmix64
from ..models.eval_mode import eval_mode
from .base import PostTrainer
from .configuration import DiffusionDPOConfig
from .estimators import LogProbEstimator, build_elbo_estimator
from .preferences import PreferencePair, encode_preferences


def _collate_pairs(pairs: Sequence[PreferencePair]) -> dict[str, Tensor]:
    """Collate the chosen sequences, followed by the rejected ones."""
    return DiffusionCollator()([pair[side] for side in ("chosen", "rejected") for pair in pairs])


class DiffusionDPOTrainer(PostTrainer):
    """Trains a diffusion model on preference pairs, with TRL's dataset formats.

    The loss is `-log sigmoid(beta (d(chosen) - d(rejected)))`, where `d` is the policy's ELBO minus the reference's.
    As in VRPO, both models are scored under the same noise, with complementary masks under absorbing noise.

    Args:
        model (`DiffusionLM`, `peft.PeftModel` or `str`): The policy.
        ref_model (`DiffusionLM`, *optional*): The reference. Defaults to the initial model.
        args (`DiffusionDPOConfig`, *optional*): The options.
        train_dataset: Rows with `chosen` and `rejected`, and optionally `prompt`. All are texts, or all are chats.
        eval_dataset (*optional*): Rows of the same format, for `evaluate`.
        processing_class (`PreTrainedTokenizerBase`, *optional*): Defaults to the model's tokenizer.
        **options: Other keyword arguments of `transformers.Trainer`, such as `callbacks`.

    Attributes:
        num_dropped_pairs (`int`): The number of training pairs that are too long, and are not used.
    """

    args: DiffusionDPOConfig
    algorithm = "DPO"
    card_arguments = ("beta", "num_mc_samples", "rpo_alpha")
    printed_metrics = ("rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected")
    native_learning_rate = 1e-4  # GRPO's rate gives the same accuracy, and a much worse bound on ordinary text

    def __init__(
        self,
        model: nn.Module | str,
        ref_model: nn.Module | None = None,
        args: DiffusionDPOConfig | None = None,
        *,
        train_dataset: Iterable[Mapping[str, Any]] | None = None,
        eval_dataset: Iterable[Mapping[str, Any]] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(args, DiffusionDPOConfig | None) or not isinstance(ref_model, nn.Module | None):
            raise TypeError("Pass a DiffusionDPOConfig as args=, and a model or None as ref_model.")
        options |= {"data_collator": _collate_pairs, "eval_dataset": eval_dataset}
        super().__init__(model, ref_model, args or DiffusionDPOConfig(), processing_class, **options)
        self.num_dropped_pairs = 0
        if train_dataset is not None:
            self.train_dataset, self.num_dropped_pairs = self._encode_pairs(train_dataset)

    def _encode_pairs(self, dataset: Iterable[Mapping[str, Any]]) -> tuple[list[PreferencePair], int]:
        return encode_preferences(dataset, self.model.config, self.processing_class, self.args.max_length)

    def _build_estimator(self, batch: Mapping[str, Tensor], pair_keys: Tensor) -> LogProbEstimator:
        """A pair's two sequences share a key, so their noise is equal where their lengths are."""
        return build_elbo_estimator(self.policy, batch, PerSequenceRNG(pair_keys.repeat(2)), self.args.num_mc_samples)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], Tensor | None]:
        """Return the noised batches of one optimizer step, and the number of pairs over all ranks."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if not batches:
            return [], None
        pair_counts = [len(batch["input_ids"]) // 2 for batch in batches]
        # `Trainer` restores the global generator only after this call, so a resumed run could not rely on it.
        step_key = splitmix64(torch.tensor(self.args.seed), self.state.global_step)
        slots = torch.arange(sum(pair_counts)) * self.args.world_size + self.args.process_index
        inputs = [
            {"estimator": self._build_estimator(batch, pair_keys)}
            for batch, pair_keys in zip(batches, splitmix64(step_key, slots).split(pair_counts), strict=True)
        ]
        return inputs, distributed.all_reduce_sum(torch.tensor(sum(pair_counts)))

    def _compute_pair_losses(self, model: nn.Module, estimator: LogProbEstimator) -> Tensor:
        ref_log_probs = self.compute_reference_log_probs(estimator)
        log_probs = estimator.compute_log_probs(model, self._loss_fn)
        chosen_rewards, rejected_rewards = (self.args.beta * (log_probs - ref_log_probs)).chunk(2)
        chosen_log_probs, rejected_log_probs = log_probs.chunk(2)
        chosen_lengths, _ = estimator.token_counts.to(log_probs).clamp(min=1).chunk(2)
        margins = chosen_rewards - rejected_rewards
        self.record_metrics(
            {
                "rewards/chosen": chosen_rewards,
                "rewards/rejected": rejected_rewards,
                "rewards/margins": margins,
                "rewards/accuracies": (1 + margins.sign()) / 2,  # a tie counts one half
                "logps/chosen": chosen_log_probs,
                "logps/rejected": rejected_log_probs,
            }
        )
        return -F.logsigmoid(margins) - self.args.rpo_alpha * chosen_log_probs / chosen_lengths

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor:
        """Return the batch's share of the step's mean loss."""
        return self.reduce_losses(self._compute_pair_losses(model, inputs["estimator"]), num_items_in_batch)

    def compute_evaluation_metrics(self, dataset: Any) -> dict[str, Any]:
        """Return the loss, the preference accuracy and the implicit rewards. Each pair's noise depends on its index."""
        args = self.args
        pairs, num_dropped_pairs = self._encode_pairs(dataset)
        local_indices = torch.arange(len(pairs))[args.process_index :: args.world_size]
        with self.use_separate_metrics(), eval_mode(self.model):
            for indices in local_indices.split(args.per_device_eval_batch_size) if len(local_indices) else ():
                batch = _collate_pairs([pairs[index] for index in indices.tolist()])
                estimator = self._build_estimator(batch, splitmix64(torch.tensor(args.seed), indices))
                self.record_metrics({"loss": self._compute_pair_losses(self.model, estimator)})
            return self.pop_metrics() | {"num_dropped_pairs": num_dropped_pairs}
