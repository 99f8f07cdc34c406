"""The argument parser of the commands. Dataclass fields define the flags."""

import argparse
import dataclasses
import pkgutil
import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import get_annotations
from textwrap import fill
from typing import Any, NoReturn, TypeVar

from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from ..generation.configuration import validate_option_names
from ..validation import validate_choice
from .recipes import read_recipe

ArgumentsT = TypeVar("ArgumentsT")

_HELP_WIDTH = 110
_HELP_INDENT = 33


class CommandParser(HfArgumentParser):
    """A parser that returns only the options that were given, so that a command can distinguish them from defaults.

    Args:
        command (`str`): The command's name.
        description (`str`): The first paragraph of `--help`.
        groups (`Mapping[str, type]`): Dataclasses by the title of their section in `--help`. A field's
            `metadata["group"]` moves it to another section. Its other metadata goes to `add_argument`.
        positionals (`Mapping[str, str]`, *optional*): The help text of each positional argument, by name.
        usage_prefix (`str`): Text in the usage line for an argument that the command parses itself.
    """

    def __init__(
        self,
        command: str,
        description: str | None,
        groups: Mapping[str, type],
        *,
        positionals: Mapping[str, str] | None = None,
        usage_prefix: str = "",
    ) -> None:
        super().__init__(
            list(groups.values()),
            prog=f"diffusion-lm {command}",
            description=description,
            allow_abbrev=False,
            add_help=False,
        )
        self._groups = groups
        self._positional_help = positionals or {}
        self.usage = " ".join([self.prog, *usage_prefix.split(), *map(str.upper, self._positional_help), "[options]"])
        for name in self._positional_help:
            self.add_argument(name)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        """Add a flag without a default. `HfArgumentParser` calls this for each field."""
        options.pop("group", None)
        options["default"] = argparse.SUPPRESS
        if options.get("nargs") == "+":
            # A repeated flag adds values. By default it would replace the earlier ones.
            options["action"] = "extend"
        if options.get("type") is string_to_bool:
            # HfArgumentParser requires a value where the field's default is None.
            options |= {"nargs": "?", "const": True}
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        """Raise `ValueError` instead of exiting."""
        raise ValueError(message)

    def parse_options(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return the positional arguments and the options in `arguments`, by name. Unknown flags are errors."""
        namespace, unknown_arguments = self.parse_known_args(arguments)
        for argument in unknown_arguments:
            if argument.startswith("-"):
                self._validate_flag(argument.partition("=")[0])
        if unknown_arguments:
            raise ValueError(f"Unexpected argument {unknown_arguments[0]!r}.")
        return vars(namespace)

    def parse_recipe(self, path: str) -> dict[str, Any]:
        """Return the options in a YAML file or a bundled recipe. Each value is parsed as on the command line."""
        actions = self._option_string_actions
        boolean_flags = {flag[2:] for flag, action in actions.items() if action.type is string_to_bool}
        arguments = []
        for name, value in read_recipe(path, boolean_flags).items():
            flag = f"--{name}"
            if flag not in actions:
                self._validate_flag(flag)
            if isinstance(value, str):
                arguments.append(f"{flag}={value}")
            elif actions[flag].nargs == "+" or len(value) == 1:
                arguments += [f"{flag}={item}" for item in value]
            else:
                raise ValueError(f"{name} in {path} takes one value, got a list of {len(value)}.")
        return self.parse_options(arguments)

    def _validate_flag(self, flag: str) -> None:
        if "--sampler" in self._option_string_actions:
            # Raises only for another library's option name, and gives the equivalent.
            name = flag.lstrip("-").replace("-", "_")
            validate_option_names("generation", [name], extra_names=[name])
        underscore_flags = [name for name in self._option_string_actions if "-" not in name[2:]]
        validate_choice("option", flag, underscore_flags)

    def format_help(self) -> str:
        """List this library's flags by group. Those of `TrainingArguments` vary by version, and are omitted."""
        sections = {"Arguments": {name.upper(): text for name, text in self._positional_help.items()}}
        for title, dataclass_type in self._groups.items():
            for field in _iter_library_fields(dataclass_type):
                section = sections.setdefault(field.metadata.get("group", title), {})
                section[f"--{field.name}"] = _format_field_help(field)
        paragraphs = [f"usage: {self.usage}", fill(self.description or "", _HELP_WIDTH)]
        for title, entries in sections.items():
            if entries:
                paragraphs.append("\n".join([f"{title}:", *(_format_entry(*entry) for entry in entries.items())]))
        if "--gradient_accumulation_steps" in self._option_string_actions:
            paragraphs.append("Every flag of transformers' TrainingArguments is also accepted.")
        return "\n\n".join(paragraphs) + "\n"


def _iter_library_fields(dataclass_type: type) -> Iterator[dataclasses.Field]:
    """Yield the fields that this library declares, and not those inherited from transformers."""
    library_classes = [base for base in dataclass_type.__mro__ if base.__module__.startswith("hf_diffusion_lm")]
    names = {name for base in library_classes for name in get_annotations(base)}
    return (field for field in dataclasses.fields(dataclass_type) if field.init and field.name in names)


def _format_field_help(field: dataclasses.Field) -> str:
    text = field.metadata["help"]
    has_no_default = field.default is None or field.default is False or field.default in ("", dataclasses.MISSING)
    return text if has_no_default or "Default" in text else f"{text} Default: {field.default}."


def _format_entry(name: str, text: str) -> str:
    return fill(
        text, _HELP_WIDTH, initial_indent=f"  {name} ".ljust(_HELP_INDENT), subsequent_indent=" " * _HELP_INDENT
    )


def load_function(flag: str, reference: str) -> Callable[..., Any]:
    """Return the function that the value of `flag` names, as FILE.py:FUNCTION or MODULE:FUNCTION."""
    location, _, name = reference.rpartition(":")
    if not location:
        raise ValueError(f"{flag} takes FILE.py:FUNCTION or MODULE:FUNCTION, got {reference!r}.")
    namespace = runpy.run_path(location) if location.endswith(".py") else vars(pkgutil.resolve_name(location))
    if not callable(namespace.get(name)):
        raise ValueError(f"{location} defines no function {name!r}.")
    return namespace[name]


def build_arguments(dataclass_type: type[ArgumentsT], options: Mapping[str, object]) -> ArgumentsT:
    """Instantiate `dataclass_type` from the entries of `options` that are its fields."""
    names = {field.name for field in dataclasses.fields(dataclass_type)}  # type: ignore[arg-type]
    return dataclass_type(**{name: value for name, value in options.items() if name in names})
