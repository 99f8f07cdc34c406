from dataclasses import dataclass

import pytest
import yaml
from helpers.factories import write_file
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hf_diffusion_lm.cli import train
from hf_diffusion_lm.cli.parsing import CommandParser
from hf_diffusion_lm.validation import cli_field


@dataclass
class ExampleArguments:
    name: str | None = cli_field(None, "A string.")
    names: list[str] | None = cli_field(None, "Strings.")
    count: int = cli_field(0, "An integer.")
    rate: float = cli_field(0.0, "A float.")
    enabled: bool | None = cli_field(None, "A boolean.")


@pytest.fixture(scope="module")
def parser():
    return CommandParser("example", "An example.", {"Options": ExampleArguments})


@pytest.fixture(scope="module")
def train_parser():
    return train.build_parser()


def parse_recipe(parser, content):
    return parser.parse_recipe(write_file("recipe.yaml", content))


def test_parse_options_returns_only_given_options(parser):
    options = parser.parse_options(["--enabled", "--names", "a", "--names", "b", "c"])
    assert options == {"enabled": True, "names": ["a", "b", "c"]}


@pytest.mark.parametrize("text", ["2027_01_07", "010", "1.10", "1e3", "0x1F", "12:30", "no", "on", "2027-01-07", "-x"])
def test_recipe_keeps_text_of_string_flags(parser, text):
    assert parse_recipe(parser, f"name: {text}\nnames: [{text}, b]") == {"name": text, "names": [text, "b"]}


def test_recipe_parses_other_values_as_on_command_line(parser):
    options = parse_recipe(parser, "count: 010\nrate: 3e-4\nenabled: off\nname:\nnames: ['null']")
    assert options == {"count": 10, "rate": 3e-4, "enabled": False, "names": ["null"]}


def test_recipe_accepts_training_arguments_enums_and_mappings(train_parser):
    options = parse_recipe(train_parser, "save_strategy: no\nlr_scheduler_kwargs: {min_lr: 0.1}")
    assert options == {"save_strategy": "no", "lr_scheduler_kwargs": '{"min_lr": 0.1}'}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("count: 1\ncount: 2", "count is given twice"),
        ("name: " + "[" * 5000, "not valid YAML"),
        ("name: &a [1]\nnames: [*a]", "alias must refer to a scalar"),
        ("count: [1, 2]", "takes one value"),
        ("cuont: 1", "Did you mean '--count'"),
        ("Plain text.", "use --train_file"),
    ],
    ids=["duplicate", "deep nesting", "alias", "list", "unknown", "text"],
)
def test_invalid_recipe_raises_error_with_cause(parser, content, message):
    with pytest.raises(ValueError, match=message):
        parse_recipe(parser, content)


NAMES = st.sampled_from(["max_steps", "process", "bf16", "report_to", "output_dir", "help", "fsdp_config", "-", ""])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.dates() | st.just("-h")
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES | st.integers() | st.dates(), inner, max_size=3),
    max_leaves=5,
)
YAML_TOKENS = [*"[]{}:&*!?|>-,\n '", "a", "<<", "!!int ", "!!timestamp ", "!!bool ", "2020-13-45"]
YAML_FRAGMENTS = st.lists(st.sampled_from(YAML_TOKENS)).map("".join)
RECIPES = (
    st.dictionaries(NAMES, VALUES, max_size=3).map(yaml.safe_dump)
    | VALUES.map(yaml.safe_dump)
    | st.binary(max_size=20)
    | YAML_FRAGMENTS
    | YAML_FRAGMENTS.map("seed: {}".format)
)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck], max_examples=300)
@given(RECIPES)
def test_arbitrary_recipe_gives_exactly_its_non_null_keys_or_error_with_cause(train_parser, content):
    try:
        options = parse_recipe(train_parser, content)
    except ValueError as error:
        causes = ("recipe.yaml", "Unknown option '--", "argument --")
        assert any(cause in str(error) for cause in causes), error
    else:
        entries = yaml.compose(content, yaml.SafeLoader).value
        expected_names = {key.value for key, node in entries if not node.tag.endswith(":null") and node.value != []}
        assert options.keys() >= expected_names
        assert options.keys() <= {key.value for key, _ in entries}
