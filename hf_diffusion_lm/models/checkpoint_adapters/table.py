"""The table of checkpoint adapters, and their registration with `AutoConfig`."""

from functools import partial
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from ...registry import Registry
from ..configuration import DiffusionLMConfig
from . import dit, translations
from .adapter import CheckpointAdapter
from .fused_qkv import register_fused_qkv_converter

_DIT_ADAPTER = CheckpointAdapter(translate_config=dit.translate_config, key_mapping=dit.KEY_MAPPING)
_QWEN_TOKENIZER: dict[str, Any] = {"tokenizer_class": "Qwen2Tokenizer", "eos_tokens": ("<|im_end|>", "<|endoftext|>")}
# The step count is left unset, which unmasks one token per step, as the authors' step counts do at these lengths.
_GREEDY_CONFIDENCE = {"sampler": "confidence", "temperature": 0.0, "max_new_tokens": 128}
_GREEDY_THRESHOLD = {"sampler": "threshold", "temperature": 0.0, "max_new_tokens": 256}
_SDAR_MODEL = r"JetLM/SDAR-(1\.7B|4B|8B|30B-A3B)-Chat"
_SDAR_OPTIONS: dict[str, Any] = _QWEN_TOKENIZER | {
    "requires_block_size": True,
    "known_repositories": {_SDAR_MODEL: {"mask_token_id": 151669, "block_size": 4}}
    | {f"{_SDAR_MODEL}-b{size}": {"mask_token_id": 151669, "block_size": size} for size in (8, 16, 32, 64)},
    "generation_defaults": _GREEDY_THRESHOLD | {"confidence_threshold": 0.85, "temperature": 1.0},
}

CHECKPOINT_ADAPTERS = Registry[CheckpointAdapter](
    "checkpoint_adapter",
    {
        "mdlm": _DIT_ADAPTER,
        "udlm": _DIT_ADAPTER,
        "bd3lm": _DIT_ADAPTER,
        "DUO": CheckpointAdapter(
            translate_config=dit.translate_duo_config,
            key_mapping=dit.KEY_MAPPING,
            generation_defaults={"num_inference_steps": 1000},
        ),
        "llada": CheckpointAdapter(
            translate_config=translations.translate_llada_config,
            key_mapping=translations.LLADA_KEY_MAPPING,
            known_repositories={r"inclusionAI/LLaDA-MoE-7B-A1B-(Base|Instruct)": {"mask_token_id": 156895}},
            mask_tokens=("<|mdm_mask|>", "<|mask|>"),
            eos_tokens=("<|eot_id|>", "<|role_end|>"),
            generation_defaults=_GREEDY_CONFIDENCE | {"block_length": 128},
        ),
        "llada2_moe": CheckpointAdapter(
            translate_config=translations.translate_llada2_config,
            key_mapping=translations.LLADA2_KEY_MAPPING,
            requires_block_size=True,
            known_repositories={r"inclusionAI/LLaDA2\.[01]-mini": {"mask_token_id": 156895, "block_size": 32}},
            mask_tokens=("<|mask|>",),
            eos_tokens=("<|role_end|>",),
            generation_defaults=_GREEDY_THRESHOLD | {"confidence_threshold": 0.95},
        ),
        "Dream": CheckpointAdapter(
            translate_config=partial(translations.translate_stock_config, "qwen2", shift_logits=True),
            generation_defaults=_GREEDY_CONFIDENCE | {"confidence_by": "entropy", "unmask_rounding": "down"},
            **_QWEN_TOKENIZER,
        ),
        "sdar": CheckpointAdapter(
            translate_config=partial(translations.translate_stock_config, "qwen3"), **_SDAR_OPTIONS
        ),
        "sdar_moe": CheckpointAdapter(
            translate_config=partial(translations.translate_stock_config, "qwen3_moe"), **_SDAR_OPTIONS
        ),
        "Fast_dLLM_Qwen": CheckpointAdapter(
            translate_config=translations.translate_fast_dllm_config,
            requires_block_size=True,
            known_repositories={r"Efficient-Large-Model/Fast_dLLM_v2_(1\.5|7)B": {"mask_token_id": 151665}},
            mask_tokens=("|<MASK>|",),
            generation_defaults=_GREEDY_THRESHOLD
            | {"confidence_threshold": 0.95, "first_token_autoregressive": True}
            | {"block_length": 8, "block_alignment": "sequence_start"},
            **_QWEN_TOKENIZER,
        ),
        "a2d-qwen3": CheckpointAdapter(
            translate_config=partial(translations.translate_stock_config, "qwen3"),
            requires_block_size=True,  # the full-attention and the block variant have the same config
            known_repositories={
                r"dllm-hub/Qwen3-0\.6B-diffusion-mdlm-v0\.1": {"mask_token_id": 151669, "block_size": None},
                r"dllm-hub/Qwen3-0\.6B-diffusion-bd3lm-v0\.1": {"mask_token_id": 151669, "block_size": 32},
            },
            mask_tokens=("<|mask|>",),
            generation_defaults=_GREEDY_CONFIDENCE | {"block_length": 32},
            **_QWEN_TOKENIZER,
        ),
        "nemotron_labs_diffusion": CheckpointAdapter(
            translate_config=partial(translations.translate_stock_config, "ministral3", causal_context=True),
            key_mapping=translations.NEMOTRON_KEY_MAPPING,
            requires_block_size=True,
            generation_defaults=_GREEDY_THRESHOLD | {"confidence_threshold": 0.9, "first_token_autoregressive": True},
        ),
    },
)


class _PublishedConfig(PreTrainedConfig):
    """Registered under a published model type, so that `AutoConfig` returns our config and runs no remote code."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        adapter = CHECKPOINT_ADAPTERS[cls.model_type]
        config_fields = adapter.get_config_fields(config_dict, options.get("name_or_path") or "")
        config_fields |= {name: options.pop(name) for name in ("mask_token_id", "block_size") if name in options}
        missing_fields = []
        needs_mask = "backbone" in config_fields and config_fields.get("process", "absorbing") == "absorbing"
        if needs_mask and config_fields.get("mask_token_id") is None:
            missing_fields.append("mask_token_id")
        if adapter.requires_block_size and "block_size" not in config_fields:
            missing_fields.append("block_size")
        config_fields |= {"_checkpoint_type": cls.model_type, "_missing_fields": missing_fields}
        return DiffusionLMConfig.from_dict(config_fields, **options)


def _register_config_class(model_type: str) -> None:
    config_class = type("PublishedConfig", (_PublishedConfig,), {"model_type": model_type, "__module__": __name__})
    AutoConfig.register(model_type, config_class, exist_ok=True)


def register_built_in_adapters() -> None:
    """Make `AutoConfig` translate the configs of the built-in adapters."""
    register_fused_qkv_converter()
    for model_type in CHECKPOINT_ADAPTERS:
        _register_config_class(model_type)


def register_checkpoint_adapter(model_type: str, adapter: CheckpointAdapter) -> CheckpointAdapter:
    """Make `AutoModel` and `pipeline` load the checkpoints whose config.json has this `model_type`.

    A model that is loaded this way saves in this library's format, which loads without the adapter.

    Args:
        model_type (`str`): The `model_type` in config.json. It cannot be one that transformers defines.
        adapter (`CheckpointAdapter`): The description of the layout.

    Returns:
        `CheckpointAdapter`: `adapter`.
    """
    if not isinstance(adapter, CheckpointAdapter):
        raise ValueError(f"adapter must be a hd.CheckpointAdapter, got {type(adapter).__name__}.")
    if model_type in CONFIG_MAPPING and model_type not in CHECKPOINT_ADAPTERS:
        raise ValueError(
            f"model_type={model_type!r} already has a config class, which an adapter cannot replace. "
            "DiffusionLM.from_backbone converts masked and causal language models."
        )
    CHECKPOINT_ADAPTERS.register(model_type, adapter)
    _register_config_class(model_type)
    return adapter
