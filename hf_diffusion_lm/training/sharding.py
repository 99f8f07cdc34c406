"""FSDP2 through accelerate, and conversion between sharded and full tensors."""

import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from pathlib import Path

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.utils import fsdp2_prepare_model
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, TrainingArguments

from .. import distributed
from ..validation import validate_options
from .overrides import override_attributes

_FSDP_OPTIONS = ("version", "reshard_after_forward", "offload_params", "activation_checkpointing")


def build_fsdp_plugin(args: TrainingArguments) -> FullyShardedDataParallelPlugin | None:
    """Return the plugin for `args.fsdp_config` and the launcher's config, or None if neither requests FSDP."""
    if not (args.fsdp or "FSDP_VERSION" in os.environ):
        return None
    config = args.fsdp_config or {}
    if isinstance(config, str):
        config = json.loads(Path(config).read_bytes())
    options = {name.removeprefix("fsdp_"): value for name, value in config.items()}
    validate_options("fsdp_config", options, _FSDP_OPTIONS)
    version = int(options.pop("version", os.getenv("FSDP_VERSION", "2")))
    if version != 2:
        raise ValueError(f"fsdp_version must be 2, got {version}. See training/accelerate/fsdp.yaml.")
    if args.mixed_precision == "fp16":
        raise ValueError("FSDP2 supports bf16 and float32, not fp16.")
    # `shard_model` applies the plugin. `Accelerator.prepare` would ignore it on a CPU.
    os.environ["ACCELERATE_USE_FSDP"] = "false"
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        cpu_offload=options.pop("offload_params", None),
        auto_wrap_policy="transformer_based_wrap",
        cpu_ram_efficient_loading=False,
        # Noise levels and loss weights are inputs, and must keep their precision.
        mixed_precision_policy=MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if args.bf16 else None,
            reduce_dtype=torch.float32 if args.bf16 else None,
            cast_forward_inputs=False,
        ),
        **options,
    )
    if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        raise ValueError("fsdp_offload_params is not supported.")
    return plugin


class ShardedModel(nn.Module):
    """A wrapper that marks a model as distributed, so that `Trainer` does not also apply DDP to it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: object, **kwargs: object) -> object:
        """Call the wrapped model."""
        return self.module(*args, **kwargs)


def shard_model(model: PreTrainedModel, accelerator: Accelerator, plugin: FullyShardedDataParallelPlugin) -> None:
    """Shard `model` in place. Each layer is one FSDP unit, and the remaining parameters form the root unit."""
    plugin = copy(plugin)
    plugin.transformer_cls_names_to_wrap = sorted({type(layer).__name__ for layer in model.get_layers()})
    parallelism_config = ParallelismConfig(dp_shard_size=accelerator.num_processes)
    state_options = {
        "fsdp_plugin": plugin,
        "parallelism_config": parallelism_config,
        "device_mesh": parallelism_config.get_device_mesh(accelerator.device.type),
    }
    # The head runs once per chunk of logits, and the chunk count differs between ranks. As a separate unit it would
    # issue unmatched collectives, so it is hidden from accelerate and stays in the root unit.
    with (
        override_attributes(accelerator.state, **state_options),
        override_attributes(model, get_input_embeddings=lambda: None, get_output_embeddings=lambda: None),
    ):
        fsdp2_prepare_model(accelerator, model)
    model.set_reshard_after_forward(False, recurse=False)
    model.register_load_state_dict_pre_hook(_distribute_state_dict)


def _distribute_state_dict(model: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Let `load_state_dict` accept full tensors."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if prefix + name in state_dict:
            state_dict[prefix + name] = distribute_like(state_dict[prefix + name], parameter)


def reshard_model(model: nn.Module) -> None:
    """Free the gathered parameters, which a forward pass without a backward pass leaves in place."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the unsharded `tensor`. For a `DTensor` this is a collective operation."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`, which shares its memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def distribute_like(tensor: Tensor, reference: Tensor) -> Tensor:
    """Return the full `tensor` with the sharding and device of `reference`, without communication."""
    tensor = tensor.to(reference.device)
    if isinstance(reference, DTensor) and not isinstance(tensor, DTensor):
        return distribute_tensor(tensor, reference.device_mesh, reference.placements, src_data_rank=None)
    return tensor


@contextmanager
def gather_to_disk(directory: Path) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield a function that prepares a tensor for serialization on rank 0. Every rank must call it in the same order.

    It gathers a `DTensor` into a memory-mapped temporary file under `directory`, so that rank 0 can write a complete
    state dict without allocating one. Other tensors are returned unchanged.
    """
    is_main_process = distributed.get_rank() == 0
    file_indices = itertools.count()
    with tempfile.TemporaryDirectory(dir=directory) if is_main_process else nullcontext("") as scratch_directory:

        def gather_tensor(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            if not isinstance(tensor, DTensor):
                return tensor
            full_tensor = tensor.full_tensor()
            if not is_main_process:
                return tensor
            path = Path(scratch_directory, f"{next(file_indices)}.pt")
            torch.save(full_tensor.to("cpu", copy=True), path)
            return torch.load(path, mmap=True, weights_only=True)

        yield gather_tensor
