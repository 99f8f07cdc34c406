"""The sampled mask estimator against the enumerated one."""

import pytest
import torch

import hf_diffusion_lm as hd
from hf_diffusion_lm.evaluation.continuations.mask_design import build_mask_design
from hf_diffusion_lm.evaluation.results import compute_stderr

LENGTH = 9


def compute_losses(masks):
    """Losses that depend on the position, on its neighbor and on the number of masks, as a model's do."""
    difficulty = torch.arange(LENGTH).double() % 4
    return difficulty * (1 + masks.roll(1, 1)) + masks.double().mean(1, keepdim=True).square()


@pytest.mark.parametrize(("num_samples", "num_timesteps"), [(8, None), (16, None), (32, None), (32, 4)])
def test_sampled_estimate_is_unbiased_and_its_stderr_is_calibrated(num_samples, num_timesteps):
    config = hd.DiffusionLMConfig(vocab_size=4, num_train_timesteps=num_timesteps)
    enumeration = build_mask_design(config, LENGTH, 2**LENGTH - 1, 0)
    expected, _ = enumeration.estimate(compute_losses(enumeration.masks))
    designs = [build_mask_design(config, LENGTH, num_samples, key) for key in range(600)]
    assert len(designs[0].masks) <= num_samples
    estimates, variances = torch.tensor([design.estimate(compute_losses(design.masks)) for design in designs]).T
    assert abs(estimates.mean() - expected) < 4 * compute_stderr(estimates)
    assert 0.85 < variances.mean().sqrt() / estimates.std() < 1.5


def test_losses_that_depend_only_on_the_position_have_no_variance():
    design = build_mask_design(hd.DiffusionLMConfig(vocab_size=4), LENGTH, 16, 0)
    losses = torch.rand(LENGTH, dtype=torch.float64)
    assert design.estimate(losses.expand_as(design.masks)) == pytest.approx((losses.sum().item(), 0))
