"""A live view of the denoising steps in a terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ...generation.outputs import GenerationStep
from ..decoding import Detokenizer
from .trajectory import build_spans, get_visible_ids

_STYLES = {"prompt": "blue", "mask": "dim", "changed": "bold red", "generated": ""}
_MAX_VISIBLE_SEQUENCES = 8
# A small model would finish before its steps could be seen.
_MIN_DURATION_SECONDS = 3
_MAX_STEP_DELAY_SECONDS = 0.2


class LiveView:
    """A generation callback that redraws the first sequences of the batch after each step."""

    def __init__(self, detokenizer: Detokenizer, live: Live) -> None:
        self._detokenizer = detokenizer
        self._live = live
        self._previous_ids: list[np.ndarray] = []
        self._start_time = 0.0

    def __call__(self, state: GenerationStep) -> None:
        current_ids = [get_visible_ids(state, row) for row in range(min(len(state.ids), _MAX_VISIBLE_SEQUENCES))]
        if state.step == 0:
            self._start_time = time.monotonic()
        if state.step == 0 or np.shape(current_ids) != np.shape(self._previous_ids):
            self._previous_ids = current_ids
        lines = [Text(f"step {state.step}", "dim")]
        for row, token_ids in enumerate(current_ids):
            spans = build_spans(self._detokenizer, token_ids, self._previous_ids[row], state.editable[row].numpy())
            lines.append(Text.assemble(*((span.text, _STYLES[span.kind]) for span in spans)))
        self._previous_ids = current_ids
        self._live.update(Text("\n").join(lines), refresh=True)
        if self._live.console.is_terminal:
            self._delay_step(state)

    def _delay_step(self, state: GenerationStep) -> None:
        remaining = (state.unsettled * state.timesteps[:, None]).sum() / state.editable.sum().clamp(min=1)
        delay = self._start_time + _MIN_DURATION_SECONDS * (1 - float(remaining)) - time.monotonic()
        time.sleep(min(_MAX_STEP_DELAY_SECONDS, max(0, delay)))


@contextmanager
def open_live_view(detokenizer: Detokenizer) -> Iterator[LiveView]:
    """Yield a callback that draws on standard error. The view is erased on exit."""
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:
        yield LiveView(detokenizer, live)
