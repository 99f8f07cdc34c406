"""The progress bar, and the losses, bounds and samples that are printed during training."""

from collections.abc import Callable, Iterable, Mapping

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState

from .arguments import DiffusionTrainingArguments as Arguments
from .time_budget import TimeBudgetCallback

_BAR_FORMAT = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def format_nelbo(metrics: Mapping[str, float], prefix: str = "eval") -> str:
    """Format the NELBO in the result of `DiffusionTrainer.evaluate`, with the conditions that qualify it."""
    text = f"{metrics[f'{prefix}_nelbo']:.4f} ± {metrics[f'{prefix}_nelbo_stderr']:.4f} nats per token"
    if metrics.get(f"{prefix}_is_label_conditional"):
        text += ", given the class label"
    if unknown_token_count := metrics.get(f"{prefix}_num_unknown_tokens"):
        text += f" (not a bound: {unknown_token_count:,} unknown tokens)"
    return text


class ProgressBarCallback(TrainerCallback):
    """Shows progress as a fraction of the run, since a run with `max_minutes` has no known step count.

    Args:
        time_budget (`TimeBudgetCallback`): The source of the progress.
        generate_samples (`Callable[[], Iterable[str]]`): Called on every rank at each `sample_steps` interval.
    """

    def __init__(self, time_budget: TimeBudgetCallback, generate_samples: Callable[[], Iterable[str]]) -> None:
        self._time_budget = time_budget
        self._generate_samples = generate_samples
        self._bar: tqdm | None = None

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Open the progress bar."""
        is_disabled = args.disable_tqdm or not state.is_world_process_zero
        initial = self._time_budget.progress
        self._bar = tqdm(total=1.0, initial=initial, bar_format=_BAR_FORMAT, disable=is_disabled, mininterval=1)

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Advance the progress bar, and print a sample if one is due."""
        if self._bar is not None:
            self._bar.update(min(self._time_budget.progress, 1) - self._bar.n)
        if control.should_training_stop or not self._is_sample_due(args.sample_steps, state.global_step):
            return
        for text in self._generate_samples():
            if state.is_world_process_zero:
                tqdm.write(f"Sample at step {state.global_step}: {text!r}")  # repr escapes control characters
        self._time_budget.pause_timer()

    def _is_sample_due(self, interval: float, step: int) -> bool:
        if interval >= 1:
            return step % round(interval) == 0
        return interval > 0 and self._time_budget.has_crossed_interval(interval)

    def on_log(
        self, args: Arguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        """Show the training loss and any NELBO in `logs`."""
        if not state.is_world_process_zero or self._bar is None:
            return
        if "loss" in logs:
            line = f"step {state.global_step}, loss {logs['loss']:.3f}"
            self._bar.set_postfix_str(line, refresh=False)
            if args.disable_tqdm:
                tqdm.write(line)
        for name in logs:
            if name.endswith("_nelbo"):
                tqdm.write(f"Step {state.global_step}: {name} {format_nelbo(logs, name.removesuffix('_nelbo'))}")

    def on_train_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Close the progress bar."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None
