"""Sample quality: generative perplexity, with the entropy and repetition that reveal degenerate samples."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from ..data.encoding import count_unknown_tokens, encode
from ..validation import validate_integer
from .causal import MAX_FORWARD_TOKENS, compute_causal_losses, get_start_token_id, load_causal_tokenizer

DEFAULT_JUDGE = "openai-community/gpt2"
_NGRAM_SIZE = 4


@dataclass
class SampleQuality:
    """The result of `evaluate_samples`. Tokens are those of the judge's tokenizer.

    Args:
        generative_perplexity (`float`): The judge's perplexity over all tokens of all samples.
        entropy (`float`): The entropy of a sample's token frequencies in nats, averaged over samples.
        repetition (`float`): The fraction of a sample's 4-grams that repeat an earlier one, averaged over samples.
        num_samples (`int`): The number of samples.
        num_empty (`int`): The number of samples without tokens.
        num_tokens (`int`): The number of scored tokens.
        num_unknown_tokens (`int`): How many of them are the unknown token, which makes the perplexity unreliable.
    """

    generative_perplexity: float
    entropy: float
    repetition: float
    num_samples: int
    num_empty: int
    num_tokens: int
    num_unknown_tokens: int


def evaluate_samples(
    texts: Sequence[str],
    judge: str | os.PathLike[str] | PreTrainedModel = DEFAULT_JUDGE,
    tokenizer: PreTrainedTokenizerBase | None = None,
    batch_size: int = 8,
    progress: bool = False,
) -> SampleQuality:
    """Score every token of every sample under a causal language model.

    Args:
        texts (`Sequence[str]`): The samples. Long ones are scored in disjoint windows of at most 2,048 tokens.
        judge (`str` or `PreTrainedModel`, *optional*, defaults to GPT-2): The causal model, its Hub id or directory.
        tokenizer (`PreTrainedTokenizerBase`, *optional*): The judge's tokenizer. By default it is loaded by name.
        batch_size (`int`, *optional*, defaults to 8): The maximum number of windows in a forward pass.
        progress (`bool`, *optional*, defaults to `False`): Whether to show a progress bar.

    Returns:
        `SampleQuality`: The generative perplexity, entropy, repetition and counts.
    """
    validate_integer("batch_size", batch_size)
    if isinstance(texts, str) or not any(texts):
        raise ValueError("texts must be a list with at least one non-empty sample.")
    model = _load_judge(judge) if isinstance(judge, str | os.PathLike) else judge
    if tokenizer is None:
        tokenizer = load_causal_tokenizer(model)
    start_token_id = get_start_token_id(model, tokenizer)
    samples = encode(tokenizer, texts)
    token_count = sum(map(len, samples))
    if not token_count:
        raise ValueError("texts must be a list with at least one non-empty sample; the judge's tokenizer kept nothing.")

    window_length = min(model.config.max_position_embeddings, MAX_FORWARD_TOKENS)
    rows = []
    for token_ids in samples:
        input_ids = [start_token_id, *token_ids[:-1]]
        for start in range(0, len(token_ids), window_length):
            window = slice(start, start + window_length)
            rows.append({"input_ids": input_ids[window], "labels": token_ids[window]})
    total_loss = float(compute_causal_losses(model, rows, batch_size, progress).sum())
    return SampleQuality(
        generative_perplexity=math.exp(total_loss / token_count),
        entropy=fmean(map(_compute_entropy, samples)),
        repetition=fmean(map(_compute_repetition, samples)),
        num_samples=len(samples),
        num_empty=sum(not token_ids for token_ids in samples),
        num_tokens=token_count,
        num_unknown_tokens=sum(count_unknown_tokens(tokenizer, token_ids) for token_ids in samples),
    )


def _load_judge(name: str | os.PathLike[str]) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def _compute_entropy(token_ids: list[int]) -> float:
    length = len(token_ids)
    return sum(count / length * math.log(length / count) for count in Counter(token_ids).values())


def _compute_repetition(token_ids: list[int]) -> float:
    ngrams = [tuple(token_ids[start : start + _NGRAM_SIZE]) for start in range(len(token_ids) - _NGRAM_SIZE + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0
