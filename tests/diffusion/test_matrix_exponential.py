import pytest
import torch
from helpers.exact_reference import CYCLIC_RATES
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.diffusion.matrix_exponential import (
    SpectralExponential,
    SquaringExponential,
    build_matrix_exponential,
)

# A chain with equal rates has a repeated eigenvalue with one eigenvector.
DEFECTIVE_CHAIN = torch.diag(torch.ones(5), 1) - torch.diag(torch.tensor([1.0] * 5 + [0]))


@pytest.mark.parametrize(
    ("rates", "expected_class"),
    [
        (hd.gaussian_rates(9, excluded=[2]), SpectralExponential),
        (hd.mask_uniform_rates(200, 199, excluded=[3]), SpectralExponential),
        (torch.tensor(CYCLIC_RATES, dtype=torch.float64), SpectralExponential),
        (DEFECTIVE_CHAIN.double(), SquaringExponential),
    ],
    ids=["symmetric", "mask_uniform", "complex", "defective"],
)
@pytest.mark.parametrize("transpose", [False, True])
def test_products_equal_the_matrix_exponential(rates, expected_class, transpose):
    exponential, gap = build_matrix_exponential(rates)
    elapsed = torch.tensor([0, 1e-9, 0.3, 2.7, 60], dtype=torch.float64)
    vectors = torch.rand(5, len(rates), dtype=torch.float64)
    matrices = torch.linalg.matrix_exp(elapsed[:, None, None] * rates / gap)
    expected = (vectors[:, None] @ (matrices.mT if transpose else matrices))[:, 0]
    assert isinstance(exponential, expected_class)
    assert_close(exponential.multiply(vectors, elapsed, transpose), expected, rtol=1e-8, atol=1e-10)
