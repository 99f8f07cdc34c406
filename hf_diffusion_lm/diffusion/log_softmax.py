"""The statistics that the interpolating losses need from a row of logits, with their gradient in closed form.

Autograd would allocate several more tensors of the vocabulary's width. This module reuses the memory of the logits.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..devices import to_float64

_MIN_PRIOR = 1e-15


def gather_log_probs_(
    logits: Tensor, token_ids: Tensor, odds: Tensor | None = None, prior: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Gather log-probabilities from `x_theta = softmax(logits)`, overwriting `logits`.

    Args:
        logits (`Tensor` of shape `[n, vocab_size]`): The logits.
        token_ids (`Tensor` of shape `[n, k]`): The tokens to gather.
        odds (`Tensor` of shape `[n]`, *optional*): `alpha_t / (1 - alpha_t)`.
        prior (`Tensor` of shape `[vocab_size]`, *optional*): The prior `pi`. Required with `odds`.

    Returns:
        `tuple[Tensor, Tensor]`: `log x_theta` at `token_ids`, with shape `[n, k]`, and the expected log-ratio
        `sum_v pi_v log(1 + odds x_theta[v] / pi_v)`, with shape `[n]`, which is 0 without `odds`. Both are float64.
    """
    token_ids = token_ids.to(logits.device)
    if odds is not None and prior is not None:
        odds = odds.to(logits.dtype).to(logits.device)
        prior = prior.to(logits.dtype).to(logits.device)
    # The compiler fuses the plain formula, and does not support overwriting an input in a custom function.
    gather = _gather_log_probs if torch.compiler.is_compiling() else InplaceLogSoftmaxGather.apply
    log_probs, expected_log_ratio = gather(logits, token_ids, odds, prior)
    return to_float64(log_probs), to_float64(expected_log_ratio)


def _gather_log_probs(
    logits: Tensor, token_ids: Tensor, odds: Tensor | None, prior: Tensor | None
) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(-1)
    if odds is None or prior is None:
        return log_probs.gather(-1, token_ids), logits.new_zeros(len(logits))
    log_ratios = torch.log1p(log_probs.exp() * odds[:, None] / prior.clamp(min=_MIN_PRIOR))
    return log_probs.gather(-1, token_ids), (log_ratios * prior).sum(-1)


class InplaceLogSoftmaxGather(torch.autograd.Function):
    """The eager implementation of `gather_log_probs_`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, token_ids: Tensor, odds: Tensor | None, prior: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        log_probs = logits.gather(-1, token_ids) - logits.amax(-1, keepdim=True)
        probs = torch.softmax(logits.detach(), -1, out=logits.detach())
        log_probs += probs.amax(-1, keepdim=True).log()  # the largest probability cannot underflow
        if odds is None or prior is None:
            ctx.save_for_backward(probs, token_ids, None, None)
            return log_probs, probs.new_zeros(len(probs))
        # log1p keeps its precision where the odds are small and the terms of the loss nearly cancel.
        log_ratios = (probs * odds[:, None]).div_(prior.clamp(min=_MIN_PRIOR)).log1p_()
        ctx.save_for_backward(probs, token_ids, odds, log_ratios)
        return log_probs, log_ratios @ prior

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor, grad_log_ratio: Tensor) -> tuple[Tensor | None, ...]:
        probs, token_ids, odds, log_ratios = ctx.saved_tensors
        grad_sum = grad_log_probs.sum(-1, keepdim=True)
        if log_ratios is None:
            grad_logits = probs.mul_(-grad_sum)
        else:
            # The derivative of the expected log-ratio by log x_theta[v] is odds x_theta[v] exp(-log_ratios[v]).
            derivatives = log_ratios.neg_().exp_().mul_(probs)
            scale = (grad_log_ratio * odds)[:, None]
            grad_logits = probs.mul_(-grad_sum - scale * derivatives.sum(-1, keepdim=True))
            grad_logits.addcmul_(derivatives, scale)
        return grad_logits.scatter_add_(-1, token_ids, grad_log_probs), None, None, None
