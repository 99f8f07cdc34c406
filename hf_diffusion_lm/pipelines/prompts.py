"""Conversion of a prompt to token ids with editable spans, and of the generated ids back to text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..data.chat_templates import ChatRenderer, trim_prompt
from ..data.chats import Chat, Tools, count_characters, normalize_chat
from ..data.collator import SequenceTemplate
from ..data.encoding import (
    encode,
    encode_rendered,
    get_unknown_token_id,
    has_space_prefixed_tokens,
    validate_known_tokens,
)
from ..data.examples import remove_prefix
from ..generation.automata.constraint import TokenContexts
from ..generation.automata.token_bytes import TokenContext
from ..generation.configuration import DiffusionGenerationConfig
from ..generation.inputs import GenerationInputs, resolve_max_new_tokens
from ..models.configuration import DiffusionLMConfig
from .decoding import Detokenizer

MAX_PROMPT_CHARACTERS = 2**23
_MASKED_SPAN = re.compile(r"\[MASK(?:\*([^\]]{0,30}|[0-9]+))?\]")


class EditableSpan(NamedTuple):
    """The positions `start:end` to generate. The prompt tokens before them start at `context_start`."""

    context_start: int
    start: int
    end: int
    min_length: int | None = None  # for a span of variable length


class PromptSegments(NamedTuple):
    """A prompt split at its masked spans: n span lengths, and the n + 1 texts around them with their token ids."""

    texts: list[str]
    token_ids: list[list[int]]
    span_lengths: list[int]
    min_span_lengths: Sequence[int] = ()


@dataclass
class EncodedPrompt:
    """A prompt as a sequence of token ids.

    Args:
        prompt (`str` or `Chat`): The user's input.
        texts (`list[str]`): The prompt text before each span and after the last.
        input_ids (`list[int]`): The whole sequence, with a placeholder at each editable position unless `is_edit`.
        spans (`list[EditableSpan]`): The positions to generate.
        is_continuation (`bool`): Whether the last span was appended to the prompt.
        is_edit (`bool`): Whether the editable positions hold a text to start from.
        negative_prompt (`EncodedPrompt`, *optional*): The negative prompt, which has spans of the same lengths.
    """

    prompt: str | Chat
    texts: list[str]
    input_ids: list[int]
    spans: list[EditableSpan]
    is_continuation: bool = False
    is_edit: bool = False
    negative_prompt: "EncodedPrompt | None" = field(default=None, repr=False)

    @cached_property
    def inputs(self) -> GenerationInputs:
        """The sequence as a batch of size 1."""
        return stack_inputs([self])


def stack_inputs(prompts: Sequence[EncodedPrompt]) -> GenerationInputs:
    """Return `prompts`, which have equal lengths, as one batch."""
    # numpy builds small arrays several times faster than torch.
    input_ids = np.array([prompt.input_ids for prompt in prompts], np.int64)
    editable_mask = np.zeros(input_ids.shape, bool)
    for index, prompt in enumerate(prompts):
        for span in prompt.spans:
            editable_mask[index, span.start : span.end] = True
    attention_mask = torch.from_numpy(np.ones(input_ids.shape, bool))
    return GenerationInputs(
        torch.from_numpy(input_ids), attention_mask, torch.from_numpy(editable_mask), prompts[0].is_edit
    )


class PromptProcessor:
    """Encodes prompts in the sequence template that the model was trained with, and decodes the results.

    Args:
        config (`DiffusionLMConfig`): The model's configuration.
        tokenizer (`PreTrainedTokenizerBase`): The model's tokenizer.
    """

    def __init__(self, config: DiffusionLMConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.detokenizer = Detokenizer(tokenizer, "" if config.records else "\n\n")
        # WordPiece drops spaces when encoding, and inserts one before each word when decoding.
        ignores_spaces = encode(tokenizer, [" a"]) == encode(tokenizer, ["a"])
        self._decodes_leading_space = ignores_spaces or has_space_prefixed_tokens(tokenizer)
        self.update_template()

    def update_template(self) -> None:
        """Read the sequence template from the config, which can be edited. This is too slow to repeat per prompt."""
        self._template = SequenceTemplate.from_config(self.config)

    def encode_prompt(
        self,
        prompt: str | Chat,
        generation_config: DiffusionGenerationConfig,
        *,
        is_length_explicit: bool = False,
        infill: bool = True,
        negative_prompt: str | Chat | None = None,
        tools: Tools | None = None,
    ) -> EncodedPrompt:
        """Encode a prompt to continue or to infill.

        Args:
            prompt (`str` or `Chat`): The prompt.
            generation_config (`DiffusionGenerationConfig`): Gives the number of tokens to append.
            is_length_explicit (`bool`): Whether the caller set that number. A saved default is reduced to fit the
                context, and is not applied to a prompt with masked spans.
            infill (`bool`): Whether `[MASK*n]` is a masked span or literal text.
            negative_prompt (`str` or `Chat`, *optional*): The negative prompt for guidance.
            tools (`Tools`, *optional*): Tool definitions for the chat template.

        Returns:
            `EncodedPrompt`: The sequence.
        """
        has_new_tokens = is_length_explicit and generation_config.max_new_tokens != 0
        segments = self._split_prompt(prompt, infill, has_new_tokens, tools)
        span_lengths = segments.span_lengths
        if has_new_tokens and list(segments.min_span_lengths) != span_lengths:
            raise ValueError("Give max_new_tokens or a span of variable length, not both.")
        negative_segments = None
        if negative_prompt == "":
            segment_count = len(segments.texts)
            negative_segments = PromptSegments([""] * segment_count, [[]] * segment_count, span_lengths)
        elif negative_prompt is not None:
            negative_tools = None if isinstance(negative_prompt, str) else tools
            negative_segments = self._split_prompt(negative_prompt, infill, has_new_tokens, negative_tools)
            if negative_segments.span_lengths != span_lengths:
                raise ValueError(
                    f"negative_prompt must have masked spans of the prompt's lengths {span_lengths}, "
                    f"got {negative_segments.span_lengths}."
                )

        length = self._count_tokens(segments)
        negative_length = 0 if negative_segments is None else self._count_tokens(negative_segments)
        if is_length_explicit:
            requested = generation_config.get_requested_new_tokens(length)
            default = None
        elif span_lengths:
            requested = default = 0
        else:
            requested = None
            default = generation_config.get_requested_new_tokens(length)
        num_new_tokens = resolve_max_new_tokens(self.config, length, requested, default, negative_length)
        encoded = build_sequence(prompt, segments, num_new_tokens, self._template)
        if negative_prompt is not None and negative_segments is not None:
            encoded.negative_prompt = build_sequence(negative_prompt, negative_segments, num_new_tokens, self._template)
        return encoded

    def encode_edit(self, text: object, infill: bool) -> EncodedPrompt:
        """Encode a text to edit. A record's EOS padding is editable too, so that its length can change."""
        if not isinstance(text, str) or not text:
            raise ValueError("strength needs a text to edit as the prompt.")
        validate_prompt_size(text)
        if infill and _MASKED_SPAN.search(text):
            raise ValueError("strength edits a text without [MASK*n] spans. infill=False treats them as literal text.")
        (token_ids,) = encode(self.tokenizer, [text])
        validate_known_tokens(self.tokenizer, text, token_ids)
        template = self._template
        input_ids = template.build_sequence(token_ids)["input_ids"].tolist()
        resolve_max_new_tokens(self.config, len(input_ids), 0, None)
        span = EditableSpan(len(template.prefix), len(template.prefix), len(input_ids) - len(template.suffix))
        return EncodedPrompt(text, ["", ""], input_ids, [span], is_edit=True)

    def _count_tokens(self, segments: PromptSegments) -> int:
        template = self._template
        return (
            len(template.prefix) + len(template.suffix) + sum(map(len, segments.token_ids)) + sum(segments.span_lengths)
        )

    def _split_prompt(
        self, prompt: str | Chat, infill: bool, has_new_tokens: bool, tools: Tools | None
    ) -> PromptSegments:
        if not isinstance(prompt, str):
            chat_ids, trailing_space = encode_chat_prompt(self.tokenizer, prompt, tools)
            return PromptSegments([trailing_space], [remove_prefix(chat_ids, self._template.prefix)], [])
        if tools is not None:
            raise ValueError("tools needs a chat as the prompt, got a text.")
        validate_prompt_size(prompt)
        parts = _MASKED_SPAN.split(prompt) if infill else [prompt]
        texts = parts[::2]
        span_ranges = [_parse_span_range(text, self.config.max_position_embeddings) for text in parts[1::2]]
        span_lengths = [maximum for _, maximum in span_ranges]
        # The space before a span can belong to the span's first token.
        span_count = len(span_lengths) + (has_new_tokens or not span_lengths)
        trimmed_texts = [trim_prompt(self.tokenizer, text) for text in texts[:span_count]] + texts[span_count:]
        token_ids = encode(self.tokenizer, trimmed_texts)
        validate_known_tokens(self.tokenizer, "".join(texts), [token_id for ids in token_ids for token_id in ids])
        return PromptSegments(texts, token_ids, span_lengths, [minimum for minimum, _ in span_ranges])

    def get_token_contexts(self, encoded: EncodedPrompt, span_lengths: Sequence[int] | None = None) -> TokenContexts:
        """Return how `decode_result` will decode the first token of each span, optionally at other `span_lengths`."""
        span_lengths = span_lengths or [span.end - span.start for span in encoded.spans]
        contexts = {}
        for rank, span, text in zip(accumulate(span_lengths, initial=0), encoded.spans, encoded.texts, strict=False):
            is_start = not isinstance(encoded.prompt, str) or span.context_start == span.start
            if self._decodes_leading_space and text.endswith(" "):
                contexts[rank] = TokenContext.START_AFTER_SPACE if is_start else TokenContext.AFTER_SPACE
            else:
                contexts[rank] = TokenContext.START if is_start else TokenContext.SPAN_START
        return contexts

    def decode_result(
        self,
        encoded: EncodedPrompt,
        output_ids: list[int],
        generation_config: DiffusionGenerationConfig,
        return_full_text: bool,
    ) -> dict[str, Any]:
        """Decode the generated spans. The prompt text is copied, not decoded, so that it is returned unchanged."""
        is_chat = not isinstance(encoded.prompt, str)
        eos_token_ids = generation_config.end_markers
        full_text = encoded.texts[0]
        span_texts = []
        for span, following_text in zip(encoded.spans, encoded.texts[1:], strict=True):
            token_ids = output_ids[span.start : span.end]
            ends_sequence = span is encoded.spans[-1] and not following_text
            if ends_sequence:
                eos_indices = (index for index, token_id in enumerate(token_ids) if token_id in eos_token_ids)
                token_ids = token_ids[: next(eos_indices, None)]
            context_ids = [] if is_chat else output_ids[span.context_start : span.start]
            text = self.detokenizer.decode_span(context_ids, token_ids)
            if ends_sequence and not encoded.is_edit:
                text = _truncate_after_stop_string(text, generation_config.stops)
            # The prompt, or a chat template such as "assistant: ", already holds this space.
            if self._decodes_leading_space and full_text.endswith(" "):
                text = text.removeprefix(" ")
            full_text += text + following_text
            span_texts.append(text)
        new_text = "".join(span_texts)
        if not return_full_text:
            return {"generated_text": new_text} | ({"fills": span_texts} if len(span_texts) > 1 else {})
        if is_chat:
            return {"generated_text": [*encoded.prompt, {"role": "assistant", "content": new_text}]}
        return {"generated_text": full_text}

    def convert_tokens_to_ids(self, option_name: str, tokens: object) -> object:
        """Replace each string in the list `tokens` by its token id. `generate` validates all other values."""
        if isinstance(tokens, str):
            raise ValueError(f"{option_name} must be a list of tokens, got the string {tokens!r}.")
        if not isinstance(tokens, list | tuple | set):
            return tokens
        return [self._convert_token_to_id(option_name, token) if isinstance(token, str) else token for token in tokens]

    def _convert_token_to_id(self, option_name: str, token: str) -> int:
        (token_ids,) = encode(self.tokenizer, [token])
        if len(token_ids) != 1 or get_unknown_token_id(self.tokenizer) in token_ids:
            raise ValueError(f"{option_name} holds {token!r}, which is not one token of the model's tokenizer.")
        return token_ids[0]


def encode_chat_prompt(
    tokenizer: PreTrainedTokenizerBase,
    chat: Chat,
    tools: Tools | None,
    template_options: Mapping[str, object] | None = None,
) -> tuple[list[int], str]:
    """Validate and render `chat`. Return the token ids of its generation prompt, and the space trimmed from its end."""
    validate_prompt_size(chat, tools)
    rendered_text = ChatRenderer(tokenizer, template_options).render_prompt(chat, tools)
    trimmed_text = trim_prompt(tokenizer, rendered_text)
    (token_ids,) = encode_rendered(tokenizer, [trimmed_text])
    validate_known_tokens(tokenizer, "".join(message["content"] for message in normalize_chat(chat)), token_ids)
    return token_ids, rendered_text[len(trimmed_text) :]


def build_sequence(
    prompt: str | Chat, segments: PromptSegments, num_new_tokens: int, template: SequenceTemplate
) -> EncodedPrompt:
    """Join `segments`, their masked spans and `num_new_tokens` appended positions in `template`."""
    texts, token_ids, span_lengths, min_span_lengths = segments
    if num_new_tokens:
        texts = [*texts, ""]
        token_ids = [*token_ids, []]
        span_lengths = [*span_lengths, num_new_tokens]
    input_ids = list(template.prefix)
    spans = []
    for context_ids, span_length in zip(token_ids, span_lengths, strict=False):
        start = len(input_ids) + len(context_ids)
        spans.append(EditableSpan(len(input_ids), start, start + span_length))
        input_ids += context_ids + [0] * span_length
    for index, min_length in enumerate(min_span_lengths):
        if min_length < span_lengths[index]:
            spans[index] = spans[index]._replace(min_length=min_length)
    input_ids += token_ids[-1]
    content_ids = input_ids[len(template.prefix) :]
    if len(content_ids) < template.content_length:
        # Pads a record to its length in training.
        prompt_length = spans[0].start - len(template.prefix) if spans else 0
        input_ids = template.build_sequence(content_ids, prompt_length)["input_ids"].tolist()
    else:
        input_ids += template.suffix
    return EncodedPrompt(prompt, texts, input_ids, spans, is_continuation=num_new_tokens > 0)


def validate_prompt_size(prompt: str | Chat, tools: Tools | None = None) -> None:
    """Check the character limit before tokenization, which needs about 100 bytes of memory per character."""
    character_count = count_characters(prompt) + (0 if tools is None else count_characters(tools))
    if character_count > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"A prompt has at most {MAX_PROMPT_CHARACTERS:,} characters, got {character_count:,}.")


def _truncate_after_stop_string(text: str, stop_strings: Sequence[str]) -> str:
    """Remove the characters that the last token has after a stop string."""
    return text[: min((text.index(stop) + len(stop) for stop in stop_strings if stop in text), default=None)]


def _parse_span_range(text: str | None, context_length: int) -> tuple[int, int]:
    """Return the minimum and maximum length of `[MASK]`, `[MASK*n]` or `[MASK*m-n]`."""
    if text is None:
        return 1, 1
    match = re.fullmatch(r"([0-9]{1,30})(?:-([0-9]{1,30}))?", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= context_length:
        raise ValueError(
            f"[MASK*{text[:30]}] must give a number of tokens from 1 to the model's context length, {context_length}, "
            "or an increasing range such as 2-8. infill=False treats it as literal text."
        )
    return int(match[1]), int(match[2] or match[1])
