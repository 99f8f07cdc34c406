"""Exact likelihoods under a stock causal language model, for autoregressive baselines and generative perplexity."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoTokenizer, Cache, PreTrainedModel, PreTrainedTokenizerBase

from ..data.collator import DiffusionCollator, Features, SequenceTemplate
from ..models.eval_mode import eval_mode
from ..models.modeling import IGNORE_INDEX
from ..validation import MAX_SEQUENCE_LENGTH, validate_ids

# A stock model returns the logits of every position of a forward pass at once.
MAX_FORWARD_TOKENS = 2048


def validate_causal_model(model: PreTrainedModel) -> None:
    """Raise `ValueError` unless `model` predicts each token from the tokens before it."""
    config = model.config
    if not model.can_generate() or config.is_encoder_decoder or not getattr(config, "is_causal", True):
        raise ValueError(
            f"model must be a DiffusionLM or a causal language model, got {type(model).__name__}. "
            "Convert a masked language model with DiffusionLM.from_backbone."
        )


def load_causal_tokenizer(model: PreTrainedModel) -> PreTrainedTokenizerBase:
    """Load the tokenizer from the directory or repository that `model` was loaded from."""
    if not model.name_or_path:
        raise ValueError("The causal model was not loaded by name, so it has no tokenizer: pass tokenizer=.")
    return AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)


def get_start_token_id(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> int:
    """Return the token that conditions the first token of a text: BOS, or else EOS."""
    source = model.config.get_text_config() if tokenizer is None else tokenizer
    for name in ("bos_token_id", "eos_token_id"):
        token_id = getattr(source, name, None)
        if token_id is not None:
            return token_id if isinstance(token_id, int) else token_id[0]
    raise ValueError("The causal model has neither a BOS nor an EOS token, so a text's first token cannot be scored.")


def build_causal_template(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, add_start_token: bool
) -> SequenceTemplate:
    """Return the template that `DiffusionLM.from_backbone` gives this model, so that both score the same windows."""
    context_length = getattr(model.config.get_text_config(), "max_position_embeddings", MAX_SEQUENCE_LENGTH)
    return SequenceTemplate(context_length, [get_start_token_id(model, tokenizer)] if add_start_token else [])


def shift_row(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, row: Features) -> Features:
    """Align each label with the input before it. A scored first token is conditioned on the start token."""
    input_ids = row["input_ids"][:-1]
    labels = row["labels"]
    if labels[0] == IGNORE_INDEX:
        return {"input_ids": input_ids, "labels": labels[1:]}
    return {"input_ids": np.r_[get_start_token_id(model, tokenizer), input_ids], "labels": labels}


def compute_causal_losses(model: PreTrainedModel, rows: Sequence[Features], batch_size: int, progress: bool) -> Tensor:
    """Compute `-sum_i log p(labels[i] | input_ids[:i + 1])` for each row.

    Args:
        model (`PreTrainedModel`): A causal language model.
        rows (`Sequence[Features]`): `input_ids` and already shifted `labels`, in which -100 is not scored.
        batch_size (`int`): The maximum number of rows in a forward pass.
        progress (`bool`): Whether to show a progress bar.

    Returns:
        `torch.Tensor` of shape `(len(rows),)`: Nats in float64, on the CPU.
    """
    losses = torch.zeros(len(rows), dtype=torch.float64)
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]["labels"]))
    start = 0
    with eval_mode(model), tqdm(total=len(rows), desc="Scoring", disable=not progress, leave=False) as progress_bar:
        while start < len(rows):
            max_row_count = max(MAX_FORWARD_TOKENS // len(rows[order[start]]["labels"]), 1)
            indices = order[start : start + min(batch_size, max_row_count)]
            batch = DiffusionCollator()([rows[index] for index in indices])
            losses[indices] = _compute_batch_losses(model, batch["input_ids"], batch["labels"])
            start += len(indices)
            progress_bar.update(len(indices))
    return losses


def _compute_batch_losses(model: PreTrainedModel, input_ids: Tensor, labels: Tensor) -> Tensor:
    """Score a right-padded batch. Causal attention never reads that padding, so no attention mask is passed."""
    vocab_size = model.config.get_text_config().vocab_size
    validate_ids("input_ids", input_ids, vocab_size)
    validate_ids("labels", labels[labels != IGNORE_INDEX], vocab_size)
    use_cache = input_ids.shape[1] > MAX_FORWARD_TOKENS
    cache_inputs: dict[str, Cache] = {}
    losses = torch.zeros(len(input_ids), dtype=torch.float64)
    for start in range(0, input_ids.shape[1], MAX_FORWARD_TOKENS):
        columns = slice(start, start + MAX_FORWARD_TOKENS)
        output = model(input_ids[:, columns].to(model.device), use_cache=use_cache, **cache_inputs)
        if use_cache:
            # The name of the cache differs between the supported versions of transformers.
            cache_inputs = {name: value for name, value in output.items() if isinstance(value, Cache)}
        logits = output.logits.flatten(0, 1)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        targets = labels[:, columns].flatten().to(logits.device)
        token_losses = F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="none")
        losses += token_losses.cpu().double().view(len(input_ids), -1).sum(1)
    return losses
