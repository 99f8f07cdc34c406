"""The sampling flags of `generate` and `evaluate`, derived from the table of generation options."""

import json
from dataclasses import asdict, dataclass, field, make_dataclass
from typing import Any

from ..generation.configuration import OPTIONS
from ..generation.samplers import SAMPLERS
from .parsing import load_function

_GROUP_TITLES = {"cache": "KV cache"}


def build_option_field(name: str) -> Any:
    """Return the dataclass field that defines the flag of the generation option `name`."""
    option = OPTIONS[name]
    help_text = option.help
    choices = list(SAMPLERS) if name == "sampler" else option.choices or ()
    if not all(choice in help_text for choice in choices):
        help_text += f" One of: {', '.join(choices)}."
    if option.type is dict:
        help_text += " A JSON object."
    return _build_field(help_text, _GROUP_TITLES.get(option.group, option.group.capitalize()))


def _build_field(help_text: str, group: str) -> Any:
    return field(default=None, metadata={"help": help_text, "group": group})


def _get_flag_type(name: str) -> object:
    option = OPTIONS[name]
    value_type = str if option.type is dict else option.type
    return (list[value_type] if option.is_list else value_type) | None  # type: ignore[valid-type]


def _parse_json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f'--{name} must be JSON of the form {{"key": value}}, got {text!r:.80}.')
    return value


# Each command has its own flag for the number of samples.
_GenerationOptionArguments: Any = make_dataclass(
    "_GenerationOptionArguments",
    [(name, _get_flag_type(name), build_option_field(name)) for name in OPTIONS if name != "num_return_sequences"],
)
_GenerationOptionArguments.__module__ = __name__


@dataclass
class SamplingArguments(_GenerationOptionArguments):
    """A flag for each generation option, and for the pipeline's conditioning inputs."""

    allowed_tokens: str | None = _build_field(
        'JSON that maps generated positions to their allowed tokens, such as {"0": ["A", "C"]}.', "Guidance"
    )
    label: str | None = _build_field("A class name of the model or of the classifier.", "Guidance")
    value: float | None = _build_field(
        "The value to condition on, for a model trained with --value_column.", "Guidance"
    )
    reward_fn: str | None = _build_field(
        "FILE.py:FUNCTION or MODULE:FUNCTION, which maps a list of texts to their rewards.", "Guidance"
    )
    negative_prompt: str | None = _build_field("The text that guidance moves away from.", "Guidance")
    classifier: str | None = _build_field("A model from train-classifier, for guidance towards --label.", "Guidance")

    def get_options(self) -> dict[str, Any]:
        """Return the flags that were given, as keyword arguments of the pipeline."""
        options = {name: value for name, value in asdict(self).items() if value is not None}
        for name in options.keys() & OPTIONS.keys():
            if OPTIONS[name].type is dict:
                options[name] = _parse_json_object(name, options[name])
        if self.reward_fn is not None:
            options["reward_fn"] = load_function("--reward_fn", self.reward_fn)
        if self.allowed_tokens is not None:
            allowed_tokens = _parse_json_object("allowed_tokens", self.allowed_tokens)
            try:
                options["allowed_tokens"] = {int(position): tokens for position, tokens in allowed_tokens.items()}
            except ValueError:
                raise ValueError('--allowed_tokens must be JSON with integer keys, such as {"0": ["A"]}.') from None
        return options
