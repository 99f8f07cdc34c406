"""A masked or causal language model from transformers, as the network of a diffusion model."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForMaskedLM, PreTrainedModel

from .attention_metadata import AttentionMetadata
from .backbone_families import apply_token_dropout, get_backbone_context_length, get_position_offset, is_masked_backbone
from .cache import KVCache, StateLookup, TransformersCacheAdapter
from .configuration import DiffusionLMConfig
from .head_transform import build_head_transform, get_bert_head_transform
from .kernels import to_additive_mask
from .matmul import use_selected_kernels
from .placement import get_execution_device
from .transformer import select_positions


class PretrainedBackbone(nn.Module):
    """The body of a transformers model, and the part of its head that precedes the projection to the vocabulary."""

    def __init__(self, config: DiffusionLMConfig) -> None:
        super().__init__()
        assert config.backbone is not None
        self.config = config
        self.is_masked = is_masked_backbone(config.backbone)
        # `AutoModel` would add a pooler to most masked language models.
        auto_class = AutoModelForMaskedLM if self.is_masked else AutoModel
        self._set_body(
            auto_class.from_config(config.backbone, dtype=torch.get_default_dtype(), trust_remote_code=False)
        )
        parameters = signature(self.body.forward).parameters
        self._accepts_embeddings = "inputs_embeds" in parameters
        # The name of this parameter differs between the supported versions of transformers.
        self._cache_keyword = "cache" if "cache" in parameters else "past_key_values"
        layer_specs = config.head_transform
        if layer_specs is None and self.is_masked:
            layer_specs = get_bert_head_transform(config.backbone, config.hidden_size)
        self.transform = build_head_transform(layer_specs or [])
        self.block_start: nn.Module | None = None
        if config.block_size is not None:
            self.prepare_for_blocks()

    @property
    def supports_cache(self) -> bool:
        """Whether written states can be reused. With a causal context, only `generate` recomputes them first."""
        return not self.is_masked and not self.config.has_causal_context

    def _set_body(self, source: PreTrainedModel) -> None:
        self.body = source.base_model
        if self.body.config.model_type == "esm":
            self.body.contact_head = None  # it would receive no gradient, which DDP treats as an error
        use_selected_kernels(self.body)

    def prepare_for_blocks(self) -> None:
        """Add a zero-initialized projection of each block's first hidden state, if logits are shifted.

        A block's first token is predicted from the clean token before it, which cannot attend to the block. The
        projection supplies that information, and initially leaves the logits equal to the backbone's.
        """
        if self.is_masked:
            raise ValueError("block_size needs a causal backbone: a masked language model has no KV cache.")
        if self.config.shift_logits and self.config.use_block_start_projection:
            width = self.config.hidden_size
            projection = nn.Linear(width, width, bias=False, dtype=self.body.dtype)
            projection.to(get_execution_device(self.get_input_embeddings()))
            nn.init.zeros_(projection.weight)
            self.block_start = projection

    def get_input_embeddings(self) -> nn.Module:
        return self.body.get_input_embeddings()

    def set_input_embeddings(self, embedding: nn.Embedding) -> None:
        self.body.set_input_embeddings(embedding)
        self.body.config.vocab_size = embedding.num_embeddings

    def load_backbone_weights(self, source: PreTrainedModel, head_layers: list[nn.Module]) -> None:
        """Take the body of `source` and its head's linear and normalization layers, without copying their weights."""
        self._set_body(source)
        indices = [index for index, layer in enumerate(self.transform) if isinstance(layer, nn.Linear | nn.LayerNorm)]
        for index, layer in zip(indices, head_layers, strict=True):
            self.transform[index] = layer

    def _build_attention_mask(self, metadata: AttentionMetadata, dtype: torch.dtype) -> Tensor | dict[str, Tensor]:
        """Build the 4-D masks of a block or cached pass. transformers adds no sliding window to such a mask."""
        mask = metadata.attention_mask
        assert isinstance(mask, Tensor)
        if self.config.has_causal_context and metadata.key_lengths is None:
            columns = torch.arange(mask.shape[-1], device=mask.device)
            is_noised_query = columns[:, None] >= metadata.num_skipped_queries
            mask = mask & (is_noised_query | (columns <= columns[:, None]))
        full_mask = to_additive_mask(mask, dtype)
        window = getattr(self.body.config, "sliding_window", None)
        if window is None or (metadata.block_size is not None and not self.config.apply_sliding_window):
            return full_mask
        key_positions = metadata.position_ids
        if metadata.key_lengths is not None:
            key_positions = torch.arange(metadata.num_keys, device=mask.device)[None]
        distances = (metadata.position_ids[:, None, :, None] - key_positions[:, None, None, :]).abs()
        # In transformers, a causal window excludes the distance `window`, and a bidirectional one includes it.
        max_distance = window if metadata.block_size is None else window - 1
        sliding_mask = to_additive_mask(mask & (distances <= max_distance), dtype)
        if getattr(self.body.config, "layer_types", None) is None:
            return sliding_mask
        return {"full_attention": full_mask, "sliding_attention": sliding_mask}

    def _shift_blocks(self, states: Tensor, metadata: AttentionMetadata, cache: KVCache | None) -> Tensor:
        """Shift hidden states right by one position. Each block's first comes from the clean token before it."""
        blocks = states.unflatten(1, (-1, metadata.block_size))
        lookup = StateLookup.before_blocks(1, metadata, cache)
        first_states = torch.where(lookup.is_valid, lookup(states, self.config.num_hidden_layers), blocks[:, :, :1])
        if self.block_start is not None:
            first_states = first_states + self.block_start(blocks[:, :, :1]).to(states.device)
        return torch.cat([first_states, blocks[:, :, :-1]], 2).flatten(1, 2)

    def forward(
        self,
        states: Tensor,
        condition: Tensor | None,
        metadata: AttentionMetadata,
        flat_indices: Tensor,
        cache: KVCache | None = None,
        position_ids: Tensor | None = None,
        layer_states: list[Tensor] | None = None,
        *,
        input_ids: Tensor | None = None,
        router_logits: list[Tensor] | None = None,
    ) -> Tensor:
        """See `DiffusionTransformer.forward`.

        Args:
            input_ids (`Tensor` of shape `[batch_size, length]`, *optional*): The tokens that `states` embeds.
            router_logits (`list[Tensor]`, *optional*): Receives those of each mixture-of-experts layer.
        """
        if input_ids is not None and getattr(self.body.config, "token_dropout", False):
            states = apply_token_dropout(states, input_ids == self.body.config.mask_token_id, metadata.padding_mask)
        embeddings = states if condition is None else states + condition
        length = embeddings.shape[1]
        if self.config.has_causal_context and cache is None and not metadata.num_skipped_queries:
            # Each block attends to a causally encoded copy of the tokens before it.
            metadata = metadata.prepend_clean_copy()
            embeddings = embeddings[:, metadata.position_ids[0]]
            position_ids = None if position_ids is None else position_ids[:, metadata.position_ids[0]]
        options: dict[str, Any] = {"attention_mask": metadata.padding_mask}
        if metadata.block_size is not None or cache is not None:
            if self.is_masked:
                raise ValueError("A KV cache needs a causal backbone: a masked language model does not use one.")
            position_ids = metadata.position_ids if position_ids is None else position_ids
            options["attention_mask"] = self._build_attention_mask(metadata, embeddings.dtype)
            options["use_cache"] = cache is not None
            options[self._cache_keyword] = None if cache is None else TransformersCacheAdapter(cache, metadata)
        if position_ids is not None:
            last_position = get_backbone_context_length(self.body.config) - 1  # only padding is beyond it
            options["position_ids"] = position_ids.clamp(max=last_position) + get_position_offset(self.body.config)
        if self.body.config.model_type == "esm":  # it skips its position embeddings if it is given inputs_embeds
            embeddings = self.body.embeddings(inputs_embeds=embeddings, **options)
        if router_logits is not None:
            options["output_router_logits"] = True
        if self._accepts_embeddings:
            options["inputs_embeds"] = embeddings
        elif input_ids is not None and condition is None:
            options["input_ids"] = input_ids
        else:
            raise ValueError(
                f"A {self.body.config.model_type!r} backbone reads only input_ids, so it supports neither "
                "inputs_embeds nor time or class conditioning."
            )
        outputs = self.body(output_hidden_states=layer_states is not None, **options)
        if layer_states is not None:
            layer_states += [layer[:, -length:].to(states.device) for layer in outputs.hidden_states]
        if router_logits is not None:
            if "router_logits" not in outputs:
                raise ValueError(
                    f"{type(self.body).__name__} returns no router logits in this version of transformers. "
                    "Upgrade transformers, or set router_aux_loss_coef=0."
                )
            router_logits += outputs.router_logits

        # Under a device_map, the last layer may be on another device.
        states = outputs.last_hidden_state[:, -length:].to(states.device)
        if self.config.shift_logits and metadata.block_size is not None:
            states = self._shift_blocks(states, metadata, cache)
        elif self.config.shift_logits:
            flat_indices = flat_indices - (flat_indices % states.shape[1] > 0).long()
        return self.transform(select_positions(states, flat_indices)).to(states.device)
