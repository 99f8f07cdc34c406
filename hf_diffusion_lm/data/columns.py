"""Selecting columns by name, and converting a row to examples. Cell values never influence the selection."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

from xxhash import xxh3_64_intdigest

from ..models.value_conditioning import parse_value
from .arguments import ReadingArguments
from .chats import INTERPRETED_KEYS, STANDARD_ROLES, Chat, normalize_chat, normalize_tools, parse_json_field
from .examples import Example
from .formats import Row

CHAT_COLUMNS = ("messages", "conversations", "conversation")
SEQUENCE_COLUMNS = ("smiles", "canonical_smiles", "selfies", "sequence", "seq")
TEXT_COLUMNS = ("text", "sentence", "content", "document", *SEQUENCE_COLUMNS)
CONVENTIONAL_COLUMNS = (*CHAT_COLUMNS, *TEXT_COLUMNS, "prompt", "completion", "instruction")
_COLUMN_OPTIONS = "Pass --text_column, or --prompt_column and --completion_column, or --messages_column."


@dataclass(frozen=True)
class Columns:
    """The column that fills each role. `input` and `history` are Alpaca's."""

    text: str | None = None
    prompt: str | None = None
    input: str | None = None
    messages: str | None = None
    system: str | None = None
    history: str | None = None
    tools: str | None = None
    label: str | None = None
    is_alpaca: bool = False

    def get_roles(self) -> dict[str, str]:
        """Return `{role: column name}` for the roles that have a column."""
        return {role: name for role, name in vars(self).items() if isinstance(name, str)}


def select_columns(column_names: Iterable[str], args: ReadingArguments, prompts_only: bool = False) -> Columns:
    """Assign roles to the columns that `args` names or that have a conventional name. Names are case-insensitive.

    Args:
        column_names (`Iterable[str]`): The columns of one row.
        args (`ReadingArguments`): The column options.
        prompts_only (`bool`): Whether the row is a prompt for generation, so that it needs no target.
    """
    names = list(column_names)
    by_folded_name = {name.strip().casefold(): name for name in reversed(names)}
    listing = ", ".join(f"{name!r:.60}" for name in names)
    named = {}
    for option, name in args.get_named_columns().items():
        if name not in names and name.strip().casefold() not in by_folded_name:
            raise ValueError(f"there is no column {name!r} for --{option}. The columns are: {listing}.")
        named[option] = name if name in names else by_folded_name[name.strip().casefold()]

    def find(*candidates: str) -> str | None:
        matches = [by_folded_name[name] for name in candidates if name in by_folded_name]
        matches = [name for name in matches if name not in named.values()]
        if len(matches) > 1 and matches[0] != by_folded_name.get("text"):
            raise ValueError(f"both {matches[0]!r} and {matches[1]!r} could be the data. {_COLUMN_OPTIONS}")
        return matches[0] if matches else None

    label = named.get("label_column") or named.get("value_column")
    context = Columns(label=label, system=find("system"), tools=find("tools") or find("functions"))
    prompt = named.get("prompt_column")
    text = named.get("text_column") or named.get("completion_column")
    if prompt is None and text is None:
        if messages := named.get("messages_column") or find(*CHAT_COLUMNS):
            return replace(context, messages=messages)
        if find("instruction") and (prompts_only or find("output")):
            context = replace(context, history=find("history"), is_alpaca=True)
            return replace(context, text=find("output"), prompt=find("instruction"), input=find("input"))
    expects_prompt = prompts_only or text or find("completion") or find("response")
    if prompt is None and expects_prompt and "text_column" not in named:
        prompt = find("prompt")
    if text is None and not (prompts_only and prompt):
        completion = find("completion") or (prompt and find("response", "output"))
        text = completion if completion and not prompts_only else find(*TEXT_COLUMNS)
        if text is None:
            raise ValueError(
                f"no column has a conventional name, such as 'text'. The columns are: {listing}. {_COLUMN_OPTIONS} "
                "A CSV or TSV file must have a header line."
            )
    is_instruction = prompt is not None and prompt == by_folded_name.get("instruction")
    return replace(context, text=text, prompt=prompt, input=find("input") if is_instruction else None)


class RowParser:
    """Converts rows to examples, and records what it leaves unused.

    Args:
        args (`ReadingArguments`): The column options.
        prompts_only (`bool`): Whether to return one example per row, with a prompt for generation and no target.

    Attributes:
        used_columns (`dict[str, str]`): The role of each column that was read.
        message_keys (`dict[str, None]`): The message keys that only a chat template can interpret.
        skipped (`Counter[str]`): The count of each kind of skipped content.
        anomalies (`Counter[str]`): The count of each kind of content that was kept but may be a mistake.
    """

    def __init__(self, args: ReadingArguments, prompts_only: bool = False) -> None:
        self.args = args
        self.prompts_only = prompts_only
        self.used_columns: dict[str, str] = {}
        self.message_keys: dict[str, None] = {}
        self.skipped: Counter[str] = Counter()
        self.anomalies: Counter[str] = Counter()
        self._columns_by_names: dict[tuple[str, ...], Columns] = {}
        self._strips_all_cells = getattr(args, "tokenizer_name", None) == "smiles"

    def get_unused_columns(self) -> list[str]:
        """Return the columns that occurred in a row and were never read."""
        names = dict.fromkeys(chain.from_iterable(self._columns_by_names))
        return [name for name in names if name not in self.used_columns]

    def parse(self, row: Row) -> list[Example]:
        """Return the examples of one row, which are none if it is empty. Raise a `ValueError` if it is invalid."""
        columns = self._columns_by_names.get(names := tuple(row))
        if columns is None:
            columns = self._select_columns(names)
        # Fast path for the most frequent kind of row.
        if columns.text and columns.prompt is None and columns.label is None and not self.prompts_only:
            text = row[columns.text]
            if isinstance(text, str) and text.isascii() and text and text == text.strip():
                return [Example(text)]
        try:
            if columns.messages is not None or columns.is_alpaca:
                return self._parse_chat(row, columns)
            if columns.prompt is not None and isinstance(row[columns.prompt], list):
                return self._parse_chat(row, columns)
            return self._parse_text(row, columns)
        except UnicodeEncodeError as error:
            raise ValueError(f"the text contains the unpaired surrogate {error.object[error.start]!a}.") from None

    def _select_columns(self, names: tuple[str, ...]) -> Columns:
        columns = select_columns(names, self.args, self.prompts_only)
        self._columns_by_names[names] = columns
        for role, name in columns.get_roles().items():
            if role not in ("system", "tools"):  # these are used only by chats
                self.used_columns[name] = role
        return columns

    def _read_cell(self, row: Row, column: str | None) -> str:
        value = None if column is None else row[column]
        if not isinstance(value, str):
            if value is None or (isinstance(value, float) and math.isnan(value)):
                return ""
            if not isinstance(value, int | float):
                raise ValueError(f"the column {column!r} has a value of type {type(value).__name__}, not text.")
            return str(value)
        if not value.isascii():
            value.encode()  # rejects unpaired surrogates
        if (value[:1].isspace() or value[-1:].isspace()) and self._is_sequence_column(str(column)):
            return value.strip()
        return value

    def _is_sequence_column(self, column: str) -> bool:
        name = column.strip().casefold()
        return self._strips_all_cells or name in SEQUENCE_COLUMNS or "smiles" in name

    def _read_label(self, row: Row, columns: Columns) -> str | None:
        if columns.label is None:
            return None
        if not (label := self._read_cell(row, columns.label).strip()):
            raise ValueError(f"the {'value' if self.args.value_column else 'label'} column {columns.label!r} is empty.")
        if self.args.value_column:
            parse_value(f"the value column {columns.label!r}", label)
        return label

    def _read_prompt(self, row: Row, columns: Columns) -> str:
        if columns.prompt is None:
            return ""
        prompt = self._read_cell(row, columns.prompt)
        alpaca_input = self._read_cell(row, columns.input)
        if not prompt and not self.prompts_only:
            self.anomalies[f"Rows with an empty {columns.prompt!r}"] += 1
        return "\n\n".join(filter(None, [prompt, alpaca_input])) if alpaca_input.strip() else prompt

    def _parse_text(self, row: Row, columns: Columns) -> list[Example]:
        prompt = self._read_prompt(row, columns)
        if self.prompts_only:
            prompt = prompt if columns.prompt is not None else self._read_cell(row, columns.text)
            return [Example("", prompt, self._read_label(row, columns))] if prompt.strip() else []
        text = self._read_cell(row, columns.text)
        return [Example(text, prompt, self._read_label(row, columns))] if text and not text.isspace() else []

    def _read_messages(self, row: Row, columns: Columns) -> tuple[Chat, int]:
        """Return the row's chat, and the number of leading messages that are never targets."""
        if columns.messages is not None:
            value = row[columns.messages]
            messages = parse_json_field(columns.messages, value.strip() or None if isinstance(value, str) else value)
            return (normalize_chat(messages) if messages else []), 1
        if isinstance(prompt := row[str(columns.prompt)], list):  # TRL's conversational prompt-completion format
            messages = list(prompt)
        else:
            messages = _convert_history(row[columns.history] if columns.history else None)
            messages.append({"role": "user", "content": self._read_prompt(row, columns)})
        num_context_messages = len(messages) if isinstance(prompt, list) else 1
        if columns.text is not None and isinstance(completion := row[columns.text], list):
            messages += completion
        elif not self.prompts_only:
            messages.append({"role": "assistant", "content": self._read_cell(row, columns.text)})
        return normalize_chat(messages), num_context_messages

    def _parse_chat(self, row: Row, columns: Columns) -> list[Example]:
        messages, first_target = self._read_messages(row, columns)
        if not messages:
            return []
        self.used_columns |= {name: role for role, name in columns.get_roles().items()}
        system = self._read_cell(row, columns.system)
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
            first_target += 1
        elif system and system != messages[0]["content"]:
            raise ValueError(f"the column {columns.system!r} differs from the chat's own system message.")
        tools = normalize_tools(row[columns.tools]) if columns.tools else None
        self.message_keys |= {key: None for message in messages for key in message if key not in INTERPRETED_KEYS}
        for message in messages:
            if message["role"] not in STANDARD_ROLES:
                self.anomalies[f"Messages with the role {message['role']!r:.40}, which are never targets"] += 1
        label = self._read_label(row, columns)
        json.dumps(tools, ensure_ascii=False, default=str).encode()  # rejects unpaired surrogates
        serialized = json.dumps(messages, ensure_ascii=False, sort_keys=True, default=str).encode()
        base = Example("", label=label, tools=tools, conversation_hash=xxh3_64_intdigest(serialized))
        if not self.prompts_only:
            return self._split_turns(messages, first_target, base)
        end = max((index for index, message in enumerate(messages, 1) if message["role"] != "assistant"), default=0)
        return [base._replace(prompt=messages[:end])] if end else []

    def _split_turns(self, messages: Chat, first_target: int, base: Example) -> list[Example]:
        indices = [index for index in range(first_target, len(messages)) if messages[index]["role"] == "assistant"]
        if not indices:
            raise ValueError("the chat has no 'assistant' reply to train on.")
        self.skipped["messages after a chat's last assistant turn"] += len(messages) - 1 - indices[-1]
        examples = []
        for index in indices:
            reply = messages[index]
            if reply.get("weight") == 0:
                self.skipped["assistant turns with weight 0"] += 1
            elif not (reply["content"].strip() or "tool_calls" in reply or "reasoning_content" in reply):
                self.skipped["empty assistant turns"] += 1
            else:
                extended_reply = reply if len(reply) > 2 else None
                examples.append(base._replace(text=reply["content"], prompt=messages[:index], reply=extended_reply))
        return examples


def _convert_history(history: object) -> list[object]:
    """Convert Alpaca's `[[instruction, output], ...]` to messages."""
    pairs = parse_json_field("history", history or [])
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("'history' must be a list of [instruction, output] pairs.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def parse_row(row: Row, args: ReadingArguments | None = None) -> list[Example]:
    """Convert one mapping to examples, as the file readers do.

    Args:
        row (`Mapping`): A text, a prompt and a completion, an OpenAI or ShareGPT chat, or an Alpaca record.
        args (`ReadingArguments`, *optional*): Names the columns that have no conventional name.

    Returns:
        One example per assistant turn for a chat, none for an empty row, and otherwise one.
    """
    return RowParser(args or ReadingArguments()).parse(row)
