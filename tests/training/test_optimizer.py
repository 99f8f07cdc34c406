"""Muon."""

import pytest
import torch
from torch.testing import assert_close

from hf_diffusion_lm.training.optimizer import orthogonalize_matrices


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_orthogonalization_matches_torch_muon(shape):
    weight = torch.nn.Parameter(torch.zeros(shape))
    weight.grad = torch.randn(shape)
    torch.optim.Muon([weight], lr=1, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    assert_close(-0.2 * 8 * orthogonalize_matrices(weight.grad[None])[0], weight.detach(), rtol=0, atol=0.04)
