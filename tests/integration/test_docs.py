"""The docs' snippets and commands run, their links resolve, and the API reference is complete and current."""

import ast
import dataclasses
import inspect
import re
import runpy
import shlex
import textwrap
import tomllib
from itertools import pairwise
from pathlib import Path

import peft
import pytest
from helpers.factories import (
    QUICK_RUN_FLAGS,
    ROOT,
    build_backbone,
    make_sentences,
    shrink_default_sizes,
    write_file,
    write_text_file,
)
from helpers.published_layouts import write_layout

import hf_diffusion_lm as hd

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BACKBONE_NAME = "distilbert/distilbert-base-uncased"
HUB_MODEL_TYPES = {BACKBONE_NAME: "distilbert", "openai-community/gpt2": "gpt2", "HuggingFaceTB/SmolLM2-135M": "llama"}
TRAINING_SCRIPT_PATTERN = r"accelerate launch (?:--config_file \S+ )?training/train.py"
# .ci/, the serving and demo tests and test_examples.py run these commands. The benchmarks are run manually.
SKIPPED_COMMAND_PREFIXES = (
    "pip ",
    ".ci/",
    "transformers ",
    "python examples/",
    "python benchmarks/",
    "git ",
    "diffusion-lm demo ",
)
api_generator = runpy.run_path(str(ROOT / "docs/generate_api.py"))


def read_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)


def parametrize_pages(language):
    pages = [page for page in PAGES if read_code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def train_stand_in(hub, train, monkeypatch):
    """Create tiny versions of the files and Hub models that the docs name. Returns a function that trains a model."""
    shrink_default_sizes(monkeypatch)
    write_text_file("my.txt")
    write_text_file("held_out.txt", 5)
    write_text_file("prompts.txt", 2)
    rows = [f"{text},{'high' if 'cat' in text else 'low'}\n" for text in make_sentences(30)]
    write_file("labelled.csv", "".join(["text,kind\n", *rows]))
    write_file("values.csv", "".join(["text,size\n", *(f"{text},{len(text)}\n" for text in make_sentences(30))]))
    for repo_id, model_type in HUB_MODEL_TYPES.items():
        build_backbone(model_type, model_type)
        hub.publish(repo_id, Path(model_type))
    write_layout("llada", "llada")
    hub.publish("GSAI-ML/LLaDA-8B-Instruct", Path("llada"))
    return lambda output_directory, *flags: train("--train_file", "my.txt", "--output_dir", output_directory, *flags)


@parametrize_pages("python")
def test_python_snippets_run(page, train_stand_in):
    train_stand_in("runs/first", "--tokenizer_name", "byte")
    namespace = {}
    if page.stem == "pretrained":
        train_stand_in("runs/mine", "--model_name_or_path", BACKBONE_NAME, "--use_peft")
        namespace = {"hd": hd, "peft": peft, "name": BACKBONE_NAME}
    exec("\n".join(read_code_blocks(page, "python")), namespace)


def iter_cli_arguments(page):
    """Yield the arguments of each command of `page`, with `accelerate launch` replaced by a direct call."""
    for line in "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        line = re.sub(TRAINING_SCRIPT_PATTERN, "diffusion-lm train", line)
        line = line.removeprefix("accelerate launch --no_python ")
        words = shlex.split(line, comments=True)
        if words and not line.startswith(SKIPPED_COMMAND_PREFIXES):
            assert words[0] == "diffusion-lm", line
            yield [str(ROOT / word) if word.startswith("training/") else word for word in words[1:]]


@parametrize_pages("sh")
def test_shell_commands_run(page, train_stand_in, command):
    for index, arguments in enumerate(iter_cli_arguments(page)):
        for flag, value in pairwise(arguments):
            if value.startswith("runs/") and flag != "--output_dir" and not Path(value).exists():
                train_stand_in(value)
        if arguments[0].startswith(("train", "distill")):
            output_directory = dict(pairwise(arguments)).get("--output_dir", f"run-{index}")
            if "--train_file" not in arguments:
                arguments += ["--train_file", "my.txt", "--model_size", "tiny"]
            arguments += [*QUICK_RUN_FLAGS, "--per_device_train_batch_size", 2, "--output_dir", output_directory]
        command(*arguments)


def get_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve_to_files_headings_and_named_symbols(page):
    broken_links = []
    for label, target, anchor in re.findall(r"\[([^\]]*)\]\(([^)#: ]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        is_valid = path.exists()
        if is_valid and path.suffix == ".py" and label.startswith("`"):
            is_valid = re.search(rf"(def|class) {label.strip('`')}\b", path.read_text())
        if is_valid and anchor:
            is_valid = anchor in get_heading_anchors(path)
        if not is_valid:
            broken_links.append((label, target, anchor))
    assert not broken_links, f"Broken links: {broken_links}"


def test_api_reference_is_current():
    is_current = (ROOT / "docs/api.md").read_text() == api_generator["generate_reference"]()
    assert is_current, "docs/api.md is stale. Run: python docs/generate_api.py"


def get_parameter_names(value):
    """Return the parameters that `value`'s docstring must document."""
    if not inspect.isclass(value):
        return [
            name
            for name, parameter in inspect.signature(value).parameters.items()
            if name not in ("self", "cls")
            and not name.startswith("_")
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
    if dataclasses.is_dataclass(value):
        own_names = inspect.get_annotations(value)
        fields = [field for field in dataclasses.fields(value) if field.name in own_names and field.init]
        return [field.name for field in fields if "help" not in field.metadata]
    return get_parameter_names(value.__init__) if "__init__" in vars(value) else []


def has_return_value(function):
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    return ast.unparse(definition.returns) != "None"


@pytest.mark.parametrize("name", api_generator["get_public_objects"]())
def test_public_docstring_documents_parameters_and_return_value(name):
    value = getattr(hd, name)
    objects = {name: value}
    if inspect.isclass(value):
        objects |= api_generator["get_documented_methods"](value)
    missing_items = []
    for object_name, member in objects.items():
        docstring = api_generator["get_docstring"](member)
        assert docstring, object_name
        argument_section = "".join(re.split(r"^(?:Args|Attributes):$", docstring, flags=re.M)[1:])
        for parameter_name in get_parameter_names(member):
            if not re.search(rf"\b{parameter_name}\b", argument_section):
                missing_items.append(f"{object_name}: Args: {parameter_name}")
        if not inspect.isclass(member) and has_return_value(member) and not re.search("Returns:|Yields:", docstring):
            missing_items.append(f"{object_name}: Returns")
    assert not missing_items, f"Undocumented: {missing_items}"


def test_pyproject_lists_every_package():
    listed_packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("hf_diffusion_lm*/**/__init__.py")}
    assert set(listed_packages) == packages | {"hf_diffusion_lm_recipes"}
