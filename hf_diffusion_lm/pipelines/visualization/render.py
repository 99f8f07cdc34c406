"""Rendering of a trajectory's frames as HTML and as a GIF."""

import os
import re
from html import escape
from importlib.util import find_spec
from typing import NamedTuple

COLORS = {"prompt": "#1f5fbf", "mask": "#b4bac2", "changed": "#d9480f", "generated": "#1c2024"}
_CAPTION_COLOR = "#666677"
_NUM_COLUMNS = 72
_FONT_SIZE = 16
_LINE_HEIGHT = 22
_MARGIN = 12
_ANIMATION_MILLISECONDS = 6000
_MIN_FRAME_MILLISECONDS = 40
_MAX_FRAME_MILLISECONDS = 400
_LAST_FRAME_MILLISECONDS = 2500
# The event handlers are constants: no generated text enters a script.
_SHOW_FRAME_SCRIPT = (
    "this.parentNode.querySelectorAll('pre').forEach((frame, index) => frame.hidden = index != this.value)"
)
_PLAY_SCRIPT = (
    "const slider = this.nextElementSibling; clearInterval(this.timer); slider.value = 0; slider.oninput(); "
    "this.timer = setInterval(() => { slider.stepUp(); slider.oninput(); "
    "if (slider.value == slider.max) clearInterval(this.timer) }, 100)"
)


class Span(NamedTuple):
    """Text with one style. `kind` is a key of `COLORS`."""

    text: str
    kind: str


class Frame(NamedTuple):
    """The text of one sequence after a denoising step."""

    step: int
    spans: list[Span]


class _Glyph(NamedTuple):
    line: int
    column: int
    character: str
    kind: str


def render_html(frames: list[Frame]) -> str:
    """Render a player with a slider. Without scripts, as in an untrusted notebook, it shows the last frame."""
    last_index = len(frames) - 1
    elements = []
    for index, frame in enumerate(frames):
        spans = "".join(f'<span style="color:{COLORS[kind]}">{escape(text)}</span>' for text, kind in frame.spans)
        attributes = 'style="white-space:pre-wrap;overflow-wrap:anywhere"' + (" hidden" if index < last_index else "")
        elements.append(f"<pre {attributes}><small>step {frame.step}</small>\n{spans}</pre>")
    return (
        f'<div style="background:#fff;color:{_CAPTION_COLOR};padding:12px;max-width:50em">'
        f'<button onclick="{escape(_PLAY_SCRIPT)}">Play</button> '
        f'<input type="range" aria-label="Step" min="0" max="{last_index}" value="{last_index}" '
        f'oninput="{escape(_SHOW_FRAME_SCRIPT)}">{"".join(elements)}</div>'
    )


def validate_gif_support() -> None:
    """Raise unless the optional dependencies of `save_gif` are installed."""
    if find_spec("matplotlib") is None:
        raise ValueError("Saving a GIF needs matplotlib, for its font and for Pillow: pip install matplotlib")


def _layout_glyphs(frame: Frame) -> list[_Glyph]:
    """Place each character on a monospace grid, wrapping lines between words. Line 0 holds the caption."""
    text = "".join(span.text for span in frame.spans).replace("\t", " ")
    kinds = [span.kind for span in frame.spans for _ in span.text]
    glyphs = []
    line = 1
    column = 0
    for match in re.finditer(rf"\S{{1,{_NUM_COLUMNS}}}|\s", text):
        word = match[0]
        if word == "\n" or column + len(word.strip()) > _NUM_COLUMNS:
            line += 1
            column = 0
        if word != "\n":
            for offset, character in enumerate(word):
                glyphs.append(_Glyph(line, column + offset, character, kinds[match.start() + offset]))
            column += len(word)
    return glyphs


def save_gif(frames: list[Frame], path: str | os.PathLike[str]) -> None:
    """Save `frames` as a looping GIF that pauses on the last frame."""
    from matplotlib.font_manager import findfont
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.truetype(str(findfont("DejaVu Sans Mono")), _FONT_SIZE)
    column_width = font.getlength("m")
    layouts = [_layout_glyphs(frame) for frame in frames]
    line_count = max((glyph.line for layout in layouts for glyph in layout), default=0) + 1
    size = (int((_NUM_COLUMNS + 1) * column_width) + 2 * _MARGIN, line_count * _LINE_HEIGHT + 2 * _MARGIN)
    images = []
    for frame, layout in zip(frames, layouts, strict=True):
        image = Image.new("RGB", size, "white")
        draw = ImageDraw.Draw(image)
        draw.text((_MARGIN, _MARGIN), f"step {frame.step}", _CAPTION_COLOR, font)
        for glyph in layout:
            position = (_MARGIN + glyph.column * column_width, _MARGIN + glyph.line * _LINE_HEIGHT)
            draw.text(position, glyph.character, COLORS[glyph.kind], font)
        images.append(image)
    duration = min(_MAX_FRAME_MILLISECONDS, max(_MIN_FRAME_MILLISECONDS, _ANIMATION_MILLISECONDS // len(images)))
    durations = [duration] * (len(images) - 1) + [_LAST_FRAME_MILLISECONDS]
    images[0].save(path, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0)
