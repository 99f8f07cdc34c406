"""The bytes that each token adds to a decoded text."""

import re
from enum import IntEnum
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ...models.tokenizer_files import is_residue_tokenizer

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTES_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}

TokenBytes = list[bytes | None]


class TokenContext(IntEnum):
    """What precedes a token, which determines whether its leading space is part of the constrained text."""

    INNER = 0
    START = 1  # nothing: SentencePiece and WordPiece then drop the space
    AFTER_SPACE = 2  # a prompt that ends with a space, which the token may repeat
    START_AFTER_SPACE = 3
    SPACE_REQUIRED = 4  # the same prompt, when the automaton reads its tokens, which lack that space
    SPAN_START = 5  # any other prompt


_CACHE: WeakKeyDictionary[PreTrainedTokenizerBase, list[TokenBytes]] = WeakKeyDictionary()


def get_token_bytes(tokenizer: PreTrainedTokenizerBase) -> list[TokenBytes]:
    """Return the bytes of each token id in each `TokenContext`, or `None` where a constraint must not use the token."""
    if tokenizer not in _CACHE or len(_CACHE[tokenizer][0]) != len(tokenizer):
        inner, start = _decode_vocabulary(tokenizer)
        # A span is decoded by itself, so it cannot start with a continuation byte.
        span_start = [text if text and text[0] & 0xC0 != 0x80 else None for text in inner]
        start = [text if span_text else None for text, span_text in zip(start, span_start, strict=True)]
        _CACHE[tokenizer] = [
            inner,
            start,
            [text.removeprefix(b" ") if text else None for text in span_start],
            [text.removeprefix(b" ") if text else None for text in start],
            [text if text and text.startswith(b" ") else None for text in inner],
            span_start,
        ]
    return _CACHE[tokenizer]


def _decode_vocabulary(tokenizer: PreTrainedTokenizerBase) -> tuple[TokenBytes, TokenBytes]:
    """Decode each token after another token, and alone."""
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    special_ids.update(tokenizer.all_special_ids)
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    token_ids = [token_id for token_id, token in enumerate(tokens) if token and token_id not in special_ids]
    anchor_id = next(
        (index for index in token_ids if tokens[index].isascii() and tokens[index].isalnum()), token_ids[0]
    )
    (anchor_text,) = _decode_batch(tokenizer, [[anchor_id]])
    pair_texts = _decode_batch(tokenizer, [[anchor_id, token_id] for token_id in token_ids])
    start_texts = _decode_batch(tokenizer, [[token_id] for token_id in token_ids])
    inner: TokenBytes = [None] * len(tokens)
    start: TokenBytes = [None] * len(tokens)
    for token_id, pair_text, start_text in zip(token_ids, pair_texts, start_texts, strict=True):
        text = pair_text[len(anchor_text) :]
        if "\ufffd" in text and "\ufffd" not in tokens[token_id]:
            inner[token_id] = start[token_id] = _parse_partial_character(tokens[token_id])
        elif text and pair_text.startswith(anchor_text):
            inner[token_id] = text.encode()
            # A WordPiece continuation such as ##s cannot start a text.
            start[token_id] = start_text.encode() if text.endswith(start_text) else None
    return inner, start


def _decode_batch(tokenizer: PreTrainedTokenizerBase, sequences: list[list[int]]) -> list[str]:
    if tokenizer.is_fast:
        return tokenizer.backend_tokenizer.decode_batch(sequences, skip_special_tokens=False)
    texts = tokenizer.batch_decode(sequences, clean_up_tokenization_spaces=False)
    return [text.replace(" ", "") for text in texts] if is_residue_tokenizer(tokenizer) else texts


def _parse_partial_character(token: str) -> bytes | None:
    """Return the bytes of a byte-fallback or byte-level token that is not valid UTF-8 by itself."""
    if match := _BYTE_FALLBACK_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    if all(character in _BYTES_BY_CHARACTER for character in token):
        return bytes(_BYTES_BY_CHARACTER[character] for character in token)
    return None
