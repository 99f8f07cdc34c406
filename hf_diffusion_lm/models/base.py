"""The base class of the language model and the classifier: a network that reads noisy tokens, and its process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from ..devices import to_device
from ..diffusion.configuration import broadcast_timesteps
from ..diffusion.process import Process
from ..padding import RightPadding
from ..validation import validate_ids, validate_shape
from .attention_metadata import AttentionMetadata
from .backbone import PretrainedBackbone
from .cache import KVCache
from .conditioning import Conditioning
from .configuration import DiffusionLMConfig
from .custom_network import CustomNetwork
from .loading import LoadingMixin
from .matmul import pad_to_multiple
from .placement import get_execution_device
from .token_counts import TokenCountEmbedding
from .transformer import DiffusionTransformer, TransformerBlock

_EMBEDDING_STD = 0.5


@dataclass
class CompileConfig:
    """The arguments of `model.compile`."""

    static_shapes: bool
    options: dict[str, Any]
    _functions: dict[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict, repr=False)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, compiled once for static shapes with these options."""
        if function not in self._functions:
            options: dict[str, Any] = {"dynamic": False} | self.options
            self._functions[function] = torch.compile(function, **options)
        return self._functions[function]


def _can_read_values(values: Tensor) -> bool:
    """Return whether reading `values` neither synchronizes with a device nor breaks a compiled graph."""
    return values.is_cpu and not torch.compiler.is_compiling()


def build_index_grid(batch_size: int, positions: Tensor) -> Tensor:
    """Return the `[batch_size * len(positions), 2]` pairs of every sequence index with every one of `positions`."""
    sequence_indices = torch.arange(batch_size, device=positions.device)
    return torch.stack(torch.broadcast_tensors(sequence_indices[:, None], positions), -1).flatten(0, 1)


class DiffusionPreTrainedModel(LoadingMixin):
    """Holds the conditioning and the network, and converts any padded batch to the layout that the network reads."""

    config_class = DiffusionLMConfig
    base_model_prefix = "diffusion_lm"
    accepts_loss_kwargs = True
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["TransformerBlock"]
    compile_config: CompileConfig | None = None

    def __init__(self, config: DiffusionLMConfig, num_input_classes: int | None) -> None:
        super().__init__(config)
        config.validate()
        self.conditioning = Conditioning(config, num_input_classes)
        self.trunk: DiffusionTransformer | PretrainedBackbone | CustomNetwork
        if config.backbone is not None:
            self.trunk = PretrainedBackbone(config)
        elif config.network == "transformer":
            self.trunk = DiffusionTransformer(config)
        else:
            self.trunk = CustomNetwork(config)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        embedding_std = _EMBEDDING_STD / self.config.embedding_scale
        if isinstance(self.trunk, CustomNetwork) and module in self.trunk.body.modules():
            # A registered network initializes its own parameters.
            if module._non_persistent_buffers_set:
                self.trunk.restore_non_persistent_buffers()
        elif isinstance(module, nn.Linear):
            init.normal_(module.weight, std=0.5 * module.in_features**-0.5)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            is_token_embedding = isinstance(self.trunk, DiffusionTransformer) and module is self.trunk.embedding
            init.normal_(module.weight, std=embedding_std if is_token_embedding else _EMBEDDING_STD)
        elif isinstance(self.trunk, DiffusionTransformer) and module is self.trunk.norm:
            # A tied head has the embeddings' scale, so this weight gives the initial logits unit variance.
            tied_weight = 1 / (embedding_std * self.config.hidden_size**0.5)
            init.constant_(self.trunk.norm.weight, tied_weight if self.config.tie_word_embeddings else 1.0)
        elif isinstance(module, TokenCountEmbedding):
            init.zeros_(module.weight)
        elif isinstance(module, TransformerBlock) and module.mixing is not None:
            init.normal_(module.mixing, std=0.2)
        elif isinstance(module, DiffusionTransformer) and module.places is not None:
            init.normal_(module.places, std=0.1)
        else:
            super()._init_weights(module)

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        """The attention implementation is read from the config at each forward pass."""
        return True

    def get_input_embeddings(self) -> nn.Module:
        return self.trunk.get_input_embeddings()

    def set_input_embeddings(self, embedding: nn.Embedding) -> None:
        self.trunk.set_input_embeddings(embedding)

    def get_layers(self) -> list[nn.Module]:
        """Return the network's repeated layers, which are the units of compilation, sharding and checkpointing."""
        layers = [module for module in self.trunk.modules() if isinstance(module, GradientCheckpointingLayer)]
        return layers or [self.trunk.body]

    @property
    def device(self) -> torch.device:
        """The device of the inputs and the outputs, which under a `device_map` is that of the input embeddings."""
        device = next(self.parameters()).device  # dynamo cannot trace a property through super()
        is_dispatched = device.type == "meta" or hasattr(self, "hf_device_map")
        return get_execution_device(self.get_input_embeddings()) if is_dispatched else device

    @property
    def process(self) -> Process:
        """The noising process, with its tables on the model's device."""
        return self.config.get_process(self.device)

    def compile(self, *, static_shapes: bool = False, **options: Any) -> None:
        """Compile the model in place with `torch.compile`.

        Args:
            static_shapes (`bool`, defaults to `False`): Compile the whole training loss and the whole generation step,
                on shapes padded to bucket sizes, so that `mode="reduce-overhead"` can capture CUDA graphs. By default
                only the layers are compiled, and position selection stays dynamic.
            **options: Passed to `torch.compile`.
        """
        self.compile_config = CompileConfig(static_shapes, options)
        if not static_shapes:
            for layer in self.get_layers():
                layer.compile(**options)

    def validate_inputs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        class_labels: Tensor | None,
        max_length: int | None = None,
    ) -> None:
        """Raise a `ValueError` for invalid inputs. The values of a tensor are checked only if it is on the CPU."""
        config = self.config
        if input_ids.ndim != 2 or not input_ids.numel():
            raise ValueError(f"input_ids must have a non-empty shape [batch, length], got {list(input_ids.shape)}.")
        if _can_read_values(input_ids):
            validate_ids("input_ids", input_ids, config.vocab_size)
        validate_shape("attention_mask", attention_mask, input_ids)
        max_length = max_length or config.max_position_embeddings
        length = input_ids.shape[1]
        if length > max_length and attention_mask is not None:
            length = int((attention_mask != 0).sum(1).max())
        if length > max_length:
            raise ValueError(f"The input has {length} tokens; the model's context is {max_length}.")
        if class_labels is None:
            return
        if not config.num_classes:
            raise ValueError("class_labels were passed, but this model has no classes.")
        if class_labels.shape != input_ids.shape[:1]:
            raise ValueError(f"class_labels has shape {list(class_labels.shape)}, expected [{len(input_ids)}].")
        if _can_read_values(class_labels):
            validate_ids("class_labels", class_labels, config.num_classes + 1)

    def _compute_noise_levels(self, timesteps: Tensor | float | None, inputs: Tensor) -> Tensor | None:
        if timesteps is None:
            if self.config.time_conditioning:
                raise ValueError("This model is time-conditioned: pass timesteps, from 0 (clean) to 1 (pure noise).")
            return None
        is_on_accelerator = isinstance(timesteps, Tensor) and not timesteps.is_cpu
        if not is_on_accelerator and not torch.compiler.is_compiling():
            return self.config.compute_noise_levels(timesteps, inputs)
        times = timesteps if isinstance(timesteps, Tensor) else inputs.new_full((), timesteps, dtype=torch.float32)
        return self.config.apply_schedule(broadcast_timesteps(times.float(), inputs))

    def _compute_hidden_states(
        self,
        inputs: Tensor,
        noise_levels: Tensor | None,
        class_labels: Tensor | None,
        metadata: AttentionMetadata,
        indices: Tensor,
        cache: KVCache | None = None,
        position_ids: Tensor | None = None,
        layer_states: list[Tensor] | None = None,
        **trunk_options: object,
    ) -> Tensor:
        """Run the network on right-padded ids or embeddings. Returns `[n, hidden_size]` at the `[n, 2]` `indices`."""
        device = metadata.position_ids.device
        inputs = to_device(inputs, device)
        embeddings = inputs if inputs.ndim == 3 else self.get_input_embeddings()(inputs)
        if inputs.ndim == 2 and not isinstance(self.trunk, CustomNetwork):
            trunk_options["input_ids"] = inputs
        if noise_levels is not None:
            noise_levels = to_device(noise_levels.float(), device) if self.config.time_conditioning else None
        class_labels = None if class_labels is None else to_device(class_labels, device)
        position_ids = None if position_ids is None else to_device(position_ids, device)
        condition = self.conditioning(noise_levels, class_labels, embeddings)
        flat_indices = pad_to_multiple(to_device(indices[:, 0] * inputs.shape[1] + indices[:, 1], device))
        states = self.trunk(
            embeddings, condition, metadata, flat_indices, cache, position_ids, layer_states, **trunk_options
        )
        return states[: len(indices)]

    def _compute_padded_hidden_states(
        self,
        inputs: Tensor,
        noise_levels: Tensor | None,
        class_labels: Tensor | None,
        attention_mask: Tensor | None,
        indices: Tensor,
        cache: KVCache | None = None,
        position_ids: Tensor | None = None,
        layer_states: list[Tensor] | None = None,
    ) -> Tensor:
        """As `_compute_hidden_states`, for a batch whose padding may be anywhere. It is appended to `cache`, if any."""
        batch_size, length = inputs.shape[:2]
        block_size = self.config.block_size
        device = self.device
        trim = _can_read_values(inputs if attention_mask is None else attention_mask)
        padding = RightPadding(attention_mask, inputs, block_size, trim=trim)
        if cache is None:
            padding_mask = None if padding.padding_mask is None else to_device(padding.padding_mask, device)
            metadata = AttentionMetadata.for_batch(padding.length, padding_mask, block_size, device)
        else:
            metadata = self._append_to_cache(cache, attention_mask, batch_size, length, padding.length)
        if noise_levels is not None and noise_levels.shape[1] == length:
            noise_levels = padding.apply(noise_levels)
        if position_ids is not None:
            position_ids = padding.apply(position_ids.expand(batch_size, length))
        sequence_indices, positions = indices.unbind(1)
        indices = torch.stack([sequence_indices, padding.map_positions(sequence_indices, positions)], 1)
        states = self._compute_hidden_states(
            padding.apply(inputs), noise_levels, class_labels, metadata, indices, cache, position_ids, layer_states
        )
        if layer_states is not None:
            rows, columns = build_index_grid(batch_size, torch.arange(length, device=device)).unbind(1)
            columns = padding.map_positions(rows, columns)
            layer_states[:] = [layer[rows, columns].unflatten(0, (batch_size, length)) for layer in layer_states]
        return states

    def _append_to_cache(
        self, cache: KVCache, attention_mask: Tensor | None, batch_size: int, length: int, padded_length: int
    ) -> AttentionMetadata:
        """Reserve the next `length` positions of `cache`, and describe the forward pass that writes them."""
        block_size = self.config.block_size
        start = cache.length
        end = start + length
        if block_size is None:
            raise ValueError(
                "past_key_values needs a model with a block_size: in this one, attention is bidirectional."
            )
        if self.config.causal_context:
            raise ValueError("past_key_values is unsupported with causal_context=True. generate has its own KV cache.")
        if attention_mask is not None and not (attention_mask != 0).all():
            raise ValueError("past_key_values takes no padding. Use generate or predict for a padded batch.")
        if cache.batch_size not in (None, batch_size):
            raise ValueError(f"past_key_values holds {cache.batch_size} sequences, but the batch has {batch_size}.")
        if start % block_size:
            raise ValueError(
                f"past_key_values ends inside a block, at {start} tokens with block_size={block_size}. "
                f"Call crop({start - start % block_size}) and pass that block again."
            )
        if end > self.config.max_position_embeddings:
            raise ValueError(
                f"The cache and the input have {end} tokens; the model's context is "
                f"{self.config.max_position_embeddings}."
            )
        cache.length = end
        position_ids = torch.arange(start, start + padded_length, device=self.device).expand(batch_size, -1)
        key_lengths = ((position_ids // block_size + 1) * block_size).clamp(max=end)
        return AttentionMetadata.for_cache(
            position_ids, key_lengths, start + padded_length, block_size, is_aligned=True
        )
