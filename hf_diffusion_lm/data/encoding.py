"""Conversion between text and token ids. The name of a special token in a user's text is encoded as text."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from ..models.tokenizer_files import is_residue_tokenizer

# Random, so that no input contains them. Neither reaches the token ids.
_ESCAPE = secrets.token_hex(12)
_SPECIAL_PREFIX = secrets.token_hex(12)


def get_special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """Return the id of each special token by name, including added special tokens that have no role."""
    added = {token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))


def get_unknown_token_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the id of out-of-vocabulary text. Byte-level tokenizers, which reuse EOS for it, have none."""
    unknown_id = tokenizer.unk_token_id
    return None if unknown_id == tokenizer.eos_token_id else unknown_id


def count_unknown_tokens(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> int:
    """Return the number of `ids` that stand for out-of-vocabulary text."""
    unknown_id = get_unknown_token_id(tokenizer)
    return 0 if unknown_id is None else list(ids).count(unknown_id)


def validate_known_tokens(tokenizer: PreTrainedTokenizerBase, text: str, ids: Sequence[int]) -> None:
    """Raise a `ValueError` that lists the out-of-vocabulary characters or words of the prompt `text`, if any."""
    unknown_id = get_unknown_token_id(tokenizer)
    if unknown_id is None or unknown_id not in ids:
        return
    for pieces in (sorted(set(text)), text.split()):
        encoded = zip(pieces, encode(tokenizer, pieces), strict=True)
        if unknown_pieces := [repr(piece) for piece, piece_ids in encoded if unknown_id in piece_ids]:
            raise ValueError(
                f"The model's tokenizer lacks {', '.join(unknown_pieces[:10])}, which the prompt contains."
            )


def encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Tokenize `texts` as the tokenizer itself does, but never to a special token other than the unknown token."""
    info = _get_vocabulary_info(tokenizer)
    encoded = _encode_batch(tokenizer, texts)
    # Without normalization only a literal name yields its id, and searching the text is faster than the ids.
    if tokenizer.is_fast and tokenizer.backend_tokenizer.normalizer is None and not info.names.search("".join(texts)):
        return encoded
    for index, ids in enumerate(encoded):
        if info.ids.isdisjoint(ids):
            continue
        if info.ids.intersection(ids) != {tokenizer.unk_token_id} or info.names.search(texts[index]):
            encoded[index] = _encode_escaped(tokenizer, info.escape(texts[index]))
    return encoded


def encode_continuations(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Like `encode`, for text inside a document, which must not get SentencePiece's start-of-text space."""
    context_ids, *encoded = encode(tokenizer, ["a", *("a" + text for text in texts)])
    return [
        ids[len(context_ids) :] if ids[: len(context_ids)] == context_ids else encode(tokenizer, [text])[0]
        for text, ids in zip(texts, encoded, strict=True)
    ]


def escape_special_tokens(tokenizer: PreTrainedTokenizerBase, value: object) -> object:
    """Mark the special-token names in the strings of a JSON value as text, for `encode_rendered`."""
    return _get_vocabulary_info(tokenizer).escape_json(value)


def unescape_special_tokens(text: str) -> str:
    """Remove the marks of `escape_special_tokens`."""
    return text.replace(_ESCAPE, "")


def encode_rendered(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Tokenize the output of a chat template, in which each unescaped special-token name is that token."""
    info = _get_vocabulary_info(tokenizer)
    encoded = _encode_batch(tokenizer, texts)
    for index, (text, ids) in enumerate(zip(texts, encoded, strict=True)):
        # The counts differ if normalization turns other text, such as fullwidth brackets, into a name.
        if _ESCAPE in text or sum(map(info.ids.__contains__, ids)) > len(info.names.findall(text)):
            encoded[index] = _encode_escaped(tokenizer, text)
    return encoded


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    """Return the text of `ids`, including special tokens, without cleaning up spaces."""
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if not tokenizer.is_fast and is_residue_tokenizer(tokenizer):
        return text.replace(" ", "")
    return text


def has_space_prefixed_tokens(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether a space is part of the following token, as in byte-level BPE and SentencePiece."""
    info = _get_vocabulary_info(tokenizer)
    if info.has_space_prefixed_tokens is None:
        info.has_space_prefixed_tokens = any(len(token) > 1 and token[0] in "Ġ▁ " for token in tokenizer.get_vocab())
    return info.has_space_prefixed_tokens


def _encode_batch(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    if not tokenizer.is_fast:
        return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
    # The backend skips offsets and token strings. transformers sets these three options again at each call.
    backend = tokenizer.backend_tokenizer
    if backend.truncation or backend.padding or backend.encode_special_tokens:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
    return [encoding.ids for encoding in backend.encode_batch_fast(list(texts), add_special_tokens=False)]


def _encode_escaped(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    info = _get_vocabulary_info(tokenizer)
    if not tokenizer.is_fast:
        return [token_id for ids in _encode_batch(tokenizer, text.split(_ESCAPE)) for token_id in ids]
    if info.renamed_backend is None:
        info.renamed_backend = _rename_special_tokens(tokenizer.backend_tokenizer, info.tokens)
    text = unescape_special_tokens(info.names.sub(_SPECIAL_PREFIX + r"\g<0>", text))
    return info.renamed_backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _rename_special_tokens(backend: Tokenizer, special_tokens: Mapping[str, int]) -> Tokenizer:
    """Copy `backend` with the same ids, and with `_SPECIAL_PREFIX` before the name of each special token.

    `split_special_tokens=True` is insufficient: a Unigram or WordLevel model matches the names in its own vocabulary.
    """

    def rename(token: str) -> str:
        return _SPECIAL_PREFIX + token if token in special_tokens else token

    state = json.loads(backend.to_str()) | {"post_processor": None, "truncation": None, "padding": None}
    for added_token in state["added_tokens"]:
        added_token["content"] = rename(added_token["content"])
    model = state["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {rename(token): token_id for token, token_id in model["vocab"].items()}
    else:
        model["vocab"] = [[rename(token), score] for token, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = rename(model["unk_token"])
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if special_tokens.keys().isdisjoint([*pair, "".join(pair)])]
    return Tokenizer.from_str(json.dumps(state))


class _VocabularyInfo:
    """Values that are derived from one tokenizer and are too slow to compute at each call."""

    def __init__(self, added_tokens: object, special_tokens: Mapping[str, int]) -> None:
        self.added_tokens = added_tokens
        # A one-character name has no other spelling.
        self.tokens = {name: token_id for name, token_id in special_tokens.items() if len(name) > 1}
        self.ids = frozenset(self.tokens.values())
        self.renamed_backend: Tokenizer | None = None
        self.has_space_prefixed_tokens: bool | None = None

    @cached_property
    def names(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.tokens, key=len, reverse=True))) or "(?!)")

    @cached_property
    def _name_starts(self) -> re.Pattern[str]:
        return re.compile(f"(?={self.names.pattern}).", re.DOTALL)

    def escape(self, text: str) -> str:
        return self._name_starts.sub(r"\g<0>" + _ESCAPE, text) if self.names.search(text) else text

    def escape_json(self, value: object) -> object:
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, Mapping):
            return {self.escape_json(key): self.escape_json(item) for key, item in value.items()}
        return list(map(self.escape_json, value)) if isinstance(value, list | tuple) else value


_VOCABULARY_INFO: WeakKeyDictionary[PreTrainedTokenizerBase, _VocabularyInfo] = WeakKeyDictionary()


def _get_vocabulary_info(tokenizer: PreTrainedTokenizerBase) -> _VocabularyInfo:
    added_tokens = (len(tokenizer.added_tokens_decoder), tokenizer.all_special_tokens)
    info = _VOCABULARY_INFO.get(tokenizer)
    if info is None or info.added_tokens != added_tokens:
        info = _VocabularyInfo(added_tokens, get_special_tokens(tokenizer))
        _VOCABULARY_INFO[tokenizer] = info
    return info
