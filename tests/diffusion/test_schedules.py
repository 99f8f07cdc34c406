import math

import pytest
import torch
from helpers.exact_reference import ExactReference, build_tiny_model

from hf_diffusion_lm.diffusion.configuration import ProcessConfig


@pytest.mark.parametrize("noise_schedule", ["linear", "cosine", "polynomial", "mutual_information"])
def test_schedule_increases_strictly_from_exactly_0_to_exactly_1(noise_schedule):
    config = ProcessConfig(vocab_size=5, process="uniform", noise_schedule=noise_schedule)
    levels = config.apply_schedule(torch.linspace(0, 1, 1001, dtype=torch.float64))
    assert levels[0] == 0
    assert levels[-1] == 1
    assert (levels.diff() > 0).all()


@pytest.mark.parametrize("name", ["absorbing", "uniform", "gaussian"])
def test_mutual_information_schedule_decreases_information_linearly(name):
    model = build_tiny_model(name, noise_schedule="mutual_information")
    reference = ExactReference(model, 1, alpha=lambda t: 1 - model.config.apply_schedule(t))
    num_clean_tokens = reference.allowed.sum()
    frequencies = reference.allowed[:, None] / num_clean_tokens
    for t in (0.1, 0.5, 0.8):
        joint = frequencies * reference.transition(0, t)
        information = torch.xlogy(joint, joint / (frequencies * joint.sum(0)).clamp(min=1e-200)).sum()
        assert float(information) == pytest.approx((1 - t) * math.log(num_clean_tokens), abs=3e-3)
