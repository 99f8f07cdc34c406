"""Compilation of a regular expression to a `TokenAutomaton`."""

import re
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from .automaton import MAX_STATES, TokenAutomaton, lift_to_tokens
from .token_bytes import get_token_bytes

MAX_PATTERN_CHARACTERS = 2**16
COMPILE_TIMEOUT_SECONDS = 30

_LEXEME = re.compile(r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\.|.", re.DOTALL)
# Engines disagree about which non-ASCII characters are digits, letters or spaces. Each shorthand has a set that all of
# them accept and a set that covers all of them, and is given whichever makes the pattern stricter.
_SHORTHAND_SETS = {
    "d": ("0-9", r"\d"),
    "w": ("0-9A-Za-z_", r"\w\p{L}\p{N}"),
    "s": (r" \t\n\r\f\v", r"\s\x1c-\x1f\x{feff}"),
}
_ESCAPES = {r"\Z": r"\z", r"\<": "<", r"\>": ">"}
_JSON_CHARACTERS = r'[^"\\\x00-\x1f]'


def _translate_escape(lexeme: str, is_negated: bool = False) -> str:
    letter = lexeme[1:]
    if letter.lower() not in _SHORTHAND_SETS:
        return _ESCAPES.get(lexeme, lexeme)
    characters = _SHORTHAND_SETS[letter.lower()][letter.isupper() != is_negated]
    return f"[^{characters}]" if letter.isupper() else f"[{characters}]"


def _translate_lexeme(lexeme: str) -> str:
    if lexeme.startswith("\\"):
        return _translate_escape(lexeme)
    if len(lexeme) == 1:
        return lexeme
    is_negated = lexeme.startswith("[^")

    def translate_member(match: re.Match[str]) -> str:
        # In Rust's syntax, [ starts a nested class, and && and ~~ are set operations.
        return _translate_escape(match[0], is_negated) if len(match[0]) == 2 else "\\" + match[0]

    return "[" + re.sub(r"\\.|[\[&~]", translate_member, lexeme[1:], flags=re.DOTALL)


def _split_lexemes(pattern: str) -> list[str]:
    """Split a pattern into classes, escapes and characters, without the anchors that a full match makes redundant."""
    lexemes = _LEXEME.findall(pattern)
    if lexemes[:1] in (["^"], [r"\A"]):
        del lexemes[0]
    if "^" in lexemes or r"\A" in lexemes:
        raise ValueError(f"The pattern {pattern!r:.80} has a ^ after its start. Remove it: the whole text must match.")
    return lexemes[:-1] if lexemes[-1:] in (["$"], [r"\Z"]) else lexemes


def translate_pattern(pattern: str) -> str:
    """Convert a pattern from Python's syntax to that of Rust's regex crate, which outlines-core reads."""
    return "".join(map(_translate_lexeme, _split_lexemes(pattern)))


def translate_json_string_pattern(pattern: str) -> str:
    """Like `translate_pattern`, but match only characters that a JSON string holds without an escape."""
    parts = []
    for lexeme in _split_lexemes(pattern):
        if lexeme == "." or (lexeme[0] == "[" and len(lexeme) > 1) or lexeme[1:].lower() in _SHORTHAND_SETS:
            characters = r"[^\x{2028}\x{2029}]" if lexeme == "." else _translate_lexeme(lexeme)
            parts.append(f"[{characters}&&{_JSON_CHARACTERS}]")
        elif lexeme == "$" or lexeme[-1] in '"\\' or lexeme[-1] < " " or lexeme[1:].isalnum():
            raise ValueError(f"json_schema does not support {lexeme!r} in the 'pattern' {pattern!r:.80}.")
        else:
            parts.append(_translate_lexeme(lexeme))
    return f"(?:{''.join(parts)})"


def validate_pattern_size(name: str, pattern: str) -> None:
    """Raise a `ValueError` if the regular expression for the option `name` exceeds `MAX_PATTERN_CHARACTERS`."""
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise ValueError(
            f"{name} is too large: its pattern has {len(pattern):,} characters, and the limit is "
            f"{MAX_PATTERN_CHARACTERS:,}."
        )


def _compile_byte_automaton(name: str, pattern: str) -> np.ndarray:
    command = [sys.executable, "-P", str(Path(__file__).with_name("dfa_worker.py")), str(MAX_STATES)]
    try:
        result = subprocess.run(command, input=pattern.encode(), capture_output=True, timeout=COMPILE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"{name} is too large: it did not compile in {COMPILE_TIMEOUT_SECONDS} seconds.") from None
    if result.returncode < 0 or b"MemoryError" in result.stderr:
        raise ValueError(f"{name} is too large: its compilation ran out of memory.")
    if result.returncode:
        raise ValueError(f"{name} {result.stderr.decode(errors='replace').strip()}")
    return np.frombuffer(result.stdout, dtype=np.int32).reshape(-1, 257)


@lru_cache(maxsize=16)
def compile_pattern(name: str, pattern: str, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> TokenAutomaton:
    """Return the automaton of the token sequences, in any tokenization, whose text fully matches `pattern`.

    Args:
        name (`str`): The option to name in an error.
        pattern (`str`): A regular expression in Rust's syntax.
        tokenizer (`PreTrainedTokenizerBase`): The model's tokenizer.
        vocab_size (`int`): The number of its tokens that the model has.
    """
    table = _compile_byte_automaton(name, pattern)
    spellings = [token_bytes[:vocab_size] for token_bytes in get_token_bytes(tokenizer)]
    transitions, token_classes = lift_to_tokens(name, table[:, :256], spellings)
    return TokenAutomaton(transitions, token_classes, table[:, 256] == 1)
