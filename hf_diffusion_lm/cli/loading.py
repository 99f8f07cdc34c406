"""The flags that control how a command loads a model."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
from accelerate import PartialState
from transformers import BitsAndBytesConfig

from ..models.modeling import DiffusionLM
from ..pipelines.loading import DiffusionModelLoader
from ..validation import cli_field, validate_choice, validate_model_path

_DTYPES = ("auto", "float32", "bfloat16", "float16", "float64")


@dataclass
class QuantizationArguments:
    """The bitsandbytes flags of the training and inference commands."""

    load_in_4bit: bool = cli_field(False, "Quantize the weights to 4 bits (NF4) with bitsandbytes while loading.")
    load_in_8bit: bool = cli_field(False, "Quantize the weights to 8 bits with bitsandbytes while loading.")

    def build_quantization_config(self) -> BitsAndBytesConfig | None:
        """Return the `quantization_config` for `from_pretrained`, or None if neither flag is set."""
        if not (self.load_in_4bit or self.load_in_8bit):
            return None
        if self.load_in_4bit and self.load_in_8bit:
            raise ValueError("Give --load_in_4bit or --load_in_8bit, not both.")
        if find_spec("bitsandbytes") is None:
            raise ValueError("--load_in_4bit and --load_in_8bit need bitsandbytes: pip install bitsandbytes")
        if self.load_in_8bit:
            return BitsAndBytesConfig(load_in_8bit=True)
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)


@dataclass
class LoadingArguments(QuantizationArguments):
    """The flags of the commands that load a model for inference."""

    revision: str | None = cli_field(None, "A branch, tag or commit on the Hub.")
    device: str | None = cli_field(None, "A torch device. Default: the accelerator, if there is one.")
    device_map: str | None = cli_field(None, "auto distributes the layers over the available devices.")
    dtype: str = cli_field("auto", "float32, bfloat16, float16 or float64. Default: the stored dtype.")
    mask_token_id: int | None = cli_field(None, "The mask token id, for a checkpoint whose config lacks it.")
    block_size: int | None = cli_field(None, "The block size, for a block diffusion checkpoint whose config lacks it.")
    torch_compile: bool = cli_field(False, "Compile the model with static shapes. The first batch is slower.")

    def resolve_device(self) -> torch.device | str:
        """Return this process's device. Under a distributed launcher, also initialize the process group."""
        if self.device is not None and self.device_map is not None:
            raise ValueError("Give --device or --device_map, not both.")
        if int(os.getenv("WORLD_SIZE", "1")) == 1:
            return self.device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        if self.device not in (None, "cpu") or self.device_map is not None:
            raise ValueError("Each rank uses its own device: omit --device_map, and omit --device or give cpu.")
        use_cpu = self.device == "cpu" or not torch.accelerator.is_available()
        state = PartialState(cpu=use_cpu)
        return "cpu" if use_cpu else state.device

    def load_pretrained(self, name_or_path: str, *, device_map: torch.device | str | None = None) -> DiffusionLM:
        """Load a model directory or a Hub model, on the CPU unless `device_map` is given."""
        validate_choice("dtype", self.dtype, _DTYPES)
        validate_model_path(name_or_path)
        options = {
            "revision": self.revision,
            "dtype": "auto" if self.dtype == "auto" else getattr(torch, self.dtype),
            "device_map": device_map,
            "quantization_config": self.build_quantization_config(),
            "mask_token_id": self.mask_token_id,
            "block_size": self.block_size,
        }
        # An explicit block_size=None would select full attention.
        options = {name: value for name, value in options.items() if value is not None}
        try:
            return DiffusionModelLoader.from_pretrained(name_or_path, **options)
        except OSError as error:
            if Path(name_or_path).exists():
                raise
            raise OSError(f"{name_or_path} is not a local directory, and did not load from the Hub: {error}") from None

    def load_model(self, name_or_path: str) -> DiffusionLM:
        """Load a model on the requested device or devices."""
        device = self.resolve_device()
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"--device {self.device!r} cannot be used: {error}") from None
        # A quantized model must be loaded on its device, since `to` cannot move it.
        if self.device_map is not None or self.load_in_4bit or self.load_in_8bit:
            model = self.load_pretrained(name_or_path, device_map=self.device_map or device)
        else:
            model = self.load_pretrained(name_or_path).to(device)
        if self.torch_compile:
            model.compile(static_shapes=True)
        return model
