"""The output head, applied in chunks so that no `[batch_size, length, vocab_size]` tensor is allocated."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from ..devices import to_at_least_float32
from ..diffusion.process import Process, split_into_chunks
from .matmul import accumulate_linear_gradients_, linear

# Maps the logits of a slice of the positions, with excluded tokens at -inf, to the loss of each position.
ChunkLoss = Callable[[Tensor, slice], Tensor]


def iter_logit_chunks(model: nn.Module, hidden_states: Tensor) -> Iterator[tuple[Tensor, slice]]:
    """Apply the model's head through `forward`, one chunk of positions at a time.

    Args:
        model (`DiffusionLM`): The model.
        hidden_states (`Tensor` of shape `[..., n, hidden_size]`): From a call with `output_logits=False`.

    Yields:
        `tuple[Tensor, slice]`: Raw logits in at least float32, and the slice of the `n` positions that they are for.
    """
    entries_per_position: int = model.config.vocab_size * hidden_states.shape[:-2].numel()  # type: ignore[union-attr, operator, assignment]
    for chunk in split_into_chunks(hidden_states.shape[-2], entries_per_position, hidden_states.device):
        yield to_at_least_float32(model(head_inputs=hidden_states[..., chunk, :]).logits), chunk


def compute_chunked_losses(
    head: Callable[[Tensor], Tensor], hidden_states: Tensor, process: Process, loss_fn: ChunkLoss
) -> Tensor:
    """Return the loss of each of `n` positions. The backward pass recomputes each chunk's logits."""

    def compute_chunk(states: Tensor, chunk: slice) -> Tensor:
        return loss_fn(process.mask_excluded_logits_(to_at_least_float32(head(states))), chunk)

    chunks = split_into_chunks(len(hidden_states), process.vocab_size, hidden_states.device)
    if not torch.is_grad_enabled() or (torch.compiler.is_compiling() and len(chunks) == 1):
        return torch.cat([compute_chunk(hidden_states[chunk], chunk) for chunk in chunks])
    return torch.cat([checkpoint(compute_chunk, hidden_states[chunk], chunk, use_reentrant=False) for chunk in chunks])


class FusedLinearLoss(torch.autograd.Function):
    """A linear head and a summed loss. Gradients are computed chunk by chunk, so logits are not stored or recomputed.

    Only the first `count` rows of `hidden_states` are scored. The rest are padding.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        process: Process,
        loss_fn: ChunkLoss,
        count: int,
    ) -> Tensor:
        device_type = hidden_states.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
        # Gradients are computed before loss scaling is applied, so they would underflow in float16.
        dtype = torch.float32 if dtype == torch.float16 else dtype
        accumulation_dtype = torch.promote_types(weight.dtype, torch.float32)
        grad_states = torch.empty_like(hidden_states)
        grad_weight = torch.zeros_like(weight, dtype=accumulation_dtype) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(weight[:, 0], dtype=accumulation_dtype) if ctx.needs_input_grad[2] else None
        hidden_states = hidden_states.to(dtype)
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        losses = []
        with torch.autocast(device_type, enabled=False):
            for chunk in split_into_chunks(len(hidden_states), process.vocab_size, hidden_states.device):
                buffer = process.mask_excluded_logits_(to_at_least_float32(linear(hidden_states[chunk], weight, bias)))
                logits = buffer[: max(count - chunk.start, 0)].detach().requires_grad_()
                with torch.enable_grad():
                    loss = loss_fn(logits, chunk).sum()
                losses.append(loss.detach())
                # The built-in losses leave the gradient in the memory of the logits, and this copy is then a no-op.
                buffer[: len(logits)] = torch.autograd.grad(loss, logits)[0]
                buffer[len(logits) :] = 0
                if grad_bias is not None:
                    grad_bias += buffer.sum(0)
                grad_states[chunk] = accumulate_linear_gradients_(
                    grad_weight, buffer.to(dtype), hidden_states[chunk], weight
                )
                del buffer, logits, loss  # so that the next chunk reuses their memory
        ctx.save_for_backward(grad_states, grad_weight, grad_bias)
        return torch.stack(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        # Skipping a scale of 1 avoids a second copy of the head's gradient.
        if not (grad_output.is_cpu and grad_output == 1):
            scale = grad_output.to(torch.promote_types(gradients[0].dtype, torch.float32))
            gradients = [None if grad is None else grad * scale.to(grad.device) for grad in gradients]
        return *gradients, None, None, None
