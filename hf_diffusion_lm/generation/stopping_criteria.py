"""`StopChecker`: ends each sequence at its first generated EOS token, stop string or stopping criterion."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .sequences import BlockWindow, SequenceBuffer

StoppingCriterion = Callable[[Tensor, None], Tensor | bool]

# A character spans at most this many tokens, one for each of its UTF-8 bytes.
_MAX_TOKENS_PER_CHARACTER = 4


class StopChecker:
    """Finds where sequences end. Only final tokens count: those that, with all before them, can no longer change.

    Args:
        buffer (`SequenceBuffer`): The sequences.
        eos_token_ids (`list[int]`): The tokens that end a sequence.
        stop_strings (`Sequence[Sequence[str]]`): The strings that end each sequence.
        criteria (`Sequence[StoppingCriterion]`): Called as in transformers, with one unpadded sequence at a time.
        tokenizer (`PreTrainedTokenizerBase`, *optional*): Required for stop strings.
    """

    def __init__(
        self,
        buffer: SequenceBuffer,
        eos_token_ids: list[int],
        stop_strings: Sequence[Sequence[str]],
        criteria: Sequence[StoppingCriterion],
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> None:
        self.buffer = buffer
        self.eos_token_ids = torch.tensor(eos_token_ids, dtype=torch.long)
        self.stop_strings = stop_strings
        self.criteria = criteria
        self.tokenizer = tokenizer
        self._has_stop_strings = any(stop_strings) and not buffer.inputs.is_edit
        if self._has_stop_strings and tokenizer is None:
            raise ValueError("stop_strings needs a tokenizer, and this model has none: pass tokenizer=.")
        self._end_positions = buffer.lengths.clone()
        self._checked_lengths = torch.zeros_like(buffer.lengths)
        self._recent_ids: dict[int, list[int]] = defaultdict(list)
        self._is_pollable: dict[int, bool] = {}

    def update(self, window: BlockWindow, sample: Tensor, pending_mask: Tensor) -> Tensor:
        """Check the window's final tokens, which the buffer must hold, and return which slots `[num_slots]` ended."""
        if not (len(self.eos_token_ids) or self._has_stop_strings or self.criteria):
            return torch.zeros_like(window.is_active)
        tail_mask = window.block_mask & window.gather(self.buffer.tail_mask) & window.is_active[:, None]
        final_mask = tail_mask & (pending_mask.cumsum(1) == 0)
        is_eos = torch.isin(sample, self.eos_token_ids) & final_mask
        has_ended = is_eos.any(1)
        if self._has_stop_strings or self.criteria:
            is_unchecked = window.positions >= self._checked_lengths[window.sequence_indices, None]
            new_mask = final_mask & is_unchecked & (is_eos.cumsum(1) <= is_eos)
            for slot in (tail_mask if self.criteria else new_mask).any(1).nonzero()[:, 0].tolist():
                index = int(window.sequence_indices[slot])
                has_ended[slot] |= self._check_tokens(index, window.positions[slot, new_mask[slot]].tolist())
        return has_ended

    def _check_tokens(self, index: int, positions: list[int]) -> bool:
        """Check the new final tokens of one sequence, and record its end if it is among them."""
        ends = []
        if positions and self._has_stop_strings and self.stop_strings[index]:
            ends.append(self._find_stop_string(index, positions))
        if self.criteria:
            ends.append(self._find_criterion(index, positions))
        if positions:
            self._checked_lengths[index] = positions[-1] + 1
        found_ends = [end for end in ends if end is not None]
        if found_ends:
            self._end_positions[index] = min(found_ends)
        return bool(found_ends)

    def _find_stop_string(self, index: int, positions: list[int]) -> int | None:
        # Only enough earlier tokens to contain a stop string are decoded again, which keeps the total cost linear.
        overlap = max(map(len, self.stop_strings[index])) + _MAX_TOKENS_PER_CHARACTER
        recent_ids = self._recent_ids[index]
        new_ids = self.buffer.input_ids[index, positions].tolist()
        # The first characters of a decoded fragment can differ from the whole text's, so the search skips them.
        search_start = max(len(self._decode(recent_ids)) - overlap, 0)

        def contains_stop(count: int) -> bool:
            text = self._decode(recent_ids + new_ids[:count])[search_start:]
            return any(stop in text for stop in self.stop_strings[index])

        if contains_stop(len(new_ids)):
            return positions[bisect_left(range(1, len(new_ids)), True, key=contains_stop)] + 1
        recent_ids += new_ids
        shortened_ids = recent_ids[-2 * overlap * _MAX_TOKENS_PER_CHARACTER :]
        if len(shortened_ids) < len(recent_ids) and len(self._decode(shortened_ids)) >= 2 * overlap:
            self._recent_ids[index] = shortened_ids
        return None

    def _decode(self, ids: list[int]) -> str:
        assert self.tokenizer is not None
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _find_criterion(self, index: int, positions: list[int]) -> int | None:
        if index not in self._is_pollable:
            prompt_length = int(self.buffer.tail_mask[index].byte().argmax())
            self._checked_lengths[index] = prompt_length
            # transformers never stops on the prompt, so a criterion that the prompt meets must wait for a new token.
            self._is_pollable[index] = prompt_length > 0 and not self._meets_criteria(index, prompt_length)
        elif not positions and self._is_pollable[index]:
            # A timeout or a cancellation can fire while no token becomes final.
            length = int(self._checked_lengths[index])
            return length if self._meets_criteria(index, length) else None
        self._is_pollable[index] |= bool(positions)
        return next((position + 1 for position in positions if self._meets_criteria(index, position + 1)), None)

    def _meets_criteria(self, index: int, length: int) -> bool:
        input_ids = self.buffer.input_ids[index : index + 1, :length]
        return any(bool(torch.as_tensor(criterion(input_ids, None)).any()) for criterion in self.criteria)

    def reorder(self, indices: Tensor) -> None:
        """Replace each sequence's progress by that of the sequence at `indices`."""
        self._end_positions = self._end_positions[indices]
        self._checked_lengths = self._checked_lengths[indices]
        pairs = list(enumerate(indices.tolist()))
        self._recent_ids = defaultdict(list, {index: list(self._recent_ids[source]) for index, source in pairs})
        self._is_pollable = {index: self._is_pollable[source] for index, source in pairs if source in self._is_pollable}

    def get_dropped_mask(self, sequence_indices: Tensor) -> Tensor:
        """Return the editable positions after the end of each of these sequences."""
        tail_mask = self.buffer.tail_mask[sequence_indices]
        is_eos = torch.isin(self.buffer.input_ids[sequence_indices], self.eos_token_ids) & tail_mask
        is_past_end = torch.arange(tail_mask.shape[1]) >= self._end_positions[sequence_indices, None]
        return tail_mask & (is_past_end | (is_eos.cumsum(1) > is_eos))
