"""Conversion of texts, records and chats to token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data.arguments import ReadingArguments
from ..data.chats import Chat, is_chat, normalize_chat
from ..data.collator import Features, SequenceTemplate
from ..data.columns import RowParser
from ..data.encoding import decode
from ..data.examples import EncodedExample, Example, encode_examples, iter_example_batches
from ..models.configuration import DiffusionLMConfig
from ..models.value_conditioning import convert_value_to_class_id
from ..validation import validate_choice

TextInput = str | Example | Chat | Mapping[str, Any]


@dataclass
class _Document:
    sequence_index: int
    token_ids: list[int]
    prompt_length: int
    class_id: int | None


def is_text_input(item: object) -> bool:
    """Return whether `item` must be tokenized."""
    if isinstance(item, Mapping):
        return "input_ids" not in item
    return isinstance(item, str | Example) or is_chat(item)


def encode_text_inputs(
    items: Sequence[TextInput],
    prompts: Sequence[str | Chat] | None,
    tokenizer: PreTrainedTokenizerBase,
    template: SequenceTemplate,
    config: DiffusionLMConfig | None,
) -> tuple[list[list[Features]], int | None]:
    """Tokenize `items` as training does.

    Returns:
        The model inputs of each sequence, of which a chat has one for each assistant turn, and the UTF-8 size of the
        scored text, or `None` if the tokenizer loses any of it.
    """
    examples: list[Example] = []
    sequence_indices: list[int] = []
    sequence_count = 0
    for item_index, item in enumerate(items):
        try:
            item_examples = _convert_to_examples(item, None if prompts is None else prompts[item_index])
        except ValueError as error:
            raise ValueError(f"Sequence {item_index}: {error}") from None
        if not (isinstance(item, Example) and item.continues and examples):
            sequence_count += 1
        examples += item_examples
        sequence_indices += [sequence_count - 1] * len(item_examples)

    encoded_examples = (
        encoded
        for batch in iter_example_batches(examples)
        for encoded in encode_examples(tokenizer, batch, template.prefix)
    )
    documents: list[_Document] = []
    byte_count: int | None = 0
    for sequence_index, example, encoded in zip(sequence_indices, examples, encoded_examples, strict=True):
        if byte_count is not None:
            target_byte_count = _count_target_bytes(tokenizer, encoded)
            byte_count = None if target_byte_count is None else byte_count + target_byte_count
        if example.continues and documents:
            documents[-1].token_ids += encoded.input_ids
        else:
            class_id = _get_class_id(example.label, config)
            documents.append(_Document(sequence_index, encoded.input_ids, encoded.prompt_length, class_id))

    features: list[list[Features]] = [[] for _ in range(sequence_count)]
    for document in documents:
        features[document.sequence_index].append(
            template.build_sequence(document.token_ids, document.prompt_length, document.class_id)
        )
    return features, byte_count


def _convert_to_examples(item: TextInput, prompt: str | Chat | None) -> list[Example]:
    if not is_text_input(item):
        raise ValueError("got token ids, but the first sequence is text. Pass only one of the two types.")
    if isinstance(item, str):
        examples = [Example(item)]
    elif isinstance(item, Example):
        examples = [item]
    else:
        examples = _parse_record(item if isinstance(item, Mapping) else {"messages": item})
    if prompt is None:
        return examples
    if not (isinstance(prompt, str) or is_chat(prompt)):
        raise ValueError(f"the prompt of a text must be a text or a chat, got {type(prompt).__name__}.")
    prompt = prompt if isinstance(prompt, str) else normalize_chat(prompt)
    return [example if example.prompt else example._replace(prompt=prompt) for example in examples]


def _parse_record(record: Mapping[str, Any]) -> list[Example]:
    """Read `record` as a row of a data file. Its `label` and `prompt` need no option, and an empty text is kept."""
    label = record.get("label")
    reading_args = ReadingArguments(
        label_column=None if label is None else "label",
        prompt_column="prompt" if "prompt" in record and "text" in record else None,
    )
    return RowParser(reading_args).parse(record) or [
        Example(record.get("text") or "", record.get("prompt") or "", None if label is None else str(label))
    ]


def _count_target_bytes(tokenizer: PreTrainedTokenizerBase, encoded: EncodedExample) -> int | None:
    """Return the size of the text that the scored tokens stand for, or `None` if they do not decode to it."""
    if decode(tokenizer, encoded.input_ids) != encoded.text:
        return None
    prompt_text = decode(tokenizer, encoded.input_ids[: encoded.prompt_length]) if encoded.prompt_length else ""
    return len(encoded.text.encode()) - len(prompt_text.encode())


def _get_class_id(label: str | None, config: DiffusionLMConfig | None) -> int | None:
    if label is None:
        return None
    if config is not None and config.value_knots is not None:
        return convert_value_to_class_id(config, label, clip=True)
    class_names = None if config is None else config.class_names
    if not class_names:
        raise ValueError(f"A sequence has the label {label!r}, but the model has no class names.")
    validate_choice("label", label, class_names)
    return class_names.index(label)
