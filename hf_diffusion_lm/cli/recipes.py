"""YAML recipes: files that map flag names to values."""

import json
from collections.abc import Collection
from importlib.resources import files
from pathlib import Path

import yaml

MAX_RECIPE_BYTES = 2**16
_NULL_TAG = "tag:yaml.org,2002:null"
_TRAIN_FILE_HINT = "To train on this file, use --train_file."


class _RecipeLoader(yaml.SafeLoader):
    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        # Nested aliases of collections expand exponentially.
        if self.check_event(yaml.AliasEvent):
            target = self.anchors.get(self.peek_event().anchor)
            if not isinstance(target, yaml.ScalarNode):
                raise ValueError("an alias must refer to a scalar")
        return super().compose_node(parent, index)

    def compose_mapping_node(self, anchor: str | None) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        names = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError("a key must be a scalar")
            if key.value in names:
                raise ValueError(f"{key.value} is given twice")
            names.add(key.value)
        return node


def _read_recipe_bytes(path: str) -> bytes:
    bundled_recipes = {
        recipe.name.removesuffix(".yaml"): recipe
        for recipe in files("hf_diffusion_lm_recipes").iterdir()
        if recipe.name.endswith(".yaml")
    }
    if not Path(path).exists() and path not in bundled_recipes:
        names = ", ".join(sorted(bundled_recipes))
        raise FileNotFoundError(f"The recipe {path} does not exist. Give a file, or one of {names}.")
    source = Path(path) if Path(path).is_file() else bundled_recipes.get(path, Path(path))
    with source.open("rb") as file:
        content = file.read(MAX_RECIPE_BYTES + 1)
    if len(content) > MAX_RECIPE_BYTES:
        raise ValueError(f"{path} is not a recipe, which has at most {MAX_RECIPE_BYTES:,} bytes. {_TRAIN_FILE_HINT}")
    return content


def _format_value(loader: _RecipeLoader, node: yaml.Node, is_boolean: bool) -> str:
    if isinstance(node, yaml.ScalarNode):
        # The text as written: YAML would read 2027_01_07 as a number, 010 as 8 and `no` as false.
        return str(loader.construct_object(node)) if is_boolean else node.value
    return json.dumps(loader.construct_object(node, deep=True), default=str, skipkeys=True)


def read_recipe(path: str, boolean_flags: Collection[str] = ()) -> dict[str, str | list[str]]:
    """Read a recipe's values as the text that would follow each flag on the command line.

    Args:
        path (`str`): A YAML file, or the name of a bundled recipe.
        boolean_flags (`Collection[str]`): The names whose values are YAML booleans, such as `on` and `off`.

    Returns:
        `dict[str, str | list[str]]`: The values by name, without null ones. A nested mapping is given as JSON.
    """
    content = _read_recipe_bytes(path)
    values: dict[str, str | list[str]] = {}
    try:
        loader = _RecipeLoader(content)
        root = loader.get_single_node()
        for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
            is_boolean = key.value in boolean_flags
            if isinstance(node, yaml.SequenceNode):
                values[key.value] = [_format_value(loader, item, is_boolean) for item in node.value]
            elif node.tag != _NULL_TAG:
                values[key.value] = _format_value(loader, node, is_boolean)
    except Exception as error:  # PyYAML also raises RecursionError, KeyError and AttributeError.
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} is not a recipe, which maps options to values. {_TRAIN_FILE_HINT}")
    return values
