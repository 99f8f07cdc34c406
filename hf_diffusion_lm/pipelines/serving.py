"""The model and tokenizer classes that `transformers serve` loads."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, BatchEncoding, PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer
from transformers.utils import ModelOutput

from ..data.chats import Chat, Tools
from ..data.collator import SequenceTemplate
from ..data.encoding import decode, encode, get_unknown_token_id, validate_known_tokens
from ..generation.configuration import CONSTRAINT_OPTIONS, convert_to_list, validate_option_conflicts
from ..generation.inputs import resolve_max_new_tokens
from ..generation.outputs import GenerationStep
from ..generation.requests import GenerationRequest
from ..models.configuration import DiffusionLMConfig
from ..models.modeling import DiffusionLM
from ..serialization import HUB_OPTIONS
from .prompts import PromptSegments, build_sequence, encode_chat_prompt, validate_prompt_size
from .server_limits import apply_server_limits, is_server_process, strip_template

# The server's own arguments to `apply_chat_template`. All others are the request's `chat_template_kwargs`.
_SERVER_TEMPLATE_OPTIONS = ("add_generation_prompt", "return_dict", "tokenize", "load_audio_from_video")


class ServedDiffusionLM(DiffusionLM):
    """A `DiffusionLM` with the `generate` interface of a causal model, which `AutoModelForCausalLM` returns."""

    def forward(self, *args: Any, **options: Any) -> ModelOutput:
        """As `DiffusionLM.forward`, but refuse calls whose result would be misread as next-token logits or loss."""
        is_library_call = any(
            options.get(name) is not None for name in ("attention_metadata", "head_inputs", "noised_batch")
        )
        if not is_library_call and options.get("output_logits", True):
            raise ValueError("A diffusion model has no next-token logits. Load it with AutoModel, or call generate.")
        return super().forward(*args, **options)

    def generate(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        max_new_tokens: int | None = None,
        *,
        streamer: BaseStreamer | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **options: Any,
    ) -> Tensor:
        """Continue one prompt, without infilling.

        Args:
            input_ids (`torch.LongTensor` of shape `(1, prompt_length)`): The prompt.
            attention_mask (`torch.Tensor` of shape `(1, prompt_length)`, *optional*): 0 at padding.
            max_new_tokens (`int`, *optional*): An upper limit, which is reduced to fit the context.
            streamer (`BaseStreamer`, *optional*): Receives the prompt, then each token once it is final.
            tokenizer (`PreTrainedTokenizerBase`, *optional*): Defaults to `self.tokenizer`.
            options: Generation options and `stopping_criteria`.

        Returns:
            `torch.LongTensor` of shape `(1, length)`: `input_ids`, then the new tokens up to the first EOS token.
        """
        if len(input_ids) != 1:
            raise ValueError(f"A served model takes one prompt, got {len(input_ids)}. Use AutoModel for batches.")
        if tokenizer is None:
            tokenizer = self.tokenizer
        if tokenizer is None:
            raise ValueError("This model was saved with no tokenizer: pass tokenizer=.")
        options.pop("transformers_version", None)
        options.pop("token_type_ids", None)
        # These are the server's names for frequency_penalty and logit_bias. Many clients send the neutral values.
        if options.pop("repetition_penalty", None) not in (None, 1) or options.pop("sequence_bias", None):
            raise ValueError("A diffusion model takes no frequency_penalty, repetition_penalty or logit_bias.")
        if options.get("num_return_sequences") not in (None, 1):
            raise ValueError(
                f"A served model returns one sequence, got num_return_sequences={options['num_return_sequences']}."
            )
        constraint_options = {name: options.get(name) for name in (*CONSTRAINT_OPTIONS, "stop_strings")}
        default_suppressed_ids = self.generation_config.overridden(**constraint_options).suppress_tokens
        suppressed_ids = options.get("suppress_tokens") or default_suppressed_ids or []
        options["suppress_tokens"] = [*suppressed_ids, *convert_to_list(get_unknown_token_id(tokenizer))]
        options["num_return_sequences"] = 1

        template = SequenceTemplate.from_config(self.config)
        prompt_ids = input_ids[0] if attention_mask is None else input_ids[0, attention_mask[0] != 0]
        token_ids = self._spell_out_special_tokens(strip_template(prompt_ids.tolist(), template), tokenizer)
        prompt_length = len(template.prefix) + len(token_ids) + len(template.suffix)
        length_options = {"max_new_tokens": max_new_tokens, "max_length": options.pop("max_length", None)}
        length_config = self.generation_config.overridden(**length_options)
        validate_option_conflicts(length_options, length_config, has_negative_prompt=False)
        limit = length_config.get_requested_new_tokens(prompt_length)
        num_new_tokens = resolve_max_new_tokens(self.config, prompt_length, None, limit)
        encoded = build_sequence("", PromptSegments([""], [token_ids], []), num_new_tokens, template)

        def poll_streamer(state: GenerationStep) -> None:
            # The server's streamer detects a disconnected client only in `put`, and a step may finalize no token.
            if streamer is not None and state.step > 0:
                streamer.put(input_ids[0, :0])

        request = GenerationRequest(encoded.inputs.input_ids[0], editable_mask=encoded.inputs.editable_mask[0])
        callback = None if streamer is None else poll_streamer
        (output_ids,) = self.generate_batch(
            [request], streamer=streamer, callback=callback, tokenizer=tokenizer, **options
        )
        start = len(template.prefix) + len(token_ids)
        return torch.cat([input_ids, output_ids[None, start : start + num_new_tokens].to(input_ids)], dim=1)

    def _spell_out_special_tokens(self, token_ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """Replace mask and padding ids, which a tokenizer produces from their names in a text, by those names."""
        config = self.config
        special_ids = {config.mask_token_id, config.pad_token_id} - {
            config.eos_token_id,
            *(config.prefix_token_ids or ()),
        }
        spellings = {
            token_id: encode(tokenizer, [decode(tokenizer, [token_id])])[0] for token_id in special_ids & set(token_ids)
        }
        return [spelled_id for token_id in token_ids for spelled_id in spellings.get(token_id, [token_id])]


class PlainTextTokenizerMixin:
    """Encodes a request as the pipeline does: the name of a special token in a user's text is not that token."""

    base_tokenizer: PreTrainedTokenizerBase

    def __call__(self, text: str, return_tensors: str | None = None) -> BatchEncoding:
        """Encode the prompt of a completion request."""
        validate_prompt_size(text)
        (token_ids,) = encode(self.base_tokenizer, [text])
        validate_known_tokens(self.base_tokenizer, text, token_ids)
        return _build_encoding(token_ids, return_tensors)

    def apply_chat_template(
        self, conversation: Chat, tools: Tools | None = None, return_tensors: str | None = None, **options: Any
    ) -> BatchEncoding:
        """Encode the messages of a chat request, with the generation prompt."""
        template_options = {name: value for name, value in options.items() if name not in _SERVER_TEMPLATE_OPTIONS}
        token_ids, _ = encode_chat_prompt(self.base_tokenizer, conversation, tools, template_options)
        return _build_encoding(token_ids, return_tensors)


def _build_encoding(token_ids: Sequence[int], return_tensors: str | None) -> BatchEncoding:
    return BatchEncoding({"input_ids": torch.tensor([token_ids], dtype=torch.long) if return_tensors else token_ids})


class ServedTokenizerLoader:
    """Stands in for a processor class, since the server loads its tokenizer through `AutoProcessor`."""

    @staticmethod
    def from_pretrained(name_or_path: str | os.PathLike[str], **options: Any) -> PreTrainedTokenizerBase:
        """Load the model's tokenizer. Inside the server, extend it by `PlainTextTokenizerMixin`."""
        hub_options = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
        base_tokenizer = AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False, **hub_options)
        if not is_server_process():
            return base_tokenizer
        # A subclass, because the server checks the type and reads private attributes.
        base_class = type(base_tokenizer)
        tokenizer_class: Any = type(base_class.__name__, (PlainTextTokenizerMixin, base_class), {})
        tokenizer = tokenizer_class.from_pretrained(name_or_path, **hub_options)
        tokenizer.base_tokenizer = base_tokenizer
        apply_server_limits()
        return tokenizer


def register_served_tokenizer() -> None:
    """Make `AutoProcessor` use `ServedTokenizerLoader` for diffusion models."""
    AutoProcessor.register(DiffusionLMConfig, ServedTokenizerLoader, exist_ok=True)
