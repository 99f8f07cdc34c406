"""`generate` against enumeration, and its arguments and outputs."""

import pytest
import torch
from helpers.exact_reference import PROCESSES, ExactReference, build_tiny_model, compute_p_value
from helpers.factories import build_backbone, build_model, record_forward_batch_sizes
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.diffusion.interpolating import InterpolatingProcess


def compute_fit_p_value(model, num_steps, prompt=()):
    reference = ExactReference(model, 3, prompt)
    output = model.generate(
        [list(prompt)], max_new_tokens=3, num_inference_steps=num_steps, num_return_sequences=8000, seed=0
    )
    return compute_p_value(reference.index(output[:, len(prompt) :]), reference.compute_sample_probs(num_steps))


@pytest.mark.parametrize("num_steps", [1, 2, 7])
@pytest.mark.parametrize("name", PROCESSES)
def test_generate_matches_exact_distribution(name, num_steps):
    assert compute_fit_p_value(build_tiny_model(name), num_steps) > 1e-4


@pytest.mark.parametrize("name", ["absorbing", "time-conditioned absorbing", "uniform", "gaussian"])
def test_generate_with_prompt_matches_exact_distribution(name):
    assert compute_fit_p_value(build_tiny_model(name), 14, prompt=(1, 2)) > 1e-4


@pytest.mark.parametrize(
    ("name", "config_fields", "num_steps"),
    [
        ("uniform", {"logits_kind": "denoiser"}, 7),
        ("uniform", {"time_conditioning": False}, 7),
        ("absorbing", {"noise_schedule": "polynomial"}, 5),
    ],
)
def test_generate_with_denoiser_logits_or_skipped_steps_matches_exact_distribution(name, config_fields, num_steps):
    assert compute_fit_p_value(build_tiny_model(name, **config_fields), num_steps) > 1e-4


def test_distribution_test_detects_a_wrong_change_bound(monkeypatch):
    correct_bound = InterpolatingProcess.compute_change_bound
    monkeypatch.setattr(InterpolatingProcess, "compute_change_bound", lambda *args: 0.5 * correct_bound(*args))
    assert compute_fit_p_value(build_tiny_model("uniform"), 7) < 1e-4


def test_absorbing_noise_computes_one_row_of_logits_per_token():
    model = build_model()
    row_counts = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: row_counts.append(len(output)))
    model.generate(max_new_tokens=20, num_return_sequences=6, num_inference_steps=100_000)
    assert sum(row_counts) == 120
    assert len(row_counts) <= 20


@pytest.mark.parametrize("block_size", [None, 4])
def test_forward_hook_on_the_model_changes_generate(block_size):
    def force_token(module, inputs, output):
        if output.logits is not None:
            output.logits[..., 7] += 1000

    model = build_model(block_size=block_size)
    model.register_forward_hook(force_token)
    assert model.generate(max_new_tokens=9).tolist() == [[7] * 9]


def test_inputs_may_be_lists_or_arrays_and_padding_needs_no_mask():
    model = build_model(pad_token_id=10, num_classes=2)
    input_ids = torch.tensor([[1, 10, 10], [1, 2, 3]])
    expected = model.generate(input_ids, input_ids != 10, seed=0)
    for convert in (torch.Tensor.tolist, torch.Tensor.numpy):
        assert torch.equal(model.generate(convert(input_ids), convert(input_ids != 10), seed=0), expected)
    assert torch.equal(model.generate(input_ids, seed=0), expected)
    assert torch.equal(model.generate(class_labels=[0, 1], seed=0)[1:], model.generate(class_labels=1, seed=0))


def test_default_length_is_the_training_length_and_the_context_is_the_limit():
    model = build_model(max_seq_length=10)
    assert [model.generate([[1] * length]).shape[1] for length in (3, 12, 30)] == [10, 22, 32]
    assert model.generate(max_new_tokens=32).shape[1] == 32


def test_max_length_counts_the_prompt_and_replaces_a_saved_max_new_tokens():
    model = build_model()
    model.generation_config.max_new_tokens = 2
    expected = model.generate([[1, 2, 3]], max_new_tokens=6, seed=0)
    assert torch.equal(model.generate([[1, 2, 3]], max_length=9, seed=0), expected)
    model.generation_config = hd.DiffusionGenerationConfig(max_length=9)
    assert torch.equal(model.generate([[1, 2, 3]], seed=0), expected)
    assert model.generate([[1, 2, 3]], max_new_tokens=20).shape == (1, 23)
    assert model.generate([[1, 11, 3]]).shape == (1, 3)


def test_do_sample_false_is_greedy_and_true_overrides_a_saved_temperature_of_zero():
    model = build_model()
    sampled = model.generate(seed=0)
    greedy = model.generate(temperature=0, seed=0)
    assert not torch.equal(sampled, greedy)
    assert torch.equal(model.generate(do_sample=False, temperature=0.7, seed=0), greedy)
    for saved_options in ({"temperature": 0}, {"do_sample": False}):
        model.generation_config = hd.DiffusionGenerationConfig(**saved_options)
        assert torch.equal(model.generate(seed=0), greedy)
        assert torch.equal(model.generate(do_sample=True, seed=0), sampled)
        assert torch.equal(model.generate(temperature=1.0, seed=0), sampled)


def test_return_dict_in_generate_counts_forward_passes_and_tokens():
    model = build_model(pad_token_id=10, block_size=4)
    options = {"max_new_tokens": 12, "num_inference_steps": 6, "num_return_sequences": 5, "eos_token_id": 3, "seed": 0}
    expected = model.generate([[1] * 12], **options)
    batch_sizes = record_forward_batch_sizes(model)
    output = model.generate([[1] * 12], return_dict_in_generate=True, **options)
    assert torch.equal(output.sequences, expected)
    assert output.num_forward_passes == len(batch_sizes)
    assert_close(output.tokens_per_forward, (expected[:, 12:] != 10).sum(1) / len(batch_sizes))


@pytest.mark.parametrize("name", ["absorbing", "time-conditioned absorbing", "uniform", "gaussian"])
def test_edit_matches_exact_distribution(name):
    model = build_tiny_model(name)
    reference = ExactReference(model, 3, [1])
    output = model.generate(
        [[1, 0, 2, 1]], None, [[0, 1, 1, 1]], strength=0.5, num_inference_steps=5, num_return_sequences=8000, seed=0
    )
    expected = reference.compute_sample_probs(
        5, start=(2, reference.compute_marginal_probs(torch.tensor([0, 2, 1]), 0.4))
    )
    assert compute_p_value(reference.index(output[:, 1:]), expected) > 1e-4


def test_edit_keeps_the_prefix_and_suffix_tokens():
    model = hd.DiffusionLM.from_backbone(*build_backbone("bert"))
    encoding = model.tokenizer("the cat sat on a mat", return_tensors="pt")
    edited = model.generate(**encoding, strength=1, eos_token_id=[], seed=0)
    assert edited[0, [0, -1]].tolist() == [2, 3]
    assert not torch.equal(edited, encoding.input_ids)


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_model_with_one_block_of_the_full_length_equals_full_attention(process):
    full_attention, one_block = (build_model(process, block_size=size).double() for size in (None, 32))
    prompts = torch.randint(10, (3, 5))
    options = {"max_new_tokens": 20, "seed": 0, "num_inference_steps": 7}
    assert torch.equal(one_block.generate(prompts, **options), full_attention.generate(prompts, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_ids": [[1] * 40]}, "prompt has 40 tokens.* context is 32"),
        ({"input_ids": [[1] * 30], "max_new_tokens": 5}, "30 tokens.* 5 new tokens.* context is 32"),
        ({"input_ids": [[1] * 5], "max_length": 4}, "5 tokens, which exceeds max_length=4"),
        ({"max_length": 4, "max_new_tokens": 4}, "max_new_tokens or max_length, not both"),
        ({"input_ids": [[12]]}, "id 12, which is out of range"),
        ({"num_inference_steps": 0}, "num_inference_steps must be"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": -1}, "temperature must be"),
        ({"do_sample": "no"}, "do_sample must be a bool"),
        ({"do_sample": True, "temperature": 0}, "do_sample=True conflicts with temperature=0"),
        ({"gen_length": 8}, "'gen_length'. Use max_new_tokens"),
        ({"steps": 8}, "'steps'. Use num_inference_steps"),
        ({"remasking": "random"}, "'remasking'. Use sampler="),
        ({"sampler": "confidence"}, "needs absorbing noise"),
        ({"class_labels": 0}, "no classes"),
        ({"input_ids": [[1, 2], [3]]}, "rows of equal length"),
        ({"generation_config": {"top_k": 1}}, "must be a DiffusionGenerationConfig"),
        ({"classifier": "directory"}, "must be a DiffusionClassifier"),
        ({"stopping_criteria": "stop"}, "stopping_criteria must be a callable"),
    ],
)
def test_invalid_argument_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build_model("uniform").generate(**options)
