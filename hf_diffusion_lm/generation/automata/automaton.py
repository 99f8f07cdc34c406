"""`TokenAutomaton`: a deterministic finite automaton whose alphabet is a model's vocabulary."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...validation import MAX_VOCAB_SIZE, validate_integer

NO_STATE = -1
REJECTED_CLASS = 0
MAX_STATES = 2**16
MAX_TABLE_ENTRIES = 2**25


@dataclass(frozen=True, eq=False, repr=False)
class TokenAutomaton:
    """The token sequences that generation may produce. Construct one with `from_transitions`.

    State 0 is the initial state. Tokens with equal transitions share a class, and class 0 has no transition. Generation
    adds the transitions for EOS tokens, which may follow any accepting state.

    Attributes:
        transitions (`np.ndarray` of shape `[num_contexts, num_states, num_classes]`): The next state, or -1. There is
            one context, or one for each `TokenContext`.
        token_classes (`np.ndarray` of shape `[n]`): The class of each token id. Larger ids have class 0.
        accepting_mask (`np.ndarray` of shape `[num_states]`): The states in which the text may end.
        includes_prompt (`bool`): Whether `constraint_scope` defaults to "full_text".
    """

    transitions: np.ndarray
    token_classes: np.ndarray
    accepting_mask: np.ndarray
    includes_prompt: bool = False

    def __repr__(self) -> str:
        return f"TokenAutomaton(num_states={self.transitions.shape[1]}, num_classes={self.transitions.shape[2]})"

    @classmethod
    def from_transitions(
        cls,
        transitions: Mapping[Hashable, Mapping[int, Hashable]],
        initial_state: Hashable,
        accepting_states: Collection[Hashable],
        *,
        includes_prompt: bool = False,
    ) -> Self:
        """Build an automaton from its transition function.

        Args:
            transitions (`Mapping`): `{state: {token_id: next_state}}`. A state is any hashable value, and a token that
                a state does not list is forbidden there.
            initial_state (`Hashable`): The state before the first token.
            accepting_states (`Collection`): The states in which the text may end.
            includes_prompt (`bool`): Whether the automaton reads the prompt too, unless `constraint_scope` is set.

        Returns:
            `TokenAutomaton`: The automaton, for `generate(automaton=...)`.
        """
        if not isinstance(transitions, Mapping) or not all(isinstance(row, Mapping) for row in transitions.values()):
            raise ValueError("transitions must have the form {state: {token_id: next_state}}.")
        state_indices = {initial_state: 0}
        edges_by_token: dict[int, list[tuple[int, int]]] = {}
        for state, row in transitions.items():
            source = state_indices.setdefault(state, len(state_indices))
            for token_id, next_state in row.items():
                target = state_indices.setdefault(next_state, len(state_indices))
                edges_by_token.setdefault(token_id, []).append((source, target))
        validate_integer("The number of states in transitions", len(state_indices), maximum=MAX_STATES)
        for token_id in edges_by_token:
            validate_integer("A token id in transitions", token_id, 0, MAX_VOCAB_SIZE - 1)
        for state in accepting_states:
            if state not in state_indices:
                raise ValueError(f"accepting_states holds {state!r}, which is not a state of transitions.")

        class_indices: dict[tuple[tuple[int, int], ...], int] = {(): REJECTED_CLASS}
        token_classes = np.zeros(max(edges_by_token, default=0) + 1, dtype=np.int64)
        for token_id, edges in edges_by_token.items():
            token_classes[token_id] = class_indices.setdefault(tuple(edges), len(class_indices))
        _validate_table_size("automaton", len(state_indices), len(class_indices))
        table = np.full((1, len(state_indices), len(class_indices)), NO_STATE, dtype=np.int32)
        for class_edges, class_index in class_indices.items():
            for source, target in class_edges:
                table[0, source, class_index] = target
        accepting_mask = np.zeros(len(state_indices), dtype=bool)
        accepting_mask[[state_indices[state] for state in accepting_states]] = True
        return cls(table, token_classes, accepting_mask, includes_prompt)


def _validate_table_size(name: str, state_count: int, class_count: int) -> None:
    if state_count * class_count > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"{name} is too large: {state_count:,} states times at least {class_count:,} token classes exceeds "
            f"{MAX_TABLE_ENTRIES:,}."
        )


def lift_to_tokens(
    name: str, symbol_transitions: np.ndarray, spellings: Sequence[Sequence[Sequence[int] | None]]
) -> tuple[np.ndarray, np.ndarray]:
    """Convert an automaton over symbols, such as bytes, to one over the tokens that those symbols spell.

    A string acts as a map from states to states. Few of these maps are distinct, so each is computed once.

    Args:
        name (`str`): The option to name in an error.
        symbol_transitions (`np.ndarray` of shape `[num_states, num_symbols]`): The next state, or -1.
        spellings (`Sequence`): For each context and token id, the token's symbols, or `None` if it is forbidden.

    Returns:
        The `transitions` and the `token_classes` of a `TokenAutomaton`.
    """
    state_count = len(symbol_transitions)
    # In the extra last column, the index -1 leads to -1.
    maps_by_symbol = np.pad(symbol_transitions.T.astype(np.int32), ((0, 0), (0, 1)), constant_values=NO_STATE)
    state_maps = [np.full(state_count, NO_STATE, dtype=np.int32), np.arange(state_count, dtype=np.int32)]
    map_indices = {state_map.tobytes(): index for index, state_map in enumerate(state_maps)}
    successors: dict[tuple[int, int], int] = {}

    def find_map_index(symbols: Sequence[int] | None) -> int:
        index = 0 if symbols is None else 1
        for symbol in symbols or ():
            if (index, symbol) not in successors:
                key = maps_by_symbol[symbol][state_maps[index]].tobytes()
                if key not in map_indices:
                    map_indices[key] = len(state_maps)
                    state_maps.append(np.frombuffer(key, dtype=np.int32))
                    _validate_table_size(name, state_count, len(state_maps))
                successors[index, symbol] = map_indices[key]
            index = successors[index, symbol]
            if index == 0:
                break
        return index

    class_indices = {(0,) * len(spellings): REJECTED_CLASS}
    signatures = zip(*(map(find_map_index, context_spellings) for context_spellings in spellings), strict=True)
    token_classes = np.array([class_indices.setdefault(signature, len(class_indices)) for signature in signatures])
    _validate_table_size(name, state_count, len(class_indices))
    transitions = np.stack(state_maps)[np.array(list(class_indices))]
    return np.ascontiguousarray(transitions.transpose(1, 2, 0)), token_classes
