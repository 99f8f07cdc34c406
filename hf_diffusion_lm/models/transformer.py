"""The built-in network: a transformer with rotary embeddings and a depthwise convolution before each block.

With `adaln_size` set and `local_mixing=0`, it is the network of the MDLM and UDLM papers.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention_metadata import AttentionMetadata
from .cache import KVCache, StateLookup
from .configuration import DiffusionLMConfig
from .kernels import apply_depthwise_conv, apply_rotary_pos_emb, compute_attention, squared_relu_
from .matmul import apply_linear
from .token_counts import TokenCountEmbedding

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu2": squared_relu_,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_ROTARY_BASE = 1e4


def select_positions(states: Tensor, flat_indices: Tensor) -> Tensor:
    """Select from `[batch_size, length, width]` by `sequence_index * length + position`. Returns `[n, width]`."""
    return states.flatten(0, 1).index_select(0, flat_indices)


def _select_condition(condition: Tensor, flat_indices: Tensor, length: int) -> Tensor:
    """As `select_positions`, for a `condition` that has one vector per token or one per sequence."""
    return select_positions(condition, flat_indices // (length // condition.shape[1]))


def _modulate(states: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, states, 1 + scale)


class TransformerBlock(GradientCheckpointingLayer):
    """A convolution, attention and an MLP, each on a residual branch. `attention_interval` omits the attention."""

    def __init__(self, config: DiffusionLMConfig, layer_index: int) -> None:
        super().__init__()
        self.config = config
        self.layer_index = layer_index
        self.num_heads = config.num_attention_heads
        self.dropout = config.dropout
        self.activation = _ACTIVATIONS[config.hidden_act]
        width = config.hidden_size
        intermediate_size = config.intermediate_size or 4 * width
        has_mlp_bias = config.adaln_size is not None
        # Without the convolution, early training is spent on learning to attend to neighboring tokens.
        self.mixing = nn.Parameter(torch.empty(width, config.local_mixing)) if config.local_mixing else None
        self.modulation = nn.Linear(config.adaln_size, 6 * width) if config.adaln_size else None
        self.has_attention = (config.num_hidden_layers - 1 - layer_index) % config.attention_interval == 0
        # A checkpoint's optimizer state follows this order of parameters.
        if self.has_attention:
            self.attention_norm = nn.LayerNorm(width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        if self.has_attention:
            self.qkv = nn.Linear(width, 3 * width, bias=False)
            self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, intermediate_size, bias=has_mlp_bias)
        self.down = nn.Linear(intermediate_size, width, bias=has_mlp_bias)

    def _convolve(
        self, states: Tensor, weight: Tensor, metadata: AttentionMetadata, lookup: StateLookup | None
    ) -> Tensor:
        if metadata.padding_mask is not None:
            states = states * metadata.padding_mask[..., None]
        radius = weight.shape[1] // 2
        if lookup is None:
            return apply_depthwise_conv(states[:, None], weight, radius)[:, 0]
        context = lookup(states, self.layer_index)
        if metadata.block_size is None:
            return apply_depthwise_conv(context, weight, 0)[:, 0]
        # Each block is convolved between the clean tokens before it and zeros.
        blocks = states.unflatten(1, (-1, metadata.block_size))
        right_radius = min(radius, metadata.block_size - 1)
        padded_blocks = torch.cat([context, blocks, torch.zeros_like(blocks[:, :, :right_radius])], 2)
        return apply_depthwise_conv(padded_blocks, weight[:, : radius + 1 + right_radius], 0).flatten(1, 2)

    def _attend(
        self,
        states: Tensor,
        rotary: tuple[Tensor, Tensor],
        metadata: AttentionMetadata,
        cache: KVCache | None,
        num_skipped_queries: int,
    ) -> Tensor:
        query, key, value = apply_linear(self.qkv, states).unflatten(-1, (3, self.num_heads, -1)).unbind(2)
        cos, sin = (table.to(query.dtype) for table in rotary)
        query = apply_rotary_pos_emb(query, cos, sin).transpose(1, 2)
        key = apply_rotary_pos_emb(key, cos, sin).transpose(1, 2)
        # As a view, `value` would keep the unrotated query and key alive until the backward pass.
        value = (value.contiguous() if value.requires_grad else value).transpose(1, 2)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_index, metadata)
        mask = metadata.attention_mask
        if num_skipped_queries:
            query = query[:, :, num_skipped_queries:]
            mask = metadata.last_layer_mask
        use_eager = self.config._attn_implementation == "eager"
        return compute_attention(query, key, value, mask, use_eager).transpose(1, 2).flatten(2)

    def _add_residual(self, states: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
        if self.training and self.dropout:
            branch = F.dropout(branch, self.dropout)
        return states + branch if gate is None else torch.addcmul(states, gate, branch)

    def _apply_mlp(self, states: Tensor, output_modulation: Tensor | None) -> Tensor:
        normalized = self.mlp_norm(states)
        gate = None
        if output_modulation is not None:
            _, shift, scale, gate = output_modulation.chunk(4, -1)
            normalized = _modulate(normalized, shift, scale)
        intermediate = self.activation(apply_linear(self.up, normalized, allow_transposed=True))
        return self._add_residual(states, apply_linear(self.down, intermediate, allow_transposed=True), gate)

    def forward(
        self,
        states: Tensor,
        condition: Tensor | None,
        rotary: tuple[Tensor, Tensor],
        metadata: AttentionMetadata,
        cache: KVCache | None,
        lookup: StateLookup | None,
        flat_indices: Tensor | None,
    ) -> Tensor:
        """Apply the block. With `flat_indices`, everything after attention runs only at those positions."""
        _, length, width = states.shape
        if self.mixing is not None:
            states = states + self._convolve(states, self.mixing, metadata, lookup)
        output_modulation = None
        if self.modulation is not None and condition is not None:
            modulation = apply_linear(self.modulation, condition)
            shift, scale, output_modulation = modulation.tensor_split([width, 2 * width], -1)
        if not self.has_attention:
            return self._apply_mlp(states, output_modulation)
        normalized = self.attention_norm(states)
        if output_modulation is not None:
            normalized = _modulate(normalized, shift, scale)

        num_skipped = 0 if flat_indices is None else metadata.num_skipped_queries
        attended = self._attend(normalized, rotary, metadata, cache, num_skipped)
        if flat_indices is not None:
            query_indices = flat_indices
            if num_skipped:
                query_indices = (flat_indices - (flat_indices // length + 1) * num_skipped).clamp(min=0)
            states = select_positions(states, flat_indices)
            attended = select_positions(attended, query_indices)
            if output_modulation is not None:
                output_modulation = _select_condition(output_modulation, flat_indices, length)

        attention_output = apply_linear(self.out, attended, allow_transposed=True)
        attention_gate = None if output_modulation is None else output_modulation[..., :width]
        return self._apply_mlp(self._add_residual(states, attention_output, attention_gate), output_modulation)


class DiffusionTransformer(nn.Module):
    """The built-in network. Attribute names are those of the saved weights."""

    supports_cache = True

    def __init__(self, config: DiffusionLMConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.embedding_scale = config.embedding_scale
        self.embedding_dropout = config.embedding_dropout
        self.head_size = width // config.num_attention_heads
        self.convolution_radius = config.local_mixing // 2 if config.local_mixing else None
        self.embedding = nn.Embedding(config.vocab_size, width)
        # Rotary embeddings are relative, so among mask tokens they say little about the offset within a record.
        # The absolute position embeddings. The name is a weight key of format 1.
        self.places = nn.Parameter(torch.empty(config.absolute_positions, width)) if config.absolute_positions else None
        self.layers = nn.ModuleList(TransformerBlock(config, index) for index in range(config.num_hidden_layers))
        self.modulation = nn.Linear(config.adaln_size, 2 * width) if config.adaln_size else None
        self.norm = nn.LayerNorm(width, bias=False)
        max_count = config.max_token_count
        self.token_counts = TokenCountEmbedding(config.vocab_size, max_count, width) if max_count else None

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def set_input_embeddings(self, embedding: nn.Embedding) -> None:
        self.embedding = embedding

    def _compute_rotary(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        exponents = -torch.arange(0, self.head_size, 2, device=position_ids.device) / self.head_size
        angles = position_ids[..., None, None] * _ROTARY_BASE**exponents
        return angles.cos().tile(2), angles.sin()

    def _build_convolution_lookup(self, metadata: AttentionMetadata, cache: KVCache | None) -> StateLookup | None:
        if self.convolution_radius is None:
            return None
        if metadata.block_size is not None:
            return StateLookup.before_blocks(self.convolution_radius, metadata, cache)
        return None if cache is None else StateLookup.around_window(self.convolution_radius, metadata, cache)

    def _prepare_embeddings(
        self, embeddings: Tensor, input_ids: Tensor | None, metadata: AttentionMetadata, cache: KVCache | None
    ) -> Tensor:
        states = embeddings if self.embedding_scale == 1 else embeddings * self.embedding_scale
        if self.training and self.embedding_dropout:
            states = F.dropout(states, self.embedding_dropout)
        if self.token_counts is None:
            return states
        if input_ids is None:
            input_ids = torch.cdist(embeddings.float(), self.embedding.weight.float()).argmin(-1)
        return states + self.token_counts(input_ids, metadata, cache)

    def forward(
        self,
        states: Tensor,
        condition: Tensor | None,
        metadata: AttentionMetadata,
        flat_indices: Tensor,
        cache: KVCache | None = None,
        position_ids: Tensor | None = None,
        layer_states: list[Tensor] | None = None,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """Compute what the output head reads. Every network has this signature.

        Args:
            states (`Tensor` of shape `[batch_size, length, hidden_size]`): The right-padded token embeddings.
            condition (`Tensor` of shape `[batch_size, 1 or length, width]`, *optional*): The time and class embeddings.
            metadata (`AttentionMetadata`): The positions and the attention mask.
            flat_indices (`Tensor` of shape `[n]`): The positions to return, as `sequence_index * length + position`.
            cache (`KVCache`, *optional*): The KV cache.
            position_ids (`Tensor`, *optional*): Replaces `metadata.position_ids` in the position embeddings.
            layer_states (`list[Tensor]`, *optional*): Receives the embeddings and each layer's output.
            input_ids (`Tensor` of shape `[batch_size, length]`, *optional*): The tokens of `states`, for the token
                counts. By default, each is the token with the nearest embedding.

        Returns:
            `Tensor` of shape `[n, hidden_size]`: The final hidden states.
        """
        length = states.shape[1]
        position_ids = metadata.position_ids if position_ids is None else position_ids
        states = self._prepare_embeddings(states, input_ids, metadata, cache)
        if self.places is not None:
            states = states + F.embedding(position_ids.clamp(max=len(self.places) - 1), self.places)
        if condition is not None and self.modulation is None:
            states = states + condition
        rotary = self._compute_rotary(position_ids)
        lookup = self._build_convolution_lookup(metadata, cache)
        for depth, layer in enumerate(self.layers, 1):
            if layer_states is not None:
                layer_states.append(states)
            selects_positions = depth == len(self.layers) and layer_states is None
            states = layer(
                states, condition, rotary, metadata, cache, lookup, flat_indices if selects_positions else None
            )

        states = self.norm(states)
        if self.modulation is not None and condition is not None:
            modulation = apply_linear(self.modulation, condition)
            if layer_states is None:
                modulation = _select_condition(modulation, flat_indices, length)
            states = _modulate(states, *modulation.chunk(2, -1))
        if layer_states is None:
            return states
        layer_states.append(states)
        return select_positions(states, flat_indices)
