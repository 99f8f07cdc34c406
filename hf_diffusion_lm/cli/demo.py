"""Try a model in the browser: prompts, infilling, chat and constraints, with the denoising shown live."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..integrations.gradio_demo import build_demo, import_gradio
from ..validation import cli_field, validate_integer
from .loading import LoadingArguments
from .parsing import CommandParser, build_arguments


@dataclass
class DemoArguments:
    """The flags of the web server, which accepts connections from this machine only."""

    port: int | None = cli_field(None, "The port on 127.0.0.1. Default: the first free one from 7860.")


def build_parser() -> CommandParser:
    """Build the parser of `diffusion-lm demo`."""
    groups = {"Server": DemoArguments, "Model loading": LoadingArguments}
    return CommandParser("demo", __doc__, groups, positionals={"model": "A model directory, or an id on the Hub."})


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm demo` until it is interrupted."""
    options = build_parser().parse_options(arguments)
    port = build_arguments(DemoArguments, options).port
    if port is not None:
        validate_integer("port", port, 1, 65535)
    import_gradio()  # fails before the model is loaded
    demo = build_demo(build_arguments(LoadingArguments, options).load_model(options["model"]))
    # Each argument overrides an environment variable with which Gradio would open the server to others.
    _, url, _ = demo.launch(
        server_name="127.0.0.1",
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        footer_links=[],
        run_history=False,
        quiet=True,
        prevent_thread_lock=True,
    )
    print(f"The demo is at {url} (Ctrl+C stops it).", flush=True)
    demo.block_thread()
