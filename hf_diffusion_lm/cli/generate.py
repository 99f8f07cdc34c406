"""Generate text: unconditionally, by continuing a prompt, by infilling its [MASK*n] spans, or by editing it."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from .. import distributed
from ..data.arguments import ReadingArguments
from ..data.chats import Chat
from ..data.examples import Example
from ..pipelines.console import print_on_main_process
from ..pipelines.pipeline import DiscreteDiffusionPipeline
from ..pipelines.requests import IndexedResult
from ..pipelines.visualization.terminal import open_live_view
from ..pipelines.visualization.trajectory import validate_trajectory_path
from ..validation import cli_field
from .loading import LoadingArguments
from .output import format_json_line, open_jsonl_writer, validate_output_path
from .parsing import CommandParser, build_arguments
from .sampling_arguments import SamplingArguments, build_option_field


@dataclass
class PromptArguments:
    """The flags that give the prompts."""

    prompt: str = cli_field("", "The text to continue, or to infill if it has [MASK*n] spans.")
    chat: bool = cli_field(False, "Send each text prompt as a user message, and print the reply.")
    infill: bool = cli_field(True, "false treats [MASK*n] as literal text.")
    strength: float | None = cli_field(None, "Edit the prompt: 0 keeps it, and 1 regenerates all of it.")
    prompt_file: str | None = cli_field(None, "A file with one prompt or chat per record. Answers are not sent.")


@dataclass
class PromptFileArguments:
    """The fields of `ReadingArguments` that apply to `--prompt_file`."""

    file_format: str | None = cli_field(None, "The format of --prompt_file. Default: from its extension.")
    prompt_column: str | None = cli_field(None, "The column of prompts. Default: one with a conventional name.")
    text_column: str | None = cli_field(None, "The column of prompts, in a file without answers.")
    messages_column: str | None = cli_field(None, "The column of chats. A final assistant reply is not sent.")
    label_column: str | None = cli_field(None, "The column of class names to condition on.")
    value_column: str | None = cli_field(None, "The column of values to condition on.")


@dataclass
class GenerateArguments:
    """The flags that control the number of samples and the output."""

    num_return_sequences: int | None = build_option_field("num_return_sequences")
    seed: int | None = cli_field(None, "The random seed. Default: a different one in each run.")
    batch_size: int | None = cli_field(None, "The maximum sequences per forward pass. It does not affect the samples.")
    output: str | None = cli_field(None, "Write the samples to this new JSONL file as they finish, and print none.")
    json: bool = cli_field(False, "Print one JSON line per sample.")
    watch: bool = cli_field(False, "Show the denoising steps live.")
    trajectory: str | None = cli_field(None, "Save the first sample's denoising steps to this new .html or .gif file.")


def build_parser() -> CommandParser:
    """Build the parser of `diffusion-lm generate`."""
    groups = {
        "Prompt": PromptArguments,
        "Prompt file": PromptFileArguments,
        "Output": GenerateArguments,
        "Sampling": SamplingArguments,
        "Model loading": LoadingArguments,
    }
    return CommandParser("generate", __doc__, groups, positionals={"model": "A model directory, or an id on the Hub."})


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm generate`."""
    options = build_parser().parse_options(arguments)
    args = build_arguments(GenerateArguments, options)
    prompt_args = build_arguments(PromptArguments, options)
    loading_args = build_arguments(LoadingArguments, options)
    pipeline_options = build_arguments(SamplingArguments, options).get_options()

    loading_args.resolve_device()
    validate_output_path(args.output)
    if args.trajectory is not None:
        validate_trajectory_path(args.trajectory)
        validate_output_path(args.trajectory, "--trajectory")
    examples = _read_examples(prompt_args, build_arguments(PromptFileArguments, options))
    prompts = [_convert_to_chat(example.prompt) if prompt_args.chat else example.prompt for example in examples]
    for name in ("label", "value"):
        if f"{name}_column" in options:
            if name in options:
                raise ValueError(f"Give --{name} or --{name}_column, not both.")
            pipeline_options[name] = [example.label for example in examples]
    if prompt_args.chat and "negative_prompt" in pipeline_options:
        pipeline_options["negative_prompt"] = _convert_to_chat(pipeline_options["negative_prompt"])
    pipeline_options |= {
        "tools": [example.tools for example in examples],
        "infill": prompt_args.infill,
        "strength": prompt_args.strength,
        "num_return_sequences": args.num_return_sequences,
        "seed": args.seed,
        "batch_size": args.batch_size,
        "return_trajectory": args.trajectory is not None,
    }

    model = loading_args.load_model(options["model"])
    pipe = DiscreteDiffusionPipeline(model, device=model.device)
    is_main_process = distributed.get_rank() == 0
    live_view = open_live_view(pipe.detokenizer) if args.watch and is_main_process else nullcontext()
    retained_results = []
    with open_jsonl_writer(args.output) as write_rows, live_view as callback:
        for results in pipe.batches(prompts, across_ranks=True, callback=callback, **pipeline_options):
            write_rows(_format_row(result, examples) for result in results)
            retained_results += [result for result in results if args.output is None or result[:2] == (0, 0)]
    retained_results.sort(key=lambda result: result[:2])
    if is_main_process and args.output is None:
        _print_samples(map(_get_text, retained_results), args.json)
    if is_main_process and args.trajectory is not None:
        retained_results[0].result["trajectory"].save(args.trajectory)


def _read_examples(args: PromptArguments, file_args: PromptFileArguments) -> list[Example]:
    file_options = {name: value for name, value in asdict(file_args).items() if value is not None}
    if args.prompt_file is None:
        if file_options:
            raise ValueError(f"--{next(iter(file_options))} needs --prompt_file.")
        return [Example("", args.prompt)]
    if args.prompt:
        raise ValueError("Give --prompt or --prompt_file, not both.")
    # Imported here because it imports `datasets`, which is slow.
    from ..data.sources import read_prompts

    return read_prompts(args.prompt_file, ReadingArguments(**file_options))


def _convert_to_chat(prompt: str | Chat) -> Chat:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _get_text(result: IndexedResult) -> str:
    """Return the full text of a text prompt, or the reply to a chat."""
    generated = result.result["generated_text"]
    return generated if isinstance(generated, str) else generated[-1]["content"]


def _format_row(result: IndexedResult, examples: Sequence[Example]) -> dict[str, Any]:
    return {
        "index": result.prompt_index,
        "sample": result.sample_index,
        "prompt": examples[result.prompt_index].prompt,
        "generated_text": _get_text(result),
    }


def _print_samples(texts: Iterable[str], as_json: bool) -> None:
    lines = [format_json_line({"generated_text": text}) if as_json else text for text in texts]
    output = ("\n---\n" if any("\n" in line for line in lines) else "\n").join(lines)
    if sys.stdout.isatty():
        print_on_main_process(output)
    else:
        # A file or a pipe gets the exact text.
        print(output)
