"""Saving and loading the weights of a model in training, which may be sharded or have a LoRA adapter."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from .checkpoints import find_weight_files
from .lora import BASE_CONFIG_DIRECTORY, is_peft_model, load_adapter_weights, save_adapter
from .sharding import gather_to_disk

# Weights can fit a model that differs in these config fields, and then compute a different function.
_ARCHITECTURE_FIELDS = (
    *("hidden_size", "vocab_size", "num_hidden_layers", "num_attention_heads", "hidden_act", "local_mixing"),
    *("adaln_size", "process", "mask_token_id", "block_size", "class_names", "value_knots", "network"),
    *("attention_interval", "embedding_scale", "max_token_count"),
)


@contextmanager
def _disable_progress_bars() -> Iterator[None]:
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # the bar of `save_pretrained` would interrupt the trainer's
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def save_model_files(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, directory: Path, *, is_writer: bool = True
) -> None:
    """Write `model` or its adapter, and `tokenizer`. For a sharded model every rank calls this, and rank 0 writes."""
    with gather_to_disk(directory) as gather_tensor:
        gathered_by_id: dict[int, Tensor] = {}  # tied parameters must remain one tensor
        state_dict = {}
        for name, value in model.state_dict(keep_vars=True).items():
            if is_peft_model(model) and not value.requires_grad:
                continue
            if id(value) not in gathered_by_id:
                gathered_by_id[id(value)] = gather_tensor(value)
            state_dict[name] = gathered_by_id[id(value)]
        if not is_writer:
            return
        with _disable_progress_bars():
            if is_peft_model(model):
                save_adapter(model, directory, state_dict)
            else:
                model.save_pretrained(directory, state_dict=state_dict)
    if tokenizer is not None:
        tokenizer.save_pretrained(directory)


def load_model_weights(model: PreTrainedModel, checkpoint: str) -> None:
    """Load the weights in `checkpoint` into `model`. Missing and unexpected weights are errors."""
    state_dict = {name: value for path in find_weight_files(checkpoint) for name, value in load_file(path).items()}
    if is_peft_model(model):
        result = load_adapter_weights(model, state_dict)
    else:
        result = model.load_state_dict(state_dict, strict=False)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # A tied parameter is saved under only one of its names.
    loaded_ids = {id(parameters[name]) for name in parameters.keys() - set(result.missing_keys)}
    missing_names = [name for name, value in parameters.items() if value.requires_grad and id(value) not in loaded_ids]
    if missing_names or result.unexpected_keys:
        raise ValueError(
            f"The weights in {checkpoint} do not fit this model. Missing: {missing_names[:8]}. "
            f"Unexpected: {result.unexpected_keys[:8]}."
        )


def validate_checkpoint_config(checkpoint: str, model: PreTrainedModel) -> None:
    """Raise `ValueError` if `checkpoint` was saved by a model with another architecture or process."""
    is_adapter = Path(checkpoint, "adapter_config.json").exists()
    if is_adapter != is_peft_model(model):
        raise ValueError(f"{checkpoint} was saved {'with' if is_adapter else 'without'} LoRA, unlike this model.")
    path = Path(checkpoint, BASE_CONFIG_DIRECTORY if is_adapter else "", "config.json")
    saved_config = json.loads(path.read_bytes()) if path.exists() else {}  # adapters of version 0.1.0 have none
    for name in _ARCHITECTURE_FIELDS:
        value = getattr(model.config, name)
        # A field that is newer than the checkpoint had its default.
        saved_value = saved_config.get(name, getattr(type(model.config), name) if saved_config else value)
        if saved_value != value:
            raise ValueError(f"{checkpoint} has {name}={saved_value!r}, but this model has {value!r}.")
