"""Fingerprints of the training data and the vocabulary, by which a resumed run detects a change."""

import json
from collections.abc import Mapping, Sized

import numpy as np
import xxhash
from torch import Tensor
from transformers import PreTrainedTokenizerBase

MAX_HASHED_ROWS = 2**14


def compute_dataset_fingerprint(dataset: object) -> str | None:
    """Return a fingerprint of `dataset`, or None for an iterable dataset of unknown content.

    A dataset from `prepare_data` has its own. Lists and `datasets.Dataset`s are identified by their length and up to
    `MAX_HASHED_ROWS` evenly spaced rows. Other datasets are identified by their length, since reading a row may be
    random.
    """
    if hasattr(dataset, "fingerprint"):
        return str(dataset.fingerprint)
    if not isinstance(dataset, Sized):
        return None
    digest = xxhash.xxh3_64(str(len(dataset)).encode())
    if hasattr(dataset, "with_format"):
        rows = dataset.with_format(None)  # a `datasets.Dataset` without its transform, which may be random
    else:
        rows = dataset if isinstance(dataset, list | tuple | Tensor | np.ndarray) else ()
    for index in range(0, len(rows), 1 + len(rows) // MAX_HASHED_ROWS):
        digest.update(json.dumps(rows[index], sort_keys=True, default=_convert_to_json).encode())
    return digest.hexdigest()


def _convert_to_json(value: object) -> object:
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"):
        values = value.detach().cpu().double() if isinstance(value, Tensor) else value
        return xxhash.xxh3_64_hexdigest(np.asarray(values, dtype=np.float64).tobytes())
    return dict(value) if isinstance(value, Mapping) else type(value).__name__


def compute_vocabulary_fingerprint(tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    """Return a fingerprint of the mapping from tokens to ids."""
    if tokenizer is None:
        return None
    return xxhash.xxh3_64_hexdigest(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode())
