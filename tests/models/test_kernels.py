"""Each optimized kernel against the plain torch formula."""

import pytest
import torch
import torch.nn.functional as F
from helpers.factories import build_model
from torch.testing import assert_close

from hf_diffusion_lm.models import kernels, loss_mixin, matmul

MATMUL_TOLERANCE = {"rtol": 1e-4, "atol": 1e-3}


@pytest.fixture
def amd_avx512(monkeypatch):
    """Select kernels as on an AMD processor with AVX-512."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    monkeypatch.setattr(matmul, "get_amd_vector_bits", lambda: 512)


@pytest.mark.parametrize(("in_features", "out_features"), [(96, 400), (400, 96)])
def test_onednn_linear_matches_default_output_and_gradients(amd_avx512, in_features, out_features):
    shapes = [(4, 50, in_features), (out_features, in_features), (out_features,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    actual = matmul.linear(*inputs)
    expected = F.linear(*inputs)
    assert "OneDnn" in actual.grad_fn.name()
    assert_close(actual, expected, **MATMUL_TOLERANCE)
    grad_output = expected.detach() / 100
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
    assert_close(actual_gradients, torch.autograd.grad(expected, inputs, grad_output), **MATMUL_TOLERANCE)


@pytest.mark.parametrize("allow_transposed", [False, True])
@torch.no_grad()
def test_swapped_linear_matches_default(amd_avx512, allow_transposed):
    inputs = torch.randn(2, 5, 512)
    weight = torch.randn(600, 512)
    bias = torch.randn(600)
    assert matmul.select_kernel(inputs, weight) == "swapped"
    actual = matmul.linear(inputs, weight, bias, allow_transposed)
    assert_close(actual, F.linear(inputs, weight, bias), **MATMUL_TOLERANCE)
    assert actual.is_contiguous() != allow_transposed


@torch.no_grad()
def test_accumulate_linear_gradients_adds_weight_gradient_and_returns_input_gradient(amd_avx512):
    inputs = torch.randn(64, 512)
    weight = torch.randn(600, 512)
    grad_output = torch.randn(64, 600)
    grad_weight = torch.ones(600, 512)
    grad_inputs = matmul.accumulate_linear_gradients_(grad_weight, grad_output, inputs, weight)
    assert_close(grad_inputs, grad_output @ weight, **MATMUL_TOLERANCE)
    assert_close(grad_weight, 1 + grad_output.T @ inputs, **MATMUL_TOLERANCE)


def test_aligned_linear_matches_default():
    arguments = (torch.randn(5, 8), torch.randn(70, 8), torch.randn(70))
    assert_close(matmul.aligned_linear(*arguments), F.linear(*arguments))


def test_squared_relu_matches_formula_and_its_gradient():
    inputs = torch.randn(20, requires_grad=True)
    grad_output = torch.randn(20)
    actual = kernels.squared_relu_(inputs)
    expected = inputs.relu() ** 2
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, inputs, grad_output), torch.autograd.grad(expected, inputs, grad_output))


def test_rotary_embedding_gradient_matches_finite_differences():
    angles = torch.randn(5, 3).double()
    states = torch.randn(5, 6).double().requires_grad_()
    assert torch.autograd.gradcheck(kernels.apply_rotary_pos_emb, (states, angles.cos().tile(2), angles.sin()))


def test_bf16_attention_matches_sdpa():
    query, key, value = torch.randn(3, 2, 2, 20, 8).bfloat16().requires_grad_()
    mask = torch.rand(2, 1, 1, 20) < 0.7
    expected = F.scaled_dot_product_attention(query, key, value, mask)
    assert_close(kernels.compute_attention(query, key, value, mask), expected, rtol=0, atol=0.03)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_block_mask_gives_same_losses_as_dense_mask(monkeypatch):
    model = build_model(block_size=4)
    batch = model.corrupt(torch.randint(10, (3, 30)), torch.rand(3, 30) < 0.8)
    expected = model.compute_block_losses(batch)

    flex_calls = []
    flex_attention = kernels.flex_attention

    def record_flex_call(*args, **kwargs):
        flex_calls.append(args)
        return flex_attention(*args, **kwargs)

    monkeypatch.setattr(kernels, "flex_attention", record_flex_call)
    monkeypatch.setattr(loss_mixin, "supports_flex_attention", lambda *_: True)
    monkeypatch.setattr(model, "get_layers", list)  # Select the compiled code path, but run the layers eagerly.
    model.compile()
    assert_close(model.compute_block_losses(batch), expected, rtol=1e-5, atol=1e-5)
    assert len(flex_calls) == model.config.num_hidden_layers
