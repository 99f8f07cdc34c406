"""LoRA and QLoRA through peft."""

import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from transformers import AutoTokenizer, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoQuantizationConfig

from ..generation.configuration import DiffusionGenerationConfig
from ..hub.cards import CARD_FILE
from ..models.conversion import reconfigure
from ..models.loading import get_missing_fields, load_config
from ..pipelines.loading import DiffusionModelLoader
from ..serialization import HUB_OPTIONS
from ..validation import validate_integer
from .checkpoints import read_config_fields
from .overrides import override_attributes

if TYPE_CHECKING:
    from peft import PeftModel

# In an adapter's directory: the config and generation config of the base model, as changed for the run.
BASE_CONFIG_DIRECTORY = "base_config"
_LOADING_OPTIONS_FILE = "loading_options.json"


def _import_peft() -> ModuleType:
    try:
        return import_module("peft")
    except ModuleNotFoundError:
        raise ValueError("LoRA needs peft: pip install peft") from None


def is_peft_model(model: nn.Module) -> bool:
    """Return whether `model` is a `peft.PeftModel`."""
    return hasattr(model, "get_base_model")


def get_base_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model inside a `peft.PeftModel`, with its adapter layers. Other models are returned unchanged."""
    return model.get_base_model() if is_peft_model(model) else model


def add_lora(
    model: PreTrainedModel, r: int = 16, *, loading_options: Mapping[str, object] | None = None, **options: object
) -> "PeftModel":
    """Add LoRA to the transformer's linear layers. The mask embedding and the conditioning are also trained.

    Args:
        model (`DiffusionLM`): The model, which is modified in place. If it is quantized, this is QLoRA.
        r (`int`): The rank.
        loading_options (`Mapping`, *optional*): JSON values that `load_lora` must pass when it loads the base model,
            such as `revision` or `mask_token_id`. The dtype and the quantization are recorded automatically.
        options: Arguments of `peft.LoraConfig`, which override the defaults.

    Returns:
        `peft.PeftModel`: The model to pass to a trainer.
    """
    peft = _import_peft()
    validate_integer("The LoRA rank", r)
    modules = dict(model.named_modules())
    mask_token_id = model.config.mask_token_id
    linear_names = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
    embedding_name = next(name for name, module in modules.items() if module is model.get_input_embeddings())
    defaults = {
        "lora_alpha": 2 * r,
        "target_modules": [name for name in linear_names if name.startswith("trunk.")],
        "modules_to_save": [f"conditioning.{name}" for name, _ in model.conditioning.named_children()] or None,
        "trainable_token_indices": None if mask_token_id is None else {embedding_name: [mask_token_id]},
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in modules.values()),
    }
    base_loading_options = {"dtype": str(model.dtype).removeprefix("torch."), **(loading_options or {})}
    if getattr(model, "is_quantized", False):
        base_loading_options["quantization_config"] = model.hf_quantizer.quantization_config.to_dict()
    # The mask is never predicted, so a tied head needs no adapter. peft's would copy the embeddings for each chunk.
    with override_attributes(model.config, tie_word_embeddings=False):
        peft_model = peft.get_peft_model(model, peft.LoraConfig(r=r, **defaults | options))
    peft_model.base_loading_options = base_loading_options
    return peft_model


def save_adapter(model: "PeftModel", directory: Path, state_dict: dict[str, Tensor]) -> None:
    """Write the adapter in `state_dict`, and the configs that `load_lora` needs, to the empty `directory`."""
    model.save_pretrained(str(directory), state_dict=state_dict, save_embedding_layers=False)
    (directory / CARD_FILE).unlink(missing_ok=True)  # peft's blank card would replace the user's README
    base_model = get_base_model(model)
    base_model.config.save_pretrained(directory / BASE_CONFIG_DIRECTORY)
    base_model.generation_config.save_pretrained(directory / BASE_CONFIG_DIRECTORY)
    loading_options = getattr(model, "base_loading_options", {"dtype": str(model.dtype).removeprefix("torch.")})
    (directory / BASE_CONFIG_DIRECTORY / _LOADING_OPTIONS_FILE).write_text(json.dumps(loading_options, indent=2))


def load_adapter_weights(model: "PeftModel", state_dict: dict[str, Tensor]) -> _IncompatibleKeys:
    """Load the contents of `adapter_model.safetensors` into the active adapter."""
    return _import_peft().set_peft_model_state_dict(model, state_dict, model.active_adapter)


def load_lora(adapter_directory: str | Path, *, base_model: str | None = None, **options: object) -> "PeftModel":
    """Load an adapter that a trainer saved, onto its base model with the settings of the run.

    Those settings include the process, block size, classes, sequence layout, generation config and quantization.

    Args:
        adapter_directory (`str` or `Path`): The `adapter` directory of a run, or one of its checkpoints.
        base_model (`str`, *optional*): The base model's path or Hub id. Defaults to the one used in training.
        options: Loading options for the base model, such as `dtype`, `device_map` or `quantization_config`.

    Returns:
        `peft.PeftModel`: The adapted model. `merge_and_unload()` turns it into a `DiffusionLM`.
    """
    return _attach_adapter(_load_base_model(Path(adapter_directory), base_model, options), adapter_directory)


def load_merged_model(adapter_directory: str | Path) -> PreTrainedModel:
    """Return a saved adapter merged into a new, unsharded and dequantized copy of its base model, on the CPU."""
    model = _load_base_model(Path(adapter_directory), None, {"device_map": "cpu"})
    if getattr(model, "is_quantized", False):
        model = model.dequantize()  # quantizing the merged weights would round away most of the update
    return _attach_adapter(model, adapter_directory).merge_and_unload()


def _load_base_model(adapter_directory: Path, name_or_path: str | None, options: dict[str, object]) -> PreTrainedModel:
    config_directory = adapter_directory / BASE_CONFIG_DIRECTORY
    if not config_directory.is_dir():
        raise FileNotFoundError(
            f"{config_directory} does not exist. Load adapters of version 0.1.0 with peft.PeftModel.from_pretrained."
        )
    adapter_config = json.loads((adapter_directory / "adapter_config.json").read_bytes())
    name_or_path = name_or_path or adapter_config["base_model_name_or_path"]
    if not name_or_path:
        raise ValueError(f"{adapter_directory} does not name its base model. Pass base_model.")
    saved_options = json.loads((config_directory / _LOADING_OPTIONS_FILE).read_bytes())
    saved_options["dtype"] = getattr(torch, saved_options["dtype"])
    if "quantization_config" in saved_options:
        saved_options["quantization_config"] = AutoQuantizationConfig.from_dict(saved_options["quantization_config"])
    options = saved_options | options
    saved_config = load_config(config_directory)
    for name in get_missing_fields(name_or_path, **{key: options[key] for key in HUB_OPTIONS if key in options}):
        options.setdefault(name, getattr(saved_config, name))
    model = DiffusionModelLoader.from_pretrained(name_or_path, **options)
    reconfigure(model, **read_config_fields(config_directory))
    model.generation_config = DiffusionGenerationConfig.from_pretrained(config_directory)
    if (adapter_directory / "tokenizer_config.json").exists():
        model.tokenizer = AutoTokenizer.from_pretrained(adapter_directory, trust_remote_code=False)
    return model


def _attach_adapter(model: PreTrainedModel, adapter_directory: str | Path) -> "PeftModel":
    with override_attributes(model.config, tie_word_embeddings=False):  # as in `add_lora`
        return _import_peft().PeftModel.from_pretrained(model, str(adapter_directory))
