"""Splits a checkpoint's fused attention projection as it is loaded."""

from typing import Any

from torch import Tensor
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, ConversionOps, WeightConverter

from ..configuration import DiffusionLMConfig


class _SplitQkv(ConversionOps):
    """Splits by the head counts, because the shapes of quantized parameters are not those of their weights."""

    def convert(
        self,
        input_dict: dict[str, list[Tensor]],
        target_patterns: list[str],
        config: DiffusionLMConfig,
        **_: object,
    ) -> dict[str, Tensor]:
        ((weight,),) = input_dict.values()
        backbone = config.backbone
        assert backbone is not None
        head_counts = [backbone.num_attention_heads, backbone.num_key_value_heads, backbone.num_key_value_heads]
        head_size = len(weight) // sum(head_counts)
        parts = weight.split([head_count * head_size for head_count in head_counts])
        # Views of one tensor would be saved as shared weights.
        return {name: part.clone() for name, part in zip(target_patterns, parts, strict=True)}

    @property
    def reverse_op(self) -> ConversionOps:
        return Concatenate(0)


class _SplittingConverter(WeightConverter):
    """Quantizes each part separately. Given several weights at once, some quantizers return only the first."""

    def convert(self, layer_name: str, hf_quantizer: object = None, **options: Any) -> dict[str, Tensor]:
        weights = super().convert(layer_name, **options)
        if hf_quantizer is None or self.quantization_operation is None:
            return weights
        quantized_weights: dict[str, Tensor] = {}
        for name, weight in weights.items():
            quantized_weights |= self.quantization_operation.convert(
                {name: [weight]},
                full_layer_name=name,
                model=options["model"],
                missing_keys=options["loading_info"].missing_keys,
            )
        return quantized_weights


def register_fused_qkv_converter() -> None:
    """Register the split of `self_attn.fused_qkv`, a name that only an adapter's `key_mapping` produces."""
    target_names = [f"self_attn.{name}_proj.weight" for name in "qkv"]
    converter = _SplittingConverter("self_attn.fused_qkv.weight", target_names, [_SplitQkv()])
    register_checkpoint_conversion_mapping(DiffusionLMConfig.model_type, [converter], overwrite=True)
