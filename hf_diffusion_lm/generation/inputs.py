"""The inputs of generation. Free generation, continuation and infilling differ only in the editable mask."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.configuration import DiffusionLMConfig
from ..validation import (
    MAX_BATCH_TOKENS,
    broadcast_to_batch,
    convert_to_tensor,
    validate_ids,
    validate_integer,
    validate_shape,
)
from .configuration import DiffusionGenerationConfig

Seed = int | Sequence[int] | None
TensorLike = Tensor | Sequence[int] | Sequence[Sequence[int]]
AllowedTokens = Mapping[int, Sequence[int]]
"""Maps the index of a generated token, counted from 0, to the ids that it may take."""


@dataclass(frozen=True)
class GenerationInputs:
    """A batch of prompts and the positions to generate, on the CPU.

    Attributes:
        input_ids (`Tensor` of shape `[batch_size, length]`): The tokens.
        attention_mask (`Tensor` of shape `[batch_size, length]`): `False` at padding, which may be anywhere.
        editable_mask (`Tensor` of shape `[batch_size, length]`): The positions to generate.
        is_edit (`bool`): Whether the ids at editable positions are a text to start from.
    """

    input_ids: Tensor
    attention_mask: Tensor
    editable_mask: Tensor
    is_edit: bool = False

    @classmethod
    def from_prompts(
        cls,
        config: DiffusionLMConfig,
        input_ids: Tensor,
        attention_mask: TensorLike | None,
        editable_mask: TensorLike | None,
    ) -> Self:
        """Validate a user's tensors. Mask tokens are editable, whatever `editable_mask` says."""
        if input_ids.ndim != 2 or not len(input_ids):
            raise ValueError(f"input_ids must have shape [batch, length], got {list(input_ids.shape)}.")
        input_ids = (input_ids if input_ids.numel() else input_ids.long()).cpu()
        validate_ids("input_ids", input_ids, config.vocab_size)
        input_ids = input_ids.long()
        is_editable = input_ids == (-1 if config.mask_token_id is None else config.mask_token_id)
        if editable_mask is not None:
            is_editable |= _convert_mask("editable_mask", editable_mask, input_ids)
        if attention_mask is not None:
            is_token = _convert_mask("attention_mask", attention_mask, input_ids)
        elif config.pad_token_id in (None, config.eos_token_id, *(config.prefix_token_ids or ())):
            is_token = torch.ones_like(is_editable)
        else:
            # As in transformers, a padding token that has no other role needs no mask.
            is_token = (input_ids != config.pad_token_id) | is_editable
        return cls(input_ids, is_token, is_editable & is_token)

    def __len__(self) -> int:
        return len(self.input_ids)

    def select(self, indices: Tensor | slice) -> Self:
        """Return the sequences at `indices`."""
        return type(self)(
            self.input_ids[indices], self.attention_mask[indices], self.editable_mask[indices], self.is_edit
        )

    def append_editable(self, counts: Tensor, filler_id: int) -> Self:
        """Return the inputs with `counts` `[batch_size]` editable positions after each sequence."""
        is_new = torch.arange(int(counts.max())) < counts[:, None]
        return type(self)(
            F.pad(self.input_ids, (0, is_new.shape[1]), value=filler_id),
            torch.cat([self.attention_mask, is_new], 1),
            torch.cat([self.editable_mask, is_new], 1),
            self.is_edit,
        )

    def to_right_padded(self, width: int) -> Self:
        """Return the inputs with all padding moved to the right, in `width` columns."""
        is_token = torch.arange(width) < self.attention_mask.sum(1, keepdim=True)
        return type(self)(
            self.input_ids.new_zeros(is_token.shape).masked_scatter_(is_token, self.input_ids[self.attention_mask]),
            is_token,
            is_token.masked_scatter(is_token, self.editable_mask[self.attention_mask]),
            self.is_edit,
        )

    def get_template_mask(self, config: DiffusionLMConfig) -> Tensor:
        """Return the positions of the model's prefix and suffix tokens, where they are at a sequence's edges."""
        counts = self.attention_mask.cumsum(1)
        template_mask = torch.zeros_like(self.attention_mask)
        for count, token_id in enumerate(config.prefix_token_ids or (), 1):
            template_mask |= (counts == count) & (self.input_ids == token_id)
        for distance, token_id in enumerate(reversed(config.suffix_token_ids or ())):
            template_mask |= (counts[:, -1:] - counts == distance) & (self.input_ids == token_id)
        return template_mask

    def get_prompt_mask(self, config: DiffusionLMConfig) -> Tensor:
        """Return the conditioning tokens, without the template tokens and a record's EOS padding."""
        prompt_mask = self.attention_mask & ~self.editable_mask & ~self.get_template_mask(config)
        for token_id in (config.eos_token_id, config.record_padding_token_id):
            if config.records and token_id is not None:
                prompt_mask &= self.input_ids != token_id
        return prompt_mask


def get_trailing_mask(mask: Tensor) -> Tensor:
    """Return the positions after the last `True` in each row of `mask`."""
    return mask.flip(1).cumsum(1).flip(1) == 0


def _convert_mask(name: str, mask: TensorLike, input_ids: Tensor) -> Tensor:
    converted = convert_to_tensor(name, mask).cpu() != 0
    validate_shape(name, converted, input_ids)
    return converted


def prepare_inputs(
    config: DiffusionLMConfig,
    generation_config: DiffusionGenerationConfig,
    prompt: tuple[TensorLike | None, TensorLike | None, TensorLike | None],
    negative_prompt: tuple[TensorLike | None, TensorLike | None, TensorLike | None],
    is_length_requested: bool,
    is_edit: bool,
    num_copies: int,
) -> tuple[GenerationInputs, GenerationInputs | None]:
    """Validate prompts and negative prompts, and append the positions of the new tokens to both.

    Args:
        config (`DiffusionLMConfig`): The model's config.
        generation_config (`DiffusionGenerationConfig`): The options of the call.
        prompt (`tuple`): The ids, the attention mask and the editable mask.
        negative_prompt (`tuple`): The same for the negative prompt.
        is_length_requested (`bool`): Whether `max_new_tokens` or `max_length` comes from the call. A saved default is
            shortened to fit the context, and appends nothing when infilling.
        is_edit (`bool`): Whether the call has a `strength`.
        num_copies (`int`): How many sequences of each prompt share a batch.

    Returns:
        The inputs, and the negative inputs if guidance uses any.
    """
    input_ids, attention_mask, editable_mask = prompt
    if input_ids is None:
        raise ValueError("strength needs input_ids: the text to edit.")
    input_ids = convert_to_tensor("input_ids", input_ids)
    inputs = GenerationInputs.from_prompts(config, input_ids, attention_mask, editable_mask)
    is_infilling = inputs.editable_mask.any(1) | (editable_mask is not None or is_edit)
    if is_edit:
        inputs = _prepare_edit(config, inputs, edits_everything=editable_mask is None)
    negative = _prepare_negative_prompt(config, generation_config, inputs, *negative_prompt)

    lengths = inputs.attention_mask.sum(1)
    negative_lengths = torch.zeros_like(lengths) if negative is None else negative.attention_mask.sum(1)
    cases = list(zip(lengths.tolist(), negative_lengths.tolist(), is_infilling.tolist(), strict=True))
    counts = {}
    for length, negative_length, infills in dict.fromkeys(cases):
        if is_length_requested:
            requested = generation_config.get_requested_new_tokens(length)
        else:
            requested = 0 if infills else None
        default = generation_config.get_requested_new_tokens(length) if requested is None else None
        counts[length, negative_length, infills] = resolve_max_new_tokens(
            config, length, requested, default, negative_length
        )
    sequence_count = len(inputs) * num_copies
    width = inputs.input_ids.shape[1] + max(counts.values())
    if sequence_count * width > MAX_BATCH_TOKENS:
        raise ValueError(
            f"A batch holds at most {MAX_BATCH_TOKENS:,} tokens, got {sequence_count:,} sequences of {width:,}. "
            "generate_batch and the pipeline split their work into batches."
        )
    new_token_counts = torch.tensor([counts[case] for case in cases])
    filler_id = generation_config.pad_token_id or 0
    if negative is not None:
        negative = negative.append_editable(new_token_counts, filler_id)
    return inputs.append_editable(new_token_counts, filler_id), negative


def _prepare_edit(config: DiffusionLMConfig, inputs: GenerationInputs, edits_everything: bool) -> GenerationInputs:
    if config.mask_token_id is not None and (inputs.attention_mask & (inputs.input_ids == config.mask_token_id)).any():
        raise ValueError("strength edits a text without masked spans, but input_ids contains mask tokens.")
    if edits_everything:
        inputs = replace(inputs, editable_mask=inputs.attention_mask & ~inputs.get_template_mask(config))
    return replace(inputs, is_edit=True)


def _prepare_negative_prompt(
    config: DiffusionLMConfig,
    generation_config: DiffusionGenerationConfig,
    inputs: GenerationInputs,
    input_ids: TensorLike | None,
    attention_mask: TensorLike | None,
    editable_mask: TensorLike | None,
) -> GenerationInputs | None:
    if input_ids is None and (attention_mask is not None or editable_mask is not None):
        raise ValueError("A negative prompt's masks go with negative_prompt_ids.")
    if input_ids is None or generation_config.guidance_scale == 1:
        return None
    input_ids = convert_to_tensor("negative_prompt_ids", input_ids)
    negative = GenerationInputs.from_prompts(config, input_ids, attention_mask, editable_mask)
    if len(negative) == 1:
        negative = negative.select(torch.zeros(len(inputs), dtype=torch.long))
    actual = negative.editable_mask.sum(1).tolist()
    expected = inputs.editable_mask.sum(1).tolist()
    if actual != expected:
        raise ValueError(
            f"negative_prompt_ids must have batch size 1 or {len(inputs)}, and the same number of editable tokens per "
            f"sequence as input_ids; got {actual!r:.80}, expected {expected!r:.80}."
        )
    return negative


def resolve_max_new_tokens(
    config: DiffusionLMConfig,
    prompt_length: int,
    requested: int | None,
    default: int | None,
    negative_prompt_length: int = 0,
) -> int:
    """Return the number of tokens to append to a prompt and to its negative prompt.

    Args:
        config (`DiffusionLMConfig`): The model's config.
        prompt_length (`int`): The number of tokens in the prompt.
        requested (`int`, *optional*): The call's `max_new_tokens`. It is an error if they do not fit.
        default (`int`, *optional*): The saved `max_new_tokens`, which is shortened to fit.
        negative_prompt_length (`int`, defaults to 0): The number of tokens in the negative prompt.
    """
    subject = "negative prompt" if negative_prompt_length > prompt_length else "prompt"
    length = max(prompt_length, negative_prompt_length)
    context = config.max_position_embeddings
    max_length = config.max_generation_length
    if config.records and requested is not None and length < context:
        requested = min(requested, context - length)  # no record is longer, so the rest would be EOS padding
    if length + (1 if requested is None else requested) > max_length:
        problem = "leaves no room to continue" if requested is None else f"with {requested} new tokens is too long"
        limit = f"the model's context is {context}" if max_length == context else f"a text has at most {max_length:,}"
        raise ValueError(f"The {subject} has {length} tokens, which {problem}: {limit} tokens.")
    if requested is not None:
        return requested
    if default is None:
        # Without blocks, a prompt and its continuation together take the length that the model was trained on.
        fills_sequence = max_length == context and length < config.sequence_length
        default = config.sequence_length - length * fills_sequence
    return min(max_length - length, default)


class SeededRNGFactory:
    """Derives each sequence's RNG key from the seed, its content and the number of identical sequences before it.

    A prompt therefore gives the same text alone, in any batch and with any padding, while repeats of it differ.
    """

    def __init__(self) -> None:
        self._occurrence_counts: Counter[tuple[bytes, int | None]] = Counter()

    def create_keys(
        self,
        seed: int | Sequence[int],
        inputs: GenerationInputs,
        num_copies: int,
        class_labels: Tensor | Sequence[int | None] | None = None,
    ) -> Tensor:
        """Return `num_copies` keys for each sequence, with shape `[batch_size * num_copies]`.

        `class_labels` distinguish repeats but do not enter the keys, so that `guidance_scale=0` equals no label.
        """
        # An editable position is stored as a negative number, which depends on its token only in an edit.
        contents = torch.where(inputs.editable_mask, ~(inputs.input_ids * inputs.is_edit), inputs.input_ids).numpy()
        seeds = broadcast_to_batch("seed", seed, len(inputs))
        labels = broadcast_to_batch("class_labels", class_labels, len(inputs))
        keys = []
        for row, is_token, row_seed, label in zip(contents, inputs.attention_mask.numpy(), seeds, labels, strict=True):
            validate_integer("seed", row_seed, 0)
            content = row[is_token].tobytes()
            first_copy = 0 if isinstance(seed, Sequence) else self._occurrence_counts[content, label]
            self._occurrence_counts[content, label] += num_copies
            for copy in range(first_copy, first_copy + num_copies):
                digest = hashlib.blake2b(b"%d %d %b" % (row_seed, copy, content), digest_size=8).digest()
                keys.append(int.from_bytes(digest, signed=True))
        return torch.tensor(keys)
