"""For absorbing models: the exact likelihood under an unmasking order, and a tighter bound from several orders."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from .. import distributed
from ..devices import use_cpu_default_device
from ..diffusion.rng import bits_to_uniform, splitmix64
from ..models.eval_mode import eval_mode
from ..models.head import iter_logit_chunks
from ..models.modeling import DiffusionLM
from ..validation import MAX_BATCH_SIZE, validate_choice, validate_integer
from .batching import collate_windows
from .results import Score
from .sequences import PromptInputs, SequenceInputs, Window, read_sequences
from .stratification import MAX_SEED

ORDERS = ("left_to_right", "right_to_left", "random")
MAX_NUM_ORDERS = 2**16

Order = str | Sequence[int] | Tensor


def validate_absorbing_model(model: DiffusionLM, feature_name: str) -> None:
    """Raise `ValueError` unless `model` uses the absorbing process, which `feature_name` requires."""
    process_name = getattr(model.config, "process", None)
    if process_name is None:
        raise ValueError(
            f"{feature_name} requires a DiffusionLM, got {type(model).__name__}. "
            "Convert it with DiffusionLM.from_backbone."
        )
    if not model.process.is_absorbing:
        raise ValueError(f"{feature_name} requires absorbing noise, but the model has process={process_name!r}.")


def validate_order(model: DiffusionLM, order: Order, num_orders: int) -> None:
    """Raise `ValueError` unless `evaluate_orders` supports these arguments."""
    validate_absorbing_model(model, "An unmasking order")
    if isinstance(order, str):
        validate_choice("order", order, ORDERS)
    validate_integer("num_orders", num_orders, maximum=MAX_NUM_ORDERS)
    if num_orders > 1 and not (isinstance(order, str) and order == "random"):
        raise ValueError(f"num_orders={num_orders} requires order='random'.")


@use_cpu_default_device()
def evaluate_orders(
    model: DiffusionLM,
    sequences: SequenceInputs,
    order: Order = "left_to_right",
    num_orders: int = 1,
    batch_size: int = 16,
    seed: int = 0,
    *,
    prompts: PromptInputs | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    progress: bool = False,
    across_ranks: bool = False,
) -> Score:
    """Score sequences by unmasking one token per forward pass.

    A fixed order `s` gives the exact negative log-likelihood of the sampler that follows it,
    `-log p_s(x) = -sum_i log p(x[s_i] | x[s_1], ..., x[s_(i-1)])`. Random orders give `-log mean_s p_s(x)`, whose
    expectation is the continuous-time NELBO for one order, and decreases to the exact value as `num_orders` grows.
    The blocks of a block model are unmasked left to right, and `order` applies within each.

    Args:
        model (`DiffusionLM`): A model with the absorbing process.
        sequences: As in `evaluate_nelbo`.
        order (`str` or `Sequence[int]`, *optional*, defaults to `"left_to_right"`): `"left_to_right"`,
            `"right_to_left"`, `"random"`, or a permutation of the scored tokens' indices.
        num_orders (`int`, *optional*, defaults to 1): The number of random orders.
        batch_size (`int`, *optional*, defaults to 16): The number of partially masked copies in a forward pass.
        seed (`int`, *optional*, defaults to 0): The seed of the random orders.
        prompts (*optional*): As in `evaluate_nelbo`.
        tokenizer (`PreTrainedTokenizerBase`, *optional*): Defaults to the model's tokenizer.
        progress (`bool`, *optional*, defaults to `False`): Whether to show a progress bar.
        across_ranks (`bool`, *optional*, defaults to `False`): As in `evaluate_nelbo`.

    Returns:
        `Score`: Nats per sequence and per token.
    """
    validate_order(model, order, num_orders)
    validate_integer("batch_size", batch_size, maximum=MAX_BATCH_SIZE)
    validate_integer("seed", seed, minimum=0, maximum=MAX_SEED)
    data = read_sequences(model, sequences, tokenizer, prompts)
    per_sequence = torch.zeros(len(data.token_counts), dtype=torch.float64)
    shard_index, shard_count = distributed.get_shard_info(across_ranks)
    windows = data.windows[shard_index::shard_count]
    with eval_mode(model):
        for window in tqdm(windows, desc="Evaluating", disable=not progress, leave=False):
            window_key = splitmix64(splitmix64(torch.tensor(seed), window.sequence_index), window.window_index)
            keys = splitmix64(window_key, torch.arange(num_orders))
            log_likelihoods = _compute_log_likelihoods(model, window, order, keys, batch_size)
            per_sequence[window.sequence_index] -= log_likelihoods.logsumexp(0) - math.log(num_orders)
    if across_ranks:
        distributed.all_reduce_sum(per_sequence)
    return data.build_score(per_sequence)


def _compute_unmasking_levels(order: Order, block_indices: Tensor, keys: Tensor) -> Tensor:
    """Return the noise level `(num_orders, token_count)` at which each scored token is unmasked, highest first."""
    token_count = len(block_indices)
    token_indices = torch.arange(token_count)
    if isinstance(order, str):
        if order == "random":
            return bits_to_uniform(splitmix64(keys[:, None], token_indices))
        steps = token_indices if order == "left_to_right" else token_indices.flip(0)
    elif sorted(map(int, order)) == token_indices.tolist():
        steps = torch.as_tensor(order).cpu().argsort()
    else:
        raise ValueError(
            f"order must list each of 0 to {token_count - 1} once: the sequence has {token_count} scored tokens."
        )
    block_starts = torch.searchsorted(block_indices, block_indices)
    steps_in_block = (block_indices * token_count + steps).argsort().argsort() - block_starts
    return (1 - steps_in_block.double() / block_indices.bincount()[block_indices])[None]


def _compute_log_likelihoods(model: DiffusionLM, window: Window, order: Order, keys: Tensor, batch_size: int) -> Tensor:
    """Return the log-likelihood `(num_orders,)` of one window under each order."""
    clean_ids, loss_mask, _, class_labels = collate_windows(model, [window])
    length = clean_ids.shape[1]
    positions = loss_mask[0].nonzero()[:, 0]
    block_size = model.config.block_size or length
    block_indices = torch.arange(length) // block_size
    unmasking_levels = _compute_unmasking_levels(order, block_indices[positions], keys)
    levels_by_position = unmasking_levels.new_zeros(len(unmasking_levels), length)
    levels_by_position[:, positions] = unmasking_levels

    losses = []
    # One step is one token of one order.
    for steps in torch.arange(unmasking_levels.numel()).split(batch_size):
        noise_levels = unmasking_levels.flatten()[steps, None]
        target_positions = positions[steps % len(positions)]
        in_target_block = loss_mask & (block_indices == block_indices[target_positions, None])
        is_masked = in_target_block & (levels_by_position[steps // len(positions)] <= noise_levels)
        # Later blocks cannot affect the targets.
        end = (int(target_positions.max()) // block_size + 1) * block_size
        hidden_states = model(
            torch.where(is_masked, model.config.mask_token_id, clean_ids)[:, :end],
            class_labels=None if class_labels is None else class_labels.expand(len(steps)),
            noise_levels=noise_levels * in_target_block[:, :end],
            logits_to_keep=torch.stack([torch.arange(len(steps)), target_positions], 1),
            output_logits=False,
        ).last_hidden_state
        for logits, chunk in iter_logit_chunks(model, hidden_states):
            targets = clean_ids[0, target_positions[chunk]].to(logits.device)
            losses.append(F.cross_entropy(model.process.mask_excluded_logits_(logits), targets, reduction="none"))
    log_likelihoods = -torch.cat(losses).cpu().double().view_as(unmasking_levels).sum(1)
    buckets = model.config.get_length_buckets()
    return log_likelihoods if buckets is None else log_likelihoods - buckets.compute_width_loss(loss_mask, None)
