"""Rendering chats with a tokenizer's chat template, and locating the assistant's reply in the rendered text."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..models.special_tokens import get_eos_token_id
from .chats import REASONING_KEYS, Chat, Message, Tools, normalize_chat, normalize_tools
from .encoding import encode_rendered, escape_special_tokens, has_space_prefixed_tokens

# For tokenizers that have none: one `role: content` line per message.
DEFAULT_CHAT_TEMPLATE = (
    "{% if tools %}{{ 'tools: ' + tools | tojson + '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message['role'] + ': ' }}"
    "{% if message['reasoning_content'] %}{{ '<think>' + message['reasoning_content'] + '</think>' }}{% endif %}"
    "{{ message['content'] }}"
    "{% for call in message['tool_calls'] or [] %}"
    "{{ '<tool_call>' + call['function'] | tojson + '</tool_call>' }}"
    "{% endfor %}"
    "{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
)
_PLACEHOLDER = secrets.token_hex(12)


def get_common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of equal leading items of two strings or lists."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index in range(length) if first[index] != second[index])


def trim_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> str:
    """Remove one trailing space if the tokenizer makes it part of the next token, which belongs to the target."""
    return prompt[:-1] if prompt.endswith(" ") and has_space_prefixed_tokens(tokenizer) else prompt


def encode_chat(tokenizer: PreTrainedTokenizerBase, messages: Chat, *, tools: Tools | None = None) -> list[int]:
    """Encode the prompt for the assistant's next turn. Only the template's own special tokens become special ids.

    Args:
        tokenizer (`PreTrainedTokenizerBase`): A tokenizer with a chat template.
        messages (`list[dict]`): An OpenAI or ShareGPT chat.
        tools (`list[dict]`, *optional*): The schemas of the functions that the assistant may call.

    Returns:
        The token ids of the rendered chat and its generation prompt.
    """
    prompt = ChatRenderer(tokenizer).render_prompt(messages, tools)
    return encode_rendered(tokenizer, [trim_prompt(tokenizer, prompt)])[0]


class ChatRenderer:
    """Renders chats for `encode_rendered`, and raises a `ValueError` if the template omits part of one.

    Args:
        tokenizer (`PreTrainedTokenizerBase`): A tokenizer with a chat template.
        template_options (`Mapping`, *optional*): Additional template variables, such as `enable_thinking`.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template_options: Mapping[str, object] | None = None
    ) -> None:
        if tokenizer.chat_template is None:
            raise ValueError("This model's tokenizer has no chat template. Pass the prompt as plain text.")
        self.tokenizer = tokenizer
        self._template_options = cast(dict[str, object], escape_special_tokens(tokenizer, template_options or {}))
        eos_token_id = get_eos_token_id(tokenizer)
        self._eos_token = None if eos_token_id is None else tokenizer.convert_ids_to_tokens(eos_token_id)
        self._verified_fields: set[str] = set()

    def render_prompt(self, messages: Chat, tools: Tools | None = None) -> str:
        """Return the rendering of `messages`, followed by the generation prompt."""
        messages, tools = self._escape(messages, tools)
        prompt = self._apply_template(messages, tools, add_generation_prompt=True)
        self._validate_fields_are_rendered(messages, tools, prompt, add_generation_prompt=True)
        return prompt

    def render_reply(self, messages: Chat, tools: Tools | None = None) -> tuple[str, int]:
        """Render a chat whose last message is the target.

        Returns:
            The rendered text, and the index at which the target starts. The text stops before the template's final
            EOS token, or its final whitespace, since EOS padding follows each record.
        """
        messages, tools = self._escape(messages, tools)
        text = self._apply_template(messages, tools)
        self._validate_fields_are_rendered(messages, tools, text)
        prompt = self._apply_template(messages[:-1], tools, add_generation_prompt=True)
        if not text.startswith(prompt):
            # The generation prompt differs from the start of a finished turn, for example by an opening `<think>`.
            reference = self._apply_template([*messages[:-1], {"role": "assistant", "content": _PLACEHOLDER}], tools)
            prompt = text[: get_common_prefix_length(text, reference.partition(_PLACEHOLDER)[0])]
        end = text.rfind(self._eos_token, len(prompt)) if self._eos_token else -1
        if end < 0:
            content = messages[-1]["content"]
            content_start = text.rfind(content, len(prompt)) if content else -1
            end = max(len(text.rstrip()), content_start + len(content) if content_start >= 0 else 0)
        return text[:end], len(prompt)

    def _escape(self, messages: Chat, tools: Tools | None) -> tuple[Chat, Tools | None]:
        escaped = escape_special_tokens(self.tokenizer, [normalize_chat(messages), normalize_tools(tools)])
        return cast(tuple[Chat, Tools | None], escaped)

    def _apply_template(self, messages: Chat, tools: Tools | None, add_generation_prompt: bool = False) -> str:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        try:
            return self.tokenizer.apply_chat_template(messages, **self._template_options | options)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages[:20])
            raise ValueError(f"The chat template rejects a chat with the roles {roles}: {error}") from None

    def _validate_fields_are_rendered(
        self, messages: Chat, tools: Tools | None, text: str, add_generation_prompt: bool = False
    ) -> None:
        """A template ignores a field if changing the field leaves the text unchanged. Each field is checked once."""

        def validate_field(field: str, changed_messages: Chat, changed_tools: Tools | None) -> None:
            if self._apply_template(changed_messages, changed_tools, add_generation_prompt) == text:
                raise ValueError(
                    f"The tokenizer's chat template does not render {field}. "
                    "Use a tokenizer whose template does, or remove that from the data."
                )
            self._verified_fields.add(field)

        if tools and "'tools'" not in self._verified_fields:
            validate_field("'tools'", messages, None)
        for index, message in enumerate(messages):
            is_target = index == len(messages) - 1 and not add_generation_prompt
            for field, changed_message in _iter_field_changes(message, is_target):
                if index and message["role"] == "system":
                    field += " after the first message"
                if field not in self._verified_fields:
                    validate_field(field, [*messages[:index], changed_message, *messages[index + 1 :]], tools)


def _iter_field_changes(message: Message, is_target: bool) -> Iterator[tuple[str, Message]]:
    if message["content"]:
        suffix = " that has 'tool_calls'" if "tool_calls" in message else ""
        yield f"the 'content' of a {message['role']!r} message{suffix}", {**message, "content": _PLACEHOLDER}
    if "tool_calls" in message:
        calls = [{**call, "function": {**call["function"], "name": _PLACEHOLDER}} for call in message["tool_calls"]]
        yield "'tool_calls'", {**message, "tool_calls": calls}
    # Templates drop the reasoning of earlier turns by design.
    if is_target and "reasoning_content" in message:
        yield (
            "'reasoning_content' ('reasoning', 'thinking')",
            {**message, **dict.fromkeys(REASONING_KEYS, _PLACEHOLDER)},
        )
