"""The config fields that come from a tokenizer."""

from collections.abc import Collection
from typing import Any

from transformers import PreTrainedTokenizerBase

from .configuration import DiffusionLMConfig


def add_missing_special_tokens(tokenizer: PreTrainedTokenizerBase) -> None:
    """Add a mask token and a padding token, with distinct ids, to a tokenizer that lacks them."""
    defaults = {"mask_token": "[MASK]", "pad_token": "[PAD]"}
    tokenizer.add_special_tokens({name: text for name, text in defaults.items() if getattr(tokenizer, name) is None})


def assign_mask_token(tokenizer: PreTrainedTokenizerBase, token_id: int, allowed_ids: Collection[int] = ()) -> None:
    """If the tokenizer has no mask token, make it `token_id`, if that is an added token or in `allowed_ids`."""
    is_eligible = token_id in tokenizer.added_tokens_decoder or token_id in allowed_ids
    if tokenizer.mask_token is None and is_eligible and token_id != tokenizer.eos_token_id:
        tokenizer.add_special_tokens({"mask_token": tokenizer.convert_ids_to_tokens(token_id)})


def get_eos_token_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the token that ends a document or a record: EOS, or BERT's separator."""
    return tokenizer.eos_token_id if tokenizer.eos_token_id is not None else tokenizer.sep_token_id


def get_token_config(tokenizer: PreTrainedTokenizerBase, vocab_size: int = 0) -> dict[str, Any]:
    """Return the config fields for at least `vocab_size` embeddings. Ids that no text encodes to are excluded."""
    vocab_size = max(len(tokenizer), vocab_size)
    eos_token_id = get_eos_token_id(tokenizer)
    unused_ids = {tokenizer.mask_token_id, tokenizer.pad_token_id, *range(len(tokenizer), vocab_size)}
    return {
        "vocab_size": vocab_size,
        "mask_token_id": tokenizer.mask_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": eos_token_id,
        "excluded_token_ids": sorted(unused_ids - {None, eos_token_id}),
    }


def validate_tokenizer(config: DiffusionLMConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise a `ValueError` if the model's mask id is not the tokenizer's mask token, or is a token of ordinary text."""
    mask_token_id = config.mask_token_id
    if mask_token_id is None or mask_token_id == tokenizer.mask_token_id:
        return
    if tokenizer.mask_token_id is not None and tokenizer.mask_token_id < config.vocab_size:
        raise ValueError(
            f"config.mask_token_id is {mask_token_id}, but the tokenizer's mask token has id "
            f"{tokenizer.mask_token_id}. Create the config with that id, or pass the model's own tokenizer."
        )
    is_text = mask_token_id < len(tokenizer) and mask_token_id not in tokenizer.added_tokens_decoder
    if is_text or mask_token_id == tokenizer.eos_token_id:
        raise ValueError(
            f"config.mask_token_id is {mask_token_id}, which is the tokenizer's token "
            f"{tokenizer.convert_ids_to_tokens(mask_token_id)!r}. Add a mask token to the tokenizer, and create the "
            "config with its id and vocab_size=len(tokenizer)."
        )
