"""Measuring how much text is outside a tokenizer's vocabulary. Such text is easy to predict, and lowers perplexity."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from .encoding import get_unknown_token_id
from .examples import EncodedExample
from .passages import PASSAGE_CHARACTERS


@dataclass
class UnknownTokenCounts:
    """Running totals over encoded examples. Characters are counted too, since one unknown token can span many."""

    num_tokens: int = 0
    num_unknown_tokens: int = 0
    num_characters: int = 0
    num_unknown_characters: int = 0

    def update(self, tokenizer: PreTrainedTokenizerBase, examples: Sequence[EncodedExample]) -> None:
        """Add `examples` to the totals."""
        if (unknown_id := get_unknown_token_id(tokenizer)) is None:
            return
        for input_ids, _, text in examples:
            self.num_tokens += len(input_ids)
            self.num_characters += len(text)
            if count := input_ids.count(unknown_id):
                self.num_unknown_tokens += count
                if tokenizer.is_fast:
                    sample = text[: 2 * PASSAGE_CHARACTERS]
                    encoding = tokenizer.backend_tokenizer.encode(sample, add_special_tokens=False)
                    spans = zip(encoding.ids, encoding.offsets, strict=True)
                    length = sum(end - start for token_id, (start, end) in spans if token_id == unknown_id)
                    self.num_unknown_characters += length * len(text) // len(sample)

    @property
    def fraction(self) -> float:
        """The larger of the fractions of unknown tokens and of unknown characters."""
        token_fraction = self.num_unknown_tokens / max(self.num_tokens, 1)
        return max(token_fraction, self.num_unknown_characters / max(self.num_characters, 1))

    def validate(self, description: str, max_fraction: float) -> None:
        """Raise a `ValueError` about the data that `description` names, if `fraction` exceeds `max_fraction`."""
        if self.fraction > max_fraction:
            raise ValueError(
                f"{self.fraction:.1%} of {description} is outside the tokenizer's vocabulary "
                f"({self.num_unknown_tokens:,} unknown tokens), and max_unknown_fraction is {max_fraction}. "
                "Use a model or a tokenizer that covers this text, or raise --max_unknown_fraction."
            )
