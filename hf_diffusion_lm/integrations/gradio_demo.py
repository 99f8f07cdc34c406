"""A Gradio app for a diffusion language model.

Prompts, generated text and error messages appear only in text boxes, or escaped in the live view. None of them passes
through a component that renders Markdown.
"""

import os
from collections.abc import Iterator
from contextlib import closing
from html import escape
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from transformers import pipeline
from transformers.utils import logging

from ..data.chats import Chat
from ..generation.samplers import SAMPLERS
from ..models.modeling import DiffusionLM
from ..pipelines.pipeline import TASK, DiscreteDiffusionPipeline
from ..pipelines.visualization.render import COLORS, Span
from .demo_session import CONSTRAINT_KINDS, MAX_STEP_DELAY_SECONDS, DemoControls, stream_frames

if TYPE_CHECKING:
    import gradio

logger = logging.get_logger(__name__)

_MAX_QUEUED_REQUESTS = 16
_LIVE_VIEW_STYLE = (
    "background:#fff;border:1px solid #e4e4e7;border-radius:8px;padding:12px;min-height:9em;margin:0;"
    "font:16px/1.5 monospace;white-space:pre-wrap;overflow-wrap:anywhere"
)


def import_gradio() -> Any:
    """Import the optional dependency, or raise a `ValueError` that says how to install it."""
    if find_spec("gradio") is None:
        raise ValueError('The demo needs Gradio, which is in the extra "demo": pip install gradio')
    return import_module("gradio")


def _render_live_view(caption: str, spans: list[Span]) -> str:
    elements = "".join(f'<span style="color:{COLORS[kind]}">{escape(text)}</span>' for text, kind in spans)
    return f'<pre style="{_LIVE_VIEW_STYLE}"><small style="color:#667">{caption}</small>\n{elements}</pre>'


def _format_chat(chat: Chat) -> str:
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in chat)


def _create_controls(gr: Any, pipe: DiscreteDiffusionPipeline) -> dict[str, Any]:
    """Create a component for each field of `DemoControls` that applies to the model."""
    config = pipe.model.config
    defaults = pipe.model.generation_config
    is_absorbing = config.get_process().is_absorbing
    controls = {}
    with gr.Row():
        number_options = {"precision": 0, "min_width": 90}
        controls["max_new_tokens"] = gr.Number(0, label="New tokens", info="0: default", **number_options)
        controls["num_inference_steps"] = gr.Number(0, label="Steps", info="0: default", **number_options)
        controls["seed"] = gr.Number(-1, label="Seed", info="-1: random", **number_options)
    names = [
        name for name, factory in SAMPLERS.items() if is_absorbing or not getattr(factory, "absorbing_only", False)
    ]
    controls["sampler"] = gr.Dropdown(names, value=defaults.sampler or "ancestral", label="Sampler")
    temperature = defaults.build_filter().temperature
    controls["temperature"] = gr.Slider(0, max(temperature, 2), temperature, step=0.05, label="Temperature")
    if config.value_knots is not None:
        value_range = f"{config.value_knots[0]:g} to {config.value_knots[-1]:g}"
        controls["value"] = gr.Textbox(label="Value", placeholder=f"{config.value_name}, {value_range}")
    elif config.num_classes:
        class_names = config.class_names or list(map(str, range(config.num_classes)))
        controls["label"] = gr.Dropdown([("none", ""), *class_names], value="", label="Label")
    guidance_scale = 1 if defaults.guidance_scale is None else defaults.guidance_scale
    bounds = min(guidance_scale, 0), max(guidance_scale, 8)
    controls["guidance_scale"] = gr.Slider(*bounds, guidance_scale, step=0.1, label="Guidance scale")
    if is_absorbing:
        controls["constraint_kind"] = gr.Radio(list(CONSTRAINT_KINDS), value="none", label="Constraint")
        controls["pattern"] = gr.Textbox(label="Regex or JSON schema", placeholder=r"\d{1,4}", max_lines=12)
    controls["step_delay"] = gr.Slider(0, MAX_STEP_DELAY_SECONDS, 0.02, step=0.01, label="Delay per step, in seconds")
    return controls


def build_demo(model: DiffusionLM | DiscreteDiffusionPipeline | str | os.PathLike[str]) -> "gradio.Blocks":
    """Build the app of `diffusion-lm demo`, with Gradio's analytics off. Its `launch()` serves it.

    Args:
        model (`DiffusionLM`, `DiscreteDiffusionPipeline` or `str`): A model, its pipeline, directory or Hub id.

    Returns:
        `gradio.Blocks`: The app.
    """
    gr = import_gradio()
    if isinstance(model, DiffusionLM):
        model = DiscreteDiffusionPipeline(model, device=model.device)
    pipe = model if isinstance(model, DiscreteDiffusionPipeline) else pipeline(TASK, model=os.fspath(model))

    with gr.Blocks(title="Diffusion LM", analytics_enabled=False) as demo:
        gr.Markdown("# Diffusion LM")
        with gr.Row():
            with gr.Column(scale=3):
                with gr.Tab("Generate and infill"):
                    placeholder = "A text to continue. [MASK*4] is a span of 4 tokens, and [MASK*2-8] one of 2 to 8."
                    prompt = gr.Textbox(label="Prompt", placeholder=placeholder, lines=3)
                    generate_button = gr.Button("Generate", variant="primary")
                    result = gr.Textbox(label="Result", interactive=False, lines=2)
                with gr.Tab("Chat", visible=pipe.tokenizer.chat_template is not None):
                    transcript = gr.Textbox(label="Conversation", interactive=False, lines=6)
                    message = gr.Textbox(label="Message")
                    with gr.Row():
                        send_button = gr.Button("Send", variant="primary")
                        clear_button = gr.Button("Clear")
                error = gr.Textbox(label="Error", interactive=False, visible="hidden")
                live_view = gr.HTML(_render_live_view("The denoising steps appear here.", []), elem_id="live-view")
                stop_button = gr.Button("Stop")
            with gr.Column(scale=2):
                controls = _create_controls(gr, pipe)
        history = gr.State([])
        # Gradio's own cancellation can show an error, so Stop sets a flag that the generator reads.
        flags = gr.State({"is_stopped": False})

        def generate(inputs: dict[Any, Any], model_input: str | Chat) -> Iterator[dict[Any, Any]]:
            inputs[flags]["is_stopped"] = False
            yield {error: gr.update(value="", visible="hidden"), live_view: _render_live_view("Preparing", [])}
            settings = DemoControls(**{name: inputs[component] for name, component in controls.items()})
            try:
                with closing(stream_frames(pipe, model_input, settings)) as frames:
                    for step, spans, output in frames:
                        if inputs[flags]["is_stopped"]:
                            yield {live_view: _render_live_view(f"Stopped at step {step}", spans)}
                            return
                        updates = {live_view: _render_live_view(f"step {step}", spans)}
                        if isinstance(output, str):
                            updates[result] = output
                        elif output is not None:
                            updates |= {history: output, transcript: _format_chat(output), message: ""}
                        yield updates
            except Exception as exception:
                text = str(exception)
                if not isinstance(exception, ValueError):
                    logger.exception("Generation failed.")
                    text = f"Generation failed with {type(exception).__name__}. The server's log has the traceback."
                yield {error: gr.update(value=text, visible=True), live_view: _render_live_view("Stopped", [])}

        def generate_text(inputs: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
            yield {result: ""}
            yield from generate(inputs, inputs[prompt] or "")

        def generate_reply(inputs: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
            yield from generate(inputs, [*inputs[history], {"role": "user", "content": inputs[message] or ""}])

        event_options = {
            "inputs": {prompt, message, history, flags, *controls.values()},
            "outputs": [live_view, error, result, history, transcript, message],
            "concurrency_id": "model",
            "show_progress": "hidden",
        }
        gr.on([generate_button.click, prompt.submit], generate_text, **event_options)
        gr.on([send_button.click, message.submit], generate_reply, **event_options)
        gr.on([stop_button.click, clear_button.click], lambda values: values.update(is_stopped=True), flags)
        clear_button.click(lambda: ([], ""), outputs=[history, transcript])
    return demo.queue(max_size=_MAX_QUEUED_REQUESTS)
