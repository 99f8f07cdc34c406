"""Preference pairs in TRL's formats, as training sequences."""

from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import logging

from ..data.chats import is_chat, normalize_chat
from ..data.collator import Features, SequenceTemplate
from ..data.columns import parse_row
from ..data.encoding import validate_known_tokens
from ..data.examples import Example, encode_examples
from ..models.configuration import DiffusionLMConfig

logger = logging.get_logger(__name__)

PREFERENCE_COLUMNS = ("prompt", "chosen", "rejected")
# The `input_ids` and `labels` of the "chosen" and of the "rejected" sequence.
PreferencePair = dict[str, Features]


def _parse_completion(columns: Mapping[str, Any], side: str) -> Example:
    """Return the example whose target is the `side` column's text, or the last assistant turn of its chat."""
    if side not in columns:
        raise ValueError(f"there is no column {side!r}. The columns are: {', '.join(map(repr, columns))}.")
    prompt = columns.get("prompt")
    completion = columns[side]
    row = {name: columns[name] for name in ("system", "tools") if name in columns}
    if is_chat(completion) or is_chat(prompt):
        messages = normalize_chat(completion if is_chat(completion) else [{"role": "assistant", "content": completion}])
        if messages[-1]["role"] != "assistant":
            raise ValueError(f"the chat in {side!r} must end with an assistant message, got {messages[-1]['role']!r}.")
        # Many datasets repeat the prompt at the start of each chat.
        if prompt and messages[0]["role"] not in ("system", "user"):
            messages = [*(prompt if is_chat(prompt) else [{"role": "user", "content": prompt}]), *messages]
        row["messages"] = messages
    else:
        row |= {"prompt": prompt, "completion": completion} if prompt else {"text": completion}
    examples = parse_row(row)
    if not examples:
        raise ValueError(f"{side!r} is empty.")
    return examples[-1]


def encode_preferences(
    dataset: Iterable[Mapping[str, Any]],
    config: DiffusionLMConfig,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int | None,
) -> tuple[list[PreferencePair], int]:
    """Tokenize preference pairs in the model's sequence template. No pair is truncated.

    Args:
        dataset (`Iterable[Mapping]`): Rows with `chosen` and `rejected`, and optionally `prompt`.
        config (`DiffusionLMConfig`): The model's config.
        tokenizer (`PreTrainedTokenizerBase`): Its tokenizer.
        max_length (`int`, *optional*): The maximum number of tokens in a sequence, up to its EOS token.

    Returns:
        `tuple[list[PreferencePair], int]`: The pairs that fit, and the number that do not.
    """
    template = SequenceTemplate.from_config(config)
    max_length = min(max_length or config.max_position_embeddings, config.max_position_embeddings)
    overhead = template.length - template.content_length + config.records
    pairs = []
    dropped_count = 0
    for index, row in enumerate(dataset):
        try:
            if not isinstance(row, Mapping):
                raise ValueError(f"a row must be a dict with 'chosen' and 'rejected', got {type(row).__name__}.")
            columns = {str(name).strip().casefold(): value for name, value in row.items()}
            examples = [_parse_completion(columns, side) for side in ("chosen", "rejected")]
            chosen, rejected = encode_examples(tokenizer, examples, template.prefix)
            validate_known_tokens(tokenizer, chosen.text + rejected.text, chosen.input_ids + rejected.input_ids)
        except ValueError as error:
            raise ValueError(f"Row {index} of the dataset: {error}") from None
        if max(len(chosen.input_ids), len(rejected.input_ids)) + overhead > max_length:
            dropped_count += 1
            continue
        pairs.append(
            {
                "chosen": template.build_sequence(chosen.input_ids, chosen.prompt_length),
                "rejected": template.build_sequence(rejected.input_ids, rejected.prompt_length),
            }
        )
    if not pairs:
        reason = f"all {dropped_count:,} are longer than {max_length} tokens" if dropped_count else "it has no rows"
        raise ValueError(f"The dataset has no usable pairs: {reason}.")
    if dropped_count:
        total_count = dropped_count + len(pairs)
        logger.warning(f"Dropped {dropped_count:,} of {total_count:,} pairs that are longer than {max_length} tokens.")
    return pairs, dropped_count
