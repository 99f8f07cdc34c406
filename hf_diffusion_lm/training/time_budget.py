"""Training progress by steps or by `max_minutes`, and the learning-rate schedule that follows it."""

import time
from collections.abc import Callable

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, get_scheduler

from .. import distributed
from .arguments import DiffusionTrainingArguments as Arguments

# The length of the underlying step-based schedule, onto which progress is mapped.
_SCHEDULE_STEPS = 100_000
_CONTROL_FLAGS = {"logging": "should_log", "eval": "should_evaluate", "save": "should_save"}


class TimeBudgetCallback(TrainerCallback):
    """Measures training time, excluding logging, evaluation, sampling and saving, and enforces `max_minutes`.

    Attributes:
        elapsed_seconds (`float`): The training time, as measured by rank 0.
        progress (`float`): The completed fraction of the run, by steps or time, whichever is larger.
    """

    def __init__(self) -> None:
        self.reset_timer()

    def reset_timer(self, elapsed_seconds: float = 0.0, progress: float = 0.0) -> None:
        """Start a run, or continue one from the values in a checkpoint."""
        self.elapsed_seconds = elapsed_seconds
        self.progress = progress
        self._previous_progress = progress
        self._last_save_seconds = elapsed_seconds
        self._start_time: float | None = None

    def pause_timer(self) -> None:
        """Exclude the time until the next step begins."""
        self._start_time = None

    def is_exhausted(self, args: Arguments, state: TrainerState) -> bool:
        """Return whether `max_minutes` or `max_steps` has been reached."""
        is_out_of_time = args.max_minutes is not None and self.elapsed_seconds / 60 / args.max_minutes >= 1
        return is_out_of_time or state.global_step >= state.max_steps

    def has_crossed_interval(self, fraction: float) -> bool:
        """Return whether the last step crossed a multiple of `fraction` of the run."""
        return int(self.progress / fraction + 1e-9) > int(self._previous_progress / fraction + 1e-9)

    def on_train_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Recompute the intervals, since a resumed state holds those of the earlier arguments."""
        state.compute_steps(args, state.max_steps)

    def on_step_begin(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Start the timer if it is paused."""
        if self._start_time is None:
            self._start_time = time.perf_counter()

    def on_optimizer_step(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Update the progress before the scheduler reads it."""
        now = time.perf_counter()
        # All ranks use rank 0's time, so that they agree on the learning rate, the checkpoints and the last step.
        duration = 0.0 if distributed.get_rank() or self._start_time is None else now - self._start_time
        self.elapsed_seconds += float(distributed.all_reduce_sum(torch.tensor(duration, dtype=torch.float64)))
        self._start_time = now
        self._previous_progress = self.progress
        self.progress = (state.global_step + 1) / state.max_steps
        if args.max_minutes is not None:
            self.progress = min(max(self.progress, self.elapsed_seconds / 60 / args.max_minutes), 1.0)

    def on_step_end(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Request the logging, evaluation, checkpoint or stop that is due."""
        is_finished = self.progress >= 1
        control.should_training_stop |= is_finished
        for action, flag in _CONTROL_FLAGS.items():
            if args.max_minutes is not None and getattr(args, f"{action}_strategy") == "steps":
                interval = getattr(args, f"{action}_steps")
                is_due = self.has_crossed_interval(interval) if 0 < interval < 1 else getattr(control, flag)
                setattr(control, flag, is_finished or is_due)
        is_save_overdue = self.elapsed_seconds - self._last_save_seconds >= 60 * args.save_minutes
        control.should_save |= args.save_strategy != "no" and is_save_overdue

    def on_log(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Pause the timer."""
        self.pause_timer()

    on_evaluate = on_log

    def on_save(self, args: Arguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Pause the timer, and restart the `save_minutes` interval."""
        self.pause_timer()
        self._last_save_seconds = self.elapsed_seconds

    def create_scheduler(self, args: Arguments, optimizer: torch.optim.Optimizer) -> LRScheduler:
        """Return `args.lr_scheduler_type` as a function of progress. A `warmup_steps` of 1 or more counts steps."""
        warmup_fraction = args.warmup_steps if args.warmup_steps < 1 else 0
        warmup_steps = round(warmup_fraction * _SCHEDULE_STEPS)
        scheduler = get_scheduler(
            args.lr_scheduler_type, optimizer, warmup_steps, _SCHEDULE_STEPS, args.lr_scheduler_kwargs
        )
        if not isinstance(scheduler, LambdaLR):
            return scheduler  # it depends on a metric, not on the step

        def rescale_schedule(schedule: Callable[..., float]) -> Callable[[int], float]:
            def compute_factor(step: int) -> float:
                return schedule(self.progress * _SCHEDULE_STEPS) * min(1, (step + 1) / max(args.warmup_steps, 1))

            return compute_factor

        return LambdaLR(optimizer, [rescale_schedule(schedule) for schedule in scheduler.lr_lambdas])
