"""Batched forward passes for `Query`s. A block model reads each context from a KV cache that is filled once."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...devices import to_device
from ...models.attention_metadata import AttentionMetadata
from ...models.cache import KVCache
from ...models.head import iter_logit_chunks
from ...models.modeling import DiffusionLM
from .inputs import Candidate, Query, TokenTuple

# The indices of a batch of queries, and the hidden states at their columns.
_BatchStates = tuple[list[int], Tensor]


class QueryRunner:
    """Computes logits for the queries of a group of candidates.

    Args:
        model (`DiffusionLM`): The model, in evaluation mode.
        candidates (`Sequence[Candidate]`): The candidates, with at most `batch_size` distinct contexts.
        batch_size (`int`): The maximum number of sequences in a forward pass, and of slots in a KV cache.
    """

    def __init__(self, model: DiffusionLM, candidates: Sequence[Candidate], batch_size: int) -> None:
        self.model = model
        self.batch_size = batch_size
        self.block_size = model.config.block_size
        self.uses_cache = self.block_size is not None and model.trunk.supports_cache
        if self.uses_cache:
            contexts = list(dict.fromkeys(candidate.get_context(self.block_size) for candidate in candidates))
            self._context_slots = {context: slot for slot, context in enumerate(contexts)}
            capacity = max(len(candidate.token_ids) for candidate in candidates) + self.block_size
            self._context_cache = KVCache(len(contexts), capacity)
            self._prefill(self._context_cache, contexts, [0] * len(contexts))

    def iter_logits(self, queries: Sequence[Query]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of logits `(n, vocab_size)`, with excluded tokens at `-inf`, and their row numbers `(n,)`.

        Rows are numbered through the columns of `queries` in order. Chunks come in no particular order.
        """
        first_rows = [0, *accumulate(len(query.columns) for query in queries)]
        batches = self._iter_cached_batches(queries) if self.uses_cache else self._iter_uncached_batches(queries)
        for indices, hidden_states in batches:
            rows = torch.tensor([row for index in indices for row in range(first_rows[index], first_rows[index + 1])])
            for logits, chunk in iter_logit_chunks(self.model, hidden_states):
                yield self.model.process.mask_excluded_logits_(logits), rows[chunk]

    def _round_up_to_blocks(self, length: int) -> int:
        return length + -length % (self.block_size or 1)

    def _split_into_batches(self, indices: list[int]) -> Iterator[list[int]]:
        return (indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size))

    def _iter_uncached_batches(self, queries: Sequence[Query]) -> Iterator[_BatchStates]:
        order = sorted(range(len(queries)), key=lambda index: -sum(map(len, queries[index][:3])))
        for indices in self._split_into_batches(order):
            batch = [queries[index].flatten() for index in indices]
            lengths = torch.tensor([len(query.tokens) for query in batch])
            width = self._round_up_to_blocks(len(batch[0].tokens))
            padding_mask = None
            if lengths[-1] < width:
                padding_mask = to_device(torch.arange(width) < lengths[:, None], self.model.device)
            metadata = AttentionMetadata.for_batch(width, padding_mask, self.block_size, self.model.device)
            yield indices, self._compute_hidden_states(batch, metadata, None)

    def _iter_cached_batches(self, queries: Sequence[Query]) -> Iterator[_BatchStates]:
        # A history that is a prefix of a longer one reads that one's cache slot. In this order it follows it directly.
        histories: list[tuple[TokenTuple, TokenTuple]] = []
        readers: list[list[int]] = []
        for index in sorted(range(len(queries)), key=lambda index: queries[index][:2], reverse=True):
            context, history = queries[index][:2]
            if not histories or histories[-1][0] != context or histories[-1][1][: len(history)] != history:
                histories.append((context, history))
                readers.append([])
            readers[-1].append(index)

        for group in self._split_into_batches(list(range(len(histories)))):
            contexts, group_histories = zip(*(histories[index] for index in group), strict=True)
            cache = self._context_cache.select_slots(torch.tensor([self._context_slots[key] for key in contexts]))
            self._prefill(cache, group_histories, [len(context) for context in contexts])
            slots = {index: slot for slot, history_index in enumerate(group) for index in readers[history_index]}
            for indices in self._split_into_batches(list(slots)):
                batch = [queries[index] for index in indices]
                starts = [len(query.context) + len(query.history) for query in batch]
                metadata = self._build_cache_metadata([query.tokens for query in batch], starts)
                # A noisy block overwrites its positions, so each query needs its own copy of the slot.
                batch_cache = cache.select_slots(torch.tensor([slots[index] for index in indices]), metadata.num_keys)
                yield indices, self._compute_hidden_states(batch, metadata, batch_cache)

    def _prefill(self, cache: KVCache, windows: Sequence[TokenTuple], starts: list[int]) -> None:
        """Write the states of the clean blocks `windows[i]` to slot `i`, from position `starts[i]`."""
        if any(windows):
            metadata = self._build_cache_metadata(windows, starts)
            self._compute_hidden_states([Query((), (), tokens, ()) for tokens in windows], metadata, cache)

    def _build_cache_metadata(self, windows: Sequence[TokenTuple], starts: list[int]) -> AttentionMetadata:
        block_size = self.model.config.block_size
        width = self._round_up_to_blocks(max(map(len, windows)))
        position_ids = torch.tensor(starts)[:, None] + torch.arange(width)
        ends = torch.tensor([start + len(tokens) for start, tokens in zip(starts, windows, strict=True)])
        key_lengths = torch.minimum((position_ids // block_size + 1) * block_size, ends[:, None])
        return AttentionMetadata.for_cache(
            to_device(position_ids, self.model.device),
            to_device(key_lengths, self.model.device),
            max(starts) + width,
            block_size,
            # Logits are never read before the last block: a query is one block, and a prefill reads none.
            num_skipped_queries=width - block_size,
            is_aligned=min(starts) == max(starts),
        )

    def _compute_hidden_states(
        self, queries: Sequence[Query], metadata: AttentionMetadata, cache: KVCache | None
    ) -> Tensor:
        width = metadata.position_ids.shape[1]
        input_ids = torch.tensor([query.tokens + (0,) * (width - len(query.tokens)) for query in queries])
        noise_levels = None
        if self.model.config.time_conditioning:
            noise_levels = torch.zeros(input_ids.shape)
            for levels, query in zip(noise_levels, queries, strict=True):
                levels[query.noised_span.start : query.noised_span.stop] = query.noise_level
        positions = [(index, column) for index, query in enumerate(queries) for column in query.columns]
        return self.model(
            input_ids,
            noise_levels=noise_levels,
            attention_metadata=metadata,
            past_key_values=cache,
            logits_to_keep=torch.tensor(positions, dtype=torch.long).view(-1, 2),
            output_logits=False,
        ).last_hidden_state
