"""Masked spans whose length the model chooses.

The probability of the lengths n is proportional to the likelihood of the fixed tokens after the spans, given the tokens
before them and n masks. That likelihood is computed left to right, with one sequence for each scored token.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from ..devices import to_float64
from ..diffusion.categorical import INVALID_TOKEN_ID, sample_categorical
from ..diffusion.rng import bits_to_uniform, splitmix64
from ..models.configuration import DiffusionLMConfig
from ..models.eval_mode import eval_mode
from ..validation import validate_integer
from .arguments import GenerationArguments
from .automata.constraint import TokenContexts, build_automaton_probe
from .inputs import AllowedTokens, GenerationInputs

if TYPE_CHECKING:
    from ..models.modeling import DiffusionLM

MAX_LENGTH_COMBINATIONS = 256
MAX_SCORED_TOKENS = 32  # after each span

_MAX_PASS_TOKENS = 2**13
_LENGTH_RNG_COUNTER = -9  # the denoising steps use non-negative counters


class MaskedSpan(NamedTuple):
    """The positions `start:end` of a sequence, of which at least the first `min_length` are generated."""

    start: int
    end: int
    min_length: int


@dataclass(frozen=True)
class SpanChoice:
    """A sequence whose spans have been given lengths.

    Attributes:
        lengths (`tuple[int, ...]`): The length of each span.
        inputs (`GenerationInputs`): The sequence, as a batch of size 1.
        allowed_tokens (`AllowedTokens`): Forbids the EOS tokens that would shorten a span.
        is_open_ended (`bool`): Whether the last span has its maximum length, and ends at a generated EOS token.
    """

    lengths: tuple[int, ...]
    inputs: GenerationInputs
    allowed_tokens: AllowedTokens
    is_open_ended: bool


def find_spans(inputs: GenerationInputs, min_span_lengths: int | Sequence[int]) -> list[MaskedSpan]:
    """Return each run of editable positions in one unpadded sequence, with its entry of `min_span_lengths`."""
    bounds = []
    start = 0
    for is_editable, run in groupby(inputs.editable_mask[0].tolist()):
        end = start + len(list(run))
        if is_editable:
            bounds.append((start, end))
        start = end
    minima = list(min_span_lengths) if isinstance(min_span_lengths, Sequence) else [min_span_lengths] * len(bounds)
    if not bounds or len(minima) != len(bounds):
        raise ValueError(f"min_span_lengths={min_span_lengths!r} must have one value for each of {len(bounds)} spans.")
    for (start, end), minimum in zip(bounds, minima, strict=True):
        validate_integer("min_span_lengths", minimum, 1, end - start)
    return [MaskedSpan(start, end, minimum) for (start, end), minimum in zip(bounds, minima, strict=True)]


def resize_spans(
    config: DiffusionLMConfig, inputs: GenerationInputs, spans: Sequence[MaskedSpan], lengths: Sequence[int]
) -> tuple[GenerationInputs, float]:
    """Cut the spans of one sequence to `lengths`, and restore a record's padding. Also return log p(width)."""
    is_kept = torch.ones_like(inputs.editable_mask[0])
    for span, length in zip(spans, lengths, strict=True):
        is_kept[span.start + length : span.end] = False
    token_ids = inputs.input_ids[0, is_kept].tolist()
    span_end = int(is_kept[: spans[-1].end].sum())
    suffix_length = int(inputs.get_template_mask(config)[0, spans[-1].end :].sum())
    suffix_start = len(token_ids) - suffix_length
    has_eos = config.eos_token_id in token_ids[span_end:suffix_start]
    log_prob = 0.0
    if config.records and (has_eos or len(is_kept) == config.sequence_length):
        text_end = token_ids.index(config.eos_token_id, span_end) if has_eos else suffix_start
        end = len(is_kept) - suffix_length
        if (buckets := config.get_length_buckets()) is not None:
            start = spans[0].start
            width, prob = buckets.find_width(start - len(config.prefix_token_ids or ()), text_end - start + 1)
            end = start + width
            log_prob = math.log(prob)
        padding_id = config.eos_token_id if config.record_padding_token_id is None else config.record_padding_token_id
        padding = [config.eos_token_id, *[padding_id] * (end - text_end)][: max(end - text_end, 0)]
        token_ids[text_end:suffix_start] = padding
    editable_mask = torch.zeros(1, len(token_ids), dtype=torch.bool)
    editable_mask[0, :span_end] = inputs.editable_mask[0, is_kept][:span_end]
    return GenerationInputs(torch.tensor([token_ids]), torch.ones_like(editable_mask), editable_mask), log_prob


class SpanLengthSampler:
    """The distribution of the span lengths of one prompt. The constructor validates and runs no forward pass.

    Args:
        model (`DiffusionLM`): The model.
        arguments (`GenerationArguments`): The arguments of the call.
        inputs (`GenerationInputs`): One unpadded sequence, with each span at its maximum length.
        spans (`Sequence[MaskedSpan]`): All its spans, in order.
        class_label (`int`, *optional*): The class of the model or of the classifier.
        get_token_contexts (`Callable`, *optional*): Maps span lengths to the token contexts for an automaton.
    """

    def __init__(
        self,
        model: "DiffusionLM",
        arguments: GenerationArguments,
        inputs: GenerationInputs,
        spans: Sequence[MaskedSpan],
        class_label: int | None = None,
        get_token_contexts: Callable[[Sequence[int]], TokenContexts] | None = None,
    ) -> None:
        config = model.config
        self.model = model
        self.spans = spans
        self.class_label = class_label if arguments.classifier is None else None
        self.eos_token_ids = arguments.generation_config.end_markers
        is_last = bool(inputs.get_template_mask(config)[0, spans[-1].end :].all())
        self.is_open_ended = (
            is_last and bool(self.eos_token_ids) and spans[-1].min_length < spans[-1].end - spans[-1].start
        )
        ranges = [range(span.min_length, span.end - span.start + 1) for span in spans]
        self._is_variable = [len(lengths) > 1 for lengths in ranges]
        if self.is_open_ended:
            ranges[-1] = ranges[-1][-1:]
        combination_count = math.prod(map(len, ranges))
        validate_integer("The number of combinations of span lengths", combination_count, 1, MAX_LENGTH_COMBINATIONS)
        if combination_count > 1 and not config.get_process().is_absorbing:
            raise ValueError(f"A span of variable length needs absorbing noise, got process={config.process!r}.")

        token_ids = torch.arange(config.vocab_size)
        self._non_eos_ids = token_ids[~torch.isin(token_ids, torch.tensor(self.eos_token_ids, dtype=torch.long))]
        self.choices = []
        self._width_log_probs = []
        for lengths in product(*ranges):
            resized_inputs, log_prob = resize_spans(config, inputs, spans, lengths)
            choice = SpanChoice(lengths, resized_inputs, self._forbid_eos(lengths), self.is_open_ended)
            if arguments.automaton is not None:
                contexts = None if get_token_contexts is None else get_token_contexts(lengths)
                probe = build_automaton_probe(
                    config,
                    arguments.generation_config,
                    arguments.automaton,
                    resized_inputs,
                    [choice.allowed_tokens],
                    [contexts],
                )
                if not probe.get_feasible_mask()[0]:
                    continue
            self.choices.append(choice)
            self._width_log_probs.append(log_prob)
        if not self.choices:
            raise ValueError(
                f"No text with these span lengths satisfies {arguments.generation_config.constraint_name}."
            )

    def _forbid_eos(self, lengths: Sequence[int]) -> AllowedTokens:
        ranks: list[int] = []
        for index, (span, length) in enumerate(zip(self.spans, lengths, strict=True)):
            count = span.min_length if self.is_open_ended and index == len(lengths) - 1 else length
            ranks += [sum(lengths[:index]) + offset for offset in range(count * self._is_variable[index])]
        return dict.fromkeys(ranks, cast(Sequence[int], self._non_eos_ids))  # a tensor needs no conversion

    def compute_probs(self) -> Tensor:
        """Return the probability of each of `choices`."""
        log_weights = torch.tensor(self._width_log_probs, dtype=torch.float64)
        if len(self.choices) > 1:
            with eval_mode(self.model):
                log_weights += torch.tensor(list(map(self._compute_log_likelihood, self.choices)), dtype=torch.float64)
        return log_weights.softmax(0)

    def sample(self, rng_keys: Tensor) -> list[SpanChoice]:
        """Sample one choice for each of `rng_keys`."""
        uniforms = bits_to_uniform(splitmix64(rng_keys, _LENGTH_RNG_COUNTER))
        indices = sample_categorical(self.compute_probs().expand(len(rng_keys), -1), uniforms).tolist()
        if INVALID_TOKEN_ID in indices:
            raise ValueError("No span length can be sampled: the logits of the tokens after the span are not finite.")
        return [self.choices[index] for index in indices]

    def _compute_log_likelihood(self, choice: SpanChoice) -> float:
        config = self.model.config
        inputs = choice.inputs
        clean_ids = inputs.input_ids[0]
        positions = torch.arange(len(clean_ids))
        is_editable = inputs.editable_mask[0]
        is_fixed = ~is_editable & ~inputs.get_template_mask(config)[0]
        span_ends = positions[is_editable][torch.tensor(choice.lengths).cumsum(0) - 1] + 1
        variable_ends = span_ends[self._is_variable]
        distances = positions[:, None] - variable_ends
        is_scored = is_fixed & ((distances >= 0) & (distances < MAX_SCORED_TOKENS)).any(1)
        if config.record_padding_token_id is not None:
            is_scored &= clean_ids != config.record_padding_token_id
        targets = positions[is_scored]
        is_masked = is_editable | (is_fixed & (positions >= targets[:, None]))
        # EOS after the span shows only that the record is no longer. Its last token must also not be EOS.
        last_position = int(span_ends[-1]) - 1
        ends_record = config.records and clean_ids[last_position + 1 :][:1].tolist() == [config.eos_token_id]
        checks_last_token = ends_record and self._is_variable[-1]
        if checks_last_token:
            targets = torch.cat([targets, positions[last_position, None]])
            is_masked = torch.cat([is_masked, is_editable[None]])

        noisy_ids = clean_ids.where(~is_masked, config.mask_token_id)
        is_generated = (is_editable | is_fixed) & (positions >= self.spans[0].start)
        timesteps = is_generated * (is_masked.sum(1, keepdim=True).double() / is_generated.sum())
        target_mask = positions == targets[:, None]
        is_accepted = clean_ids[targets, None] == torch.arange(config.vocab_size)
        if checks_last_token:
            is_accepted[-1] = torch.arange(config.vocab_size) != config.eos_token_id
        log_likelihood = 0.0
        for rows in (
            torch.arange(len(targets)).split(max(_MAX_PASS_TOKENS // len(clean_ids), 1)) if len(targets) else ()
        ):
            labels = None if self.class_label is None else torch.full_like(rows, self.class_label)
            prediction = self.model.predict(noisy_ids[rows], timesteps[rows], class_labels=labels)
            logits = to_float64(torch.cat(list(prediction(target_mask[rows])))).cpu()
            log_probs = config.get_process().mask_excluded_logits_(logits).log_softmax(-1)
            log_likelihood += float(log_probs.masked_fill(~is_accepted[rows], -torch.inf).logsumexp(-1).sum())
        return log_likelihood


def sample_span_choices(
    model: "DiffusionLM",
    arguments: GenerationArguments,
    inputs: GenerationInputs,
    min_span_lengths: int | Sequence[int],
    class_label: int | None,
    rng_keys: Tensor,
) -> list[SpanChoice]:
    """Sample the lengths of the runs of editable positions in `inputs`, a batch of size 1, for each of `rng_keys`."""
    inputs = inputs.to_right_padded(int(inputs.attention_mask.sum()))
    return SpanLengthSampler(model, arguments, inputs, find_spans(inputs, min_span_lengths), class_label).sample(
        rng_keys
    )


def validate_span_options(**options: object) -> None:
    """Raise a `ValueError` if any of `options`, which do not combine with spans of variable length, is set."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"Give {name} or a span of variable length, not both.")
