"""`[MASK*m-n]` in the pipeline: each sample gets its own copy of the prompt, with the span lengths that it drew."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from ..generation.arguments import GenerationArguments
from ..generation.inputs import AllowedTokens
from ..generation.spans import MaskedSpan, SpanLengthSampler, resize_spans
from ..models.configuration import DiffusionLMConfig
from ..models.modeling import DiffusionLM
from .prompts import EditableSpan, EncodedPrompt, PromptProcessor


def sample_prompt_variants(
    model: DiffusionLM,
    arguments: GenerationArguments,
    processor: PromptProcessor,
    encoded: EncodedPrompt,
    class_id: int | None,
    rng_keys: Tensor,
) -> list[tuple[EncodedPrompt, AllowedTokens]]:
    """Return for each of `rng_keys` the prompt with spans of fixed length, and the tokens that they may hold."""
    get_token_contexts = partial(processor.get_token_contexts, encoded)
    sampler = SpanLengthSampler(
        model, arguments, encoded.inputs, _get_masked_spans(encoded), class_id, get_token_contexts
    )
    choices = sampler.sample(rng_keys)
    variants = {
        choice.lengths: replace(
            _resize_prompt(model.config, encoded, choice.lengths), is_continuation=choice.is_open_ended
        )
        for choice in sampler.choices
    }
    return [(variants[choice.lengths], choice.allowed_tokens) for choice in choices]


def _get_masked_spans(encoded: EncodedPrompt) -> list[MaskedSpan]:
    return [MaskedSpan(span.start, span.end, span.min_length or span.end - span.start) for span in encoded.spans]


def _resize_prompt(config: DiffusionLMConfig, encoded: EncodedPrompt, lengths: Sequence[int]) -> EncodedPrompt:
    inputs, _ = resize_spans(config, encoded.inputs, _get_masked_spans(encoded), lengths)
    spans = []
    removed_count = 0
    for span, length in zip(encoded.spans, lengths, strict=True):
        start = span.start - removed_count
        spans.append(EditableSpan(span.context_start - removed_count, start, start + length))
        removed_count += span.end - span.start - length
    negative_prompt = encoded.negative_prompt and _resize_prompt(config, encoded.negative_prompt, lengths)
    return replace(encoded, input_ids=inputs.input_ids[0].tolist(), spans=spans, negative_prompt=negative_prompt)
