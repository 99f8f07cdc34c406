"""Conversion of a JSON schema to a regular expression whose every match is valid under the schema.

outlines-core builds the expression, but ignores the keywords that it does not implement. The schema is therefore first
reduced to the subset that it enforces, and any other keyword is an error.
"""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from outlines_core.json_schema import build_regex_from_schema

from ...validation import validate_choice, validate_integer
from .automaton import MAX_STATES
from .regex import translate_json_string_pattern, validate_pattern_size

Schema = dict[str, Any]

MAX_SUBSCHEMAS = 1024
MAX_DEPTH = 16
MAX_INTEGER_RANGE = 4096

_ANNOTATIONS = {
    *("$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly"),
}
_KEYWORDS_BY_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    "number": (),
    "boolean": (),
    "null": (),
}
_SCALAR_TYPES = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,), "null": (type(None),)}
# February 29 is omitted, so that every date exists.
_DATE = "[12][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_TIME = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]Z"
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}


def convert_schema_to_pattern(schema: Schema) -> str:
    """Return a regular expression, in Rust's syntax, for JSON texts that are valid under `schema`."""
    reduced_schema = _SchemaReducer(schema).reduce(schema, 0)
    pattern = build_regex_from_schema(json.dumps(reduced_schema))
    validate_pattern_size("json_schema", pattern)
    return pattern


def _validate_keywords(schema: Schema, supported_keywords: Collection[str], context: str) -> None:
    for keyword in schema:
        if keyword not in supported_keywords:
            raise ValueError(f"json_schema does not support the keyword {keyword!r:.80} {context}.")


def _get_typed(schema: Schema, keyword: str, expected_type: type, default: object = None) -> Any:
    value = schema.get(keyword, default)
    if not isinstance(value, expected_type):
        raise ValueError(f"{keyword!r} in json_schema must be a {expected_type.__name__}, got {value!r:.80}.")
    return value


def _get_size_bounds(schema: Schema, min_keyword: str, max_keyword: str) -> Schema:
    minimum = schema.get(min_keyword, 0)
    validate_integer(f"{min_keyword!r} in json_schema", minimum, 0, MAX_STATES)
    validate_integer(f"{max_keyword!r} in json_schema", schema.get(max_keyword, minimum), minimum, MAX_STATES)
    return {keyword: schema[keyword] for keyword in (min_keyword, max_keyword) if keyword in schema}


class _SchemaReducer:
    """Inlines references and rewrites each subschema to keywords that outlines-core enforces."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.subschema_count = 0

    def reduce(self, schema: object, depth: int) -> Schema:
        self.subschema_count += 1
        if depth > MAX_DEPTH or self.subschema_count > MAX_SUBSCHEMAS:
            raise ValueError(
                f"json_schema is too large or has a recursive '$ref': the limits are {MAX_DEPTH} levels and "
                f"{MAX_SUBSCHEMAS:,} subschemas."
            )
        if schema is not True and not isinstance(schema, Mapping):
            raise ValueError(f"A subschema of json_schema must be an object, got {schema!r:.80}.")
        keywords = {} if schema is True else {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        if not keywords:
            return {"type": ["string", "number", "boolean", "null"]}
        if "$ref" in keywords:
            _validate_keywords(keywords, ["$ref"], "beside '$ref'")
            return self.reduce(self._resolve_reference(_get_typed(keywords, "$ref", str)), depth + 1)
        if "anyOf" in keywords:
            _validate_keywords(keywords, ["anyOf"], "beside 'anyOf'")
            return _join_alternatives([self.reduce(item, depth + 1) for item in _get_typed(keywords, "anyOf", list)])
        type_names = keywords.pop("type", ["object"] if "properties" in keywords else [])
        type_names = type_names if isinstance(type_names, list) else [type_names]
        for type_name in type_names:
            validate_choice("json_schema type", type_name, _KEYWORDS_BY_TYPE)
        if "enum" in keywords or "const" in keywords:
            return _reduce_enum(keywords, type_names)
        supported_keywords = [keyword for type_name in type_names for keyword in _KEYWORDS_BY_TYPE[type_name]]
        _validate_keywords(keywords, supported_keywords, f"with the type {type_names}" if type_names else "here")
        return _join_alternatives([self._reduce_typed(keywords, type_name, depth + 1) for type_name in type_names])

    def _resolve_reference(self, reference: str) -> object:
        target: object = {"#": self.root}
        for part in reference.split("/"):
            key = part.replace("~1", "/").replace("~0", "~")
            if not isinstance(target, Mapping) or key not in target:
                raise ValueError(f"The '$ref' {reference!r:.80} does not point to a part of json_schema.")
            target = target[key]
        return target

    def _reduce_typed(self, schema: Schema, type_name: str, depth: int) -> Schema:
        if type_name == "object":
            return self._reduce_object(schema, depth)
        if type_name == "array":
            return self._reduce_array(schema, depth)
        if type_name == "string":
            return _reduce_string(schema)
        return _reduce_integer(schema) if type_name == "integer" else {"type": type_name}

    def _reduce_object(self, schema: Schema, depth: int) -> Schema:
        value_schema = schema.get("additionalProperties", True)
        properties = dict(_get_typed(schema, "properties", Mapping, {}))
        required = _get_typed(schema, "required", list, [])
        if not all(isinstance(name, str) for name in (*properties, *required)):
            raise ValueError("'properties' and 'required' in json_schema must name properties by strings.")
        if not properties and not required and value_schema is not False:
            return {"type": "object", "additionalProperties": self.reduce(value_schema, depth)}
        properties |= {name: value_schema for name in required if name not in properties}
        # outlines-core copies a name between quotes without JSON's escapes.
        escaped_names = {name: json.dumps(name, ensure_ascii=False)[1:-1] for name in properties}
        return {
            "type": "object",
            "properties": {escaped_names[name]: self.reduce(value, depth) for name, value in properties.items()},
            "required": [escaped_names[name] for name in required],
        }

    def _reduce_array(self, schema: Schema, depth: int) -> Schema:
        bounds = _get_size_bounds(schema, "minItems", "maxItems")
        if "prefixItems" not in schema:
            return {"type": "array", "items": self.reduce(schema.get("items", True), depth), **bounds}
        items = _get_typed(schema, "prefixItems", list)
        if not bounds.get("minItems", 0) <= len(items) <= bounds.get("maxItems", len(items)):
            raise ValueError("json_schema supports 'prefixItems' only if 'minItems' and 'maxItems' admit its length.")
        return {"type": "array", "prefixItems": [self.reduce(item, depth) for item in items]}


def _join_alternatives(schemas: list[Schema]) -> Schema:
    if not schemas:
        raise ValueError("json_schema has an 'anyOf', 'enum', 'type' or integer range that no value satisfies.")
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _reduce_enum(schema: Schema, type_names: list[str]) -> Schema:
    keyword = "const" if "const" in schema else "enum"
    _validate_keywords(schema, [keyword], f"beside {keyword!r}")
    values = [schema["const"]] if keyword == "const" else _get_typed(schema, "enum", list)
    if any(isinstance(value, list | Mapping) for value in values):
        raise ValueError(f"json_schema supports only strings, numbers, booleans and null in {keyword!r}.")
    value_types = {value_type for name in type_names or _SCALAR_TYPES for value_type in _SCALAR_TYPES.get(name, ())}
    return _join_alternatives([{"const": value} for value in values if type(value) in value_types])


def _reduce_string(schema: Schema) -> Schema:
    keyword = next((keyword for keyword in ("pattern", "format") if keyword in schema), None)
    if keyword is None:
        return {"type": "string", **_get_size_bounds(schema, "minLength", "maxLength")}
    string_keywords = {name: value for name, value in schema.items() if name in _KEYWORDS_BY_TYPE["string"]}
    _validate_keywords(string_keywords, [keyword], f"beside {keyword!r}")
    pattern = _get_typed(schema, keyword, str)
    if keyword == "format":
        validate_choice("json_schema format", pattern, _FORMAT_PATTERNS)
        pattern = _FORMAT_PATTERNS[pattern]
    validate_pattern_size("json_schema", pattern)
    return {"type": "string", "pattern": translate_json_string_pattern(pattern)}


def _reduce_integer(schema: Schema) -> Schema:
    bounds = {keyword: schema[keyword] for keyword in _KEYWORDS_BY_TYPE["integer"] if keyword in schema}
    if not bounds:
        return {"type": "integer"}
    for keyword, value in bounds.items():
        validate_integer(f"{keyword!r} in json_schema", value, -(2**53), 2**53)
    minimum = max(bounds.get("minimum", -math.inf), bounds.get("exclusiveMinimum", -math.inf) + 1)
    maximum = min(bounds.get("maximum", math.inf), bounds.get("exclusiveMaximum", math.inf) - 1)
    if maximum - minimum >= MAX_INTEGER_RANGE:
        raise ValueError(
            f"json_schema supports the keyword {next(iter(bounds))!r} only for integers with a lower and an upper "
            f"bound that admit at most {MAX_INTEGER_RANGE:,} values."
        )
    return {"enum": list(range(minimum, maximum + 1))} if minimum <= maximum else _join_alternatives([])
