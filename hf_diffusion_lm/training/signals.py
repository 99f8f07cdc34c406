"""Handling of SIGINT and SIGTERM: finish the step, save a checkpoint, and stop."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .. import distributed

# A second SIGINT within this timeout is the launcher's forwarded duplicate, and is ignored. A later one aborts without
# a checkpoint.
FORCE_EXIT_TIMEOUT_SECONDS = 5
_HANDLED_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class TrainingInterrupted(KeyboardInterrupt):
    """Raised by `DiffusionTrainer.train` after a signal, once the checkpoint is saved.

    Attributes:
        status (`int`): The conventional exit status, 128 plus the signal number.
    """

    def __init__(self, signal_number: int, checkpoint: str | None) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}. The run is saved in {checkpoint}.")
        self.status = 128 + signal_number


def init_worker_signals(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Make a data loader worker ignore signals to the process group, and then call `worker_init_fn`.

    A worker that exited on such a signal would crash the trainer before it saved a checkpoint.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if parent is not None and hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_wait_for_parent_sigterm, args=(parent.pid,), daemon=True).start()
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _wait_for_parent_sigterm(parent_pid: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent_pid:
        pass
    os._exit(0)


class SignalCallback(TrainerCallback):
    """Stops all ranks after the step in which any of them received SIGINT or SIGTERM.

    Attributes:
        stop_signal (`int`, *optional*): The signal that stopped the run. It is equal on all ranks.
    """

    def __init__(self) -> None:
        self.stop_signal: int | None = None
        self._received_signal: int | None = None
        self._received_time = 0.0
        # With one process, `accelerate launch` exits on SIGTERM without forwarding it, so its exit is monitored.
        self._launcher_pid = os.getppid() if "ACCELERATE_DYNAMO_BACKEND" in os.environ else None

    @contextmanager
    def install_signal_handlers(self) -> Iterator[None]:
        """Handle the signals until exit. Python allows this only in the main thread."""
        self.stop_signal = None
        self._received_signal = None
        signal_numbers = _HANDLED_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, self._handle_signal) for number in signal_numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._received_signal is None:
            self._received_signal = signal_number
            self._received_time = time.monotonic()
        elif signal_number == signal.SIGINT and time.monotonic() - self._received_time > FORCE_EXIT_TIMEOUT_SECONDS:
            raise KeyboardInterrupt

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Request a checkpoint and a stop if any rank has received a signal."""
        has_launcher_exited = self._launcher_pid not in (None, os.getppid())
        received_signal = self._received_signal or (signal.SIGTERM if has_launcher_exited else None)
        indicators = torch.tensor([int(received_signal == number) for number in _HANDLED_SIGNALS])
        counts = distributed.all_reduce_sum(indicators).tolist()
        self.stop_signal = next((number for number, count in zip(_HANDLED_SIGNALS, counts, strict=True) if count), None)
        if self.stop_signal is not None:
            control.should_save = True
            control.should_training_stop = True
            control.should_evaluate = False  # a job scheduler's grace period is short
