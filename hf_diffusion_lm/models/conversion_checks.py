"""Verifies that a converted backbone computes what a diffusion model requires."""

import torch
from torch import Tensor

from ..losses.corruption import NoisedBatch
from .base import DiffusionPreTrainedModel
from .cache import KVCache
from .eval_mode import eval_mode
from .network_inputs import build_network_inputs

_PROBE_LENGTH = 6


def build_probe(vocab_size: int) -> Tensor:
    """Return a short sequence from the middle of the vocabulary, where special tokens are unlikely."""
    return torch.arange(vocab_size // 2, vocab_size // 2 + _PROBE_LENGTH, device="cpu")[None] % vocab_size


def _get_tolerance(expected: Tensor, relative_tolerance: float) -> float:
    return max(relative_tolerance, 8 * torch.finfo(expected.dtype).eps) * float(expected.abs().max())


@torch.no_grad()
def verify_conversion(model: DiffusionPreTrainedModel, probe: Tensor, expected_logits: Tensor) -> None:
    """Raise a `ValueError` unless `model` gives the backbone's logits, is bidirectional and ignores padding."""
    model_type = model.config.backbone.model_type
    logits = model(probe, timesteps=0.0).logits[..., : expected_logits.shape[-1]]
    expected_logits = expected_logits.to(logits.device)
    difference = logits[:, 1:] - expected_logits[:, :-1] if model.config.shift_logits else logits - expected_logits
    error = float(difference.abs().max())
    tolerance = _get_tolerance(expected_logits, 1e-3)
    if not error <= tolerance:
        raise ValueError(
            f"The head of a {model_type!r} model is more than a projection: "
            f"splitting it changes the logits by {error:.3g} (tolerance {tolerance:.3g})."
        )
    edited_probe = torch.cat([probe[:, :-1], probe[:, :1]], 1)
    if torch.equal(model(edited_probe, timesteps=0.0).logits[:, 1, : logits.shape[-1]], logits[:, 1]):
        raise ValueError(f"A {model_type!r} model stays causal: its attention cannot be made bidirectional.")
    if getattr(model, "is_loaded_in_8bit", False):
        return  # LLM.int8() selects outlier features over the whole batch, padding included
    attention_mask = torch.arange(_PROBE_LENGTH) < torch.tensor([[_PROBE_LENGTH], [_PROBE_LENGTH - 1]])
    padded_logits = model(probe.expand(2, -1), attention_mask, timesteps=0.0).logits[1, :-1]
    if not (padded_logits - model(probe[:, :-1], timesteps=0.0).logits[0]).abs().max() <= tolerance:
        raise ValueError(f"A {model_type!r} model cannot be a backbone: padding changes the logits of other tokens.")


def verify_blocks(model: DiffusionPreTrainedModel) -> None:
    """Raise a `ValueError` if the backbone ignores the mask, the positions or the cache, which would leak targets."""
    config = model.config
    if config.causal_context:
        return  # only checkpoint adapters set it, and it has no `past_key_values` to compare with
    block_size = config.block_size
    probe = build_probe(config.vocab_size)
    levels = torch.zeros(1, _PROBE_LENGTH // 2)
    batch = NoisedBatch(probe, probe, None, probe >= 0, None, levels, None, levels, levels, _PROBE_LENGTH)
    options = {"timesteps": 0.0, "output_logits": False}
    try:
        config.block_size = 2
        with eval_mode(model):
            expected = model(probe, **options).last_hidden_state[0, -2:]
            cache = KVCache()
            model(probe[:, :-2], past_key_values=cache, **options)
            cached = model(probe[:, -2:], past_key_values=cache, **options).last_hidden_state[0]
            inputs = build_network_inputs(config, batch, batch.loss_mask.nonzero(), model.device)
            with_clean_copy = model(**inputs._asdict(), output_logits=False).last_hidden_state[-2:]
    finally:
        config.block_size = block_size
    error = float((torch.stack([cached, with_clean_copy]) - expected).abs().max())
    tolerance = _get_tolerance(expected, 0.01)
    if not error <= tolerance:
        raise ValueError(
            f"block_size={block_size} is unsupported for model_type={config.backbone.model_type!r}: cached, uncached "
            f"and training hidden states differ by {error:.3g} (tolerance {tolerance:.3g})."
        )
