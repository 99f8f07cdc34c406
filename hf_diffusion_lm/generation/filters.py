"""Temperature and top-k, top-p and min-p filtering."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import LogitsProcessor, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ..diffusion.categorical import blockwise_argmax
from ..validation import validate_integer, validate_number


@dataclass
class LogitsFilter:
    """Reshapes the predicted distribution of a clean token before it is sampled.

    Args:
        temperature (`float`, defaults to 1): Divides the logits. 0 selects the most probable token.
        top_k (`int`, defaults to 0): Keeps this many of the most probable tokens. 0 keeps all.
        top_p (`float`, defaults to 1): Keeps the most probable tokens up to this total probability.
        min_p (`float`, defaults to 0): Drops tokens below this fraction of the highest probability.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        validate_number("temperature", self.temperature)
        validate_integer("top_k", self.top_k, 0)
        validate_number("top_p", self.top_p, 0, 1)
        validate_number("min_p", self.min_p, 0, 1)
        self._warpers: list[LogitsProcessor] = []
        if self.top_k > 1:
            self._warpers.append(TopKLogitsWarper(int(self.top_k)))
        if self.top_p < 1:
            self._warpers.append(TopPLogitsWarper(self.top_p))
        if self.min_p:
            self._warpers.append(MinPLogitsWarper(self.min_p))
        self.is_greedy = self.temperature == 0 or self.top_k == 1
        self.is_identity = self.temperature == 1 and not self.is_greedy and not self._warpers

    def __call__(self, logits: Tensor) -> Tensor:
        """Return the filtered `logits` of shape `[n, vocab_size]`. The input may be overwritten."""
        if self.is_greedy:
            token_ids = blockwise_argmax(logits).to(logits.device)[:, None]
            # A row without a finite logit stays at -inf, so that sampling from it reports the error.
            maxima = torch.zeros_like(logits[:, :1]).masked_fill_(token_ids < 0, -torch.inf)
            return logits.fill_(-torch.inf).scatter_(-1, token_ids.clamp(min=0), maxima)
        if self.temperature != 1:
            logits /= self.temperature
        for warper in self._warpers:
            logits = warper(None, logits)
        return logits
