"""Converts a pretrained masked or causal language model to a diffusion model, and verifies the result."""

import copy
import os
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..devices import to_at_least_float32
from ..diffusion.configuration import MATRIX_FIELDS
from ..serialization import HUB_OPTIONS
from ..validation import MAX_SEQUENCE_LENGTH
from .backbone import PretrainedBackbone
from .backbone_families import is_masked_backbone, validate_supported_type
from .base import DiffusionPreTrainedModel
from .conditioning import Conditioning
from .configuration import DiffusionLMConfig
from .conversion_checks import build_probe, verify_blocks, verify_conversion
from .head_transform import LayerCall, describe_head_transform, get_head_modules, record_head_calls
from .loading import load_config
from .placement import PLACEMENT_OPTIONS, disable_offloading, get_execution_device, transfer_placement
from .special_tokens import add_missing_special_tokens, assign_mask_token, get_eos_token_id, get_token_config
from .tokenizer_files import load_saved_tokenizer

ModelT = TypeVar("ModelT", bound=DiffusionPreTrainedModel)

# A backbone that was not fine-tuned for diffusion stays coherent only in short spans, at a lower temperature.
_UNTUNED_GENERATION_OPTIONS = {"max_new_tokens": 24, "temperature": 0.7}
_MEAN_CHUNK_ROWS = 1024


def _validate_backbone_type(config: PreTrainedConfig) -> None:
    model_type = config.model_type
    validate_supported_type(model_type)
    if isinstance(config, DiffusionLMConfig):
        raise ValueError("This is already a diffusion model. Load it with DiffusionLM.from_pretrained.")
    is_language_model = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or is_masked_backbone(config)
    if not is_language_model or getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"A {model_type!r} model cannot be a backbone. "
            "Use a decoder-only causal language model or an encoder-only masked one."
        )


def _load_source(name_or_path: str, hub_options: dict[str, Any], **options: Any) -> PreTrainedModel:
    config = load_config(name_or_path, **hub_options)
    _validate_backbone_type(config)
    auto_class = AutoModelForMaskedLM if is_masked_backbone(config) else AutoModelForCausalLM
    source, loading_info = auto_class.from_pretrained(
        name_or_path,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        **hub_options | options,
    )
    if loading_info["missing_keys"]:
        missing_keys = ", ".join(sorted(loading_info["missing_keys"]))
        raise ValueError(f"{name_or_path} is not a complete language model. Missing weights: {missing_keys}.")
    return source


def _load_tokenizer(
    name_or_path: str, mask_token_id: int | None, hub_options: dict[str, Any]
) -> PreTrainedTokenizerBase | None:
    """Load the backbone's tokenizer, unless `mask_token_id` is given and is none of its special tokens."""
    tokenizer = load_saved_tokenizer(name_or_path, **hub_options)
    if mask_token_id is None:
        # Some older repositories have a vocabulary and no tokenizer_config.json.
        return tokenizer or AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False, **hub_options)
    if tokenizer is None:
        return None
    assign_mask_token(tokenizer, mask_token_id)
    return tokenizer if tokenizer.mask_token_id == mask_token_id else None


def _copy_source(backbone: PreTrainedModel, dtype: torch.dtype | str) -> PreTrainedModel:
    _validate_backbone_type(backbone.config)
    source = copy.deepcopy(backbone).cpu().eval()
    if dtype != "auto":
        # `Module.to` would also round the rotary frequencies, which must stay in float32.
        for parameter in source.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    return source


def _get_template_fields(tokenizer: PreTrainedTokenizerBase, is_masked: bool) -> dict[str, list[int]]:
    if is_masked:
        suffix_token_id = get_eos_token_id(tokenizer) if tokenizer.sep_token_id is None else tokenizer.sep_token_id
        token_ids = {"prefix_token_ids": tokenizer.cls_token_id, "suffix_token_ids": suffix_token_id}
    else:
        # A causal model predicts each token from the previous position, so the first token needs a predecessor.
        bos_token_id = tokenizer.bos_token_id
        token_ids = {"prefix_token_ids": tokenizer.eos_token_id if bos_token_id is None else bos_token_id}
    return {name: [token_id] for name, token_id in token_ids.items() if token_id is not None}


def _extract_head(source: PreTrainedModel, calls: list[LayerCall]) -> nn.Linear:
    """Return the projection to the vocabulary, with the bias that some heads, such as ESM's, add separately."""
    vocab_size = source.config.vocab_size
    head = calls[-1].module if calls else None
    if not isinstance(head, nn.Linear) or head.out_features != vocab_size:
        raise ValueError(f"The head of a {source.config.model_type!r} model does not end in a linear projection.")
    embedding = source.get_input_embeddings()
    if not isinstance(embedding, nn.Embedding):
        raise ValueError(f"The input embeddings of a {source.config.model_type!r} model are not an nn.Embedding.")
    is_tied = head.weight is embedding.weight or (head.weight.is_meta and source.config.tie_word_embeddings)
    head_modules = get_head_modules(source)
    for module in (embedding, *head_modules):
        disable_offloading(module)
    if is_tied:
        head.weight = embedding.weight
    if head.bias is None:
        parameters = (parameter for module in head_modules for parameter in module.parameters(recurse=False))
        head.bias = next((bias for bias in parameters if bias.shape == (vocab_size,)), None)
    return head


@torch.no_grad()
def _extend_vocabulary(source: PreTrainedModel, head: nn.Linear, vocab_size: int) -> None:
    """Add rows for new tokens, such as the mask, initialized to the mean of the pretrained rows."""
    new_count = vocab_size - source.config.vocab_size
    if new_count <= 0:
        return
    embedding = source.get_input_embeddings()
    is_tied = head.weight is embedding.weight
    for module in (embedding,) if is_tied else (embedding, head):
        # In chunks, because reducing 16-bit weights on the CPU first copies them to float32.
        sums = [to_at_least_float32(rows).sum(0) for rows in module.weight.split(_MEAN_CHUNK_ROWS)]
        mean = (torch.stack(sums).sum(0) / len(module.weight)).to(module.weight.dtype)
        module.weight = nn.Parameter(torch.cat([module.weight, mean.expand(new_count, -1)]))
    if is_tied:
        head.weight = embedding.weight
    if head.bias is not None:
        head.bias = nn.Parameter(F.pad(head.bias, (0, new_count)))
    embedding.num_embeddings = head.out_features = source.config.vocab_size = vocab_size


def _build_config(source: PreTrainedModel, head: nn.Linear, config_fields: dict[str, Any]) -> DiffusionLMConfig:
    backbone_config = source.config
    backbone_config.architectures = None
    for name in ("auto_map", "task_specific_params"):
        vars(backbone_config).pop(name, None)
    if not is_masked_backbone(backbone_config):
        backbone_config.use_cache = False
    if hasattr(backbone_config, "num_experts_per_tok"):
        config_fields.setdefault("router_aux_loss_coef", getattr(backbone_config, "router_aux_loss_coef", 0.0))
    config = DiffusionLMConfig(
        backbone=backbone_config,
        hidden_size=head.in_features,
        num_hidden_layers=backbone_config.num_hidden_layers,
        num_attention_heads=backbone_config.num_attention_heads,
        local_mixing=0,
        tie_word_embeddings=head.weight is source.get_input_embeddings().weight,
        final_logit_softcapping=getattr(backbone_config, "final_logit_softcapping", None),
        **config_fields,
    )
    if "max_position_embeddings" not in config_fields:
        config.max_position_embeddings = int(min(config.backbone_context, MAX_SEQUENCE_LENGTH))
    if config.max_position_embeddings > config.backbone_context:
        raise ValueError(
            f"The backbone reads at most {config.backbone_context} tokens, "
            f"got max_position_embeddings={config.max_position_embeddings}."
        )
    return config


def convert_backbone(
    model_class: type[ModelT],
    backbone: str | PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    dtype: torch.dtype | str | None,
    **config_fields: Any,
) -> ModelT:
    """Implement `DiffusionLM.from_backbone`."""
    hub_options = {name: config_fields.pop(name) for name in HUB_OPTIONS if name in config_fields}
    placement = {name: value for name in PLACEMENT_OPTIONS if (value := config_fields.pop(name, None)) is not None}
    config_fields.pop("trust_remote_code", None)
    dtype = config_fields.pop("torch_dtype", None) or dtype or "auto"
    if not isinstance(backbone, PreTrainedModel):
        source = _load_source(backbone, hub_options, dtype=dtype, **placement)
        if tokenizer is None:
            tokenizer = _load_tokenizer(os.fspath(backbone), config_fields.get("mask_token_id"), hub_options)
    elif placement:
        raise ValueError(f"{next(iter(placement))} applies while weights load: pass a repository id or a directory.")
    else:
        source = _copy_source(backbone, dtype)
    is_masked = is_masked_backbone(source.config)
    pretrained_size = source.config.vocab_size
    if not is_masked:
        source.config.is_causal = False
    probe = build_probe(pretrained_size)
    with torch.no_grad(), record_head_calls(source) as head_calls:
        expected_logits = source(probe.to(get_execution_device(source.get_input_embeddings()))).logits
    head = _extract_head(source, head_calls)
    if is_masked:
        config_fields["head_transform"] = describe_head_transform(source.config, head_calls)

    if tokenizer is not None:
        add_missing_special_tokens(tokenizer)
        token_fields = get_token_config(tokenizer, pretrained_size) | _get_template_fields(tokenizer, is_masked)
        config_fields = token_fields | config_fields
    elif is_masked and "mask_token_id" not in config_fields:
        raise ValueError("A masked language model that is passed as an object needs tokenizer= or mask_token_id=.")
    mask_token_id = config_fields.setdefault("mask_token_id", pretrained_size)
    config_fields["vocab_size"] = max(config_fields.get("vocab_size", pretrained_size), mask_token_id + 1)
    _extend_vocabulary(source, head, config_fields["vocab_size"])

    block_size = config_fields.pop("block_size", None)
    config = _build_config(source, head, config_fields)
    transform_layers = [call.module for call in head_calls[:-1]] if is_masked else []
    model = _assemble_model(model_class, config, source, [*transform_layers, head])
    verify_conversion(model, probe, expected_logits)
    if block_size is not None:
        reconfigure(model, block_size=block_size)
    if model.config.process == "absorbing":
        model.generation_config = model.generation_config.overridden(**_UNTUNED_GENERATION_OPTIONS)
    model.tokenizer = tokenizer
    return model


def _assemble_model(
    model_class: type[ModelT], config: DiffusionLMConfig, source: PreTrainedModel, head_layers: list[nn.Module]
) -> ModelT:
    """Build the model around the modules of `source`, so that no weight is allocated twice."""
    *transform_layers, head = head_layers
    embedding_weight = source.get_input_embeddings().weight
    with torch.device("meta"):
        model = model_class(config)  # type: ignore[call-arg]
    config.backbone.dtype = embedding_weight.dtype  # type: ignore[union-attr]
    assert isinstance(model.trunk, PretrainedBackbone)
    model.trunk.load_backbone_weights(source, transform_layers)
    if not config.lm_head_bias:
        head.bias = None  # type: ignore[assignment]
    elif head.bias is None:
        head.bias = nn.Parameter(head.weight.new_zeros(config.vocab_size))
    model.lm_head = head
    model.conditioning = Conditioning(config, config.num_classes).to(embedding_weight)
    model.conditioning.zero_init_output()
    transfer_placement(source, model)
    return model.eval()


def reconfigure(model: DiffusionPreTrainedModel, **config_fields: Any) -> None:
    """Change a trained model's process, context, block size or classes in place, for fine-tuning.

    New conditioning is zero-initialized, so it leaves the logits unchanged.

    Args:
        model (`DiffusionLM`): The model.
        **config_fields: The fields of `DiffusionLMConfig` to change.
    """
    config = model.config
    has_new_classes = config_fields.get("class_names", config.class_names) != config.class_names
    has_new_classes |= config_fields.get("value_knots", config.value_knots) != config.value_knots
    gains_blocks = config.block_size is None and config_fields.get("block_size") is not None
    if config_fields.get("process", config.process) != config.process:
        time_conditioning = config.time_conditioning or config_fields["process"] != "absorbing"
        defaults = dict.fromkeys(("prior", "max_sigma", *MATRIX_FIELDS)) | {"time_conditioning": time_conditioning}
        config_fields = defaults | config_fields
    if "noise_schedule" in config_fields:
        config_fields = {"schedule_levels": None} | config_fields
    if gains_blocks and config.backbone is not None:
        config_fields = {"apply_sliding_window": True} | config_fields
    if gains_blocks and config.max_token_count:  # a count would reveal later blocks
        config_fields = config_fields | {"max_token_count": 0}
        model.trunk.token_counts = None
    config.update(config_fields)
    config.validate()

    previous_conditioning = model.conditioning
    model.conditioning = Conditioning(config, config.num_classes).to(model.device, model.dtype)
    model.conditioning.train(model.training).zero_init_output()
    if model.conditioning.time is not None and previous_conditioning.time is not None:
        model.conditioning.time = previous_conditioning.time
    if previous_conditioning.classes is not None and not has_new_classes:
        model.conditioning.classes = previous_conditioning.classes
    if gains_blocks and isinstance(model.trunk, PretrainedBackbone):
        model.trunk.prepare_for_blocks()
        verify_blocks(model)
