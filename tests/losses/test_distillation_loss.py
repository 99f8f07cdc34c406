"""The loss of self-distillation through time, against enumeration."""

import itertools
from dataclasses import replace

import pytest
import torch
from helpers.exact_reference import build_tiny_model, compute_kl
from helpers.factories import build_model
from torch.testing import assert_close

import hf_diffusion_lm as hd

MASK_ID = 3
LEVEL = 0.75


def predict_probs(model, noisy_ids, level):
    timesteps = torch.tensor([0, level, level, level]).double()[None]
    return model(torch.tensor([noisy_ids]), timesteps=timesteps).logits[0, :, :MASK_ID].softmax(-1)


def enumerate_expected_loss(student_probs, teacher, noisy_ids, level, step_size, step_count):
    """Return the expected sum of reverse KL divergences over the masked positions of `noisy_ids`."""
    masked_positions = [position for position, token in enumerate(noisy_ids) if token == MASK_ID]
    teacher_probs = predict_probs(teacher, noisy_ids, level)
    divergences = compute_kl(student_probs, teacher_probs)
    if step_count == 1:
        return divergences[masked_positions].sum()
    unmask_prob = step_size / level
    outcome_probs = torch.cat([unmask_prob * teacher_probs, torch.full((len(noisy_ids), 1), 1 - unmask_prob)], 1)
    loss = unmask_prob * divergences[masked_positions].sum()
    for tokens in itertools.product(range(MASK_ID + 1), repeat=len(masked_positions)):
        next_ids = torch.tensor(noisy_ids)
        next_ids[masked_positions] = torch.tensor(tokens, dtype=torch.long)
        loss += outcome_probs[masked_positions, list(tokens)].prod() * enumerate_expected_loss(
            student_probs, teacher, next_ids.tolist(), level - step_size, step_size, step_count - 1
        )
    return loss


@pytest.mark.parametrize(("time_conditioning", "teacher_step_count"), [(False, 2), (True, 2), (False, 3)])
@torch.no_grad()
def test_expected_loss_matches_enumeration(time_conditioning, teacher_step_count):
    teacher = build_tiny_model("absorbing", time_conditioning=time_conditioning)
    student = build_tiny_model("absorbing", time_conditioning=time_conditioning)
    student.lm_head.weight *= 0.7
    count = 20_000
    input_ids = torch.tensor([[1, 0, 2, 1]]).expand(count, -1)
    noisy_ids = [1, MASK_ID, MASK_ID, MASK_ID]
    batch = replace(
        student.corrupt(input_ids, labels=input_ids.index_fill(1, torch.tensor([0]), -100)),
        noisy_ids=torch.tensor([noisy_ids]).expand(count, -1),
        noise_levels=torch.full((count, 1), LEVEL).double(),
        uniform_weights=torch.ones(count, 1).double(),
    )
    loss_fn = hd.SelfDistillationLoss(
        student.config, teacher, num_inference_steps=2, num_teacher_steps=teacher_step_count
    )
    losses = student(noised_batch=batch, loss_fn=loss_fn, reduction="none").loss
    inputs = (predict_probs(student, noisy_ids, LEVEL), teacher, noisy_ids, LEVEL, 0.5 / teacher_step_count)
    tolerance = 4 * losses.std() / count**0.5
    assert abs(losses.mean() - enumerate_expected_loss(*inputs, teacher_step_count)) < tolerance
    assert abs(losses.mean() - enumerate_expected_loss(*inputs, 1)) > 3 * tolerance


@pytest.mark.parametrize("block_size", [None, 4])
def test_fused_gradient_equals_plain_gradient_on_a_padded_batch(block_size):
    teacher = build_model(block_size=block_size, max_position_embeddings=256).double()
    student = build_model(block_size=block_size, max_position_embeddings=256).double()
    input_ids = torch.randint(11, (4, 200))
    attention_mask = torch.arange(200) < torch.tensor([[8], [200], [12], [190]])
    batch = student.corrupt(input_ids, attention_mask)
    gradients = []
    for reduction in ("mean", "none"):
        generator = torch.Generator().manual_seed(0)
        loss_fn = hd.SelfDistillationLoss(student.config, teacher, num_inference_steps=2, generator=generator)
        loss = student(noised_batch=batch, loss_fn=loss_fn, reduction=reduction, num_items_in_batch=1).loss.sum()
        gradients.append(torch.autograd.grad(loss, list(student.parameters())))
    assert_close(*gradients)
    assert gradients[0][0].abs().max() > 1e-3
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_loss_is_zero_if_the_student_equals_a_teacher_that_unmasks_nothing():
    model = build_model().double()
    input_ids = torch.randint(11, (4, 16))
    loss_fn = hd.SelfDistillationLoss(model.config, model, num_inference_steps=10**9)
    assert model(input_ids, labels=input_ids, loss_fn=loss_fn).loss.abs() < 1e-12


def test_registered_loss_without_a_teacher_names_the_command():
    model = build_model(training_loss="sdtt").train()
    input_ids = torch.randint(11, (2, 8))
    with pytest.raises(ValueError, match="diffusion-lm distill"):
        model(input_ids, labels=input_ids)
