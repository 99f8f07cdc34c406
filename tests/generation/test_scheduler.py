"""`DiscreteDiffusionScheduler` in a loop that the caller writes."""

import pytest
import torch
from helpers.exact_reference import PROCESSES, ExactReference, build_tiny_model, compute_p_value
from helpers.factories import build_model, record_forward_batch_sizes
from torch.testing import assert_close

import hf_diffusion_lm as hd


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("name", ["absorbing", "uniform", "unmixed cycle"])
@torch.no_grad()
def test_loop_matches_exact_distribution_with_dense_and_lazy_logits(name):
    model = build_tiny_model(name)
    scheduler = hd.DiscreteDiffusionScheduler.from_config(model.config)
    scheduler.set_timesteps(4)
    assert scheduler.timesteps.tolist() == [1, 0.75, 0.5, 0.25]
    results = []
    for predict in (lambda sample, timestep: model(sample, timesteps=timestep).logits, model.predict):
        generator = create_generator()
        sample = scheduler.sample_prior(8000, 3, generator)
        for timestep in scheduler.timesteps:
            sample = scheduler.step(predict(sample, timestep), timestep, sample, generator=generator).prev_sample
        results.append(sample)
    reference = ExactReference(model, 3)
    assert torch.equal(*results)
    assert compute_p_value(reference.index(sample), reference.compute_sample_probs(4)) > 1e-4


def test_step_index_equals_timestep_and_return_dict_false_gives_a_tuple():
    scheduler = hd.DiscreteDiffusionScheduler(vocab_size=9, process="uniform")
    scheduler.set_timesteps(5)
    sample = torch.randint(9, (3, 20))
    logits = torch.randn(3, 20, 9)
    for index, timestep in enumerate(scheduler.timesteps):
        expected = scheduler.step(logits, timestep, sample, create_generator())
        actual = scheduler.step(
            logits, step_index=index, sample=sample, generator=create_generator(), return_dict=False
        )
        assert type(actual) is tuple
        assert_close(actual, (expected.prev_sample, expected.pred_original_sample))
        assert_close(expected.prev_timestep, torch.full((3,), 0.8 - 0.2 * index, dtype=torch.float64))


def test_pred_original_sample_is_the_mode_at_masked_positions_and_keeps_other_tokens():
    scheduler = hd.DiscreteDiffusionScheduler(vocab_size=9, mask_token_id=8)
    scheduler.set_timesteps(4)
    sample = torch.randint(8, (3, 20)).masked_fill(torch.rand(3, 20) < 0.8, 8)
    logits = torch.randn(3, 20, 9)
    original_logits = logits.clone()
    output = scheduler.step(logits, step_index=1, sample=sample)
    is_masked = output.prev_sample == 8
    assert is_masked.any()
    assert torch.equal(output.pred_original_sample, logits[..., :8].argmax(-1).where(is_masked, output.prev_sample))
    assert torch.equal(logits, original_logits)


def test_pred_original_sample_under_uniform_noise_weights_logits_by_the_likelihood():
    scheduler = hd.DiscreteDiffusionScheduler(vocab_size=9, process="uniform")
    scheduler.set_timesteps(4)
    sample = torch.randint(9, (3, 20))
    logits = torch.randn(3, 20, 9)
    likelihood = 0.25 * torch.eye(9)[sample] + 0.75 / 9
    output = scheduler.step(logits, 0.75, sample)
    assert torch.equal(output.pred_original_sample, (logits + likelihood.log()).argmax(-1))
    assert output[1] is output["pred_original_sample"] is output.pred_original_sample


def test_pred_original_sample_of_lazy_logits_costs_a_forward_pass_only_when_accessed():
    model = build_model()
    scheduler = hd.DiscreteDiffusionScheduler.from_model(model)
    scheduler.set_timesteps(4)
    sample = scheduler.sample_prior(2, 20)
    expected = scheduler.step(model(sample), 1.0, sample, create_generator()).pred_original_sample
    batch_sizes = record_forward_batch_sizes(model)
    output = scheduler.step(model.predict(sample), 1.0, sample, create_generator())
    assert len(batch_sizes) == 1
    assert torch.equal(output.pred_original_sample, expected)


@pytest.mark.parametrize("name", PROCESSES)
def test_scheduler_loads_from_its_own_and_from_its_models_directory(name):
    model = build_tiny_model(name)
    clean_ids = torch.randint(3, (4, 30))
    scheduler = hd.DiscreteDiffusionScheduler.from_model(model)
    scheduler.save_pretrained("scheduler")
    model.save_pretrained("model")
    expected = scheduler.add_noise(clean_ids, 0.5, create_generator())
    for directory in ("scheduler", "model"):
        loaded = hd.DiscreteDiffusionScheduler.from_pretrained(directory)
        assert torch.equal(loaded.add_noise(clean_ids, 0.5, create_generator()), expected)


def test_one_generator_per_sequence_makes_sequences_independent():
    scheduler = hd.DiscreteDiffusionScheduler(vocab_size=9, process="uniform")
    clean_ids = torch.randint(9, (3, 40))
    batch_output = scheduler.add_noise(clean_ids, 0.5, [create_generator(seed) for seed in range(3)])
    assert torch.equal(batch_output[2:], scheduler.add_noise(clean_ids[2:], 0.5, [create_generator(2)]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of timestep and step_index"),
        ({"timestep": 1.0, "step_index": 0}, "exactly one of timestep and step_index"),
        ({"timestep": 0.3}, "one of scheduler.timesteps"),
        ({"step_index": 4}, "step_index must be an integer from 0 to 3"),
        ({"step_index": -1}, "step_index must be an integer from 0 to 3"),
        ({"step_index": 0.5}, "step_index must be an integer from 0 to 3"),
        ({"step_index": 0, "model_output": torch.zeros(3, 4, 8)}, r"expected \[3, 4, 9\]"),
        ({"step_index": 0, "model_output": torch.full((3, 4, 9), torch.nan)}, "not finite"),
    ],
)
def test_invalid_step_is_refused(options, message):
    scheduler = hd.DiscreteDiffusionScheduler(vocab_size=9, process="uniform")
    options = {"model_output": torch.zeros(3, 4, 9), "sample": torch.zeros(3, 4, dtype=torch.long)} | options
    with pytest.raises(ValueError, match=r"set_timesteps|model_output"):
        scheduler.step(**options)
    scheduler.set_timesteps(4)
    with pytest.raises(ValueError, match=message):
        scheduler.step(**options)
