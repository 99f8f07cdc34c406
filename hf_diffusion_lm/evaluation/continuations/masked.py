"""Continuation scoring for absorbing models without time conditioning, whose input is determined by a mask."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...devices import to_device
from ...diffusion.rng import splitmix64
from .inputs import Block, Candidate, Query, TokenTuple
from .mask_design import MaskDesign, build_mask_design
from .runner import QueryRunner


class _Predictions(NamedTuple):
    """For each masked position: the clean token's log-probability, and the largest log-probability."""

    target_log_probs: Tensor
    max_log_probs: Tensor


class _GreedyState(NamedTuple):
    """A block of a candidate that greedy decoding has reproduced so far, and its positions that are still masked."""

    candidate_index: int
    block: Block
    columns: TokenTuple


def score_masked_candidates(
    runner: QueryRunner, candidates: Sequence[Candidate], num_samples: int, check_greedy: bool
) -> tuple[Tensor, list[bool]]:
    """Estimate the NELBO of each candidate, and check whether greedy decoding produces it.

    Returns:
        The estimate in nats and its variance, of shape `(num_candidates, 2)`, and one flag for each candidate,
        which is `False` without `check_greedy`.
    """
    config = runner.model.config

    @cache
    def get_design(span: range, noise_key: int, block_index: int) -> tuple[MaskDesign, list[TokenTuple]]:
        key = int(splitmix64(torch.tensor(noise_key), block_index))
        design = build_mask_design(config, len(span), num_samples, key)
        return design, [tuple((mask.nonzero()[:, 0] + span.start).tolist()) for mask in design.masks]

    states = []
    designs = []
    masked_blocks = []
    for candidate_index, candidate in enumerate(candidates):
        for block_index, block in enumerate(candidate.iter_blocks(config.block_size)):
            design, column_sets = get_design(block.span, candidate.noise_key, block_index)
            states.append(_GreedyState(candidate_index, block, tuple(block.span)))
            designs.append(design)
            masked_blocks += [(block, columns) for columns in column_sets]
    predictions = _split_predictions(_predict(runner, masked_blocks), [int(design.masks.sum()) for design in designs])

    estimates = torch.zeros(len(candidates), 2, dtype=torch.float64)
    for state, design, block_predictions in zip(states, designs, predictions, strict=True):
        losses = torch.zeros(design.masks.shape, dtype=torch.float64)
        losses[design.masks] = -block_predictions.target_log_probs
        estimates[state.candidate_index] += torch.tensor(design.estimate(losses), dtype=torch.float64)
    if not check_greedy:
        return estimates, [False] * len(candidates)
    # The first mask of a design covers the whole span, which is also the first step of decoding.
    first_steps = [
        _Predictions(*(values[: len(state.columns)] for values in block_predictions))
        for state, block_predictions in zip(states, predictions, strict=True)
    ]
    mismatches = _find_greedy_mismatches(runner, states, first_steps)
    return estimates, [index not in mismatches for index in range(len(candidates))]


def _find_greedy_mismatches(
    runner: QueryRunner, states: list[_GreedyState], predictions: list[_Predictions]
) -> set[int]:
    """Unmask the most confident position of each block per step, and drop a candidate at its first wrong token."""
    mismatches = set()
    while True:
        next_states = []
        for state, (target_log_probs, max_log_probs) in zip(states, predictions, strict=True):
            index = int(max_log_probs.argmax())
            if not target_log_probs[index] >= max_log_probs[index]:
                mismatches.add(state.candidate_index)
            elif len(state.columns) > 1:
                next_states.append(state._replace(columns=state.columns[:index] + state.columns[index + 1 :]))
        states = [state for state in next_states if state.candidate_index not in mismatches]
        if not states:
            return mismatches
        step_predictions = _predict(runner, [(state.block, state.columns) for state in states])
        predictions = _split_predictions(step_predictions, [len(state.columns) for state in states])


def _split_predictions(predictions: _Predictions, sizes: list[int]) -> list[_Predictions]:
    return list(map(_Predictions, predictions.target_log_probs.split(sizes), predictions.max_log_probs.split(sizes)))


def _predict(runner: QueryRunner, masked_blocks: Sequence[tuple[Block, TokenTuple]]) -> _Predictions:
    """Predict the given columns of each block, in order. Candidates with the same masked input share a forward pass."""
    mask_token_id = runner.model.config.mask_token_id
    first_rows: dict[Query, int] = {}
    row_count = 0
    rows: list[int] = []
    targets = []
    for block, columns in masked_blocks:
        first_row = first_rows.setdefault(block.mask_columns(columns, mask_token_id), row_count)
        row_count = max(row_count, first_row + len(columns))
        rows += range(first_row, first_row + len(columns))
        targets += [block.tokens[column] for column in columns]

    # One row of logits serves several targets. Sorting by row makes each row's targets a contiguous run.
    sorted_rows, target_order = torch.tensor(rows).sort()
    run_lengths = sorted_rows.bincount()
    run_starts = run_lengths.cumsum(0) - run_lengths
    target_ids = torch.tensor(targets)
    target_indices = []
    values = []
    for logits, chunk_rows in runner.iter_logits(list(first_rows)):
        lengths = run_lengths[chunk_rows]
        logit_rows = torch.repeat_interleave(lengths)
        offsets = torch.arange(len(logit_rows)) - (lengths.cumsum(0) - lengths)[logit_rows]
        indices = target_order[run_starts[chunk_rows][logit_rows] + offsets]
        logit_rows = to_device(logit_rows, logits.device)
        log_probs = logits.log_softmax(-1)
        target_log_probs = log_probs[logit_rows, to_device(target_ids[indices], logits.device)]
        values.append(torch.stack([target_log_probs, log_probs.amax(-1)[logit_rows]]))
        target_indices.append(indices)
    return _Predictions(*torch.cat(values, 1).cpu().double()[:, torch.cat(target_indices).argsort()])
