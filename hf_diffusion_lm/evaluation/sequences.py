"""The inputs of the evaluation functions: texts or token ids, split into windows that fit the model's context."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.chats import Chat, is_chat
from ..data.collator import DiffusionCollator, Features, SequenceTemplate, TokenIds
from ..data.encoding import get_unknown_token_id
from ..models.configuration import DiffusionLMConfig
from ..models.modeling import IGNORE_INDEX
from ..models.special_tokens import validate_tokenizer
from .causal import build_causal_template, load_causal_tokenizer, validate_causal_model
from .documents import TextInput, encode_text_inputs, is_text_input
from .results import Score

SequenceInputs = str | Mapping[str, Any] | Iterable[TextInput | TokenIds | Features]
PromptInputs = str | Chat | Iterable[str | Chat | TokenIds]
CollateFn = Callable[[list[Any]], Mapping[str, Any]]


class Window(NamedTuple):
    """A part of a sequence that fits the context. `window_index` counts from 0 in each sequence."""

    sequence_index: int
    window_index: int
    row: Features


@dataclass
class TokenizedSequences:
    """The windows of all sequences, and what a `Score` reports about them.

    Args:
        windows (`list[Window]`): In sequence order. A sequence with no scored token has none.
        token_counts (`list[int]`): The scored tokens of each sequence, without a record's EOS padding.
        unknown_token_counts (`list[int]`): The unknown tokens of each sequence, including its prompt.
        num_bytes (`int`, *optional*): As in `Score`.
        is_label_conditional (`bool`): As in `Score`.
        ignores_record_padding (`bool`): As in `Score`.
        tokenizer (`PreTrainedTokenizerBase`, *optional*): The tokenizer, if one is known.
    """

    windows: list[Window]
    token_counts: list[int]
    unknown_token_counts: list[int]
    num_bytes: int | None
    is_label_conditional: bool
    ignores_record_padding: bool
    tokenizer: PreTrainedTokenizerBase | None

    def build_score(self, per_sequence: Tensor) -> Score:
        """Return the `Score` of these sequences, given the nats of each."""
        return Score(
            per_sequence=per_sequence,
            num_tokens=sum(self.token_counts),
            num_bytes=self.num_bytes,
            num_unknown_tokens=sum(self.unknown_token_counts),
            is_label_conditional=self.is_label_conditional,
            ignores_record_padding=self.ignores_record_padding,
        )


def resolve_tokenizer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
) -> PreTrainedTokenizerBase | None:
    """Return `tokenizer` after validating it against the diffusion model `model`, or else the model's own."""
    if tokenizer is None:
        return model.tokenizer
    validate_tokenizer(model.config, tokenizer)
    return tokenizer


def read_sequences(
    model: PreTrainedModel,
    sequences: SequenceInputs,
    tokenizer: PreTrainedTokenizerBase | None = None,
    prompts: PromptInputs | None = None,
    *,
    collate_fn: CollateFn | None = None,
) -> TokenizedSequences:
    """Tokenize `sequences` and split them into windows. The arguments are those of `evaluate_nelbo`."""
    items = _list_items(sequences)
    prompt_list = None if prompts is None else _list_prompts(prompts, len(items))
    # The default collator only pads, which `collate_windows` does later.
    if collate_fn is not None and type(collate_fn) is not DiffusionCollator:
        # One item per call keeps the result independent of the batch size.
        items = [row for item in items for row in _list_items(collate_fn([item]))]
    is_text = is_text_input(items[0])

    config = model.config
    is_diffusion_model = isinstance(config, DiffusionLMConfig)
    if is_diffusion_model:
        tokenizer = resolve_tokenizer(model, tokenizer)
        template = SequenceTemplate.from_config(config)
    else:
        validate_causal_model(model)
        if tokenizer is None and is_text:
            tokenizer = load_causal_tokenizer(model)
        template = build_causal_template(model, tokenizer, is_text)

    num_bytes = None
    if not is_text:
        documents = [[features] for features in _convert_token_inputs(items, prompt_list)]
    elif tokenizer is None:
        raise ValueError("The model has no tokenizer: pass tokenizer=, or token ids instead of text.")
    else:
        diffusion_config = config if is_diffusion_model else None
        documents, num_bytes = encode_text_inputs(items, prompt_list, tokenizer, template, diffusion_config)
    return _build_windows(documents, template, config if is_diffusion_model else None, tokenizer, num_bytes)


def _list_items(sequences: SequenceInputs) -> list[Any]:
    if isinstance(sequences, str) or (isinstance(sequences, Mapping) and _is_single_record(sequences)):
        return [sequences]
    if isinstance(sequences, Mapping):
        # A batch of columns, as a tokenizer or a collator returns.
        items: list[Any] = [dict(zip(sequences, row, strict=True)) for row in zip(*sequences.values(), strict=True)]
    else:
        items = list(sequences)
    if not items:
        raise ValueError("There are no sequences to score.")
    return items


def _is_single_record(mapping: Mapping[str, Any]) -> bool:
    return any(isinstance(value, str) or is_chat(value) for value in mapping.values())


def _list_prompts(prompts: PromptInputs, sequence_count: int) -> list[Any]:
    prompt_list = [prompts] * sequence_count if isinstance(prompts, str) or is_chat(prompts) else list(prompts)
    if len(prompt_list) != sequence_count:
        raise ValueError(f"Got {len(prompt_list)} prompts for {sequence_count} sequences: pass one for each sequence.")
    return prompt_list


def _convert_token_inputs(items: list[Any], prompts: list[TokenIds] | None) -> Iterable[Features]:
    """Yield the unpadded `input_ids`, `labels` and `class_labels` of each item, after its prompt."""
    for index, item in enumerate(items):
        row = item if isinstance(item, Mapping) else {"input_ids": item}
        input_ids = _convert_to_ids(row.get("input_ids"))
        labels = _convert_to_ids(row.get("labels", input_ids))
        if len(labels) != len(input_ids):
            raise ValueError(f"Sequence {index} has {len(input_ids)} tokens and {len(labels)} labels.")
        if "attention_mask" in row:
            attention_mask = _convert_to_ids(row["attention_mask"]) != 0
            input_ids = input_ids[attention_mask]
            labels = labels[attention_mask]
        if prompts is not None:
            prompt_ids = _convert_to_ids(prompts[index])
            input_ids = np.r_[prompt_ids, input_ids]
            labels = np.r_[np.full_like(prompt_ids, IGNORE_INDEX), labels]
        class_features = {"class_labels": row["class_labels"]} if "class_labels" in row else {}
        yield {"input_ids": input_ids, "labels": labels, **class_features}


def _convert_to_ids(values: ArrayLike | Tensor | None) -> np.ndarray:
    ids = values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iub"):
        raise ValueError(
            "Sequences and prompts must be all texts, or all lists of token ids or dicts with input_ids, "
            f"got {values!r:.60}."
        )
    return ids.astype(np.int64, copy=False)


def _build_windows(
    documents: list[list[Features]],
    template: SequenceTemplate,
    config: DiffusionLMConfig | None,
    tokenizer: PreTrainedTokenizerBase | None,
    num_bytes: int | None,
) -> TokenizedSequences:
    """Split the rows in `documents[i]` into the windows of sequence `i`. `config` is `None` for a causal model."""
    unknown_token_id = None if tokenizer is None else get_unknown_token_id(tokenizer)
    padding_id = None if config is None else config.record_padding_token_id
    null_class_id = None if config is None else config.num_classes
    class_ids = {int(row["class_labels"]) for rows in documents for row in rows if "class_labels" in row}
    if class_ids and not null_class_id:
        raise ValueError("class_labels were given, but the model has no classes.")

    windows = []
    token_counts = [0] * len(documents)
    unknown_token_counts = [0] * len(documents)
    for index, rows in enumerate(documents):
        window_rows = []
        for row in rows:
            input_ids = row["input_ids"]
            labels = row["labels"]
            is_scored = labels != IGNORE_INDEX
            # In a labelled batch, an unlabelled sequence gets the null class.
            class_features = {"class_labels": row.get("class_labels", null_class_id)} if class_ids else {}
            window_rows += [part | class_features for part in _split_into_windows(input_ids, labels, template)]
            token_counts[index] += _count_tokens(labels[is_scored], template.eos_padding_id, padding_id)
            if unknown_token_id is not None:
                unknown_token_counts[index] += int(np.sum(np.where(is_scored, labels, input_ids) == unknown_token_id))
        windows += [Window(index, window_index, row) for window_index, row in enumerate(window_rows)]
    if not sum(token_counts):
        raise ValueError("There is nothing to score: every sequence is empty, or every label is -100.")
    return TokenizedSequences(
        windows=windows,
        token_counts=token_counts,
        unknown_token_counts=unknown_token_counts,
        num_bytes=num_bytes,
        is_label_conditional=bool(class_ids - {null_class_id}),
        ignores_record_padding=padding_id is not None,
        tokenizer=tokenizer,
    )


def _count_tokens(targets: np.ndarray, eos_padding_id: int | None, padding_id: int | None) -> int:
    """Count the scored tokens up to and including the first EOS token of a record's padding."""
    if padding_id is not None:
        return int((targets != padding_id).sum())
    if eos_padding_id is None:
        return len(targets)
    text_length = int(np.flatnonzero(targets != eos_padding_id).max(initial=-1)) + 1
    return min(len(targets), text_length + 1)


def _split_into_windows(
    input_ids: np.ndarray, labels: np.ndarray, template: SequenceTemplate
) -> list[dict[str, np.ndarray]]:
    """Return windows that score each token once. A prompt keeps as much of its end as fits, or half a window."""
    is_scored = labels != IGNORE_INDEX
    length = len(input_ids)
    if length <= template.length:
        return [{"input_ids": input_ids, "labels": labels}] if is_scored.any() else []

    # Every window repeats the template's prefix and suffix, if the sequence has them.
    content_start = len(template.prefix)
    content_end = length - len(template.suffix)
    template_positions = np.r_[:content_start, content_end:length]
    has_template = input_ids[template_positions].tolist() == [*template.prefix, *template.suffix]
    if not has_template or is_scored[template_positions].any():
        content_start = 0
        content_end = length
    capacity = template.length - content_start - (length - content_end)
    first_target = int(is_scored.argmax())
    prompt_capacity = max(capacity // 2, capacity - (content_end - first_target))

    windows = []
    for start in range(max(content_start, first_target - prompt_capacity), content_end, capacity):
        positions = np.r_[:content_start, start : min(start + capacity, content_end), content_end:length]
        if is_scored[positions].any():
            windows.append({"input_ids": input_ids[positions], "labels": labels[positions]})
    return windows
