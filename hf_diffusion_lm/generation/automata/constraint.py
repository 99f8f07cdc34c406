"""`AutomatonConstraint`: an automaton applied to the sequences of one call."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ...devices import CPU
from ...diffusion.rng import PerSequenceRNG
from ...models.configuration import DiffusionLMConfig
from ..configuration import DiffusionGenerationConfig
from ..constraints import TokenConstraints
from ..inputs import AllowedTokens, GenerationInputs
from ..sequences import BlockWindow, SequenceBuffer
from .automaton import NO_STATE, REJECTED_CLASS, TokenAutomaton
from .joint_sampling import BlockChain, JointPredictor
from .json_schema import convert_schema_to_pattern
from .regex import compile_pattern, translate_pattern, validate_pattern_size
from .smiles import build_smiles_automaton
from .token_bytes import TokenContext

MAX_LATTICE_EDGES = 2**27
MAX_VIABILITY_ENTRIES = 2**28

TokenContexts = Mapping[int, TokenContext]
"""Maps the index of a generated token, counted from 0, to its context, where that is not `TokenContext.INNER`."""


def resolve_automaton(
    config: DiffusionLMConfig, generation_config: DiffusionGenerationConfig, tokenizer: PreTrainedTokenizerBase | None
) -> TokenAutomaton:
    """Validate and compile the `regex`, `json_schema` or `automaton` that `generation_config` sets."""
    name = generation_config.constraint_name
    if not config.get_process().is_absorbing:
        raise ValueError(f"{name} needs absorbing noise, but this model has process={config.process!r}.")
    automaton = generation_config.automaton
    if isinstance(automaton, TokenAutomaton):
        if automaton.token_classes[config.vocab_size :].any():
            raise ValueError(f"automaton has token ids outside the model's vocabulary of {config.vocab_size} tokens.")
        return automaton
    if tokenizer is None:
        raise ValueError(f"{name} needs a tokenizer, and this model has none: pass tokenizer=.")
    if automaton is not None:
        return build_smiles_automaton(tokenizer)
    if generation_config.regex is None:
        pattern = convert_schema_to_pattern(generation_config.json_schema)
    else:
        validate_pattern_size("regex", generation_config.regex)
        pattern = translate_pattern(generation_config.regex)
    return compile_pattern(name, pattern, tokenizer, min(len(tokenizer), config.vocab_size))


class _TerminatedAutomaton:
    """An automaton with an EOS class that leads to a final state, and a class that changes no state, for padding."""

    def __init__(self, automaton: TokenAutomaton, vocab_size: int, eos_ids: tuple[int, ...], pads_with_eos: bool):
        _, self.end_state, self.eos_class = automaton.transitions.shape
        self.padding_class = self.eos_class + 1
        self.transitions = np.pad(automaton.transitions, ((0, 0), (0, 1), (0, 2)), constant_values=NO_STATE)
        self.accepting_mask = np.append(automaton.accepting_mask, True)
        self.transitions[:, self.accepting_mask, self.eos_class] = self.end_state
        if not pads_with_eos:
            # Such a model predicts another document after EOS. Forcing EOS there would penalize every short text.
            self.transitions[:, self.end_state] = self.end_state
        self.transitions[:, :, self.padding_class] = np.arange(self.end_state + 1)
        self.edge_count = int((self.transitions[0] >= 0).sum())
        self.token_classes = np.pad(automaton.token_classes, (0, vocab_size))[:vocab_size]
        self.token_classes[list(eos_ids)] = self.eos_class


_terminate_automaton = lru_cache(maxsize=4)(_TerminatedAutomaton)


@lru_cache(maxsize=8)
def _compute_viable_mask(automaton: _TerminatedAutomaton, support_bytes: bytes, context_bytes: bytes) -> np.ndarray:
    """Return the states `[length + 1, num_states]` before each position from which the rest can be accepted."""
    contexts = np.frombuffer(context_bytes, dtype=np.int64)
    support = np.frombuffer(support_bytes, dtype=bool).reshape(len(contexts), automaton.padding_class + 1)
    # The index -1 reads the extra last column, which stays False.
    viable_mask = np.zeros((len(contexts) + 1, automaton.end_state + 2), dtype=bool)
    viable_mask[-1, :-1] = automaton.accepting_mask
    for position in reversed(range(len(contexts))):
        next_states = automaton.transitions[contexts[position]][:, support[position]]
        viable_mask[position, :-1] = viable_mask[position + 1][next_states].any(1)
    return viable_mask[:, :-1]


class AutomatonConstraint:
    """Finds each sequence's chain: the positions that the automaton reads, and the token classes that each may take.

    Args:
        automaton (`TokenAutomaton`): The automaton.
        buffer (`SequenceBuffer`): The sequences, with their initial noise.
        generation_config (`DiffusionGenerationConfig`): Supplies the EOS tokens and `constraint_scope`.
        token_constraints (`TokenConstraints`): The per-position constraints, which the automaton must also satisfy.
        token_contexts (`Sequence[TokenContexts | None]`, *optional*): For each sequence. By default the generated
            tokens are decoded by themselves.
    """

    def __init__(
        self,
        automaton: TokenAutomaton,
        buffer: SequenceBuffer,
        generation_config: DiffusionGenerationConfig,
        token_constraints: TokenConstraints,
        token_contexts: Sequence[TokenContexts | None] | None,
    ) -> None:
        config = buffer.config
        self.name = generation_config.constraint_name
        self.buffer = buffer
        pads_with_eos = config.records and config.record_padding_token_id is None
        eos_ids = tuple(generation_config.end_markers)
        self.automaton = _terminate_automaton(automaton, config.vocab_size, eos_ids, pads_with_eos)
        scope = generation_config.constraint_scope
        includes_prompt = automaton.includes_prompt if scope is None else scope == "full_text"
        chain_mask = (buffer.inputs.editable_mask | (buffer.prompt_mask & includes_prompt)).numpy()
        self.lengths = chain_mask.sum(1)
        self.positions = np.argsort(~chain_mask, axis=1, kind="stable")[:, : max(self.lengths.max(), 1)]
        self.is_padding = np.arange(self.positions.shape[1]) >= self.lengths[:, None]
        self.contexts = np.zeros_like(self.positions)
        if len(self.automaton.transitions) > 1:
            self._set_contexts(token_contexts or [None] * len(self.lengths), includes_prompt)
        self._set_supports(token_constraints)

    def reorder(self, indices: Tensor) -> None:
        """Replace each sequence's chain by that of the sequence at `indices`."""
        for name in ("lengths", "positions", "is_padding", "contexts", "is_tail", "support_indices"):
            setattr(self, name, getattr(self, name)[indices.numpy()])

    def _gather(self, values: Tensor) -> np.ndarray:
        return np.take_along_axis(values.numpy(), self.positions, 1)

    def _set_contexts(self, token_contexts: Sequence[TokenContexts | None], includes_prompt: bool) -> None:
        self.contexts[:, 0] = TokenContext.START
        is_editable = self._gather(self.buffer.inputs.editable_mask)
        for index, contexts in enumerate(token_contexts):
            for rank, context in (contexts or {}).items():
                if not includes_prompt:
                    self.contexts[index, rank] = context
                elif context == TokenContext.AFTER_SPACE:
                    self.contexts[index, np.flatnonzero(is_editable[index])[rank]] = TokenContext.SPACE_REQUIRED

    def _set_supports(self, token_constraints: TokenConstraints) -> None:
        """List the distinct sets of classes: each class alone, then each set of allowed tokens without and with EOS."""
        automaton = self.automaton
        class_count = automaton.padding_class + 1
        forbidden_sets, set_indices = token_constraints.get_forbidden_sets()
        supports = np.zeros((len(forbidden_sets), 2, class_count), dtype=bool)
        for support, is_forbidden in zip(supports, forbidden_sets.numpy(), strict=True):
            support[:, automaton.token_classes[~is_forbidden]] = True
        supports[:, 0, automaton.eos_class] = False
        self.supports = np.concatenate([np.eye(class_count, dtype=bool), supports.reshape(-1, class_count)])

        input_ids = self._gather(self.buffer.input_ids)
        self.is_tail = self._gather(self.buffer.tail_mask) & ~self.is_padding
        classes = automaton.token_classes[input_ids]
        classes[(classes == automaton.eos_class) & ~self.is_tail] = REJECTED_CLASS
        is_masked = input_ids == self.buffer.config.mask_token_id
        self.support_indices = np.where(is_masked, class_count + 2 * self._gather(set_indices) + self.is_tail, classes)
        self.support_indices[self.is_padding] = automaton.padding_class

    def _get_viable_mask(self, index: int, length: int) -> np.ndarray:
        support = self.supports[self.support_indices[index, :length]]
        return _compute_viable_mask(self.automaton, support.tobytes(), self.contexts[index, :length].tobytes())

    def _group_equal_chains(self, indices: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Return one of the sequences `indices` for each distinct chain, and the group of each sequence."""
        groups: dict[bytes, int] = {}
        keys = (self.support_indices[index].tobytes() + self.contexts[index].tobytes() for index in indices)
        group_indices = np.array([groups.setdefault(key, len(groups)) for key in keys])
        return indices[np.unique(group_indices, return_index=True)[1]].tolist(), group_indices

    def get_feasible_mask(self) -> np.ndarray:
        """Return whether each sequence has a completion that the automaton accepts."""
        length = self.positions.shape[1]
        block_ids = self.buffer.block_ids
        block_sizes = torch.zeros_like(block_ids).scatter_add_(1, block_ids.clamp(min=0), (block_ids >= 0).long())
        block_length = int(block_sizes.max())
        state_count = self.automaton.end_state
        edge_count = self.automaton.edge_count
        if length * state_count > MAX_VIABILITY_ENTRIES or block_length * edge_count > MAX_LATTICE_EDGES:
            raise ValueError(
                f"{self.name} is too large for {length:,} tokens: its {state_count:,} states times that length must be "
                f"at most {MAX_VIABILITY_ENTRIES:,}, and its {edge_count:,} transitions times the block length at most "
                f"{MAX_LATTICE_EDGES:,}. Lower max_new_tokens, or set block_length."
            )
        representatives, group_indices = self._group_equal_chains(np.arange(len(self.lengths)))
        return np.array([self._get_viable_mask(index, length)[0, 0] for index in representatives])[group_indices]

    def validate(self) -> None:
        """Raise a `ValueError` if a sequence has no completion that the automaton accepts."""
        for index in np.flatnonzero(~self.get_feasible_mask())[:1]:
            token_count = int(self.buffer.inputs.editable_mask[index].sum())
            raise ValueError(
                f"No text of {'at most ' * bool(self.is_tail[index].any())}{token_count} tokens satisfies {self.name}. "
                "Change max_new_tokens or the span's length, and check that the vocabulary, the suppressed or allowed "
                "tokens and any fixed tokens in constraint_scope admit a match."
            )

    def compute_min_tail_lengths(self) -> list[int]:
        """Return how many of each sequence's final positions a match needs, with its EOS token, or else all of them."""
        automaton = self.automaton
        representatives, group_indices = self._group_equal_chains(np.arange(len(self.lengths)))
        tail_lengths = []
        for index in representatives:
            states = np.zeros(1, dtype=np.int64)
            position = 0
            while position < self.lengths[index] and automaton.end_state not in states:
                support = self.supports[self.support_indices[index, position]]
                next_states = automaton.transitions[self.contexts[index, position], states][:, support]
                states = np.unique(next_states[next_states >= 0])
                position += 1
            tail_lengths.append(int(self.is_tail[index, :position].sum()))
        return [tail_lengths[group] for group in group_indices]

    def bind(self, window: BlockWindow) -> JointPredictor:
        """Return the predictor for the current block of each slot of `window`."""
        automaton = self.automaton
        indices = window.sequence_indices.numpy()
        positions = self.positions[indices]
        length = positions.shape[1]
        block_ids = np.take_along_axis(self.buffer.block_ids.numpy()[indices], positions, 1)
        is_in_block = (block_ids == window.block_index.numpy()[:, None]) & ~self.is_padding[indices]
        begins = is_in_block.argmax(1) * window.is_active.numpy()
        ends = (length - is_in_block[:, ::-1].argmax(1)) * (window.is_active.numpy() & is_in_block.any(1))

        classes = automaton.token_classes[np.take_along_axis(self.buffer.input_ids.numpy()[indices], positions, 1)]
        states = np.zeros_like(begins)
        for position in range(begins.max()):
            next_states = automaton.transitions[self.contexts[indices, position], states, classes[:, position]]
            states = np.where(position < begins, next_states, states)

        offsets = begins[:, None] + np.arange(max((ends - begins).max(), 1))
        is_padding = offsets >= ends[:, None]
        offsets = np.minimum(offsets, np.maximum(ends - 1, 0)[:, None])
        representatives, group_indices = self._group_equal_chains(indices)
        keys = np.stack([group_indices, begins, ends], 1)
        _, first_slots, viable_indices = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        viable_masks = [
            self._get_viable_mask(representatives[group_indices[slot]], length)[offsets[slot] + 1]
            for slot in first_slots
        ]
        index = indices[:, None], offsets
        chain = BlockChain(
            columns=np.where(is_padding, -1, self.positions[index] - window.positions[:, :1].numpy()),
            contexts=self.contexts[index],
            support_indices=np.where(is_padding, automaton.padding_class, self.support_indices[index]),
            start_states=states,
            viable_indices=viable_indices.ravel(),
        )
        token_classes = torch.from_numpy(automaton.token_classes)
        return JointPredictor(
            automaton.transitions, token_classes, automaton.edge_count, self.supports, np.stack(viable_masks), chain
        )


def build_automaton_probe(
    config: DiffusionLMConfig,
    generation_config: DiffusionGenerationConfig,
    automaton: TokenAutomaton,
    inputs: GenerationInputs,
    allowed_tokens: Sequence[AllowedTokens | None],
    token_contexts: Sequence[TokenContexts | None] | None,
) -> AutomatonConstraint:
    """Apply `automaton` to `inputs` outside a loop, to find the lengths that admit a match."""
    inputs = inputs.to_right_padded(max(int(inputs.attention_mask.sum(1).max()), 1))
    rng = PerSequenceRNG(torch.zeros(len(inputs), dtype=torch.long))
    buffer = SequenceBuffer(config, inputs, rng, generation_config.block_length, None, 1, None)
    buffer.add_initial_noise(None)
    token_constraints = TokenConstraints(buffer, generation_config, allowed_tokens, (), CPU)
    return AutomatonConstraint(automaton, buffer, generation_config, token_constraints, token_contexts)
