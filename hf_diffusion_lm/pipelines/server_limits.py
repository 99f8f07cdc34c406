"""The length limits of a diffusion model in `transformers serve`.

The server has no extension point for them. It refuses a prompt of `max_position_embeddings` tokens, although a block
model's context slides along the text, and it reports `finish_reason="length"` only when `max_tokens` is reached, not
when the context is full. This module wraps three of its methods, for diffusion models only.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedConfig

from ..data.collator import SequenceTemplate
from ..data.examples import remove_prefix
from ..models.configuration import DiffusionLMConfig

_SERVER_MODULE = "transformers.cli.serving.model_manager"


def strip_template(token_ids: list[int], template: SequenceTemplate) -> list[int]:
    """Remove the template's prefix and suffix, where a tokenizer or a chat template has added them."""
    suffix = list(template.suffix)
    token_ids = remove_prefix(token_ids, template.prefix)
    if suffix and token_ids[-len(suffix) :] == suffix:
        token_ids = token_ids[: -len(suffix)]
    return token_ids


def _wrap_context_length(context_length: Callable[..., int | None]) -> Callable[..., int | None]:
    @wraps(context_length)
    def get_context_length(generation_state: object, config: PreTrainedConfig) -> int | None:
        if isinstance(config, DiffusionLMConfig):
            config = PreTrainedConfig(max_position_embeddings=config.max_generation_length)
        return context_length(generation_state, config)

    return get_context_length


def _wrap_generate(generate: Callable[..., object]) -> Callable[..., object]:
    @wraps(generate)
    def generate_within_context(engine: Any, inputs: Any, generation_kwargs: dict, *args: Any, **kwargs: Any) -> object:
        config = engine.model_config
        if isinstance(config, DiffusionLMConfig) and isinstance(generation_kwargs.get("max_new_tokens"), int):
            template = SequenceTemplate.from_config(config)
            text_length = len(strip_template(inputs["input_ids"][0].tolist(), template))
            available = config.max_generation_length - len(template.prefix) - len(template.suffix) - text_length
            # The request handler derives `finish_reason` from this dictionary.
            generation_kwargs["max_new_tokens"] = min(generation_kwargs["max_new_tokens"], max(available, 1))
        return generate(engine, inputs, generation_kwargs, *args, **kwargs)

    return generate_within_context


def is_server_process() -> bool:
    """Return whether this process has loaded `transformers serve`, in a version that can serve these models."""
    return hasattr(sys.modules.get(_SERVER_MODULE), "EngineClient")


@cache
def apply_server_limits() -> None:
    """Wrap the server's methods, once per process."""
    from transformers.cli.serving.model_manager import EngineClient
    from transformers.cli.serving.utils import GenerationState

    GenerationState.context_length = _wrap_context_length(GenerationState.context_length)
    EngineClient.generate_streaming = _wrap_generate(EngineClient.generate_streaming)
    EngineClient.generate_non_streaming = _wrap_generate(EngineClient.generate_non_streaming)
