"""`Trajectory`: a recording of one sequence's denoising steps."""

import os
from itertools import groupby
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...generation.outputs import GenerationStep
from ...validation import validate_choice
from ..console import replace_control_characters
from ..decoding import Detokenizer
from . import render
from .render import Frame, Span

MAX_FRAMES = 200
_HIDDEN_TOKEN_ID = -1
_DECODING_CONTEXT_LENGTH = 8
_MASK_CHARACTER = "░"


def get_visible_ids(state: GenerationStep, row: int) -> np.ndarray:
    """Copy the token ids `[length]` of a sequence, with -1 at the positions that are not part of its text."""
    return state.ids[row].masked_fill(~state.visible[row], _HIDDEN_TOKEN_ID).int().numpy()


def build_spans(
    detokenizer: Detokenizer, token_ids: np.ndarray, previous_ids: np.ndarray, editable_mask: np.ndarray
) -> list[Span]:
    """Decode the output of `get_visible_ids` into prompt, mask, changed and generated spans."""
    conditions = [~editable_mask, token_ids == detokenizer.tokenizer.mask_token_id, token_ids != previous_ids]
    kinds = np.select(conditions, ["prompt", "mask", "changed"], "generated")
    visible_mask = token_ids != _HIDDEN_TOKEN_ID
    tokens = zip(kinds[visible_mask].tolist(), token_ids[visible_mask].tolist(), strict=True)
    spans = []
    context_ids: list[int] = []
    for kind, group in groupby(tokens, lambda token: token[0]):
        span_ids = [token_id for _, token_id in group]
        if kind == "mask":
            text = _MASK_CHARACTER * len(span_ids)
        else:
            text = detokenizer.decode_span(context_ids[-_DECODING_CONTEXT_LENGTH:], span_ids)
            context_ids += span_ids
        spans.append(Span(replace_control_characters(text), kind))
    return spans


class Trajectory:
    """A callback for `generate` that records the steps that change one sequence. A notebook displays it as a player.

    Args:
        tokenizer (`PreTrainedTokenizerBase`): The model's tokenizer.
        row (`int`): The index of the sequence in the batch.
        detokenizer (`Detokenizer`, *optional*): A decoder to share between trajectories.

    Attributes:
        steps (`list[int]`): The index of each recorded step.
        ids (`list[np.ndarray]`): The token ids `[length]` after each recorded step, with -1 at padding.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, row: int = 0, *, detokenizer: Detokenizer | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.row = row
        self.steps: list[int] = []
        self.ids: list[np.ndarray] = []
        self._detokenizer = detokenizer or Detokenizer(tokenizer)
        self._editable_mask = np.zeros(0, dtype=bool)

    def __call__(self, state: GenerationStep) -> None:
        if state.step == 0:
            self.steps = []
            self.ids = []
            self._editable_mask = state.editable[self.row].numpy().copy()
        token_ids = get_visible_ids(state, self.row)
        if not self.ids or not np.array_equal(token_ids, self.ids[-1]):
            self.steps.append(state.step)
            self.ids.append(token_ids)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def texts(self) -> list[str]:
        """The text after each recorded step, with ░ for each mask token."""
        return ["".join(span.text for span in self._build_frame(index, index).spans) for index in range(len(self))]

    def build_frames(self) -> list[Frame]:
        """Return at most `MAX_FRAMES` frames: evenly spaced steps, then the result with no token highlighted."""
        if not self.ids:
            return [Frame(0, [])]
        indices = np.linspace(0, len(self) - 1, min(len(self), MAX_FRAMES - 1)).round().astype(int).tolist()
        pairs = zip([*indices, indices[-1]], [0, *indices], strict=True)
        return [self._build_frame(index, previous_index) for index, previous_index in pairs]

    def _build_frame(self, index: int, previous_index: int) -> Frame:
        spans = build_spans(self._detokenizer, self.ids[index], self.ids[previous_index], self._editable_mask)
        return Frame(self.steps[index], spans)

    def _repr_html_(self) -> str:
        return render.render_html(self.build_frames())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save an animation.

        Args:
            path (`str` or `os.PathLike`): A file name ending in `.html`, or in `.gif`, which needs matplotlib.
        """
        if validate_trajectory_path(path) == ".gif":
            render.save_gif(self.build_frames(), path)
        else:
            page = f'<!doctype html>\n<meta charset="utf-8">\n<title>Denoising</title>\n{self._repr_html_()}\n'
            Path(path).write_text(page, encoding="utf-8")


def validate_trajectory_path(path: str | os.PathLike[str]) -> str:
    """Raise unless a trajectory can be saved to `path`. Return its lowercase extension."""
    extension = Path(path).suffix.lower()
    validate_choice("trajectory file extension", extension, (".html", ".gif"))
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"The directory of {path} does not exist.")
    if extension == ".gif":
        render.validate_gif_support()
    return extension
