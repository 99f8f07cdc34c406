"""The block diffusion loss against its definition: a sum over blocks, each conditioned on the clean blocks before."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers.exact_reference import ExactReference, build_tiny_model
from helpers.factories import (
    BLOCK_MODEL_NAMES,
    build_backbone,
    build_block_model,
    build_model,
    compute_loss_and_gradients,
    record_forward_lengths,
)
from torch.testing import assert_close

import hf_diffusion_lm as hd

TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}  # Rotary angles and noise levels are float32.


@pytest.mark.parametrize("name", BLOCK_MODEL_NAMES)
@pytest.mark.parametrize("block_size", [1, 2, 5])
@torch.no_grad()
def test_training_logits_depend_only_on_noisy_block_and_preceding_clean_blocks(name, block_size):
    model = build_block_model(name, block_size)
    length = 13
    batch = model.corrupt(torch.randint(10, (6, length)))
    logit_chunks = []
    with model.lm_head.register_forward_hook(lambda module, inputs, output: logit_chunks.append(output.clone())):
        model(noised_batch=batch)

    expected = []
    for block_index, start in enumerate(range(0, length, block_size)):
        block = slice(start, min(start + block_size, length))
        # This input contains neither the block's clean tokens nor any later block.
        input_ids = torch.cat([batch.clean_ids[:, :start], batch.noisy_ids[:, block]], 1)
        noise_levels = batch.noise_levels[:, block_index, None] * (torch.arange(block.stop) >= start)
        expected.append(model(input_ids, noise_levels=noise_levels).logits[:, block])
    output_mask = (batch.loss_mask & model.process.get_noisy_mask(batch.noisy_ids))[:, :length]
    assert_close(torch.cat(logit_chunks), torch.cat(expected, 1)[output_mask], **TOLERANCE)


@torch.no_grad()
def test_training_skips_blocks_and_positions_that_cannot_affect_the_loss():
    model = build_model(block_size=4)
    input_ids = torch.randint(10, (1, 24))
    lengths = record_forward_lengths(model)
    last_mlp_row_counts = []
    model.trunk.layers[-1].up.register_forward_hook(lambda *hook_args: last_mlp_row_counts.append(len(hook_args[2])))
    model(input_ids, labels=input_ids.masked_fill(torch.arange(24) < 9, -100))
    # The clean copy omits the last block, and the noisy copy omits the two blocks that lie inside the prompt.
    assert lengths == [20 + 16]
    assert last_mlp_row_counts[0] <= 15


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_single_block_matches_full_attention_model(process):
    full_model = build_model(process).double()
    block_model = build_model(process, block_size=32).double()
    input_ids = torch.randint(10, (3, 32))
    assert_close(block_model(input_ids, timesteps=0.5).logits, full_model(input_ids, timesteps=0.5).logits, **TOLERANCE)
    options = {"max_new_tokens": 20, "seed": 0, "num_inference_steps": 7}
    prompt_ids = input_ids[:, :5]
    assert torch.equal(block_model.generate(prompt_ids, **options), full_model.generate(prompt_ids, **options))
    actual = hd.evaluate_nelbo(block_model, input_ids, 256, batch_size=256)
    expected = hd.evaluate_nelbo(full_model, input_ids, 256, batch_size=256)
    assert abs(actual.nelbo - expected.nelbo) < 4 * (actual.stderr + expected.stderr)


def test_block_size_1_gives_autoregressive_likelihood():
    model = build_model(block_size=1).double()
    input_ids = torch.randint(11, (3, 9))
    logits = [model(F.pad(input_ids[:, :length], (0, 1), value=11)).logits[:, -1, :11] for length in range(9)]
    expected = F.cross_entropy(torch.stack(logits, 2), input_ids)
    assert_close(model(input_ids, labels=input_ids).loss, expected, **TOLERANCE)
    assert hd.evaluate_nelbo(model, input_ids, 2).nelbo == pytest.approx(expected.item())
    assert hd.evaluate_orders(model, input_ids, "right_to_left").nats_per_token == pytest.approx(expected.item())


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen3"])
def test_causal_backbone_with_block_size_1_keeps_its_likelihood(model_type):
    backbone, tokenizer = build_backbone(model_type)
    model = hd.DiffusionLM.from_backbone(backbone, tokenizer, block_size=1)
    input_ids = torch.randint(50, (2, 12))
    logits = backbone(input_ids).logits
    logits = model.process.mask_excluded_logits_(F.pad(logits, (0, model.config.vocab_size - logits.shape[-1])))
    expected = F.cross_entropy(logits[:, :-1].mT, input_ids[:, 1:])
    labels = input_ids.masked_fill(torch.arange(12) == 0, -100)
    assert_close(model(input_ids, labels=labels).loss, expected, **TOLERANCE)


@pytest.mark.parametrize("name", ["absorbing", "time-conditioned absorbing", "uniform", "gaussian"])
@pytest.mark.parametrize("num_timesteps", [None, 3])
@torch.no_grad()
def test_block_nelbo_and_loss_match_enumeration(name, num_timesteps):
    model = build_tiny_model(name, block_size=2, num_train_timesteps=num_timesteps)
    sequence = (1, 0, 2, 2, 1)
    expected = 0.0
    for start in (0, 2, 4):
        block = sequence[start : start + 2]
        terms = ExactReference(model, len(block), sequence[:start]).compute_nelbo_terms(block, num_timesteps)
        expected += float(sum(terms)) / len(sequence)
    input_ids = torch.tensor([sequence] * 4000)
    assert model(input_ids, labels=input_ids).loss.item() == pytest.approx(expected, rel=0.1)
    bound = hd.evaluate_nelbo(model, [sequence], 4096, batch_size=4096)
    assert abs(bound.nelbo - expected) < 4 * bound.stderr + 1e-4
    assert bound.stderr < 0.05 * bound.nelbo


def test_block_nelbo_is_independent_of_batching_and_equals_mean_over_orders_within_blocks():
    model = build_model(block_size=3).double()
    sequences = [torch.randint(10, (length,)) for length in (4, 11, 7)]
    bound = hd.evaluate_nelbo(model, sequences, 64, batch_size=1)
    assert_close(hd.evaluate_nelbo(model, sequences, 64, batch_size=50).per_sequence, bound.per_sequence)
    likelihoods = [hd.evaluate_orders(model, sequences[:1], [*order, 3]) for order in itertools.permutations(range(3))]
    mean_over_orders = sum(likelihood.per_sequence[0] for likelihood in likelihoods) / len(likelihoods)
    assert abs(mean_over_orders - bound.per_sequence[0]) < 4 * bound.per_sequence_stderr[0]


def test_cross_entropy_weights_noise_levels_equally_with_and_without_time_conditioning():
    fields = {"block_size": 3, "training_loss": "cross_entropy", "given_probability": 0}
    conditioned_model = build_model(time_conditioning=True, **fields).train()
    conditioned_model.conditioning.zero_init_output()
    unconditioned_model = build_model(**fields).train()
    unconditioned_model.load_state_dict(conditioned_model.state_dict(), strict=False)
    input_ids = torch.randint(10, (1, 8)).expand(4000, -1)
    with torch.no_grad():
        actual = conditioned_model(input_ids, labels=input_ids).loss
        expected = unconditioned_model(input_ids, labels=input_ids).loss
    assert actual.item() == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.parametrize("name", BLOCK_MODEL_NAMES)
def test_block_loss_and_gradients_are_independent_of_padding_side(name):
    model = build_block_model(name, 4)
    input_ids = torch.randint(10, (3, 13))
    attention_mask = torch.ones_like(input_ids)
    expected = compute_loss_and_gradients(model, F.pad(input_ids, (0, 3)), attention_mask=F.pad(attention_mask, (0, 3)))
    actual = compute_loss_and_gradients(model, F.pad(input_ids, (3, 0)), attention_mask=F.pad(attention_mask, (3, 0)))
    assert_close(actual, expected, **TOLERANCE)
