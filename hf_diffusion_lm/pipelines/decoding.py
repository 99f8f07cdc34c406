"""Decoding of generated tokens to text without special tokens."""

from collections.abc import Iterable
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from ..data.encoding import decode, encode, get_special_tokens


class Detokenizer:
    """Decodes a span of tokens in the context of the tokens before it.

    Args:
        tokenizer (`PreTrainedTokenizerBase`): The model's tokenizer.
        document_separator (`str`): The text for an EOS token that did not stop generation.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, document_separator: str = "\n\n") -> None:
        self.tokenizer = tokenizer
        self.special_token_ids = set(get_special_tokens(tokenizer).values())
        self._document_separator = document_separator
        self._eos_token_id = tokenizer.eos_token_id
        self._vocab_size = len(tokenizer)
        self._placeholder_context = self._remove_special_tokens(encode(tokenizer, ["a"])[0])

    def decode_span(self, context_ids: list[int], token_ids: list[int]) -> str:
        """Return the text that `token_ids` add after `context_ids`.

        The context matters because some tokenizers put a space between two tokens, and none before the first.
        """
        documents = []
        context_ids = self._remove_special_tokens(context_ids)
        for is_eos, group in groupby(token_ids, lambda token_id: token_id == self._eos_token_id):
            if not is_eos:
                documents.append(self._decode_document(context_ids, self._remove_special_tokens(group)))
                context_ids = []
        return self._document_separator.join(documents)

    def _decode_document(self, context_ids: list[int], token_ids: list[int]) -> str:
        standalone_text = decode(self.tokenizer, token_ids)
        preceding_ids = context_ids or self._placeholder_context
        preceding_text = decode(self.tokenizer, preceding_ids)
        full_text = decode(self.tokenizer, preceding_ids + token_ids)
        if not full_text.startswith(preceding_text):
            return standalone_text
        added_text = full_text[len(preceding_text) :]
        # At the start of a document, the placeholder may remove a prefix such as WordPiece's ##, but not add a space.
        return added_text if context_ids or standalone_text.endswith(added_text) else standalone_text

    def _remove_special_tokens(self, token_ids: Iterable[int]) -> list[int]:
        return [
            token_id for token_id in token_ids if token_id not in self.special_token_ids and token_id < self._vocab_size
        ]
