"""`generate_batch` against `generate` on each prompt alone."""

import pytest
import torch
from helpers.factories import (
    SAMPLING_CASES,
    build_classifier,
    build_model,
    build_text_model,
    record_forward_batch_sizes,
    record_forward_lengths,
)

import hf_diffusion_lm as hd
from hf_diffusion_lm.diffusion.rng import PerSequenceRNG

PROMPTS = [[1], [2, 3, 4, 5, 6, 7, 8], [], [3, 11, 11, 4], [5, 5], [1], [9, 8, 7]]
NEW_TOKEN_COUNTS = [3, 14, 9, 2, 0, 12, 6]
MODES = {
    "full attention": ({}, {}),
    "exact cache": ({"block_size": 4}, {}),
    "dual cache": ({}, {"cache_policy": "dual", "block_length": 5}),
}


def build_conditional_model(process="absorbing", **config_fields):
    return build_model(process, mask_token_id=11, pad_token_id=10, num_classes=2, **config_fields).double()


def generate_alone(model, prompt, **options):
    """Return the output of `generate` for one prompt, without the padding after its end."""
    output = model.generate([prompt], **options)[0]
    return output[output != model.config.pad_token_id].tolist()


def to_lists(tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("process", "options"), SAMPLING_CASES.values(), ids=SAMPLING_CASES)
def test_each_output_equals_generate_on_that_prompt_alone(mode, process, options):
    config_fields, mode_options = MODES[mode]
    model = build_conditional_model(process, **config_fields)
    options = options | mode_options | {"num_inference_steps": 8, "eos_token_id": 2}
    seeds = list(range(len(PROMPTS)))
    actual = model.generate_batch(PROMPTS, NEW_TOKEN_COUNTS, max_batch_size=3, seed=seeds, **options)
    expected = [
        generate_alone(model, prompt, max_new_tokens=count, seed=seed, **options)
        for prompt, count, seed in zip(PROMPTS, NEW_TOKEN_COUNTS, seeds, strict=True)
    ]
    assert to_lists(actual) == expected


@pytest.mark.parametrize("block_size", [None, 4])
def test_request_fields_apply_to_their_own_sequence(block_size):
    model = build_text_model(num_classes=2, block_size=block_size).double()
    options = {"guidance_scale": 2.0, "num_inference_steps": 6, "eos_token_id": []}
    stop = model.tokenizer.decode(generate_alone(model, [7], max_new_tokens=12, seed=0, **options)[4:6])
    request_fields = [
        {"input_ids": [7], "stop_strings": stop},
        {"input_ids": [7, 8], "class_label": 1},
        {"input_ids": [7, 8], "negative_prompt_ids": [9, 9, 9], "max_new_tokens": 5},
        {"input_ids": [7, 8, 9], "editable_mask": [0, 1, 0], "allowed_tokens": {0: [12], 3: [13]}},
    ]
    requests = [hd.GenerationRequest(**fields) for fields in request_fields]
    actual = model.generate_batch(requests, 12, max_batch_size=2, seed=[0] * 4, **options)
    for fields, output in zip(request_fields, actual, strict=True):
        prompt = fields.pop("input_ids")
        fields = {name: [value] if name.endswith(("_ids", "_mask")) else value for name, value in fields.items()}
        fields["class_labels"] = fields.pop("class_label", None)
        assert output.tolist() == generate_alone(model, prompt, seed=0, **{"max_new_tokens": 12} | options | fields)
    assert len(actual[0]) <= 7


def test_shared_seed_generator_copies_classifier_and_edit_match_generate():
    model = build_conditional_model()
    classifier = build_classifier(model)
    prompts = torch.tensor([[1, 2, 3, 4], [4, 3, 2, 1], [1, 2, 3, 4]])
    for build_options in (
        lambda: {"seed": 5, "max_new_tokens": 6, "num_return_sequences": 2},
        lambda: {"generator": torch.Generator().manual_seed(0), "max_new_tokens": 6},
        lambda: {"generator": PerSequenceRNG(torch.arange(3)), "strength": 0.8},
        lambda: {"seed": 0, "max_new_tokens": 3, "classifier": classifier, "class_labels": [0, 1, 2]},
        lambda: {"seed": 0, "max_length": 9, "guidance_scale": 2, "negative_prompt_ids": [[5]]},
    ):
        expected = model.generate(prompts, **build_options()).tolist()
        assert to_lists(model.generate_batch(prompts, max_batch_size=2, **build_options())) == expected


def test_prompts_of_equal_length_keep_their_own_number_of_new_tokens():
    outputs = build_model().generate_batch([[1, 11], [1, 2]] * 20, num_inference_steps=1)
    assert [len(output) for output in outputs] == [2, 32] * 20


def test_finished_sequence_frees_its_slot_at_next_block_boundary():
    model = build_model(block_size=4)
    batch_sizes = record_forward_batch_sizes(model)
    model.generate_batch([[]] * 7, [4, 4, 4, 24, 4, 4, 4], max_batch_size=2, sampler="confidence")
    assert batch_sizes == [2] * 24


def test_finished_sequence_frees_its_slot_in_the_middle_of_another_sequences_clock():
    model = build_model()
    batch_sizes = record_forward_batch_sizes(model)
    model.generate_batch([[]] * 4, [3, 9, 3, 3], max_batch_size=2, sampler="confidence")
    assert batch_sizes == [2] * 9


def test_long_prompt_does_not_lower_the_batch_size_of_a_block_models_short_prompts():
    model = build_model(block_size=4, max_position_embeddings=512)
    batch_sizes = record_forward_batch_sizes(model)
    model.generate_batch([[1] * 3] * 8 + [[1] * 399], 1, max_batch_tokens=500)
    assert batch_sizes == [1, 8]


def test_long_prompt_does_not_pad_short_prompts_and_token_limit_lowers_batch_size():
    model = build_model(max_position_embeddings=512)
    batch_sizes = record_forward_batch_sizes(model)
    lengths = record_forward_lengths(model)
    model.generate_batch([[1] * 7, [1] * 399, [1] * 7, [1] * 399], 1, max_batch_tokens=500)
    assert list(zip(batch_sizes, lengths, strict=True)) == [(1, 400), (1, 400), (2, 8)]


def test_iterator_yields_each_sequence_when_it_finishes_and_restores_modes_between():
    model = build_model(dropout=0.5).train()
    batch_sizes = record_forward_batch_sizes(model)
    iterator = model.iter_generate_batch([[1], [2]], [6, 2], sampler="confidence")
    assert batch_sizes == []
    ((index, output),) = next(iterator)
    assert (index, len(output), len(batch_sizes)) == (1, 3, 2)
    assert model.training
    assert torch.is_grad_enabled()
    assert [index for results in iterator for index, _ in results] == [0]
    assert model.generate_batch([]) == []


def test_request_callback_sees_the_same_steps_as_generate_alone():
    model = build_conditional_model()
    options = {"sampler": "confidence", "eos_token_id": []}
    steps = [[], [], []]
    shared_steps = []
    requests = [hd.GenerationRequest(PROMPTS[index], callback=steps[index].append) for index in range(3)]
    model.generate_batch(requests, [3, 5, 2], max_batch_size=2, seed=0, callback=shared_steps.append, **options)
    for prompt, count, actual in zip(PROMPTS, [3, 5, 2], steps, strict=False):
        expected = []
        model.generate([prompt], max_new_tokens=count, seed=0, callback=expected.append, **options)
        for name in ("ids", "timesteps", "editable", "unsettled", "visible"):
            assert [getattr(step, name).tolist() for step in actual] == [
                getattr(step, name).tolist() for step in expected
            ]
        assert [step.step for step in actual] == list(range(count + 1))
    assert shared_steps[0].sequence_indices.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ([1, 12], "id 12"),
        ([1] * 40, "40 tokens.*context is 32"),
        ([[1]], "one dimension"),
        ("text", "must be numbers"),
        (hd.GenerationRequest([1], max_new_tokens=-1), "max_new_tokens must be"),
        (hd.GenerationRequest([1], max_new_tokens=30), "too few.*8 blocks"),
        (hd.GenerationRequest([1], class_label=3), "class_labels contains the id 3"),
        (hd.GenerationRequest([1], allowed_tokens={9: [1]}), "position in allowed_tokens"),
        (hd.GenerationRequest([1], editable_mask=[1, 1]), "editable_mask has shape"),
        (hd.GenerationRequest([1], stop_strings="a"), "needs a tokenizer"),
        (hd.GenerationRequest([1], negative_prompt_ids=[2]), "Give guidance_scale too"),
    ],
)
def test_invalid_request_is_named_before_any_forward_pass(request_, message):
    model = build_conditional_model()
    batch_sizes = record_forward_batch_sizes(model)
    with pytest.raises(ValueError, match=f"Request 2: .*{message}"):
        model.generate_batch([[1], [2, 3], request_, [4]], 4, block_length=4, num_inference_steps=4, max_batch_size=1)
    assert batch_sizes == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch_size": 0}, "^max_batch_size must be"),
        ({"max_new_tokens": [1, 2, 3]}, "^max_new_tokens lists 3 values for 2"),
        ({"seed": [1]}, "^seed lists 1 values for 2"),
        ({"seed": [1, -1]}, "^Request 1: seed must be"),
        ({"temprature": 1}, "^Unknown.*Did you mean 'temperature'"),
        ({"guidance_scale": 2}, "^guidance_scale needs something to guide by"),
        ({"cache_policy": "dual"}, "^cache_policy='dual' needs block_length"),
    ],
)
def test_invalid_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build_model().generate_batch([[], []], **options)
