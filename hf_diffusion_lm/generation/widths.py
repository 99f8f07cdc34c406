"""For a model with length buckets: each sequence samples its width before it is generated."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..diffusion.rng import bits_to_uniform, splitmix64
from ..models.configuration import DiffusionLMConfig
from .arguments import GenerationArguments, PromptBatch
from .automata.automaton import TokenAutomaton
from .automata.constraint import TokenContexts, build_automaton_probe
from .configuration import DiffusionGenerationConfig
from .inputs import AllowedTokens, GenerationInputs, get_trailing_mask

_WIDTH_RNG_COUNTER = -7  # the denoising steps use non-negative counters


def apply_sampled_widths_to_batch(
    config: DiffusionLMConfig, arguments: GenerationArguments, prompts: PromptBatch
) -> PromptBatch:
    """Call `apply_sampled_widths` on the sequences of `prompts`."""
    inputs, negative_inputs = apply_sampled_widths(
        config,
        arguments.generation_config,
        prompts.inputs,
        prompts.negative_inputs,
        prompts.allowed_tokens,
        prompts.rng.keys,
        automaton=arguments.automaton,
        token_contexts=prompts.token_contexts,
    )
    return replace(prompts, inputs=inputs, negative_inputs=negative_inputs)


def apply_sampled_widths(
    config: DiffusionLMConfig,
    generation_config: DiffusionGenerationConfig,
    inputs: GenerationInputs,
    negative_inputs: GenerationInputs | None,
    allowed_tokens: Sequence[AllowedTokens | None],
    rng_keys: Tensor,
    *,
    automaton: TokenAutomaton | None = None,
    token_contexts: Sequence[TokenContexts | None] | None = None,
) -> tuple[GenerationInputs, GenerationInputs | None]:
    """Turn the positions beyond each sequence's sampled width into padding.

    Only a sequence that ends with positions to generate is shortened. `max_new_tokens` remains a cap. The width
    leaves room for `min_new_tokens`, `allowed_tokens` and a match of `automaton`, and for an EOS token after them.
    """
    buckets = config.get_length_buckets()
    if buckets is None or inputs.is_edit or not generation_config.end_markers:
        return inputs, negative_inputs
    is_content = inputs.attention_mask & ~inputs.get_template_mask(config)
    is_final_span = inputs.editable_mask & get_trailing_mask(inputs.get_prompt_mask(config))
    prompt_lengths = (is_content & (is_final_span.cumsum(1) == 0)).sum(1).tolist()
    span_lengths = is_final_span.sum(1).tolist()
    editable_counts = inputs.editable_mask.sum(1).tolist()
    uniforms = bits_to_uniform(splitmix64(rng_keys, _WIDTH_RNG_COUNTER)).tolist()
    match_lengths = [0] * len(inputs)
    if automaton is not None:
        probe = build_automaton_probe(config, generation_config, automaton, inputs, allowed_tokens, token_contexts)
        probe.validate()
        match_lengths = probe.compute_min_tail_lengths()
    kept_counts = []
    for prompt_length, span_length, editable_count, uniform, allowed, match_length in zip(
        prompt_lengths, span_lengths, editable_counts, uniforms, allowed_tokens, match_lengths, strict=True
    ):
        earlier_count = editable_count - span_length
        constrained_count = max(allowed) + 1 if allowed and all(isinstance(index, int) for index in allowed) else 0
        min_width = max(
            (generation_config.min_new_tokens or 0) + 1, constrained_count - earlier_count + 1, match_length
        )
        width = buckets.sample_width(prompt_length, uniform, min_width)
        kept_counts.append(earlier_count + width if span_length else editable_count + 1)

    def truncate(sequences: GenerationInputs) -> GenerationInputs:
        is_editable = sequences.editable_mask
        earlier_counts = is_editable.cumsum(1) - is_editable.long()
        is_dropped = (earlier_counts >= torch.tensor(kept_counts)[:, None]) & ~sequences.get_template_mask(config)
        padding_id = generation_config.pad_token_id
        return replace(
            sequences,
            input_ids=sequences.input_ids.masked_fill(
                is_dropped, generation_config.end_markers[0] if padding_id is None else padding_id
            ),
            attention_mask=sequences.attention_mask & ~is_dropped,
            editable_mask=is_editable & ~is_dropped,
        )

    return truncate(inputs), None if negative_inputs is None else truncate(negative_inputs)
