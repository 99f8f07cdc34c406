"""`DiffusionLM`: a network, an output head and a noising process."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from ..diffusion.rng import GeneratorLike
from ..generation.configuration import DiffusionGenerationConfig
from ..generation.mixin import DiffusionGenerationMixin
from ..losses.corruption import NoisedBatch
from ..losses.objectives import DiffusionLoss
from ..validation import validate_choice, validate_options
from . import conversion
from .attention_metadata import AttentionMetadata
from .base import build_index_grid
from .cache import KVCache
from .configuration import DiffusionLMConfig
from .loss_mixin import IGNORE_INDEX, DiffusionLossMixin

__all__ = ["IGNORE_INDEX", "DiffusionLM", "DiffusionLMOutput"]

# Tokenizers pass this to every model.
_IGNORED_FORWARD_KWARGS = ("token_type_ids",)


@dataclass
class DiffusionLMOutput(ModelOutput):
    """The output of `DiffusionLM.forward`. `...` is `[batch_size, length]`, or the selection in `logits_to_keep`.

    Args:
        loss (`Tensor`, *optional*): The loss, if `labels` or `noised_batch` was passed.
        logits (`Tensor` of shape `[..., vocab_size]`, *optional*): Raw logits.
        last_hidden_state (`Tensor` of shape `[..., hidden_size]`, *optional*): The head's input, in place of the logits
            if `output_logits=False`.
        past_key_values (`KVCache`, *optional*): The KV cache, if one was used.
        hidden_states (`tuple[Tensor, ...]`, *optional*): The embeddings and each layer's output, with shape
            `[batch_size, length, hidden_size]`, if `output_hidden_states=True`.
        loss_weight (`Tensor`, *optional*): In training mode, `loss / loss_weight` is in nats per predicted token.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    last_hidden_state: Tensor | None = None
    past_key_values: KVCache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    loss_weight: Tensor | None = None


class _OpaqueName(str):
    """A parameter name that equals its text, but in which a substring search finds nothing."""

    def __contains__(self, substring: object) -> bool:
        return False


def _mark_class_labels_as_input(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Keep transformers' Trainer from requiring `class_labels`.

    It treats every parameter whose name contains "label" as a target, and reports no `eval_loss` unless a batch has all
    of them. Omitting the parameter from the signature would make it drop that dataset column.
    """
    signature = inspect.signature(forward)
    parameters = [
        parameter.replace(name=_OpaqueName(name)) if name == "class_labels" else parameter
        for name, parameter in signature.parameters.items()
    ]
    forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return forward


class DiffusionLM(DiffusionLossMixin, DiffusionGenerationMixin):
    """A discrete diffusion language model. This is what `AutoModel` and `AutoModelForMaskedLM` return.

    Args:
        config (`DiffusionLMConfig`): The network, the process and the training objective.
    """

    generation_config_class = DiffusionGenerationConfig
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"rotary_emb\.inv_freq", r"^sampling_eps_m(in|ax)$"]

    def __init__(self, config: DiffusionLMConfig) -> None:
        super().__init__(config, config.num_classes)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=config.lm_head_bias)
        embedding = self.get_input_embeddings()
        embedding_name = next(name for name, module in self.named_modules() if module is embedding)
        self._tied_weights_keys = {"lm_head.weight": f"{embedding_name}.weight"}
        self.post_init()

    @classmethod
    def from_backbone(
        cls,
        backbone: str | PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dtype: torch.dtype | str | None = "auto",
        **options: Any,
    ) -> Self:
        """Convert a masked or causal language model to a diffusion model with the same weights.

        Args:
            backbone (`str` or `PreTrainedModel`): A repository id, a directory, or a model, which is copied.
            tokenizer (`PreTrainedTokenizerBase`, *optional*): Defaults to the backbone's. It gains a mask token and a
                padding token if it lacks them, and becomes `model.tokenizer`.
            dtype (`torch.dtype` or `str`, defaults to `"auto"`): The dtype of the weights. `"auto"` is the stored one.
            **options: Hub options such as `revision`, `device_map`, `max_memory`, `offload_folder`,
                `quantization_config`, and fields of `DiffusionLMConfig`.

        Returns:
            `DiffusionLM`: The model, in evaluation mode.
        """
        return conversion.convert_backbone(cls, backbone, tokenizer, dtype, **options)

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def set_output_embeddings(self, head: nn.Module) -> None:
        self.lm_head = head

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Resize the embeddings, the head and the process. The mask token keeps its id.

        Args:
            new_num_tokens (`int`, *optional*): The new vocabulary size.
            pad_to_multiple_of (`int`, *optional*): Round the size up to a multiple. The extra ids are never predicted.
            mean_resizing (`bool`, defaults to `True`): Initialize new rows from the distribution of the existing ones.

        Returns:
            `nn.Embedding`: The input embeddings.
        """
        config = self.config
        token_count = config.vocab_size if new_num_tokens is None else new_num_tokens
        vocab_size = token_count + -token_count % (pad_to_multiple_of or 1)
        if vocab_size != config.vocab_size:
            if config.prior is not None or config.process == "matrix":
                raise ValueError(
                    f"process={config.process!r} has tables of size {config.vocab_size}, which cannot be resized."
                )
            if config.max_token_count:
                raise ValueError(f"max_token_count={config.max_token_count} has a table that cannot be resized.")
            for name in ("mask_token_id", "pad_token_id", "bos_token_id", "eos_token_id"):
                if (getattr(config, name) or 0) >= token_count:
                    raise ValueError(f"new_num_tokens={token_count} would remove {name}={getattr(config, name)}.")
        excluded_token_ids = [token_id for token_id in config.get_excluded_token_ids() if token_id < token_count]
        embedding = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        config.excluded_token_ids = [*excluded_token_ids, *range(token_count, vocab_size)]
        return embedding

    @_mark_class_labels_as_input
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        timesteps: Tensor | float | None = None,
        class_labels: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        generator: GeneratorLike = None,
        *,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: KVCache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = False,
        return_dict: bool | None = None,
        noise_levels: Tensor | None = None,
        attention_metadata: AttentionMetadata | None = None,
        output_logits: bool = True,
        head_inputs: Tensor | None = None,
        noised_batch: NoisedBatch | None = None,
        loss_fn: DiffusionLoss | None = None,
        reduction: str = "mean",
        **kwargs: object,
    ) -> Any:
        """Compute the logits of noisy tokens, or with `labels`, the loss of clean ones.

        Training, evaluation and generation all enter the network here. Inputs may be on the CPU or the model's device.

        Args:
            input_ids (`Tensor` of shape `[batch_size, length]`): Noisy tokens, or clean ones if `labels` is passed.
            attention_mask (`Tensor` of shape `[batch_size, length]`, *optional*): 0 at padding, which may be anywhere.
            timesteps (`float` or `Tensor`, *optional*): One time, one per sequence, or one per token, from 0 (clean)
                to 1 (pure noise). A time-conditioned model requires it.
            class_labels (`Tensor` of shape `[batch_size]`, *optional*): The class of each sequence.
            labels (`Tensor` of shape `[batch_size, length]`, *optional*): `input_ids`, with -100 at conditioning
                tokens. The model then samples noise with `corrupt`, and returns a loss and no logits.
            num_items_in_batch (`int` or `Tensor`, *optional*): The loss's divisor. Defaults to the number of labels.
            generator (`torch.Generator` or `list[torch.Generator]`, *optional*): The source of the noise.
            inputs_embeds (`Tensor` of shape `[batch_size, length, hidden_size]`, *optional*): Replaces `input_ids`.
            position_ids (`Tensor` of shape `[1 or batch_size, length]`, *optional*): Replaces the default positions.
            past_key_values (`KVCache`, *optional*): A block model's earlier blocks. The input is appended to it.
            use_cache (`bool`, *optional*): Start a new KV cache if `past_key_values` is not passed.
            logits_to_keep (`int` or `Tensor`, defaults to 0): The positions to project: the last `n` (0 means all), a
                1-D tensor of positions, or `[n, 2]` pairs of sequence index and position, as from `mask.nonzero()`.
            output_hidden_states (`bool`, defaults to `False`): Also return each layer's output.
            return_dict (`bool`, *optional*): `False` returns a tuple.
            noise_levels (`Tensor` of shape `[batch_size, 1 or length]`, *optional*): `1 - alpha_t`, for `timesteps`.
            attention_metadata (`AttentionMetadata`, *optional*): A precomputed layout. The inputs are then assumed to
                be valid and right-padded.
            output_logits (`bool`, defaults to `True`): `False` returns `last_hidden_state`, and skips the head.
            head_inputs (`Tensor` of shape `[..., hidden_size]`, *optional*): Apply only the head, to these states.
            noised_batch (`NoisedBatch`, *optional*): Compute the loss of this result of `corrupt`.
            loss_fn (`DiffusionLoss`, *optional*): Defaults to `config.training_loss`, or the NELBO in evaluation mode.
            reduction (`str`, defaults to `"mean"`): `"none"` returns each sequence's summed loss, `[batch_size]`.

        Returns:
            `DiffusionLMOutput`: The logits, the hidden states or the loss in nats.
        """
        if kwargs:
            names = [
                name for name, value in kwargs.items() if value is not None and name not in _IGNORED_FORWARD_KWARGS
            ]
            validate_options("forward", names, inspect.signature(self.forward).parameters if names else ())
        if head_inputs is not None:
            output = DiffusionLMOutput(logits=self._apply_head(head_inputs))
        elif labels is not None or noised_batch is not None:
            _refuse_with_labels(
                timesteps=timesteps,
                noise_levels=noise_levels,
                inputs_embeds=inputs_embeds,
                position_ids=position_ids,
                past_key_values=past_key_values,
                output_hidden_states=output_hidden_states or None,
            )
            loss_fn = loss_fn or self.get_loss_fn()
            if noised_batch is None:
                inputs = _select_inputs(input_ids, None)
                noised_batch = self.corrupt(
                    inputs, attention_mask, labels, generator, class_labels=class_labels, loss_fn=loss_fn
                )
            output = self._compute_loss_output(noised_batch, loss_fn, reduction, num_items_in_batch)
        else:
            inputs = _select_inputs(input_ids, inputs_embeds)
            cache = KVCache() if past_key_values is None and use_cache else past_key_values
            if attention_metadata is None:
                self._validate_forward_inputs(inputs, attention_mask, class_labels, position_ids, cache)
                if noise_levels is None:
                    noise_levels = self._compute_noise_levels(timesteps, inputs)
            elif timesteps is not None:
                noise_levels = self._compute_noise_levels(timesteps, inputs)
            indices, output_shape = _resolve_logits_to_keep(logits_to_keep, inputs)
            layer_states: list[Tensor] | None = [] if output_hidden_states else None
            options = (indices, cache, position_ids, layer_states)
            if attention_metadata is None:
                states = self._compute_padded_hidden_states(
                    inputs, noise_levels, class_labels, attention_mask, *options
                )
            else:
                states = self._compute_hidden_states(inputs, noise_levels, class_labels, attention_metadata, *options)
            states = states.unflatten(0, output_shape)
            output = DiffusionLMOutput(
                logits=self._apply_head(states) if output_logits else None,
                last_hidden_state=None if output_logits else states,
                past_key_values=cache if attention_metadata is None else None,
                hidden_states=None if layer_states is None else tuple(layer_states),
            )
        return output.to_tuple() if return_dict is False else output

    def _compute_loss_output(
        self, batch: NoisedBatch, loss_fn: DiffusionLoss, reduction: str, num_items_in_batch: Tensor | int | None
    ) -> DiffusionLMOutput:
        validate_choice("reduction", reduction, ("mean", "none"))
        if reduction == "none":
            return DiffusionLMOutput(loss=self._to_loss_dtype(self._compute_sequence_losses(batch, loss_fn)))
        loss, weight = self._compute_mean_loss(batch, loss_fn, num_items_in_batch)
        loss_weight = self._to_loss_dtype(weight) if self.training else None
        return DiffusionLMOutput(loss=self._to_loss_dtype(loss), loss_weight=loss_weight)

    def _validate_forward_inputs(
        self,
        inputs: Tensor,
        attention_mask: Tensor | None,
        class_labels: Tensor | None,
        position_ids: Tensor | None,
        cache: object,
    ) -> None:
        shape = list(inputs.shape)
        if inputs.ndim == 3 and inputs.is_floating_point():
            if shape[2] != self.config.hidden_size:
                raise ValueError(f"inputs_embeds has shape {shape}, but hidden_size is {self.config.hidden_size}.")
            inputs = torch.zeros_like(inputs[..., 0], dtype=torch.long)
        self.validate_inputs(inputs, attention_mask, class_labels)
        if position_ids is not None and list(position_ids.shape) not in (shape[:2], [1, shape[1]]):
            raise ValueError(f"position_ids has shape {list(position_ids.shape)}, but the input has {shape[:2]}.")
        if cache is not None and not isinstance(cache, KVCache):
            raise ValueError(f"past_key_values must come from model.new_cache(), got a {type(cache).__name__}.")


def _select_inputs(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    inputs = inputs_embeds if input_ids is None else input_ids
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    return inputs


def _refuse_with_labels(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"With labels, forward samples its own noise: pass clean input_ids and no {name}.")


def _resolve_logits_to_keep(logits_to_keep: int | Tensor, inputs: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return the selected `[n, 2]` pairs of sequence index and position, and the leading shape of the output."""
    batch_size, length = inputs.shape[:2]
    if isinstance(logits_to_keep, Tensor) and logits_to_keep.dtype != torch.bool:
        if logits_to_keep.ndim == 2 and logits_to_keep.shape[1] == 2:
            return logits_to_keep, (len(logits_to_keep),)
        if logits_to_keep.ndim == 1:
            positions = torch.arange(length, device=logits_to_keep.device)[logits_to_keep]
            return build_index_grid(batch_size, positions), (batch_size, len(positions))
    elif isinstance(logits_to_keep, int) and logits_to_keep >= 0:
        positions = torch.arange(length, device=inputs.device)[-logits_to_keep:]
        return build_index_grid(batch_size, positions), (batch_size, len(positions))
    raise ValueError(
        "logits_to_keep must be a count, a 1-D tensor of positions, or the [n, 2] result of mask.nonzero(), "
        f"got {logits_to_keep!r:.80}."
    )
