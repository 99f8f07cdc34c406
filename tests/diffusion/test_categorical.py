import math

import pytest
import torch

import hf_diffusion_lm as hd
from hf_diffusion_lm.diffusion.categorical import INVALID_TOKEN_ID, blockwise_argmax, sample_categorical

VOCAB_SIZES = pytest.mark.parametrize("vocab_size", [7, 50_000])


@VOCAB_SIZES
def test_sample_categorical_matches_inverse_cdf(vocab_size):
    weights = torch.rand(200, vocab_size) ** 8
    uniforms = torch.rand(200, dtype=torch.float64)
    token_ids = sample_categorical(weights, uniforms)[:, None]
    cumulative_weights = weights.double().cumsum(-1)
    upper_bounds = cumulative_weights.gather(1, token_ids)[:, 0] / cumulative_weights[:, -1]
    lower_bounds = upper_bounds - weights.gather(1, token_ids)[:, 0] / cumulative_weights[:, -1]
    assert (lower_bounds - 1e-7 <= uniforms).all()
    assert (uniforms <= upper_bounds + 1e-7).all()


@VOCAB_SIZES
@pytest.mark.parametrize("weight", [0.0, math.nan])
def test_sample_categorical_without_finite_mass_returns_invalid_token_id(vocab_size, weight):
    weights = torch.zeros(2, vocab_size)
    weights[0, 5] = 1
    weights[1] = weight
    assert sample_categorical(weights, torch.rand(2, dtype=torch.float64)).tolist() == [5, INVALID_TOKEN_ID]


@VOCAB_SIZES
def test_blockwise_argmax_matches_argmax_and_marks_fully_masked_rows(vocab_size):
    logits = torch.randn(20, vocab_size)
    logits[3] = -math.inf
    expected = logits.argmax(-1)
    expected[3] = INVALID_TOKEN_ID
    assert torch.equal(blockwise_argmax(logits), expected)


def test_sampling_from_bf16_logits_draws_long_tail_at_expected_rate():
    mask_token_id = 50_000
    length = 4000
    logits = torch.zeros(mask_token_id + 1, dtype=torch.bfloat16)
    logits[0] = 14
    scheduler = hd.DiscreteDiffusionScheduler(vocab_size=mask_token_id + 1, mask_token_id=mask_token_id)
    scheduler.set_timesteps(1000)
    token_ids = torch.full((1, length), mask_token_id)

    def predict(output_mask):
        yield logits.repeat(int(output_mask.sum()), 1)

    for t in scheduler.timesteps:
        token_ids = scheduler.step(predict, t, token_ids).prev_sample
    expected_tail_count = length * 49_999 / (49_999 + math.exp(14))
    assert token_ids.max() < mask_token_id
    assert abs(int((token_ids > 0).sum()) - expected_tail_count) < 4 * expected_tail_count**0.5
