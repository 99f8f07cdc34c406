"""Muon (Jordan et al., 2024) for the hidden weight matrices and AdamW for the other parameters, as one optimizer.

`torch.optim.Muon` accepts only matrices and updates them one at a time, so dispatch dominates for small models.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import PreTrainedModel

from ..models.kernels import has_fast_bf16
from .sharding import distribute_like, gather_full_tensor, get_local_shard

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_UPDATE_RMS = 0.2
_INITIAL_MOMENTUM = 0.7
_MOMENTUM_WARMUP_STEPS = 1000
_MAX_STACKED_ELEMENTS = 2**24

ParameterGroup = dict[str, Any]


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Map the singular values of `matrices` `[count, rows, columns]` to about 1, by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = (x.mT if is_tall else x).to(torch.bfloat16 if has_fast_bf16(x.device) else torch.float32)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype)


class MuonAdamW(torch.optim.Optimizer):
    """Muon for the `nn.Linear` weights of `model.trunk`, and AdamW for the other parameters.

    Muon's update is scaled to AdamW's typical RMS (Liu et al., 2025), so that both use the same learning rate.

    Args:
        model (`PreTrainedModel`): The model whose trainable parameters are optimized.
        lr (`float`): The learning rate.
        betas (`tuple[float, float]`): The final momentum, and AdamW's second-moment decay.
        eps (`float`): AdamW's epsilon.
        weight_decay (`float`): The decoupled weight decay of Muon's matrices, the token embeddings and the head.
    """

    def __init__(
        self, model: PreTrainedModel, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        matrices = {module.weight for module in model.trunk.modules() if isinstance(module, nn.Linear)}
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        self._token_tables = {getattr(module, "weight", None) for module in tables}
        other_options = {"muon": False, "weight_decay": 0.0, "token_table_decay": weight_decay}
        groups = [
            {"params": [value for value in parameters if value in matrices], "muon": True},
            {"params": [value for value in parameters if value not in matrices], **other_options},
        ]
        # "ramp" is stored in checkpoints. It counts the remaining steps of momentum warmup.
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "ramp": _MOMENTUM_WARMUP_STEPS}
        super().__init__([group for group in groups if group["params"]], defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the parameters that have a gradient."""
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            # Momentum starts low because gradients change quickly at first. Some format 1 checkpoints lack "ramp".
            group["ramp"] = max(group.get("ramp", 0) - 1, 0)
            momentum_range = max(group["betas"][0] - _INITIAL_MOMENTUM, 0)
            momentum = group["betas"][0] - momentum_range * group["ramp"] / _MOMENTUM_WARMUP_STEPS
            update = self._update_with_muon if group["muon"] else self._update_with_adamw
            update(parameters, [parameter.grad for parameter in parameters], group, momentum)

    def _get_buffers(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _update_with_muon(
        self, parameters: list[Tensor], gradients: list[Tensor], group: ParameterGroup, momentum: float
    ) -> None:
        buffers = self._get_buffers(parameters, "exp_avg")
        torch._foreach_lerp_(buffers, gradients, 1 - momentum)
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        indices_by_shape = defaultdict(list)
        for index, parameter in enumerate(parameters):
            indices_by_shape[parameter.shape].append(index)
        for shape, indices in indices_by_shape.items():
            step_size = group["lr"] * _ADAMW_UPDATE_RMS * max(shape) ** 0.5
            stack_size = max(1, _MAX_STACKED_ELEMENTS // shape.numel())
            for start in range(0, len(indices), stack_size):
                stack = indices[start : start + stack_size]
                nesterov = [gather_full_tensor(gradients[index].lerp(buffers[index], momentum)) for index in stack]
                targets = [parameters[index] for index in stack]
                updates = list(map(distribute_like, orthogonalize_matrices(torch.stack(nesterov)), targets))
                torch._foreach_add_(targets, updates, alpha=-step_size)

    def _update_with_adamw(
        self, parameters: list[Tensor], gradients: list[Tensor], group: ParameterGroup, momentum: float
    ) -> None:
        decay = group.get("token_table_decay")  # checkpoints of version 0.1.0 had none
        for parameter in parameters:
            if decay and parameter in self._token_tables:
                parameter.mul_(1 - group["lr"] * decay)
            state = self.state[parameter]
            if "step" not in state:
                state["step"] = torch.zeros((), device=parameter.device)
            # `load_state_dict` leaves step counts on the CPU, and the fused kernel needs them on the device.
            state["step"] = state["step"].to(parameter.device)
        adamw(
            [get_local_shard(parameter) for parameter in parameters],
            [get_local_shard(gradient).contiguous() for gradient in gradients],
            [get_local_shard(buffer) for buffer in self._get_buffers(parameters, "exp_avg")],
            [get_local_shard(buffer) for buffer in self._get_buffers(parameters, "exp_avg_sq")],
            [],
            [self.state[parameter]["step"] for parameter in parameters],
            fused=True,
            amsgrad=False,
            beta1=momentum,
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
