"""Loading of the model that `DiffusionHarnessLM` evaluates."""

import os
from collections.abc import Mapping

import torch
from accelerate import PartialState

from ..models.modeling import DiffusionLM
from ..pipelines.loading import DiffusionModelLoader
from ..validation import validate_model_path


def load_harness_model(
    pretrained: str | os.PathLike[str] | torch.nn.Module,
    adapter_name: str | None,
    device: str | None,
    dtype: str | torch.dtype | None,
    loading_options: Mapping[str, object],
) -> DiffusionLM:
    """Return the model for the arguments of `DiffusionHarnessLM`. A model object is neither moved nor changed."""
    if isinstance(pretrained, torch.nn.Module):
        options = {"peft": adapter_name, "dtype": dtype, **loading_options}
        if names := [name for name, value in options.items() if value is not None]:
            raise ValueError(f"{names[0]} applies only when pretrained is the name of a model.")
        # A wrapper such as PeftModel holds the model, whose layers contain the adapters.
        model = next((module for module in pretrained.modules() if isinstance(module, DiffusionLM)), None)
        if model is None:
            raise ValueError(
                f"pretrained must be a DiffusionLM, got {type(pretrained).__name__}. "
                "Convert it with DiffusionLM.from_backbone."
            )
        return model

    validate_model_path(pretrained)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) and dtype != "auto" else dtype
    model = DiffusionModelLoader.from_pretrained(pretrained, dtype=dtype or "auto", **loading_options)
    if adapter_name is not None:
        model = merge_adapter(model, adapter_name)
    return model.to(_resolve_device(device))


def merge_adapter(model: DiffusionLM, adapter_name: str) -> DiffusionLM:
    """Merge the LoRA adapter in the directory or Hub repository `adapter_name` into `model`."""
    from peft import PeftModel

    return PeftModel.from_pretrained(model, adapter_name).merge_and_unload()


def _resolve_device(device: str | None) -> torch.device | str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    use_cpu = device == "cpu" or accelerator is None
    if int(os.getenv("WORLD_SIZE", "1")) > 1:
        # This joins the launcher's process group, in which each rank has its own device.
        device = PartialState(cpu=use_cpu).device
    # The harness's command line passes "cuda:0" by default, also on a machine without a GPU.
    return "cpu" if use_cpu else device or str(accelerator)
