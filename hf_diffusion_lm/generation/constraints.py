"""Per-position token constraints: suppressed tokens, allowed tokens, `min_new_tokens` and logits processors."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..devices import to_device
from ..validation import convert_to_tensor, validate_ids, validate_integer
from .configuration import DiffusionGenerationConfig
from .inputs import AllowedTokens
from .sampler_context import Constraint
from .sequences import BlockWindow, SequenceBuffer

LogitsProcessorFn = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class ForbiddenTokens:
    """A `Constraint` that looks up the forbidden tokens of each position.

    Attributes:
        suppressed_ids (`Tensor` of shape `[n]`): The tokens that are forbidden everywhere.
        forbidden_sets (`Tensor` of shape `[num_sets, vocab_size]`): The distinct sets of forbidden tokens.
        set_indices (`Tensor` of shape `[num_slots, width]`, *optional*): Each position's set, if they differ.
    """

    suppressed_ids: Tensor
    forbidden_sets: Tensor
    set_indices: Tensor | None

    def __call__(self, logits: Tensor, sample: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        if self.set_indices is None:
            return logits.index_fill_(-1, self.suppressed_ids.to(logits.device), -torch.inf)
        set_indices = self.set_indices[to_device(rows, sample.device), to_device(columns, sample.device)]
        return logits.masked_fill_(self.forbidden_sets[set_indices].to(logits.device), -torch.inf)


@dataclass(frozen=True)
class LogitsProcessorConstraint:
    """A `Constraint` that calls transformers' logits processors with the tokens before each position."""

    processors: Sequence[LogitsProcessorFn]
    forbidden_tokens: ForbiddenTokens
    buffer: SequenceBuffer
    window: BlockWindow

    def __call__(self, logits: Tensor, sample: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        logits = self.forbidden_tokens(logits, sample, rows, columns)
        self._apply_processors(logits, sample.cpu(), rows.cpu(), columns.cpu())
        # A processor may have given a forbidden token a finite logit again.
        logits = self.forbidden_tokens(logits, sample, rows, columns)
        if not (logits > -torch.inf).any(-1).all():
            raise ValueError("logits_processor leaves a position with no allowed token.")
        return logits

    def _apply_processors(self, logits: Tensor, sample: Tensor, rows: Tensor, columns: Tensor) -> None:
        positions = self.window.positions[rows, columns]
        # A processor takes a rectangular batch, so each prefix length needs its own call.
        for position in positions.unique().tolist():
            is_selected = positions == position
            slots = rows[is_selected]
            column = int(columns[is_selected][0])
            earlier_ids = self.buffer.input_ids[self.window.sequence_indices[slots], : position - column]
            prefix_ids = torch.cat([earlier_ids, sample[slots, :column]], 1).to(logits.device)
            is_selected = is_selected.to(logits.device)
            scores = logits[is_selected]
            for processor in self.processors:
                scores = processor(prefix_ids, scores)
            logits[is_selected] = scores


class TokenConstraints:
    """Validates the constraints of a call, and builds the `Constraint` of each block.

    Args:
        buffer (`SequenceBuffer`): The sequences.
        generation_config (`DiffusionGenerationConfig`): Supplies `suppress_tokens` and `min_new_tokens`.
        allowed_tokens (`Sequence[AllowedTokens | None]`): One mapping for each sequence.
        processors (`Sequence[LogitsProcessorFn]`): Logits processors.
        device (`torch.device`): The device of the sample.
    """

    def __init__(
        self,
        buffer: SequenceBuffer,
        generation_config: DiffusionGenerationConfig,
        allowed_tokens: Sequence[AllowedTokens | None],
        processors: Sequence[LogitsProcessorFn],
        device: torch.device,
    ) -> None:
        self.buffer = buffer
        self.processors = processors
        self.device = device
        suppress_tokens = () if generation_config.suppress_tokens is None else generation_config.suppress_tokens
        always_forbidden = torch.zeros(buffer.process.vocab_size, dtype=torch.bool)
        always_forbidden[self._convert_ids("suppress_tokens", suppress_tokens)] = True
        always_forbidden[buffer.process.excluded_token_ids] = True
        if always_forbidden.all():
            raise ValueError("suppress_tokens leaves no token that the model can generate.")
        self._sets = [always_forbidden]
        self._set_indices_by_ids: dict[tuple[int, ...], int] = {}
        self._set_indices = torch.zeros_like(buffer.input_ids)

        # Sequences that share a mapping, such as the copies of one prompt, are processed together.
        sequences_by_mapping = defaultdict(list)
        for index, mapping in enumerate(allowed_tokens):
            if mapping is not None:
                sequences_by_mapping[id(mapping)].append(index)
        for indices in sequences_by_mapping.values():
            self._add_allowed_tokens(indices, allowed_tokens[indices[0]])
        self._forbidden_sets = torch.stack(self._sets)
        if generation_config.min_new_tokens and generation_config.end_markers:
            self._forbid_early_eos(generation_config.min_new_tokens, generation_config.end_markers)
        self._suppressed_ids = to_device(always_forbidden.nonzero()[:, 0], device)
        self._device_sets = to_device(self._forbidden_sets, device)

    def _convert_ids(self, name: str, tokens: Collection[int]) -> Tensor:
        ids = convert_to_tensor(name, list(tokens) if isinstance(tokens, set) else tokens).flatten()
        ids = ids if len(ids) else ids.long()
        validate_ids(name, ids, self.buffer.process.vocab_size)
        return ids.cpu()

    def _add_allowed_tokens(self, sequence_indices: list[int], mapping: AllowedTokens | None) -> None:
        if not isinstance(mapping, Mapping):
            raise ValueError("allowed_tokens must map positions to lists of tokens, as in {0: [5, 6]}.")
        editable_mask = self.buffer.inputs.editable_mask[sequence_indices]
        last_rank = int(editable_mask.sum(1).min()) - 1
        set_indices = []
        for rank, tokens in mapping.items():
            validate_integer("A position in allowed_tokens, counted among the generated tokens,", rank, 0, last_rank)
            ids = self._convert_ids(f"allowed_tokens[{rank}]", tokens)
            key = tuple(ids.tolist())
            if key not in self._set_indices_by_ids:
                self._set_indices_by_ids[key] = len(self._sets)
                self._sets.append(self._sets[0] | torch.ones_like(self._sets[0]).index_fill(0, ids, False))
                if self._sets[-1].all():
                    raise ValueError(
                        f"allowed_tokens leaves position {rank} no token: it lists none, or only tokens that are "
                        "suppressed or that the model never generates."
                    )
            set_indices.append(self._set_indices_by_ids[key])
        set_indices_by_rank = self._set_indices.new_zeros(editable_mask.shape[1])
        set_indices_by_rank[list(mapping)] = set_indices_by_rank.new_tensor(set_indices)
        self._set_indices[sequence_indices] = set_indices_by_rank[editable_mask.cumsum(1) - 1] * editable_mask

    def _forbid_early_eos(self, min_new_tokens: int, eos_token_ids: list[int]) -> None:
        sets_without_eos = self._forbidden_sets.index_fill(1, self._convert_ids("eos_token_id", eos_token_ids), True)
        is_early = self.buffer.tail_mask & (self.buffer.tail_mask.cumsum(1) <= min_new_tokens)
        if sets_without_eos.all(1)[self._set_indices[is_early]].any():
            raise ValueError(f"min_new_tokens={min_new_tokens} forbids EOS at a position that allows no other token.")
        self._set_indices += len(self._forbidden_sets) * is_early
        self._forbidden_sets = torch.cat([self._forbidden_sets, sets_without_eos])

    def get_forbidden_sets(self) -> tuple[Tensor, Tensor]:
        """Return the distinct sets `[num_sets, vocab_size]` of forbidden tokens, and each position's index in them."""
        return self._forbidden_sets, self._set_indices

    def reorder(self, indices: Tensor) -> None:
        """Replace each sequence's constraints by those of the sequence at `indices`."""
        self._set_indices = self._set_indices[indices]

    def get_violation_mask(self) -> Tensor:
        """Return the editable positions whose input token is forbidden there."""
        inputs = self.buffer.inputs
        return self._forbidden_sets[self._set_indices, inputs.input_ids] & inputs.editable_mask

    def bind(self, window: BlockWindow) -> Constraint:
        """Return the constraint for the columns of `window`."""
        set_indices = None
        if len(self._forbidden_sets) > 1:
            set_indices = to_device(window.gather(self._set_indices), self.device)
        forbidden_tokens = ForbiddenTokens(self._suppressed_ids, self._device_sets, set_indices)
        if self.processors:
            return LogitsProcessorConstraint(self.processors, forbidden_tokens, self.buffer, window)
        return forbidden_tokens
