"""Check that a model's weights load correctly: print its likelihood bound on a built-in text, and a sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..evaluation.nelbo import evaluate_nelbo
from ..models.modeling import DiffusionLM
from ..pipelines.console import print_on_main_process
from ..pipelines.pipeline import DiscreteDiffusionPipeline
from ..validation import cli_field, validate_integer
from .loading import LoadingArguments
from .output import format_json_line
from .parsing import CommandParser, build_arguments

_TEXT = (
    "The Earth moves around the Sun once a year, and the Moon moves around the Earth about once a month. "
    "When the Moon passes between the Earth and the Sun, it blocks the light of the Sun for a few minutes. "
    "This is called a solar eclipse. People have watched eclipses for thousands of years."
)
_CHAT = [{"role": "user", "content": "What is the capital of France?"}]
_MAX_PROMPT_TOKENS = 8
# Random or incorrectly mapped weights score about ln(vocab_size), or more.
_MAX_NELBO_FRACTION = 0.7


@dataclass
class CheckArguments:
    """The flags of `diffusion-lm check`."""

    text: str = cli_field(_TEXT, "The text to score, for a model that was not trained on English.")
    num_samples: int = cli_field(16, "The number of noised copies of the text.")
    max_new_tokens: int = cli_field(32, "The maximum length of the sample.")
    json: bool = cli_field(False, "Print the result as one JSON line.")


def build_parser() -> CommandParser:
    """Build the parser of `diffusion-lm check`."""
    groups = {"Check": CheckArguments, "Model loading": LoadingArguments}
    return CommandParser("check", __doc__, groups, positionals={"model": "A model directory, or an id on the Hub."})


def _generate_sample(model: DiffusionLM, args: CheckArguments) -> str:
    """Answer a question if the model has a chat template, and otherwise continue the start of the text."""
    # As a saved default, the length is shortened to fit the context.
    model.generation_config = model.generation_config.overridden(max_new_tokens=args.max_new_tokens)
    pipe = DiscreteDiffusionPipeline(model, device=model.device)
    tokenizer = pipe.tokenizer
    if tokenizer.chat_template is not None and args.text == _TEXT:
        return f"{_CHAT[0]['content']}\n{pipe(_CHAT, seed=0)[0]['generated_text'][-1]['content']}"
    prompt_length = min(_MAX_PROMPT_TOKENS, model.config.max_position_embeddings // 4)
    prompt = tokenizer.decode(tokenizer(args.text, add_special_tokens=False)["input_ids"][:prompt_length])
    return pipe(prompt, infill=False, seed=0)[0]["generated_text"]


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm check`."""
    options = build_parser().parse_options(arguments)
    args = build_arguments(CheckArguments, options)
    validate_integer("--max_new_tokens", args.max_new_tokens)
    model = build_arguments(LoadingArguments, options).load_model(options["model"])
    if model.tokenizer is None:
        raise ValueError(f"{options['model']} has no tokenizer files, which are needed to score a text.")
    bound = evaluate_nelbo(model, [args.text], num_samples=args.num_samples)
    uniform_nelbo = math.log(model.config.vocab_size)
    is_plausible = bound.nelbo < _MAX_NELBO_FRACTION * uniform_nelbo
    sample = _generate_sample(model, args)
    if args.json:
        result = {"nelbo": bound.nelbo, "stderr": bound.stderr, "uniform_nelbo": uniform_nelbo}
        print_on_main_process(format_json_line(result | {"is_plausible": is_plausible, "sample": sample}))
        return
    verdict = "The model predicts this text far better than chance."
    if not is_plausible:
        verdict = (
            f"The bound is above {_MAX_NELBO_FRACTION} of the uniform one. Either the model was not trained on such "
            "text (pass --text), or its weights, --mask_token_id or --block_size are wrong."
        )
    print_on_main_process(
        f"NELBO: {bound.nelbo:.3f} ± {bound.stderr:.3f} nats per token (uniform prediction: {uniform_nelbo:.3f})\n"
        f"{verdict}\nSample: {sample}"
    )
