"""Conversion of OpenAI and ShareGPT chats to the messages that Hugging Face chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]  # JSON: `role` and `content` are strings, and other keys vary
Chat = Sequence[Message]
Tools = Sequence[Mapping[str, Any]]

# Templates differ in the key from which they read the reasoning, so a normalized message has all of them.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
INTERPRETED_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", *REASONING_KEYS}

STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    "system": "system",
}
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_UNSUPPORTED_KEY = re.compile(
    r"(.*_)?(weight|loss|train|mask|learn|ignore|skip).*|label|prefix|(image|audio|video)s?", re.IGNORECASE
)


def is_chat(value: object) -> bool:
    """Return whether `value` is a list that starts with an OpenAI or ShareGPT message."""
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], Mapping):
        return False
    return {"role", "content"} <= value[0].keys() or {"from", "value"} <= value[0].keys()


def count_characters(value: object) -> int:
    """Return the total length of the strings in a text, a chat or a list of tools."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(len, map(str, value))) + sum(map(count_characters, value.values()))
    return sum(map(count_characters, value)) if isinstance(value, list | tuple) else 0


def parse_json_field(name: str, value: object) -> object:
    """Decode `value` if it is a string, as CSV cells and OpenAI's function arguments are."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name!r} is not valid JSON: {error}.") from None


def normalize_chat(messages: object) -> list[Message]:
    """Validate a chat and convert it to the format of Hugging Face chat templates. The conversion is idempotent.

    Args:
        messages: A nonempty list of OpenAI messages (`role`, `content`) or ShareGPT messages (`from`, `value`).

    Returns:
        Messages with a string `role` and `content`. Tool calls are in `tool_calls`, with decoded arguments. A message
        that must not be a training target has `weight` 0. Other keys are kept for the template.
    """
    if not isinstance(messages, list | tuple) or not messages or not all(isinstance(m, Mapping) for m in messages):
        raise ValueError("A chat must be a nonempty list of messages, each with a 'role' and a 'content'.")
    return [_normalize_message(message) for message in messages]


def normalize_tools(tools: object) -> Tools | None:
    """Return function schemas as `{"type": "function", "function": schema}`, or `None` if there are none."""
    tools = parse_json_field("tools", tools or None)
    if not tools:
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise ValueError("'tools' must be a list of function schemas.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _normalize_message(message: Message) -> Message:
    fields = {key: value for key, value in message.items() if value is not None}
    role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    if not isinstance(role, str):
        raise ValueError(f"A chat message must have a string 'role', got the keys {list(message)}.")
    if role == "function_call":
        fields["tool_calls"] = content
        content = ""
    tool_calls = parse_json_field("tool_calls", fields.pop("tool_calls", None) or fields.pop("function_call", None))
    content = content or fields.pop("refusal", content)
    if content is None and not tool_calls and "content" not in message:
        raise ValueError(f"A chat message must have a 'content', got the keys {list(message)}.")

    normalized: dict[str, object] = {"role": _ROLES.get(role.strip().casefold(), role), "content": _join_parts(content)}
    if tool_calls:
        calls = tool_calls if isinstance(tool_calls, list | tuple) else [tool_calls]
        normalized["tool_calls"] = [_normalize_tool_call(call) for call in calls]
    if reasoning := [value for key in REASONING_KEYS if (value := fields.pop(key, None))]:
        normalized |= dict.fromkeys(REASONING_KEYS, _join_parts(reasoning[0]))
    for key in _WEIGHT_KEYS:
        if key not in fields:
            continue
        weight = fields.pop(key)
        if weight not in (0, 1) or (weight and key != "weight" and normalized["role"] != "assistant"):
            raise ValueError(f"The message key {key!r} must be 0, or 1 in an assistant message, got {weight!r}.")
        if not weight:
            normalized["weight"] = 0
    if unsupported := [key for key, value in fields.items() if _UNSUPPORTED_KEY.fullmatch(str(key)) and value != []]:
        raise ValueError(
            f"The message key {unsupported[0]!r} is not supported. Remove it. To skip a turn, set 'weight' to 0."
        )
    return normalized | fields


def _join_parts(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise ValueError(f"A message's 'content' must be a string or a list of parts, got {type(content).__name__}.")
    texts = []
    for part in content:
        part_type = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
        if part_type not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
            raise ValueError(f"A content part must have the type 'text' and a string 'text', got type {part_type!r}.")
        texts.append(part["text"])
    return "".join(texts)


def _normalize_tool_call(call: object) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("Each entry of 'tool_calls' must have a function with a string 'name'.")
    arguments = parse_json_field("arguments", function.get("arguments") or {})
    identifier = {"id": call["id"]} if call.get("id") else {}
    return identifier | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
