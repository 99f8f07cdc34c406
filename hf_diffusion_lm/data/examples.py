"""`Example`, the output of every reader, and its conversion to token ids."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from .chat_templates import ChatRenderer, encode_chat, get_common_prefix_length, trim_prompt
from .chats import Chat, Message, Tools, count_characters
from .encoding import encode, encode_continuations, encode_rendered, unescape_special_tokens
from .passages import MAX_UNSPLIT_CHARACTERS, align_passages, split_into_passages

_BATCH_CHARACTERS = 2**19
_EXAMPLE_OVERHEAD_CHARACTERS = 100


class Example(NamedTuple):
    """One record, one assistant turn of a chat, or one passage of a document.

    Attributes:
        text (`str`): The target, which is noised and scored.
        prompt (`str` or `list[dict]`): The text or the chat before the target.
        label (`str`, *optional*): The class name.
        continues (`bool`): Whether this is a passage of the same document as the previous example.
        reply (`dict`, *optional*): The assistant's message, if it has more than `text`, such as tool calls.
        tools (`list[dict]`, *optional*): The function schemas of the chat.
        conversation_hash (`int`, *optional*): A hash of the whole chat, which its turns share.
    """

    text: str
    prompt: str | Chat = ""
    label: str | None = None
    continues: bool = False
    reply: Message | None = None
    tools: Tools | None = None
    conversation_hash: int | None = None

    @property
    def prompt_text(self) -> str:
        """The prompt as plain text, with one `role: content` line per message of a chat."""
        if isinstance(self.prompt, str):
            return self.prompt
        return "".join(f"{message['role']}: {message['content']}\n" for message in self.prompt) + "assistant: "

    @property
    def num_characters(self) -> int:
        """The size of the target, the prompt and the tools."""
        if isinstance(self.prompt, str):
            return len(self.text) + len(self.prompt)
        return count_characters([self.reply or self.text, self.prompt, self.tools])

    def get_messages(self) -> Chat:
        """Return the chat up to and including the target. `prompt` must be a chat."""
        return [*self.prompt, self.reply or {"role": "assistant", "content": self.text}]


class EncodedExample(NamedTuple):
    """The tokens of an `Example`, without the model's prefix, suffix and EOS padding.

    Attributes:
        input_ids (`list[int]`): The prompt followed by the target.
        prompt_length (`int`): The number of leading tokens that are not scored.
        text (`str`): The string that was tokenized.
    """

    input_ids: list[int]
    prompt_length: int
    text: str


def iter_example_batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Yield batches that are large enough for a tokenizer's threads and small enough to bound its memory."""
    batch = []
    num_characters = 0
    for example in examples:
        batch.append(example)
        num_characters += (
            example.num_characters if example.prompt else len(example.text)
        ) + _EXAMPLE_OVERHEAD_CHARACTERS
        if num_characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            num_characters = 0
    if batch:
        yield batch


def encode_examples(
    tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example], prefix: Sequence[int] = ()
) -> list[EncodedExample]:
    """Render and tokenize each example as one string, then locate its target.

    The target starts at the first token that differs from the encoding of the prompt alone, so a token that spans the
    boundary is scored.

    Args:
        tokenizer (`PreTrainedTokenizerBase`): The tokenizer. Chats require its chat template.
        examples (`Sequence[Example]`): The examples.
        prefix (`Sequence[int]`): The model's prefix, which is removed where a chat template has written it.

    Returns:
        One `EncodedExample` per example.
    """
    if all(example.prompt == "" for example in examples):
        return _encode_texts(tokenizer, examples)
    texts = iter(_encode_texts(tokenizer, [example for example in examples if isinstance(example.prompt, str)]))
    replies = iter(_encode_replies(tokenizer, [e for e in examples if not isinstance(e.prompt, str)], prefix))
    return [next(texts if isinstance(example.prompt, str) else replies) for example in examples]


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str | Chat],
    prefix: Sequence[int],
    *,
    tools: Tools | None = None,
) -> list[list[int]]:
    """Encode texts or chats for generation, as `encode_examples` encodes them before a target."""
    texts = iter(encode(tokenizer, [trim_prompt(tokenizer, prompt) for prompt in prompts if isinstance(prompt, str)]))
    return [
        next(texts) if isinstance(prompt, str) else remove_prefix(encode_chat(tokenizer, prompt, tools=tools), prefix)
        for prompt in prompts
    ]


def remove_prefix(ids: list[int], prefix: Sequence[int]) -> list[int]:
    """Return `ids` without `prefix`, if they start with it."""
    return ids[len(prefix) :] if ids[: len(prefix)] == list(prefix) else ids


def _encode_texts(tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example]) -> list[EncodedExample]:
    texts = [example.prompt_text + example.text if example.prompt else example.text for example in examples]
    if any(example.continues for example in examples) or max(map(len, texts), default=0) > MAX_UNSPLIT_CHARACTERS:
        all_ids = _encode_in_passages(tokenizer, texts, [example.continues for example in examples])
    else:
        all_ids = encode(tokenizer, texts)
    if not any(example.prompt for example in examples):
        return [EncodedExample(ids, 0, text) for ids, text in zip(all_ids, texts, strict=True)]
    prompts = encode_prompts(tokenizer, [example.prompt for example in examples], ())
    return list(map(_locate_target, all_ids, prompts, texts))


def _encode_in_passages(tokenizer: PreTrainedTokenizerBase, texts: list[str], continues: list[bool]) -> list[list[int]]:
    starts = []
    continuations = []
    for text, is_continuation in zip(texts, continues, strict=True):
        passages = [text] if len(text) <= MAX_UNSPLIT_CHARACTERS else list(align_passages(split_into_passages(text)))
        starts.append("" if is_continuation else passages.pop(0))
        continuations.append(passages)
    all_ids = encode(tokenizer, starts)
    batches = iter_example_batches(map(Example, chain.from_iterable(continuations)))
    encoded = chain.from_iterable(encode_continuations(tokenizer, [e.text for e in batch]) for batch in batches)
    for ids, passages in zip(all_ids, continuations, strict=True):
        for _ in passages:
            ids += next(encoded)
    return all_ids


def _encode_replies(
    tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example], prefix: Sequence[int]
) -> list[EncodedExample]:
    if not examples:
        return []
    renderer = ChatRenderer(tokenizer)
    rendered = [renderer.render_reply(example.get_messages(), example.tools) for example in examples]
    all_ids = encode_rendered(tokenizer, [text for text, _ in rendered])
    prompts = encode_rendered(tokenizer, [trim_prompt(tokenizer, text[:start]) for text, start in rendered])
    prefix_text = "".join(tokenizer.convert_ids_to_tokens(list(prefix)))
    return [
        _locate_target(
            remove_prefix(ids, prefix),
            remove_prefix(prompt_ids, prefix),
            unescape_special_tokens(text.removeprefix(prefix_text)),
        )
        for ids, prompt_ids, (text, _) in zip(all_ids, prompts, rendered, strict=True)
    ]


def _locate_target(input_ids: list[int], prompt_ids: list[int], text: str) -> EncodedExample:
    return EncodedExample(input_ids, get_common_prefix_length(input_ids, prompt_ids), text)
