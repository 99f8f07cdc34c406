"""Support for `device_map` and `quantization_config`."""

import copy

import torch
from accelerate.utils import has_offloaded_params
from torch import nn
from transformers import PreTrainedModel

# The options of `from_pretrained` that decide where and in which format weights are stored.
PLACEMENT_OPTIONS = ("device_map", "max_memory", "offload_folder", "offload_buffers", "quantization_config")
# transformers sets these on a quantized model. The Trainer, PEFT and `save_pretrained` read them.
_QUANTIZATION_ATTRIBUTES = (
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
)


def get_execution_device(module: nn.Module) -> torch.device:
    """Return the device that `module` computes on. Between calls, offloaded parameters are on the meta device."""
    if has_offloaded_params(module):
        return torch.device(module._hf_hook.execution_device)  # type: ignore[union-attr, arg-type]
    return next(module.parameters()).device


def disable_offloading(module: nn.Module) -> None:
    """Keep the parameters of `module` on its execution device, so that they can be resized or reassigned."""
    if has_offloaded_params(module):
        module._hf_hook.pre_forward(module)  # type: ignore[union-attr, operator]
        module._hf_hook.offload = False  # type: ignore[union-attr]


def transfer_placement(source: PreTrainedModel, model: PreTrainedModel) -> None:
    """Give `model`, whose `trunk.body` is the body of `source`, the quantization state and device map of `source`."""
    for name in _QUANTIZATION_ATTRIBUTES:
        if name in vars(source):
            setattr(model, name, getattr(source, name))
    if "quantization_config" in vars(source.config):
        model.config.quantization_config = vars(source.config).pop("quantization_config")
    device_map = getattr(source, "hf_device_map", None)
    if device_map is None:
        return
    prefix = source.base_model_prefix
    model.hf_device_map = {
        "trunk.body" + name.removeprefix(prefix): device
        for name, device in device_map.items()
        if name.partition(".")[0] in (prefix, "")
    }
    device = model.device.type if model.device.index is None else model.device.index
    model.hf_device_map |= dict.fromkeys(("conditioning", "trunk.transform", "trunk.block_start", "lm_head"), device)


def record_unquantized_modules(model: PreTrainedModel) -> None:
    """List the linear layers that bitsandbytes has not replaced in the config, so that loading leaves them too."""
    quantization_config = getattr(model.config, "quantization_config", None)
    if hasattr(quantization_config, "llm_int8_skip_modules"):
        names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
        model.config.quantization_config = copy.copy(quantization_config)
        model.config.quantization_config.llm_int8_skip_modules = names
