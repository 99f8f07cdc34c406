"""Training a tokenizer on the data. Each kind is a lossless `PreTrainedTokenizerFast`."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..models.tokenizer_files import SMILES_TOKEN_PATTERN, build_smiles_tokenizer
from ..validation import validate_choice

TOKENIZER_KINDS = ("char", "byte", "bpe", "smiles")
MIN_PROSE_CHARACTERS = 2**15
MAX_DEFAULT_VOCAB_SIZE = 2**15
_VOCAB_SIZE_FACTOR = 8
_MIN_SPACE_FRACTION = 0.05
_MIN_LETTER_FRACTION = 0.5


def is_prose(text: str) -> bool:
    """Return whether `text` is words between spaces, unlike molecules, DNA or numbers, and long enough for BPE."""
    has_spaces = text.count(" ") >= _MIN_SPACE_FRACTION * len(text)
    has_letters = sum(map(str.isalpha, text)) >= _MIN_LETTER_FRACTION * len(text)
    return len(text) >= MIN_PROSE_CHARACTERS and has_spaces and has_letters


def choose_vocab_size(character_count: int) -> int:
    """Return a BPE vocabulary size that grows as the number of distinct words does: with a square root (Heaps' law)."""
    return min(256 * math.ceil(_VOCAB_SIZE_FACTOR * math.sqrt(character_count) / 256 + 1), MAX_DEFAULT_VOCAB_SIZE)


def train_tokenizer(kind: str, texts: Iterable[str], vocab_size: int = 4096) -> PreTrainedTokenizerFast:
    """Train a tokenizer. Ordinary tokens come first, characters in code-point order, and the mask token is last.

    Args:
        kind (`str`): `"char"`, `"byte"`, `"bpe"` (byte-level) or `"smiles"` (one token per atom).
        texts (`Iterable[str]`): The training texts. `"byte"` does not read them.
        vocab_size (`int`): The vocabulary size for `"bpe"`, including special tokens.

    Returns:
        A tokenizer with EOS, padding and mask tokens, and an unknown token unless it is byte-level.
    """
    validate_choice("tokenizer kind", kind, TOKENIZER_KINDS)
    special_tokens = {f"{role}_token": f"<{role}>" for role in ("unk", "eos", "pad", "mask")}
    if kind in ("byte", "bpe"):
        del special_tokens["unk_token"]
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "bpe")
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size - len(special_tokens) if kind == "bpe" else 0,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts if kind == "bpe" else [], trainer)
    else:
        tokens: set[str] = set()
        split_atoms = re.compile(SMILES_TOKEN_PATTERN).findall
        for text in texts:
            tokens.update(text if kind == "char" else split_atoms(text))
        vocabulary = {token: token_id for token_id, token in enumerate([*sorted(tokens), "<unk>"])}
        if kind == "smiles":
            backend = build_smiles_tokenizer(vocabulary)
        else:
            backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
            backend.decoder = decoders.Fuse()
    backend.add_special_tokens(list(special_tokens.values()))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)


class LookupEncoder:
    """Encodes as a `"char"` or `"byte"` tokenizer does, by indexing an array, which is several times faster.

    Args:
        kind (`str`): `"char"` or `"byte"`.
        tokenizer (`PreTrainedTokenizerFast`): The output of `train_tokenizer` for that kind.
    """

    def __init__(self, kind: str, tokenizer: PreTrainedTokenizerFast) -> None:
        vocabulary = tokenizer.get_vocab()
        if kind == "byte":
            ids = {byte: vocabulary[token] for byte, token in bytes_to_unicode().items()}
        else:
            ids = {ord(token): token_id for token, token_id in vocabulary.items() if len(token) == 1}
        self._encoding = "utf-8" if kind == "byte" else "utf-32-le"
        self._dtype = np.dtype("u1" if kind == "byte" else "<u4")
        # The last entry stands for every larger code point.
        self._table = np.full(max(ids, default=0) + 2, tokenizer.unk_token_id or 0, np.int32)
        self._table[list(ids)] = list(ids.values())

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text."""
        buffers = [text.encode(self._encoding) for text in texts]
        ids = self._table.take(np.frombuffer(b"".join(buffers), self._dtype), mode="clip").tolist()
        offsets = accumulate((len(buffer) // self._dtype.itemsize for buffer in buffers), initial=0)
        return [ids[start:end] for start, end in pairwise(offsets)]
