"""`DiffusionGRPOTrainer`: group-relative policy optimization with sequence-level ELBO ratios."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from .. import distributed
from ..data.collator import DiffusionCollator
from ..diffusion.rng import PerSequenceRNG, splitmix64
from ..training.checkpoints import CheckpointManifest
from .base import PostTrainer
from .configuration import DiffusionGRPOConfig
from .estimators import LogProbEstimator, build_elbo_estimator, build_left_to_right_estimator
from .rewards import RewardError, RewardFunction, call_reward_function, compute_advantages, get_reward_name
from .rollouts import PromptRow, Rollout, RolloutGenerator

_EVALUATION_ROUND = -1  # training rounds count from 0
_NOISE_RNG_COUNTER = -11  # generation uses other counters of the same keys
_MAX_PRINTED_CHARACTERS = 300


@dataclass
class RolloutBuffer:
    """One rank's rollouts of one round, in JSON types so that a checkpoint can hold them between iterations."""

    round_index: int
    sequences: list[dict[str, list[int]]]
    advantages: list[float]
    old_log_probs: list[float]


def compute_grpo_losses(
    log_probs: Tensor,
    old_log_probs: Tensor,
    ref_log_probs: Tensor | None,
    advantages: Tensor,
    token_counts: Tensor,
    args: DiffusionGRPOConfig,
) -> tuple[Tensor, Tensor]:
    """Return each sequence's loss, and whether its ratio was clipped. All tensors have shape `[batch_size]`.

    With `r = exp((log_probs - old_log_probs) / L)`, as in ESPO, the loss is
    `-min(r A, clip(r) A) + beta (log_probs - ref_log_probs)^2 / (2 L)`. On-policy, the last term's gradient is that of
    `beta KL(policy, reference) / L`. Unlike the usual estimator, it has no exponential to amplify the ELBO's noise.
    """
    lengths = token_counts.clamp(min=1)
    ratios = ((log_probs - old_log_probs) / lengths).exp()
    epsilon_high = args.epsilon if args.epsilon_high is None else args.epsilon_high
    objectives = ratios * advantages
    clipped_objectives = ratios.clamp(1 - args.epsilon, 1 + epsilon_high) * advantages
    is_clipped = clipped_objectives < objectives
    losses = -torch.where(is_clipped, clipped_objectives, objectives)
    if ref_log_probs is not None:
        losses = losses + args.beta * (log_probs - ref_log_probs).square() / (2 * lengths)
    return losses, is_clipped


class DiffusionGRPOTrainer(PostTrainer):
    """Trains a diffusion model to maximize reward functions, with TRL's dataset format and reward signature.

    Each round samples `num_generations` completions of each prompt, and takes `num_iterations` optimizer steps on
    them. The policy, the old policy and the reference are scored under the same noise.

    Args:
        model (`DiffusionLM`, `peft.PeftModel` or `str`): The policy.
        reward_funcs (`Callable` or `list[Callable]`): Each is called as `f(prompts, completions, **columns)`, and
            returns one number per completion, or `None` where it does not apply. It may also take `completion_ids`.
        args (`DiffusionGRPOConfig`, *optional*): The options.
        train_dataset (*optional*): Rows with a `prompt` that is a text or a chat. By default there is no prompt.
        eval_dataset (*optional*): Rows of the same format, for `evaluate`.
        processing_class (`PreTrainedTokenizerBase`, *optional*): Defaults to the model's tokenizer.
        ref_model (`DiffusionLM`, *optional*): The reference. Defaults to the initial model.
        **options: Other keyword arguments of `transformers.Trainer`, such as `callbacks`.
    """

    args: DiffusionGRPOConfig
    algorithm = "GRPO"
    card_arguments = ("beta", "num_generations", "num_iterations", "epsilon", "likelihood", "temperature")
    printed_metrics = ("reward", "kl", "completions/mean_length", "completions/unique_fraction")

    def __init__(
        self,
        model: nn.Module | str,
        reward_funcs: RewardFunction | Sequence[RewardFunction],
        args: DiffusionGRPOConfig | None = None,
        train_dataset: Iterable[Mapping[str, Any] | str] | None = None,
        eval_dataset: Iterable[Mapping[str, Any] | str] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        ref_model: nn.Module | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(args, DiffusionGRPOConfig | None):
            raise TypeError(f"args must be a DiffusionGRPOConfig, got {type(args).__name__}.")
        args = args or DiffusionGRPOConfig()
        self.reward_funcs = list(reward_funcs) if isinstance(reward_funcs, Sequence) else [reward_funcs]
        if not self.reward_funcs or not all(map(callable, self.reward_funcs)):
            raise ValueError(f"reward_funcs must be a function or a list of functions, got {reward_funcs!r:.80}.")
        weights = args.reward_weights or [1.0] * len(self.reward_funcs)
        if len(weights) != len(self.reward_funcs):
            raise ValueError(f"reward_weights lists {len(weights)} weights for {len(self.reward_funcs)} functions.")
        if train_dataset is None and args.max_steps < 0:
            raise ValueError("Without a train_dataset there are no epochs: set max_steps or max_minutes.")
        rows = [{"prompt": ""}] if train_dataset is None else list(train_dataset)
        super().__init__(
            model, ref_model, args, processing_class, train_dataset=rows, eval_dataset=eval_dataset, **options
        )
        self._reward_weights = torch.tensor(weights, dtype=torch.float64)
        self._rollout_generator = RolloutGenerator(self.policy, self.processing_class, self.args)
        self._prompt_rows = self._rollout_generator.encode_rows(rows)
        self._buffer: RolloutBuffer | None = None
        self._latest_completions: list[str] = []

    def get_train_dataloader(self) -> DataLoader:
        """Return a placeholder with one item per batch of an epoch. `get_batch_samples` selects the prompts."""
        args = self.args
        round_count = -(-len(self._prompt_rows) * args.num_generations // args.generation_batch_size)
        batch_count = round_count * args.num_iterations * args.gradient_accumulation_steps
        return DataLoader(range(batch_count), batch_size=1)  # type: ignore[arg-type]

    def _get_stream_state(self) -> dict[str, object] | None:
        is_between_iterations = self.state.global_step % self.args.num_iterations != 0
        return asdict(self._buffer) if self._buffer is not None and is_between_iterations else None

    def _read_stream_state(self, checkpoint: str | None) -> None:
        states = getattr(checkpoint and CheckpointManifest.read(checkpoint), "stream_states", None) or []
        state = states[self.args.process_index] if len(states) == self.args.world_size else None
        self._buffer = RolloutBuffer(**state) if state else None

    def _get_slots(self, count: int) -> Tensor:
        """Return this rank's consecutive share of `count` completions."""
        return torch.arange(count).tensor_split(self.args.world_size)[self.args.process_index]

    def _get_rng_keys(self, round_index: int, slots: Tensor) -> Tensor:
        """Return keys that depend only on the seed, the round and the slot, and so not on the number of ranks."""
        return splitmix64(splitmix64(torch.tensor(self.args.seed), round_index), slots)

    def _select_rows(self, round_index: int, slots: Tensor) -> list[PromptRow]:
        """Return the prompt of each slot. The rounds read a new permutation of the dataset in each epoch."""
        args = self.args
        row_count = len(self._prompt_rows)
        positions = (round_index * args.generation_batch_size + slots) // args.num_generations
        epochs = positions // row_count
        data_seed = args.seed if args.data_seed is None else args.data_seed
        indices = torch.empty_like(positions)
        for epoch in epochs.unique().tolist():
            order = splitmix64(splitmix64(torch.tensor(~data_seed), epoch), torch.arange(row_count)).argsort()
            indices[epochs == epoch] = order[positions[epochs == epoch] % row_count]
        return [self._prompt_rows[index] for index in indices.tolist()]

    def _generate_and_score(self, rows: list[PromptRow], rng_keys: Tensor) -> tuple[list[Rollout], Tensor]:
        """Return this rank's rollouts, and the total rewards of all ranks' rollouts. Records their metrics."""
        batch_size = self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps
        with self.accelerator.autocast():
            rollouts = self._rollout_generator.generate_rollouts(rows, rng_keys, batch_size) if rows else []
        names = dict.fromkeys(name for row in rows for name in row.columns if name != "prompt")
        arguments: dict[str, object] = {name: [row.columns.get(name) for row in rows] for name in names}
        arguments["prompts"] = [row.encoded.prompt for row in rows]
        arguments["completions"] = [rollout.completion for rollout in rollouts]
        arguments["completion_ids"] = [rollout.completion_ids for rollout in rollouts]
        arguments["trainer_state"] = self.state
        error = None
        local_rewards = []
        try:
            local_rewards = [call_reward_function(f, arguments, len(rows)) if rows else [] for f in self.reward_funcs]
        except RewardError as reward_error:
            error = reward_error
        # Every rank must stop if one fails, or the others would wait for it.
        texts = [repr((rollout.completion, row.encoded.prompt)) for rollout, row in zip(rollouts, rows, strict=True)]
        results = distributed.all_gather_object((local_rewards, texts, error and str(error)))
        for _, _, message in results:
            if message:
                raise error or RewardError(message)

        rewards = torch.cat([torch.tensor(values, dtype=torch.float64) for values, _, _ in results], 1)
        totals = (self._reward_weights[:, None] * rewards).nansum(0).masked_fill(rewards.isnan().all(0), torch.nan)
        unique_count = len({text for _, rank_texts, _ in results for text in rank_texts})
        metrics = {f"rewards/{get_reward_name(f)}/mean": r for f, r in zip(self.reward_funcs, rewards, strict=True)}
        metrics["reward"] = totals
        metrics["reward_std"] = totals.view(-1, self.args.num_generations).std(1)
        metrics["completions/mean_length"] = torch.tensor([len(rollout.completion_ids) for rollout in rollouts])
        metrics["completions/unique_fraction"] = torch.tensor(unique_count / len(totals))
        self.record_metrics(metrics)
        step = max(len(rollouts) // max(self.args.num_completions_to_print, 1), 1)
        # repr escapes control characters.
        self._latest_completions = [
            f"  reward {reward:.3f}: {rollout.completion!r:.{_MAX_PRINTED_CHARACTERS}}"
            for rollout, reward in zip(rollouts[::step], totals[::step].tolist(), strict=False)
        ][: self.args.num_completions_to_print]
        return rollouts, totals

    def build_estimator(self, batch: Mapping[str, Tensor], rng: PerSequenceRNG) -> LogProbEstimator:
        """Return the estimator of the log-probabilities of a collated `batch`. Override it to try another."""
        if self.args.likelihood == "left_to_right":
            return build_left_to_right_estimator(self.policy, batch, rng)
        return build_elbo_estimator(self.policy, batch, rng, self.args.num_mc_samples)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], Tensor | None]:
        """Return the batches of one optimizer step, from new rollouts if the step starts a round."""
        args = self.args
        placeholders, _ = super().get_batch_samples(({} for _ in epoch_iterator), num_batches, device)
        if not placeholders:
            return [], None
        self.time_budget.on_step_begin(args, self.state, self.control)  # rollouts count as training time
        round_index = self.state.global_step // args.num_iterations
        slots = self._get_slots(args.generation_batch_size)
        rng_keys = self._get_rng_keys(round_index, slots)
        if self._buffer is None or self._buffer.round_index != round_index:
            rollouts, rewards = self._generate_and_score(self._select_rows(round_index, slots), rng_keys)
            advantages = compute_advantages(rewards, args.num_generations, args.scale_rewards)[slots]
            sequences = [{"input_ids": rollout.input_ids, "labels": rollout.labels} for rollout in rollouts]
            self._buffer = RolloutBuffer(round_index, sequences, advantages.tolist(), [])

        batches = []
        for start in range(0, len(slots), args.per_device_train_batch_size):
            part = slice(start, start + args.per_device_train_batch_size)
            rng = PerSequenceRNG(splitmix64(rng_keys[part], _NOISE_RNG_COUNTER))
            estimator = self.build_estimator(DiffusionCollator()(self._buffer.sequences[part]), rng)
            batches.append({"estimator": estimator, "part": part})
        return batches, torch.tensor(args.generation_batch_size)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor:
        """Return the batch's share of the step's mean loss; see `compute_grpo_losses`."""
        assert self._buffer is not None
        estimator = inputs["estimator"]
        part = inputs["part"]
        ref_log_probs = self.compute_reference_log_probs(estimator) if self.args.beta else None
        log_probs = estimator.compute_log_probs(model, self._loss_fn)
        if len(self._buffer.old_log_probs) <= part.start:  # in a round's first step, the policy is the old policy
            self._buffer.old_log_probs += log_probs.tolist()
        losses, is_clipped = compute_grpo_losses(
            log_probs,
            log_probs.new_tensor(self._buffer.old_log_probs[part]),
            ref_log_probs,
            log_probs.new_tensor(self._buffer.advantages[part]),
            estimator.token_counts.to(log_probs),
            self.args,
        )
        self.record_metrics({"clip_ratio": is_clipped})
        if ref_log_probs is not None:
            self.record_metrics({"kl": log_probs - ref_log_probs})
        return self.reduce_losses(losses, num_items_in_batch)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Log `logs`, and print the latest completions with an entry of the training loss."""
        super().log(logs, start_time)
        if "learning_rate" in logs and self.is_world_process_zero():
            for line in self._latest_completions:
                tqdm.write(line)

    def compute_evaluation_metrics(self, dataset: Any) -> dict[str, Any]:
        """Return the reward, length and uniqueness of `num_generations` seeded completions of each prompt."""
        rows = self._rollout_generator.encode_rows(dataset)
        slots = self._get_slots(len(rows) * self.args.num_generations)
        with self.use_separate_metrics():
            local_rows = [rows[index] for index in (slots // self.args.num_generations).tolist()]
            self._generate_and_score(local_rows, self._get_rng_keys(_EVALUATION_ROUND, slots))
            return self.pop_metrics()
