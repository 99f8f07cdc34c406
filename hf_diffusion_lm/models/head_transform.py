"""The layers between a masked language model's body and its projection to the vocabulary.

transformers has no common interface for them, so conversion traces them and stores the result in the config.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN, get_activation

from ..validation import validate_choice

LayerSpec = dict[str, Any]

_LAYER_FACTORIES = {
    "linear": lambda spec: nn.Linear(spec["in_features"], spec["out_features"], spec["bias"]),
    "activation": lambda spec: get_activation(spec["name"]),
    "layer_norm": lambda spec: nn.LayerNorm(spec["size"], spec["eps"], bias=spec["bias"]),
}
_COMMON_ACTIVATIONS = ("gelu", "gelu_new", "relu", "silu", "tanh")
# For configs that were saved without `head_transform`: the field that names the activation. RoBERTa's is always GELU.
_ACTIVATION_FIELDS = {"bert": "hidden_act", "distilbert": "activation", "modernbert": "classifier_activation"}


class LayerCall(NamedTuple):
    """One call of a linear or layer normalization module in the head."""

    module: nn.Linear | nn.LayerNorm
    inputs: Tensor
    outputs: Tensor


def get_head_modules(source: PreTrainedModel) -> list[nn.Module]:
    """Return the modules of `source` that are outside its body."""
    body_modules = set(source.base_model.modules())
    return [module for module in source.modules() if module not in body_modules]


@contextmanager
def record_head_calls(source: PreTrainedModel) -> Iterator[list[LayerCall]]:
    """Yield a list that receives the calls of the head's layers, in order. The last is the projection."""
    calls: list[LayerCall] = []

    def record_call(module: nn.Linear | nn.LayerNorm, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
        calls.append(LayerCall(module, inputs[0].cpu(), outputs.cpu()))

    with ExitStack() as stack:
        for module in get_head_modules(source):
            if isinstance(module, nn.Linear | nn.LayerNorm):
                stack.enter_context(module.register_forward_hook(record_call))
        yield calls


def _identify_activation(config: PreTrainedConfig, inputs: Tensor, outputs: Tensor) -> str | None:
    """Return the activation that maps `inputs` to `outputs`. It may be a plain function, which no hook observes."""
    if inputs.shape != outputs.shape or torch.equal(inputs, outputs):
        return None
    configured_names = [value for value in vars(config).values() if isinstance(value, str) and value in ACT2FN]
    tolerance = 4 * torch.finfo(outputs.dtype).eps * float(outputs.abs().max())
    for name in (*configured_names, *_COMMON_ACTIVATIONS):
        if (get_activation(name)(inputs) - outputs).abs().max() <= tolerance:
            return name
    return None  # conversion then refuses the model, because its logits differ


def describe_head_transform(config: PreTrainedConfig, calls: list[LayerCall]) -> list[LayerSpec]:
    """Return `config.head_transform` for the result of `record_head_calls`."""
    specs: list[LayerSpec] = []
    for call, next_call in pairwise(calls):
        module = call.module
        if isinstance(module, nn.Linear):
            spec = {"type": "linear", "in_features": module.in_features, "out_features": module.out_features}
        else:
            spec = {"type": "layer_norm", "size": module.normalized_shape[0], "eps": module.eps}
        specs.append(spec | {"bias": module.bias is not None})
        if activation := _identify_activation(config, call.outputs, next_call.inputs):
            specs.append({"type": "activation", "name": activation})
    return specs


def get_bert_head_transform(config: PreTrainedConfig, width: int) -> list[LayerSpec]:
    """Return the layers of BERT, RoBERTa, DistilBERT and ModernBERT, for a config without `head_transform`."""
    has_bias = getattr(config, "classifier_bias", True)
    epsilon = getattr(config, "norm_eps", getattr(config, "layer_norm_eps", 1e-12))
    return [
        {"type": "linear", "in_features": width, "out_features": width, "bias": has_bias},
        {"type": "activation", "name": getattr(config, _ACTIVATION_FIELDS.get(config.model_type, ""), "gelu")},
        {"type": "layer_norm", "size": width, "eps": epsilon, "bias": getattr(config, "norm_bias", True)},
    ]


def build_head_transform(specs: list[LayerSpec]) -> nn.Sequential:
    """Build the layers that `specs` describes."""
    for spec in specs:
        validate_choice("The type of a head_transform layer", spec.get("type"), _LAYER_FACTORIES)
    return nn.Sequential(*(_LAYER_FACTORIES[spec["type"]](spec) for spec in specs))
