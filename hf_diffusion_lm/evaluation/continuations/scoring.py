"""`iter_continuation_scores`: the entry point of this package."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.collator import SequenceTemplate
from ...devices import use_cpu_default_device
from ...generation.requests import GenerationRequest
from ...models.eval_mode import eval_mode
from ...models.modeling import DiffusionLM
from .inputs import Candidate, TokenTuple
from .masked import score_masked_candidates
from .runner import QueryRunner
from .sampled import score_sampled_candidates

# The candidates of one group are planned together, so this limits the host memory.
_MAX_SCORED_TOKENS_PER_GROUP = 2**13


class Continuation(NamedTuple):
    """Tokens to score.

    Args:
        prompt_ids (`tuple[int]`): The conditioning tokens, including the model's prefix.
        token_ids (`tuple[int]`): The tokens to score. There must be at least one.
        noise_key (`int`): The seed of the noise. Continuations with equal keys and lengths get equal noise.
    """

    prompt_ids: TokenTuple
    token_ids: TokenTuple
    noise_key: int = 0


class ContinuationScore(NamedTuple):
    """The result for one `Continuation`.

    Args:
        log_prob (`float`): The ELBO in nats, a lower bound on `log p(continuation | prompt)`.
        stderr (`float`): Its Monte Carlo standard error, which is 0 if every mask was enumerated.
        is_greedy (`bool`): Whether greedy decoding produces the continuation. `False` unless it was checked.
    """

    log_prob: float
    stderr: float
    is_greedy: bool


def iter_continuation_scores(
    model: DiffusionLM, continuations: Sequence[Continuation], num_samples: int, batch_size: int, check_greedy: bool
) -> Iterator[tuple[int, ContinuationScore]]:
    """Yield the index and the score of each continuation as it finishes.

    A score depends only on its continuation, the model and `num_samples`, apart from floating-point rounding.

    Args:
        model (`DiffusionLM`): The model.
        continuations (`Sequence[Continuation]`): Each must fit the model's context with its prompt and the template.
        num_samples (`int`): The maximum number of noised copies of each block of a continuation.
        batch_size (`int`): The maximum number of sequences in a forward pass.
        check_greedy (`bool`): Whether to compute `is_greedy`.
    """
    for indices in _group_by_prompt(continuations, batch_size):
        group = [continuations[index] for index in indices]
        yield from zip(indices, _score_group(model, group, num_samples, batch_size, check_greedy), strict=True)


def _group_by_prompt(continuations: Sequence[Continuation], max_prompt_count: int) -> Iterator[list[int]]:
    """Yield groups of indices, longest prompts first. Only a prompt with very many tokens to score is split."""
    prompts = [continuation.prompt_ids for continuation in continuations]
    order = sorted(range(len(prompts)), key=lambda index: (-len(prompts[index]), prompts[index]))
    group: list[int] = []
    prompt_count = 0
    token_count = 0
    for _, indices in groupby(order, prompts.__getitem__):
        if prompt_count == max_prompt_count or 2 * token_count > _MAX_SCORED_TOKENS_PER_GROUP:
            yield group
            group = []
            prompt_count = 0
            token_count = 0
        prompt_count += 1
        for index in indices:
            if token_count > _MAX_SCORED_TOKENS_PER_GROUP:
                yield group
                group = []
                prompt_count = 1
                token_count = 0
            group.append(index)
            token_count += len(continuations[index].token_ids)
    if group:
        yield group


@use_cpu_default_device()
def _score_group(
    model: DiffusionLM, continuations: Sequence[Continuation], num_samples: int, batch_size: int, check_greedy: bool
) -> list[ContinuationScore]:
    is_mask_determined = model.process.is_absorbing and not model.config.time_conditioning
    candidates = [_build_candidate(model, continuation, is_mask_determined) for continuation in continuations]
    with eval_mode(model):
        runner = QueryRunner(model, candidates, batch_size)
        if is_mask_determined:
            estimates, greedy_flags = score_masked_candidates(runner, candidates, num_samples, check_greedy)
        else:
            estimates = score_sampled_candidates(runner, candidates, num_samples)
            greedy_flags = _check_greedy(model, continuations, batch_size) if check_greedy else [False] * len(estimates)
    nelbos, variances = estimates.unbind(1)
    return list(map(ContinuationScore, (-nelbos).tolist(), variances.sqrt().tolist(), greedy_flags))


def build_generation_request(
    model: DiffusionLM, prompt_ids: TokenTuple, max_new_tokens: int, stop_strings: list[str] | None = None
) -> GenerationRequest:
    """Return the request that continues `prompt_ids`, which include the prefix, inside the model's template."""
    input_ids = _apply_template(model, prompt_ids, (0,) * max_new_tokens)[0][0]
    editable_mask = torch.zeros_like(input_ids, dtype=torch.bool)
    editable_mask[len(prompt_ids) : len(prompt_ids) + max_new_tokens] = True
    return GenerationRequest(input_ids, editable_mask=editable_mask, max_new_tokens=0, stop_strings=stop_strings)


def _apply_template(model: DiffusionLM, prompt_ids: TokenTuple, token_ids: TokenTuple) -> tuple[Tensor, Tensor]:
    """Return the input ids and the labels `(1, length)`, with the padding and the suffix of the model's template."""
    template = SequenceTemplate.from_config(model.config)
    prefix_length = len(template.prefix)
    if prompt_ids[:prefix_length] != tuple(template.prefix):
        # The prefix was truncated with the start of the context.
        template = replace(template, prefix=())
        prefix_length = 0
    row = template.build_sequence(prompt_ids[prefix_length:] + token_ids, len(prompt_ids) - prefix_length)
    return torch.from_numpy(row["input_ids"])[None], torch.from_numpy(row["labels"])[None]


def _build_candidate(model: DiffusionLM, continuation: Continuation, is_mask_determined: bool) -> Candidate:
    input_ids, labels = _apply_template(model, continuation.prompt_ids, continuation.token_ids)
    model.validate_inputs(input_ids, None, None)
    _, loss_mask = model.get_loss_targets(input_ids, None, labels)
    start = len(continuation.prompt_ids)
    padding_end = start + int(loss_mask.sum())
    token_ids = tuple(input_ids[0].tolist())
    # Visible EOS padding would reveal a record's length. Scoring it would rule out enumeration, so that path omits it.
    if not is_mask_determined:
        return Candidate(token_ids, range(start, padding_end), continuation.noise_key)
    end = start + len(continuation.token_ids)
    return Candidate(token_ids[:end] + token_ids[padding_end:], range(start, end), continuation.noise_key)


def _check_greedy(model: DiffusionLM, continuations: Sequence[Continuation], batch_size: int) -> list[bool]:
    """Generate at temperature 0. Continuations with the same prompt and length share one generated sequence."""
    template = SequenceTemplate.from_config(model.config)
    keys = []
    for prompt_ids, token_ids, noise_key in continuations:
        # A record is generated with all its padding, which would otherwise reveal its length.
        record_length = template.length - len(template.suffix) - len(prompt_ids) - 1 if model.config.records else 0
        keys.append((prompt_ids, max(len(token_ids), record_length), noise_key))
    distinct_keys = list(dict.fromkeys(keys))
    outputs = model.generate_batch(
        [build_generation_request(model, prompt_ids, length) for prompt_ids, length, _ in distinct_keys],
        max_batch_size=batch_size,
        seed=[noise_key for _, _, noise_key in distinct_keys],
        temperature=0,
    )
    generated = {key: tuple(output.tolist()) for key, output in zip(distinct_keys, outputs, strict=True)}
    return [
        generated[key][len(prompt_ids) :][: len(token_ids)] == token_ids
        for key, (prompt_ids, token_ids, _) in zip(keys, continuations, strict=True)
    ]
