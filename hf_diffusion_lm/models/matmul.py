"""The choice of kernel for linear layers. It changes no module class and no global torch setting."""

from functools import cache, partial
from typing import Any, Literal, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..diffusion.process import split_into_chunks

_MIN_ONEDNN_MULTIPLY_ADDS = 2**22  # below this, oneDNN's dispatch costs more than it saves
_MIN_SWAPPED_WEIGHT_COUNT = 2**18
_ALIGNMENT = 64


@cache
def get_amd_vector_bits() -> int:
    """Return the SIMD width of an AMD processor, or 0 for other processors and for builds without oneDNN."""
    capabilities = torch.cpu.get_capabilities()
    if not torch.backends.mkldnn.is_available() or "AMD" not in capabilities.get("cpu_name", ""):
        return 0
    return 512 if capabilities.get("avx512_f") else 256


def _is_plain_tensor(weight: Tensor) -> bool:
    """Return `False` for sharded and quantized weights, which only their own module can multiply."""
    return type(weight) in (Tensor, nn.Parameter)


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Return whether multiplying by the module's weight is equivalent to calling the module."""
    if type(module) is not nn.Linear or not _is_plain_tensor(module.weight) or "forward" in module.__dict__:
        return False
    has_forward_hooks = module._forward_pre_hooks or module._forward_hooks or torch_module._global_forward_hooks
    return not (has_forward_hooks or module._backward_pre_hooks or module._backward_hooks)


def select_kernel(inputs: Tensor, weight: Tensor) -> Literal["default", "onednn", "swapped"]:
    """Choose a float32 CPU kernel. `"swapped"` is oneDNN with the weight as the left factor, which avoids its copy.

    On AMD processors, MKL (torch's default) does not use AVX-512, and is slow for a few rows and for a
    vocabulary-sized output. The choice depends on the processor and not on timing, so results are reproducible.
    """
    if torch.compiler.is_compiling() or not inputs.is_cpu or not inputs.dtype == weight.dtype == torch.float32:
        return "default"
    if not (get_amd_vector_bits() and torch.backends.mkldnn.enabled and _is_plain_tensor(weight) and inputs.numel()):
        return "default"
    if torch.is_autocast_enabled("cpu"):
        return "default"
    row_count = inputs.numel() // inputs.shape[-1]
    is_wide = weight.shape[0] >= 8192
    has_few_rows = row_count <= (32 if is_wide else 64) and weight.numel() >= _MIN_SWAPPED_WEIGHT_COUNT
    if has_few_rows and weight.is_contiguous() and not torch.is_grad_enabled():
        return "swapped"
    is_faster = get_amd_vector_bits() == 512 or (is_wide and row_count <= 256)
    return "onednn" if is_faster and row_count * weight.numel() >= _MIN_ONEDNN_MULTIPLY_ADDS else "default"


def pad_to_multiple(rows: Tensor) -> Tensor:
    """In CPU training, append rows of zeros up to a multiple of 64.

    oneDNN compiles and caches a kernel for each shape, and the number of scored positions changes at every step.
    """
    if not rows.is_cpu or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return rows
    extra_count = -len(rows) % _ALIGNMENT
    return torch.cat([rows, rows.new_zeros(extra_count, *rows.shape[1:])]) if extra_count else rows


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class OneDnnLinear(torch.autograd.Function):
    """`F.linear` and its gradients on oneDNN."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        grad_rows = grad_output.reshape(-1, grad_output.shape[-1])
        input_rows = inputs.reshape(-1, inputs.shape[-1])
        grad_weight = None
        # oneDNN copies its left factor to transpose it, so the narrower matrix goes on the left.
        if needs_weight_grad and input_rows.shape[1] < grad_rows.shape[1]:
            grad_weight = linear(input_rows.T, grad_rows.T).T
        elif needs_weight_grad:
            grad_weight = linear(grad_rows.T, input_rows.T)
        grad_input = linear(grad_output, weight.T) if needs_input_grad else None
        return grad_input, grad_weight, grad_rows.sum(0) if needs_bias_grad else None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, allow_transposed: bool = False) -> Tensor:
    """`F.linear` on the fastest kernel of equal accuracy. With `allow_transposed`, the result may be non-contiguous."""
    kernel = select_kernel(inputs, weight)
    if kernel == "default":
        return F.linear(inputs, weight, bias)
    if kernel == "onednn":
        return (OneDnnLinear.apply if torch.is_grad_enabled() else _onednn_linear)(inputs, weight, bias)
    product = _onednn_linear(weight, inputs.reshape(-1, inputs.shape[-1]), None).T
    product = (product if allow_transposed else product.contiguous()).unflatten(0, inputs.shape[:-1])
    return product if bias is None else product.add_(bias)


def aligned_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with the output width padded to a multiple of 64, which tensor cores need for their full rate."""
    extra_count = -len(weight) % _ALIGNMENT
    padded_bias = None if bias is None else F.pad(bias, (0, extra_count))
    return F.linear(inputs, F.pad(weight, (0, 0, 0, extra_count)), padded_bias)[..., : len(weight)]


def apply_linear(module: nn.Module, inputs: Tensor, allow_transposed: bool = False) -> Tensor:
    """Apply a linear layer through `linear`, or call it if it is hooked, adapted, quantized or sharded."""
    if torch.compiler.is_compiling() or not inputs.is_cpu or not is_plain_linear(module):
        return module(inputs)
    return linear(inputs, module.weight, module.bias, allow_transposed)


def _forward_linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias)


def use_selected_kernels(network: nn.Module) -> None:
    """Route the linear layers of a third-party network through `linear`, on processors where that can be faster."""
    if not get_amd_vector_bits():
        return
    for module in network.modules():
        if is_plain_linear(module):
            module.forward = partial(_forward_linear, module)  # type: ignore[method-assign]


def accumulate_linear_gradients_(
    grad_weight: Tensor | None, grad_output: Tensor, inputs: Tensor, weight: Tensor
) -> Tensor:
    """For a few rows of `inputs` and a tall `weight`: add to `grad_weight`, and return the gradient of `inputs`."""
    is_default = select_kernel(grad_output, weight.T) == "default"
    if grad_weight is not None and is_default and grad_output.dtype == grad_weight.dtype:
        grad_weight.addmm_(grad_output.T, inputs)
    elif grad_weight is not None:
        # In slices, because the whole product would be as large as the weight.
        for rows in split_into_chunks(len(weight), weight.shape[1] * 4, weight.device):
            grad_weight[rows] += linear(grad_output[:, rows].T, inputs.T)
    if is_default and grad_output.dtype == torch.float32:
        return (weight.T @ grad_output.T).T
    return linear(grad_output, weight.T)
