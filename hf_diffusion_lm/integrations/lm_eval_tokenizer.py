"""The conversion of lm-evaluation-harness requests to token ids that fit a model's context."""

from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from ..data.collator import SequenceTemplate
from ..data.encoding import encode_rendered, escape_special_tokens, get_special_tokens
from ..data.examples import remove_prefix
from ..models.configuration import DiffusionLMConfig
from ..validation import validate_integer


class Prompt(NamedTuple):
    """Conditioning tokens that include the model's prefix, and the number of tokens that were truncated."""

    token_ids: tuple[int, ...]
    num_truncated_tokens: int


class RequestTokenizer:
    """Tokenizes and truncates requests as the harness's `hf` backend does.

    Args:
        config (`DiffusionLMConfig`): The model's config.
        tokenizer (`PreTrainedTokenizerBase`): The model's tokenizer.
        max_length (`int`, *optional*): As in the harness, the number of tokens that the last token is conditioned on.
            A diffusion model also reads that last position, so a sequence has up to `max_length + 1` tokens.
    """

    def __init__(self, config: DiffusionLMConfig, tokenizer: PreTrainedTokenizerBase, max_length: int | None) -> None:
        self.tokenizer = tokenizer
        template = SequenceTemplate.from_config(config)
        self.prefix = tuple(template.prefix)
        trailing_length = len(template.suffix) + (template.eos_padding_id is not None)
        self.max_length = template.length - trailing_length - 1 if max_length is None else max_length
        validate_integer("max_length", self.max_length, maximum=config.max_position_embeddings - trailing_length - 1)
        # The harness truncates a BOS token like any other. A model with a closing template never saw text without it.
        self._kept_length = len(self.prefix) if trailing_length else 0
        excluded_ids = set(config.get_excluded_token_ids()) - set(self.prefix)
        self._excluded_names = [name for name, index in get_special_tokens(tokenizer).items() if index in excluded_ids]

    @property
    def max_continuation_length(self) -> int:
        """The largest number of tokens that one sequence can score."""
        return self.max_length + 1 - max(self._kept_length, 1)

    def encode(self, text: str) -> list[int]:
        """Tokenize `text` without the prefix. The names of special tokens are parsed, except for mask and padding."""
        for name in self._excluded_names:
            if name in text:
                text = text.replace(name, str(escape_special_tokens(self.tokenizer, name)))
        return remove_prefix(encode_rendered(self.tokenizer, [text])[0], self.prefix)

    def build_prompt(self, context_ids: list[int], max_prompt_length: int) -> Prompt:
        """Prepend the prefix to `context_ids`, and truncate from the left to `max_prompt_length` tokens."""
        token_ids = self.prefix + tuple(context_ids)
        excess = max(len(token_ids) - max_prompt_length, 0)
        return Prompt(token_ids[: self._kept_length] + token_ids[self._kept_length + excess :], excess)

    def build_scoring_prompt(self, context_ids: list[int], continuation_length: int) -> Prompt:
        """Return the prompt for a continuation of `continuation_length` tokens."""
        if continuation_length > self.max_continuation_length:
            raise ValueError(
                f"A continuation has {continuation_length:,} tokens, but with max_length={self.max_length} the model "
                f"scores at most {self.max_continuation_length:,}."
            )
        return self.build_prompt(context_ids, self.max_length + 1 - continuation_length)

    def build_generation_prompt(self, context_ids: list[int], max_new_tokens: int) -> Prompt:
        """Return the prompt after which `max_new_tokens` tokens are generated."""
        if self.max_length - max_new_tokens <= self._kept_length:
            raise ValueError(
                f"max_gen_toks={max_new_tokens} leaves no position for the context within max_length={self.max_length}."
                " Lower it with the harness's gen_kwargs, or with --max_new_tokens in diffusion-lm evaluate."
            )
        return self.build_prompt(context_ids, self.max_length - max_new_tokens)
