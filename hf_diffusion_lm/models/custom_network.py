"""The extension point for a user's own network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..registry import Registry
from .attention_metadata import AttentionMetadata
from .cache import KVCache
from .configuration import DiffusionLMConfig
from .transformer import DiffusionTransformer, select_positions

NetworkFactory = Callable[[DiffusionLMConfig], nn.Module]
NETWORKS: Registry[NetworkFactory] = Registry("network", {"transformer": DiffusionTransformer})


def register_network(name: str, factory: NetworkFactory | None = None) -> Any:
    """Register a network, for `DiffusionLMConfig(network=name)`.

    The library supplies the token, time and class embeddings and the output head. It calls the network as
    `network(inputs_embeds, attention_mask)`, with right-padded embeddings of shape `[batch_size, length, hidden_size]`
    and a boolean mask of shape `[batch_size, length]` or `None`, and expects hidden states of the embeddings' shape.

    Args:
        name (`str`): The name that configs store.
        factory (`Callable[[DiffusionLMConfig], nn.Module]`, *optional*): Builds the network; usually its class. Omit it
            to use this function as a decorator.

    Returns:
        `factory`, or a decorator if it was omitted.
    """
    return NETWORKS.register(name) if factory is None else NETWORKS.register(name, factory)


class CustomNetwork(nn.Module):
    """Gives a registered network the interface of `DiffusionTransformer`."""

    supports_cache = False

    def __init__(self, config: DiffusionLMConfig) -> None:
        super().__init__()
        for name in ("block_size", "adaln_size"):
            if getattr(config, name) is not None:
                raise ValueError(f"network={config.network!r} does not support {name}={getattr(config, name)}.")
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.body = NETWORKS.resolve(config.network)(config)

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def set_input_embeddings(self, embedding: nn.Embedding) -> None:
        self.embedding = embedding

    def restore_non_persistent_buffers(self) -> None:
        """Recompute the buffers that are not saved, which transformers leaves uninitialized when it loads a model."""
        saved_names = self.body.state_dict().keys()
        buffers = {name: buffer for name, buffer in self.body.named_buffers() if name not in saved_names}
        if not buffers:
            return
        with torch.random.fork_rng(devices=[]):
            fresh_body = NETWORKS[self.config.network](self.config)
        for name, buffer in buffers.items():
            buffer.copy_(fresh_body.get_buffer(name))

    def forward(
        self,
        states: Tensor,
        condition: Tensor | None,
        metadata: AttentionMetadata,
        flat_indices: Tensor,
        cache: KVCache | None = None,
        position_ids: Tensor | None = None,
        layer_states: list[Tensor] | None = None,
    ) -> Tensor:
        """See `DiffusionTransformer.forward`."""
        if cache is not None or position_ids is not None:
            raise ValueError(f"network={self.config.network!r} supports neither a KV cache nor position_ids.")
        embeddings = states if condition is None else states + condition
        outputs = self.body(embeddings, metadata.padding_mask)
        if outputs.shape != embeddings.shape:
            raise ValueError(
                f"network={self.config.network!r} must return hidden states of shape {list(embeddings.shape)}, "
                f"got {list(outputs.shape)}."
            )
        if layer_states is not None:
            layer_states += [embeddings, outputs]
        return select_positions(outputs, flat_indices)
