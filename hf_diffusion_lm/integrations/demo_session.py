"""What the demo's controls do, without Gradio: their conversion to pipeline options, and a stream of live frames."""

import json
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from ..data.chats import Chat
from ..generation.outputs import GenerationStep
from ..pipelines.pipeline import DiscreteDiffusionPipeline
from ..pipelines.visualization.render import Span
from ..pipelines.visualization.trajectory import build_spans, get_visible_ids
from ..validation import validate_choice, validate_integer, validate_number

CONSTRAINT_KINDS = ("none", "regex", "JSON schema", "SMILES")
MAX_PROMPT_CHARACTERS = 2**16
MAX_NEW_TOKENS = 2**12
MAX_STEPS = 2**12
MAX_STEP_DELAY_SECONDS = 0.5

_FRAME_SECONDS = 0.05


@dataclass(frozen=True)
class DemoControls:
    """The value of each control. `None` selects the model's default."""

    max_new_tokens: int | None = None
    num_inference_steps: int | None = None
    seed: int | None = None
    sampler: str | None = None
    temperature: float | None = None
    step_delay: float = 0.0
    label: str | None = None
    value: str | None = None
    guidance_scale: float = 1.0
    constraint_kind: str = "none"
    pattern: str = ""

    def get_pipeline_options(self) -> dict[str, Any]:
        """Validate the controls, and return them as options of the pipeline."""
        validate_integer("max_new_tokens", self.max_new_tokens or 0, 0, MAX_NEW_TOKENS)
        validate_integer("num_inference_steps", self.num_inference_steps or 0, 0, MAX_STEPS)
        validate_number("step_delay", self.step_delay, 0, MAX_STEP_DELAY_SECONDS)
        validate_choice("constraint", self.constraint_kind, CONSTRAINT_KINDS)
        options: dict[str, Any] = {
            "max_new_tokens": self.max_new_tokens or None,
            "num_inference_steps": self.num_inference_steps or None,
            "num_return_sequences": 1,
            "seed": None if self.seed == -1 else self.seed,
            "sampler": self.sampler,
            "temperature": self.temperature,
            "label": self.label or None,
            "value": self.value or None,
            "guidance_scale": self.guidance_scale,
        }
        if self.constraint_kind == "regex":
            options["regex"] = self.pattern
        elif self.constraint_kind == "JSON schema":
            try:
                options["json_schema"] = dict(json.loads(self.pattern))
            except (ValueError, TypeError, RecursionError) as error:
                raise ValueError(f"The JSON schema is not a valid JSON object: {error}") from None
        elif self.constraint_kind == "SMILES":
            options["automaton"] = "smiles"
        return options


class DemoFrame(NamedTuple):
    """The sequence after `step` steps, and in the last frame the pipeline's `generated_text`."""

    step: int
    spans: list[Span]
    generated_text: str | Chat | None = None


class _GenerationCancelled(Exception):
    pass


def stream_frames(
    pipe: DiscreteDiffusionPipeline, prompt: str | Chat, controls: DemoControls
) -> Generator[DemoFrame, None, None]:
    """Generate in a thread, and yield its latest state at each frame. Closing the iterator stops the generation."""
    options = controls.get_pipeline_options()
    validate_integer("The number of characters in the prompt", len(str(prompt)), 0, MAX_PROMPT_CHARACTERS)
    latest_steps: deque[tuple[int, np.ndarray, np.ndarray]] = deque(maxlen=1)
    is_cancelled = Event()

    def record_step(state: GenerationStep) -> None:
        if is_cancelled.is_set():
            raise _GenerationCancelled
        latest_steps.append((state.step, get_visible_ids(state, 0), state.editable[0].numpy()))
        time.sleep(controls.step_delay)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(pipe, prompt, callback=record_step, **options)
        shown_step = None
        shown_ids = None
        try:
            while not wait([future], _FRAME_SECONDS).done:
                if latest_steps and latest_steps[0][0] != shown_step:
                    shown_step, token_ids, editable_mask = latest_steps[0]
                    previous_ids = token_ids if shown_ids is None else shown_ids
                    shown_ids = token_ids
                    yield DemoFrame(shown_step, build_spans(pipe.detokenizer, token_ids, previous_ids, editable_mask))
        finally:
            is_cancelled.set()
    (result,) = future.result()
    step, token_ids, editable_mask = latest_steps[0]
    yield DemoFrame(step, build_spans(pipe.detokenizer, token_ids, token_ids, editable_mask), result["generated_text"])
