"""An embedding of how often each token occurs in a sequence.

Attention averages, so it learns slowly to count: for example, whether each ring of a molecule is closed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention_metadata import AttentionMetadata
from .cache import KVCache

_OUTPUT_SCALE = 0.3  # the sum has one term for each token of the vocabulary


class TokenCountEmbedding(nn.Module):
    """Sums one learned vector for each token of the vocabulary, selected by its count.

    Args:
        vocab_size (`int`): The number of tokens.
        max_count (`int`): Higher counts share this one's vector.
        hidden_size (`int`): The width of the vectors.
    """

    def __init__(self, vocab_size: int, max_count: int, hidden_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.max_count = max_count
        self.weight = nn.Parameter(torch.empty(vocab_size * (max_count + 1), hidden_size))

    def forward(self, input_ids: Tensor, metadata: AttentionMetadata, cache: KVCache | None) -> Tensor:
        """Embed the counts of `input_ids` `[batch_size, n]`. Returns `[batch_size, 1, hidden_size]`."""
        is_token = metadata.padding_mask
        if cache is not None:  # the input is a window of the sequence
            assert metadata.key_lengths is not None
            buffer = cache.write("input_ids", input_ids[:, None, :, None], metadata)
            input_ids = buffer[metadata.get_slots(len(input_ids)), 0, : metadata.num_keys, 0]
            positions = torch.arange(metadata.num_keys, device=input_ids.device)
            is_token = positions < metadata.key_lengths.amax(1, keepdim=True)
        increments = torch.ones_like(input_ids) if is_token is None else is_token.to(input_ids.dtype)
        counts = input_ids.new_zeros(len(input_ids), self.vocab_size).scatter_add(1, input_ids.long(), increments)
        offsets = torch.arange(self.vocab_size, device=counts.device) * (self.max_count + 1)
        return F.embedding(offsets + counts.clamp(max=self.max_count), self.weight).sum(1, keepdim=True) * _OUTPUT_SCALE
