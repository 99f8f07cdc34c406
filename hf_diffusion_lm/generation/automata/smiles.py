"""A token automaton for SMILES strings."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...models.tokenizer_files import SMILES_TOKEN_PATTERN
from ...validation import validate_integer
from .automaton import MAX_STATES, NO_STATE, TokenAutomaton, lift_to_tokens
from .token_bytes import TokenContext, get_token_bytes

_UNCHECKED = 9  # the free valence of an atom whose bonds are not counted
_VALENCES = {"C": 4, "N": 3, "O": 2, "F": 1, "Cl": 1, "Br": 1, "B": 3, "c": 3, "n": 3, "o": 2}
_BOND_ORDERS = {"-": 1, "/": 1, "\\": 1, ":": 1, "=": 2, "#": 3}
_BRACKET_ATOM = re.compile(r"\[\d*([A-Za-z][a-z]?)@*(H\d?)?([+-]\d?)?(?::\d+)?\]")


class _Symbol(NamedTuple):
    """An "atom" with its valence, a "bond" with its order, a "ring" with its label, "(", ")" or "."."""

    kind: str
    value: int = 0


class _State(NamedTuple):
    """What the rest of a SMILES string depends on.

    Attributes:
        previous_kind: The kind of the last symbol, with "atom" also for a ring label. A bond does not change it.
        free_valence: How many more bonds the current atom can form.
        bond_order: The order of a bond symbol that has no second atom yet, or 0.
        branch_valences: The free valence of the atom before each open parenthesis.
        open_rings: A bit mask of the open ring labels.
        blocked_ring: A label that was opened too recently to close, or 0.
        is_blocked_here: Whether that label is on the current atom, and not on the one before it.
    """

    previous_kind: str = "."
    free_valence: int = 0
    bond_order: int = 0
    branch_valences: tuple[int, ...] = ()
    open_rings: int = 0
    blocked_ring: int = 0
    is_blocked_here: bool = False


def _get_valence(atom: str) -> int | None:
    if atom in ("S", "P", "I", "s", "p"):
        return _UNCHECKED
    match = _BRACKET_ATOM.fullmatch(atom)
    if match is None:
        return _VALENCES.get(atom)
    element, hydrogens, charge_text = match.groups()
    if element not in ("C", "N", "O") or len(charge_text or "") > 1:
        return _UNCHECKED
    charge = {"+": 1, "-": -1}.get(charge_text, 0)
    hydrogen_count = int(hydrogens[1:] or 1) if hydrogens else 0
    return _VALENCES[element] + (-abs(charge) if element == "C" else charge) - hydrogen_count


def _parse_symbol(text: str, max_ring_label: int, check_valence: bool) -> _Symbol | None:
    if text in ("(", ")", "."):
        return _Symbol(text)
    if text in _BOND_ORDERS:
        return _Symbol("bond", _BOND_ORDERS[text] if check_valence else 1)
    if text in "123456789"[:max_ring_label]:
        return _Symbol("ring", int(text))
    valence = _get_valence(text)
    return None if valence is None else _Symbol("atom", valence if check_valence else _UNCHECKED)


def _subtract_bond(valence: int, order: int) -> int:
    return valence if valence == _UNCHECKED else valence - order


def _advance_atom(state: _State, valence: int) -> _State | None:
    order = 0 if state.previous_kind == "." else state.bond_order or 1
    branch_valences = state.branch_valences
    # The chain continues after a branch, which takes one more bond.
    is_branch_start = state.previous_kind == "("
    if valence < order or state.free_valence < order + is_branch_start:
        return None
    if is_branch_start:
        branch_valences += (_subtract_bond(state.free_valence, order),)
    blocked_ring = state.blocked_ring * state.is_blocked_here
    return _State("atom", _subtract_bond(valence, order), 0, branch_valences, state.open_rings, blocked_ring)


def _advance_ring(state: _State, label: int, check_valence: bool) -> _State | None:
    order = state.bond_order or 1
    if state.previous_kind != "atom" or state.free_valence < order or label == state.blocked_ring:
        return None
    open_rings = state.open_rings ^ (1 << label)
    state = state._replace(free_valence=_subtract_bond(state.free_valence, order), bond_order=0, open_rings=open_rings)
    is_opening = bool(open_rings >> label & 1)
    return state._replace(blocked_ring=label, is_blocked_here=True) if is_opening and check_valence else state


def _advance(state: _State, symbol: _Symbol, max_branch_depth: int, check_valence: bool) -> _State | None:
    """Return the state after `symbol`, or `None` if it cannot follow."""
    if symbol.kind == "atom":
        return _advance_atom(state, symbol.value)
    if symbol.kind == "ring":
        return _advance_ring(state, symbol.value, check_valence)
    if state.bond_order or state.previous_kind == ".":
        return None
    if symbol.kind == "bond":
        return state._replace(bond_order=symbol.value) if state.free_valence >= symbol.value else None
    if symbol.kind == "(":
        can_branch = state.free_valence >= 2 and len(state.branch_valences) < max_branch_depth
        return state._replace(previous_kind="(") if can_branch and state.previous_kind != "(" else None
    if symbol.kind == ")" and state.previous_kind == "atom" and state.branch_valences:
        return _State(")", state.branch_valences[-1], 0, state.branch_valences[:-1], state.open_rings)
    return _State() if symbol.kind == "." and _is_accepting(state) else None


def _is_accepting(state: _State) -> bool:
    return state.previous_kind == "atom" and not (state.bond_order or state.branch_valences or state.open_rings)


@lru_cache(maxsize=4)
def build_smiles_automaton(
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_ring_label: int = 5,
    max_branch_depth: int = 3,
    check_valence: bool = True,
) -> TokenAutomaton:
    """Build an automaton for SMILES strings whose rings are closed and whose parentheses are balanced.

    It reads the prompt too. It does not check aromaticity, and it forbids tokens that split an atom's symbol.

    Args:
        tokenizer (`PreTrainedTokenizerBase`): The model's tokenizer.
        max_ring_label (`int`, defaults to 5): The highest ring label. Each one about doubles the number of states.
        max_branch_depth (`int`, defaults to 3): The deepest nesting of parentheses.
        check_valence (`bool`, defaults to `True`): Whether to also limit the bonds of B, C, N, O, F, Cl and Br, and to
            forbid closing the latest ring within one atom. `False` needs far fewer states.

    Returns:
        `TokenAutomaton`: The automaton. `automaton="smiles"` is the one with the default arguments.
    """
    validate_integer("max_ring_label", max_ring_label, 0, 9)
    validate_integer("max_branch_depth", max_branch_depth, 0)
    symbol_indices: dict[_Symbol, int] = {}

    def spell_token(token_bytes: bytes | None) -> list[int] | None:
        if token_bytes is None or not token_bytes.isascii():
            return None
        texts = re.findall(SMILES_TOKEN_PATTERN, token_bytes.decode())
        symbols = [symbol for text in texts if (symbol := _parse_symbol(text, max_ring_label, check_valence))]
        if len(symbols) < len(texts):
            return None
        return [symbol_indices.setdefault(symbol, len(symbol_indices)) for symbol in symbols]

    spellings = list(map(spell_token, get_token_bytes(tokenizer)[TokenContext.INNER]))
    states = [_State()]
    state_indices: dict[_State | None, int] = {None: NO_STATE, states[0]: 0}
    rows = []
    for state in states:
        next_states = [_advance(state, symbol, max_branch_depth, check_valence) for symbol in symbol_indices]
        for next_state in next_states:
            if next_state is not None and next_state not in state_indices:
                state_indices[next_state] = len(states)
                states.append(next_state)
        if len(states) > MAX_STATES:
            raise ValueError(
                f"The SMILES automaton needs more than {MAX_STATES:,} states. Call build_smiles_automaton with a lower "
                "max_ring_label or max_branch_depth, or with check_valence=False."
            )
        rows.append([state_indices[next_state] for next_state in next_states])
    transitions, token_classes = lift_to_tokens("automaton", np.array(rows), [spellings])
    return TokenAutomaton(transitions, token_classes, np.array(list(map(_is_accepting, states))), includes_prompt=True)
