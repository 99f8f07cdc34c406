"""Properties that hold for every sampler."""

import pytest
import torch
from helpers.factories import (
    SAMPLING_CASES,
    build_classifier,
    build_model,
    build_text_model,
    record_forward_batch_sizes,
)
from torch.nn.utils.rnn import pad_sequence

each_case = pytest.mark.parametrize(("process", "sampler_options"), SAMPLING_CASES.values(), ids=SAMPLING_CASES)


def build_conditional_model(process):
    return build_model(process, mask_token_id=11, pad_token_id=10, num_classes=2).double()


@each_case
@pytest.mark.parametrize("guidance", ["none", "prompt", "negative", "classifier"])
def test_each_sequence_of_a_padded_batch_equals_its_result_alone(process, sampler_options, guidance):
    model = build_conditional_model(process)
    prompts = [torch.randint(10, (length,)) for length in (1, 19, 4)]
    options = {"seed": 3, "num_inference_steps": 11, "eos_token_id": []} | sampler_options
    if guidance != "none":
        options["guidance_scale"] = 1.5
    if guidance == "negative":
        options["negative_prompt_ids"] = [[3, 3]]
    if guidance == "classifier":
        options |= {"classifier": build_classifier(model), "class_labels": 1, "classifier_method": "first_order"}
    expected_outputs = [model.generate(prompt[None], **options)[0, len(prompt) :] for prompt in prompts]
    for side in ("left", "right"):
        input_ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side=side)
        output = model.generate(input_ids.clamp(min=0), input_ids >= 0, **options)
        for actual, expected in zip(output[:, 19:], expected_outputs, strict=True):
            assert torch.equal(actual[: len(expected)], expected)


@each_case
@pytest.mark.parametrize("overrides", [{"temperature": 3.0}, {"num_inference_steps": 1}, {"top_p": 0.5}])
def test_infilling_keeps_the_prompt_and_generates_no_mask_or_padding(process, sampler_options, overrides):
    model = build_conditional_model(process)
    input_ids = torch.randint(10, (20, 30))
    editable_mask = torch.rand(20, 30) < 0.5
    options = sampler_options | {"seed": 0, "num_inference_steps": 12} | overrides
    if "block_length" in options:
        options["num_inference_steps"] = max(options["num_inference_steps"], 6)
    output = model.generate(input_ids, editable_mask=editable_mask, **options)
    assert torch.equal(output[~editable_mask], input_ids[~editable_mask])
    assert output.max() < 10
    assert not torch.equal(output, input_ids)
    assert torch.equal(model.generate(input_ids.masked_fill(editable_mask, 11), **options), output)


@each_case
def test_only_a_generated_eos_ends_a_sequence_which_then_stays_unchanged(process, sampler_options):
    model = build_conditional_model(process)
    options = sampler_options | {
        "max_new_tokens": 12,
        "num_return_sequences": 200,
        "num_inference_steps": 12,
        "seed": 0,
    }
    eos_id = int(model.generate([[3, 0, 4]], eos_token_id=[], **options)[:, 3].mode().values)
    prompt = [[3, eos_id, 4]]
    unstopped = model.generate(prompt, eos_token_id=[], **options)[:, 3:]
    steps = []
    stopped = model.generate(prompt, eos_token_id=eos_id, callback=steps.append, **options)[:, 3:]
    is_after_eos = (unstopped == eos_id).cumsum(1) > (unstopped == eos_id)
    assert (unstopped[:, 0] == eos_id).any()
    assert len(is_after_eos.sum(1).unique()) > 2
    assert torch.equal(stopped, unstopped.masked_fill(is_after_eos, 10))
    for step in steps:
        assert torch.equal(step.ids[step.timesteps == 0], steps[-1].ids[step.timesteps == 0])


@pytest.mark.parametrize("name", ["ancestral", "confidence", "blocks", "remask in blocks", "uniform in blocks"])
def test_finished_sequence_leaves_the_forward_pass(name):
    process, options = SAMPLING_CASES[name]
    sequence_counts = []
    for eos_token_ids in ([], [0, 1, 2, 3, 4]):
        model = build_conditional_model(process)
        batch_sizes = record_forward_batch_sizes(model)
        model.generate(eos_token_id=eos_token_ids, num_return_sequences=20, seed=0, **options)
        sequence_counts.append(sum(batch_sizes))
    assert sequence_counts[1] < 0.9 * sequence_counts[0]


@each_case
def test_filters_constraints_and_generator_take_effect(process, sampler_options):
    model = build_conditional_model(process)
    options = sampler_options | {"eos_token_id": [], "max_new_tokens": 13}
    if process == "absorbing" and "class_labels" not in options:
        expected = model(torch.full((1, 5), 11)).logits[..., :10].argmax(-1)
        for greedy_options in ({"top_k": 1}, {"temperature": 0}, {"min_p": 1.0}, {"top_p": 0.0}, {"do_sample": False}):
            one_step_options = options | greedy_options | {"num_inference_steps": 1, "max_new_tokens": 5}
            assert torch.equal(model.generate(**one_step_options), expected)
    output = model.generate(
        suppress_tokens=[*range(7)], allowed_tokens={0: [1, 8], 12: [7, 9]}, num_return_sequences=20, **options
    )
    assert output.shape == (20, 13)
    assert output.min() >= 7
    assert (output[:, 0] == 8).all()
    assert (output[:, 12] != 8).all()
    first, repeated, other = (model.generate(generator=torch.Generator().manual_seed(n), **options) for n in (0, 0, 1))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


@each_case
def test_min_new_tokens_forbids_eos_for_exactly_that_many_tokens(process, sampler_options):
    model = build_conditional_model(process)
    model.lm_head.bias.data[2] = 15
    options = sampler_options | {"max_new_tokens": 9, "num_return_sequences": 20, "num_inference_steps": 6, "seed": 0}
    is_eos = model.generate([[2, 1]], eos_token_id=2, min_new_tokens=4, **options)[:, 2:] == 2
    assert not is_eos[:, :4].any()
    assert is_eos[:, 4].float().mean() > 0.5


@each_case
def test_record_model_gives_the_same_output_for_any_max_new_tokens_beyond_its_context(process, sampler_options):
    options = {name: value for name, value in sampler_options.items() if name != "class_labels"} | {"seed": 0}
    model = build_text_model(process, records=True, max_position_embeddings=16).double()
    short, long = (model.generate([[7, 8, 9, 10]], max_new_tokens=count, **options) for count in (12, 48))
    assert torch.equal(short, long)
