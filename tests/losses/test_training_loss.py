"""`forward(labels=...)`: the chunked head, mixed precision, and the noise that training applies."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers.factories import build_model, compute_loss_and_gradients
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import hf_diffusion_lm as hd
from hf_diffusion_lm.diffusion import process as process_module

PROCESS_NAMES = pytest.mark.parametrize("process", ["absorbing", "uniform"])


class LargestTensorRecorder(TorchDispatchMode):
    """Records the element count of the largest tensor that an operator returns."""

    max_numel = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        if isinstance(output, torch.Tensor):
            self.max_numel = max(self.max_numel, output.numel())
        return output


def use_smallest_chunks(monkeypatch):
    monkeypatch.setattr(process_module, "CHUNK_ENTRIES", 1)
    assert len(process_module.split_into_chunks(200, 12, torch.device("cpu"))) > 1


@PROCESS_NAMES
@pytest.mark.parametrize("has_head_hook", [False, True])
def test_chunked_loss_and_gradients_match_unchunked(process, has_head_hook, monkeypatch):
    model = build_model(process).double().train()
    input_ids = torch.randint(11, (16, 32))
    expected = compute_loss_and_gradients(model, input_ids)
    if has_head_hook:  # Sharding and offloading install such hooks.
        model.lm_head.register_forward_pre_hook(lambda *_: None)
    use_smallest_chunks(monkeypatch)
    assert_close(compute_loss_and_gradients(model, input_ids), expected)


def test_chunk_of_padding_rows_alone_adds_no_loss(monkeypatch):
    """130 scored positions are padded to 192 rows, so the second chunk of 140 has no scored position."""
    model = build_model().double()
    input_ids = torch.randint(11, (10, 13))
    batch = replace(model.corrupt(input_ids), noisy_ids=torch.full_like(input_ids, 11))
    expected = compute_loss_and_gradients(model, input_ids, noised_batch=batch)
    monkeypatch.setattr(process_module, "CHUNK_ENTRIES", 140 * 12)
    assert_close(compute_loss_and_gradients(model, input_ids, noised_batch=batch), expected)


def test_chunked_loss_supports_scaled_and_repeated_backward(monkeypatch):
    use_smallest_chunks(monkeypatch)
    model = build_model().double()
    input_ids = torch.randint(11, (16, 32))
    loss = model(input_ids, labels=input_ids).loss
    loss.backward(retain_graph=True)
    expected = [4 * parameter.grad for parameter in model.parameters()]
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    assert_close([parameter.grad for parameter in model.parameters()], expected)


@PROCESS_NAMES
def test_training_evaluation_and_generation_never_allocate_dense_logits(process):
    vocab_size = 20_000
    model = build_model(process, vocab_size=vocab_size)
    input_ids = torch.randint(1000, (32, 32))
    with LargestTensorRecorder() as recorder:
        compute_loss_and_gradients(model, input_ids)
        hd.evaluate_nelbo(model, input_ids, 2, batch_size=32)
        model.generate(num_return_sequences=32, num_inference_steps=2)
    assert vocab_size < recorder.max_numel < input_ids.numel() * vocab_size / 7


@PROCESS_NAMES
def test_fully_ignored_labels_give_zero_loss_and_zero_gradient_for_every_parameter(process):
    model = build_model(process).train()
    input_ids = torch.randint(11, (2, 8))
    loss, gradients = compute_loss_and_gradients(model, input_ids, labels=torch.full_like(input_ids, -100))
    assert loss == 0
    assert all((gradient == 0).all() for gradient in gradients.values())


def test_training_keeps_conditioning_tokens_clean_and_drops_class_labels_at_configured_rates():
    model = build_model("uniform", num_classes=3).train()
    input_ids = torch.randint(12, (2000, 16))
    recorded = {}
    model.conditioning.register_forward_pre_hook(
        lambda _, inputs: recorded.update(noise_levels=inputs[0], class_labels=inputs[1])
    )
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: recorded.update(noisy_ids=inputs[0]))
    model(input_ids, labels=input_ids, class_labels=torch.zeros(2000, dtype=torch.long))
    conditioning_mask = recorded["noise_levels"] == 0
    assert torch.equal(recorded["noisy_ids"][conditioning_mask], input_ids[conditioning_mask])
    assert 0.15 < conditioning_mask.any(1).float().mean() < 0.23
    assert 0.07 < (recorded["class_labels"] == 3).float().mean() < 0.13


@PROCESS_NAMES
def test_bf16_autocast_loss_and_gradient_are_close_to_float32(process):
    model = build_model(process, vocab_size=5000)
    input_ids = torch.randint(4000, (32, 32))
    expected_loss, expected_gradients = compute_loss_and_gradients(model, input_ids)
    with torch.autocast("cpu", torch.bfloat16):
        loss, gradients = compute_loss_and_gradients(model, input_ids)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=0.01)
    similarity = F.cosine_similarity(
        gradients["lm_head.weight"].flatten(), expected_gradients["lm_head.weight"].flatten(), 0
    )
    assert similarity > 0.99
    assert model.bfloat16().generate().shape == (1, 32)
