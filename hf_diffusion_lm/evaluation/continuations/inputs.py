"""The inputs of continuation scoring: whole sequences, their blocks, and network inputs made from them."""

from collections.abc import Iterator
from typing import NamedTuple

TokenTuple = tuple[int, ...]


class Query(NamedTuple):
    """One network input, and the positions whose logits are needed.

    A block model reads `tokens` as the block after `context + history`. For other models both of those are empty.

    Args:
        context (`tuple[int]`): The whole blocks of conditioning tokens, which the candidates of a question share.
        history (`tuple[int]`): The clean blocks between `context` and `tokens`.
        tokens (`tuple[int]`): The noisy block, or the whole noisy sequence.
        columns (`tuple[int]`): The indices into `tokens` at which logits are needed.
        noised_span (`range`): The indices into `tokens` that have `noise_level`. The others have level 0.
        noise_level (`float`): `1 - alpha_t`.
    """

    context: TokenTuple
    history: TokenTuple
    tokens: TokenTuple
    columns: TokenTuple
    noised_span: range = range(0)
    noise_level: float = 0.0

    def flatten(self) -> "Query":
        """Return the equivalent query whose `tokens` are the whole sequence, for a forward pass without a KV cache."""
        offset = len(self.context) + len(self.history)
        if not offset:
            return self
        columns = tuple(offset + column for column in self.columns)
        noised_span = range(offset + self.noised_span.start, offset + self.noised_span.stop)
        return Query((), (), self.context + self.history + self.tokens, columns, noised_span, self.noise_level)


class Block(NamedTuple):
    """A clean block, of which `span` is scored. The other fields are those of `Query`."""

    context: TokenTuple
    history: TokenTuple
    tokens: TokenTuple
    span: range

    def mask_columns(self, columns: TokenTuple, mask_token_id: int) -> Query:
        """Return the query that masks and predicts `columns`."""
        tokens = list(self.tokens)
        for column in columns:
            tokens[column] = mask_token_id
        return Query(self.context, self.history, tuple(tokens), columns)


class Candidate(NamedTuple):
    """A whole sequence in the model's template.

    Args:
        token_ids (`tuple[int]`): The clean sequence.
        span (`range`): The scored positions.
        noise_key (`int`): The seed of the noise.
    """

    token_ids: TokenTuple
    span: range
    noise_key: int

    def get_context(self, block_size: int | None) -> TokenTuple:
        """Return the whole blocks before the first scored token."""
        return () if block_size is None else self.token_ids[: self.span.start - self.span.start % block_size]

    def iter_blocks(self, block_size: int | None) -> Iterator[Block]:
        """Yield the blocks that have a scored token. Without `block_size`, the sequence is one block."""
        context = self.get_context(block_size)
        context_length = len(context)
        size = block_size or len(self.token_ids)
        for start in range(context_length, self.span.stop, size):
            span = range(max(self.span.start - start, 0), min(self.span.stop - start, size))
            yield Block(context, self.token_ids[context_length:start], self.token_ids[start : start + size], span)
