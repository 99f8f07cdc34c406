"""Generate docs/api.md from the docstrings of `hf_diffusion_lm.__all__`: python docs/generate_api.py"""

import inspect
import re
from pathlib import Path

import hf_diffusion_lm as hd

OUTPUT_PATH = Path(__file__).with_name("api.md")
HEADER = """# API reference

<!-- Generated from the docstrings by docs/generate_api.py. Edit those, not this page. -->

Every name here is in `hf_diffusion_lm`, imported as `hd`. Anything else may change. Methods inherited from transformers
are documented there. The commands' flags are in `--help`, and in
[hf_diffusion_lm_cli/help/](../hf_diffusion_lm_cli/help).
"""
SECTION_TITLES = {  # By subpackage.
    "models": "Models",
    "diffusion": "Noising processes",
    "losses": "Losses",
    "generation": "Generation",
    "pipelines": "Pipelines",
    "data": "Data",
    "training": "Training",
    "posttraining": "Post-training",
    "evaluation": "Evaluation",
    "integrations": "Integrations",
}
DOCSTRING_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n", re.M)


def is_defined_in_library(value):
    return getattr(value, "__module__", "").partition(".")[0] == hd.__name__


def get_docstring(value):
    """Return `value`'s own docstring. An inherited one would vary with the installed transformers."""
    return inspect.cleandoc(value.__doc__ or "")


def get_documented_methods(cls):
    """Return the library's public methods of `cls` that document their arguments or their result, by name."""
    methods = {}
    for base in filter(is_defined_in_library, cls.__mro__):
        for name, member in vars(base).items():
            function = inspect.unwrap(member)
            is_public = name == "__call__" or not name.startswith("_")
            if is_public and inspect.isfunction(function) and DOCSTRING_SECTION.search(get_docstring(function)):
                methods.setdefault(name, function)
    return methods


def format_signature(name, function):
    """Format a call without annotations, which the docstring gives."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"```text\n{name}{inspect.Signature(parameters)}\n```"


def format_docstring(docstring):
    """Convert a docstring in Hugging Face's format to Markdown."""
    docstring = re.sub(r"\[(`[^`]+`)\]", r"\1", docstring)  # doc-builder's cross-references
    description, *parts = DOCSTRING_SECTION.split(docstring)
    paragraphs = [description.strip()]
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        if title.startswith("Example"):
            paragraphs.append(inspect.cleandoc(f"\n{body}"))
            continue
        entries, _, remainder = body.partition("\n\n")
        if title in ("Returns", "Yields"):
            paragraphs.append(f"{title} {' '.join(entries.split())}")
        else:
            items = [" ".join(entry.split()) for entry in re.split(r"\n {4}(?=\S)", entries)]
            paragraphs.append("\n".join(re.sub(r"^([*\w]+(?:, \w+)*)", r"- `\1`", item) for item in items))
        paragraphs.append(inspect.cleandoc(f"\n{remainder}"))
    return "\n\n".join(filter(None, paragraphs))


def iter_entry_paragraphs(name, value):
    yield f"### `{name}`"
    if not inspect.isclass(value):
        yield format_signature(name, value)
    yield format_docstring(get_docstring(value))
    if inspect.isclass(value):
        for method_name, method in get_documented_methods(value).items():
            yield f"#### `{name}.{method_name}`"
            yield format_signature(method_name, method)
            yield format_docstring(get_docstring(method))


def get_public_objects():
    return {name: getattr(hd, name) for name in sorted(hd.__all__) if callable(getattr(hd, name))}


def generate_reference():
    sections = {title: {} for title in SECTION_TITLES.values()}
    for name, value in get_public_objects().items():
        sections[SECTION_TITLES[value.__module__.split(".")[1]]][name] = value
    index_lines = ["| Section | Names |", "|---|---|"]
    paragraphs = []
    for title, objects in sections.items():
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in objects)
        index_lines.append(f"| {title} | {links} |")
        paragraphs.append(f"## {title}")
        for name, value in objects.items():
            paragraphs.extend(iter_entry_paragraphs(name, value))
    return "\n\n".join([HEADER.strip(), "\n".join(index_lines), *paragraphs]) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference())
