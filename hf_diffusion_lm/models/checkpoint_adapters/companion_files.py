"""Completes a published checkpoint from the files beside its weights: the tokenizer and generation_config.json."""

import json
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from ..configuration import DiffusionLMConfig
from ..special_tokens import assign_mask_token, validate_tokenizer
from ..tokenizer_files import load_saved_tokenizer
from .adapter import CheckpointAdapter, find_token_ids


def load_published_tokenizer(
    adapter: CheckpointAdapter, config: DiffusionLMConfig, name_or_path: str | os.PathLike[str], **hub_options: Any
) -> PreTrainedTokenizerBase | None:
    """Load the checkpoint's tokenizer, if it has one, and give it and `config` the same mask token."""
    tokenizer = load_saved_tokenizer(os.fspath(name_or_path), adapter.tokenizer_class, **hub_options)
    if tokenizer is None or config.process != "absorbing":
        return tokenizer
    if config.mask_token_id is None:
        config.mask_token_id = adapter.find_mask_token_id(tokenizer)
    config.validate()
    assert config.mask_token_id is not None
    assign_mask_token(tokenizer, config.mask_token_id, find_token_ids(tokenizer, adapter.mask_tokens))
    validate_tokenizer(config, tokenizer)
    return tokenizer


def load_generation_defaults(
    adapter: CheckpointAdapter,
    config: DiffusionLMConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    name_or_path: str | os.PathLike[str],
    **hub_options: Any,
) -> dict[str, Any]:
    """Return the authors' sampling defaults, with every token that ends a text or a chat turn.

    Only token ids are read from generation_config.json. Its other keys configure remote code, or are left over from an
    autoregressive base model.
    """
    path = cached_file(name_or_path, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False, **hub_options)
    stored = json.loads(Path(path).read_bytes()) if path else {}
    stored_ids = stored.get("eos_token_id")
    eos_token_ids = [config.eos_token_id, *(stored_ids if isinstance(stored_ids, list) else [stored_ids])]
    if tokenizer is not None:
        eos_token_ids += [tokenizer.eos_token_id, *find_token_ids(tokenizer, adapter.eos_tokens)]
    eos_token_ids = [token_id for token_id in dict.fromkeys(eos_token_ids) if token_id is not None]
    return {
        "eos_token_id": eos_token_ids[0] if len(eos_token_ids) == 1 else eos_token_ids or None,
        "pad_token_id": stored.get("pad_token_id") if config.pad_token_id is None else config.pad_token_id,
        **adapter.generation_defaults,
    }
