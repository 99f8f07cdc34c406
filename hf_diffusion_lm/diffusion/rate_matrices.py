"""Rate matrices from Austin et al., D3PM, for `DiffusionLMConfig(process="matrix", rate_matrix=...)`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..validation import validate_integer, validate_number

MAX_MATRIX_VOCAB_SIZE = 4096


def validate_matrix_vocab_size(vocab_size: int) -> None:
    """Raise a `ValueError` if `vocab_size` is too large for a dense noise matrix."""
    if vocab_size > MAX_MATRIX_VOCAB_SIZE:
        raise ValueError(
            f"A dense noise matrix supports at most {MAX_MATRIX_VOCAB_SIZE:,} tokens, got vocab_size={vocab_size:,}. "
            "Use a smaller vocabulary, or absorbing, uniform or marginal noise."
        )


def _get_included_mask(vocab_size: int, excluded: Sequence[int]) -> Tensor:
    validate_matrix_vocab_size(vocab_size)
    return torch.ones(vocab_size, dtype=torch.float64).index_fill(0, torch.tensor(excluded, dtype=torch.long), 0)


def build_rate_matrix(jump_rates: Tensor) -> Tensor:
    """Return `jump_rates` with the diagonal that makes each row sum to 0."""
    jump_rates = jump_rates - jump_rates.diagonal().diag()
    return jump_rates - jump_rates.sum(-1).diag()


def gaussian_rates(vocab_size: int, bandwidth: float = 1.0, excluded: Sequence[int] = ()) -> Tensor:
    """Build a rate matrix for ordinal tokens: the rate from id `i` to id `j` is `exp(-(i - j)^2 / (2 bandwidth^2))`.

    Args:
        vocab_size (`int`): The number of tokens.
        bandwidth (`float`, defaults to 1.0): The standard deviation of a jump, in ids.
        excluded (`Sequence[int]`): Ids that the noise never produces, such as the mask and padding.

    Returns:
        `Tensor` of shape `[vocab_size, vocab_size]`: The float64 rate matrix.
    """
    validate_number("bandwidth", bandwidth, 0.1)
    included = _get_included_mask(vocab_size, excluded)
    ordinals = included.cumsum(0)
    kernel = torch.exp(-0.5 * ((ordinals[:, None] - ordinals) / bandwidth) ** 2)
    return build_rate_matrix(kernel * included.outer(included))


def neighbor_rates(embeddings: Tensor, neighbors: int = 5, excluded: Sequence[int] = ()) -> Tensor:
    """Build a symmetric rate matrix between each token and its nearest neighbors by Euclidean distance.

    Args:
        embeddings (`Tensor` of shape `[vocab_size, width]`): The embedding of each token.
        neighbors (`int`, defaults to 5): The number of neighbors of each token.
        excluded (`Sequence[int]`): Ids that the noise never produces, such as the mask and padding.

    Returns:
        `Tensor` of shape `[vocab_size, vocab_size]`: The float64 rate matrix.
    """
    if embeddings.ndim != 2 or not embeddings.isfinite().all():
        raise ValueError(f"embeddings must be finite and of shape [vocab_size, width], got {list(embeddings.shape)}.")
    included = _get_included_mask(len(embeddings), excluded)
    validate_integer("neighbors", neighbors, maximum=int(included.sum()) - 1)
    points = embeddings.detach().cpu().double()
    distances = torch.cdist(points, points).masked_fill(included == 0, torch.inf).fill_diagonal_(torch.inf)
    adjacency = torch.zeros_like(distances).scatter(1, distances.topk(neighbors, largest=False).indices, 1.0)
    return build_rate_matrix((adjacency + adjacency.T) / (2 * neighbors) * included.outer(included))


def mask_uniform_rates(
    vocab_size: int, mask_token_id: int, uniform_share: float = 0.2, excluded: Sequence[int] = ()
) -> Tensor:
    """Build a rate matrix whose jumps go to a uniformly sampled token or to the absorbing mask token.

    Args:
        vocab_size (`int`): The number of tokens, including the mask.
        mask_token_id (`int`): The id of the mask token.
        uniform_share (`float`, defaults to 0.2): The probability that a jump goes to a uniformly sampled token.
        excluded (`Sequence[int]`): Other ids that the noise never produces, such as padding.

    Returns:
        `Tensor` of shape `[vocab_size, vocab_size]`: The float64 rate matrix.
    """
    validate_integer("mask_token_id", mask_token_id, 0, vocab_size - 1)
    validate_number("uniform_share", uniform_share, 0, 0.99)
    included = _get_included_mask(vocab_size, [*excluded, mask_token_id])
    jump_rates = uniform_share * included.outer(included) / included.sum()
    jump_rates[:, mask_token_id] = 1 - uniform_share
    return build_rate_matrix(jump_rates)
