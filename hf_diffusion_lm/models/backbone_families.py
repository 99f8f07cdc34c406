"""What differs between the families of transformers models that serve as backbones."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

_POSITIONS_AFTER_PADDING_ID = ("camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet", "xmod")
# ESM's pretraining selected 15% of the tokens, and replaced 80% of those by the mask token.
_ESM_TRAINING_MASK_RATE = 0.15 * 0.8


def validate_supported_type(model_type: object) -> None:
    """Raise a `ValueError` for a diffusion model that transformers implements and this library does not."""
    if str(model_type).startswith("diffusion_gemma"):
        raise ValueError(
            f"DiffusionGemma (model_type={model_type!r}) is an encoder-decoder model, which is unsupported. "
            "Use transformers' DiffusionGemmaForBlockDiffusion, which has its own generate method."
        )


def is_masked_backbone(config: PreTrainedConfig) -> bool:
    """Return whether `config` is that of a masked language model, and not of a causal one."""
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def get_position_offset(config: PreTrainedConfig) -> int:
    """Return the position id of a sequence's first token. RoBERTa's positions start after its padding id."""
    has_offset = "roberta" in config.model_type or config.model_type in _POSITIONS_AFTER_PADDING_ID
    return config.pad_token_id + 1 if has_offset else 0


def get_backbone_context_length(config: PreTrainedConfig) -> int:
    """Return the maximum number of tokens that the backbone can read."""
    return config.max_position_embeddings - get_position_offset(config)


def apply_token_dropout(embeddings: Tensor, is_mask: Tensor, padding_mask: Tensor | None) -> Tensor:
    """Zero the mask token's embeddings and rescale the others, as ESM does for `input_ids` but not `inputs_embeds`."""
    is_token = torch.ones_like(is_mask) if padding_mask is None else padding_mask
    # Without the clamp, a fully masked sequence would compute 0 / 0.
    unmasked_counts = (is_token & ~is_mask).sum(1).clamp(min=1)
    scales = (1 - _ESM_TRAINING_MASK_RATE) * is_token.sum(1) / unmasked_counts
    return embeddings.masked_fill(is_mask[..., None], 0) * scales.to(embeddings.dtype)[:, None, None]
