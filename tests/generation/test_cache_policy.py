"""The exact KV cache of block models, and the approximate caches of full-attention models."""

import pytest
import torch
import torch.nn.functional as F
from helpers.exact_reference import ExactReference, build_tiny_model, compute_p_value
from helpers.factories import (
    BLOCK_MODEL_NAMES,
    SAMPLING_CASES,
    build_backbone,
    build_block_model,
    build_classifier,
    build_model,
    record_forward_batch_sizes,
    record_forward_lengths,
)
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hf_diffusion_lm as hd
from hf_diffusion_lm.generation.cache_policy import group_by_length, round_up_to_bucket

UNBLOCKED_CASES = {name: case for name, case in SAMPLING_CASES.items() if "block_length" not in case[1]}
each_case = pytest.mark.parametrize(("process", "options"), UNBLOCKED_CASES.values(), ids=UNBLOCKED_CASES)
each_policy = pytest.mark.parametrize("policy", ["prefix", "dual"])


def pad_prompts(prompts, side="left"):
    input_ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side=side)
    return input_ids.clamp(min=0), input_ids >= 0


def build_conditional_model(process, **config_fields):
    return build_model(process, mask_token_id=11, pad_token_id=10, num_classes=2, **config_fields).double()


def get_guidance_options(guidance, model):
    return {
        "none": {},
        "prompt": {"guidance_scale": 1.5},
        "negative": {"guidance_scale": 1.5, "negative_prompt_ids": [[3, 3]]},
        "classifier": {"classifier": build_classifier(model), "class_labels": 1, "classifier_method": "first_order"},
    }[guidance]


@pytest.mark.parametrize("name", BLOCK_MODEL_NAMES)
@pytest.mark.parametrize("block_size", [1, 2, 5])
def test_predict_with_cache_equals_forward_after_arbitrary_edits(name, block_size):
    model = build_block_model(name, block_size)
    input_ids = torch.randint(10, (4, 23))
    timesteps = torch.rand(4, 23)
    attention_mask = torch.rand(4, 23) < torch.tensor([[1], [0.8], [0.5], [0.9]])
    cache = model.new_cache()
    for step in range(30):
        input_ids = torch.where(torch.rand(4, 23) < 0.03, torch.randint(10, input_ids.shape), input_ids)
        timesteps = torch.where(torch.rand(4, 23) < 0.02, 0, timesteps)
        labels = torch.tensor([0, 1, 2, step // 20]) if model.config.num_classes else None
        is_near = (torch.arange(23) - step * 0.7 - 4 * torch.rand(4, 1)).abs() < 2
        positions = attention_mask & is_near & (torch.rand(4, 1) < 0.8)
        if positions.any():
            actual = torch.cat([*model.predict(input_ids, timesteps, attention_mask, labels, cache)(positions)])
            expected = model(input_ids, attention_mask, timesteps, labels).logits[positions]
            assert_close(actual, expected, rtol=1e-5, atol=1e-5)  # rotary angles and noise levels are float32


def test_predict_with_cache_recomputes_only_changed_blocks():
    model = build_model(block_size=4)
    lengths = record_forward_lengths(model)
    cache = model.new_cache()
    input_ids = torch.randint(10, (2, 16))
    last_block = (torch.arange(16) >= 12).expand(2, -1)
    for changed_position in (15, 15, 9):
        input_ids[:, changed_position] = (input_ids[:, changed_position] + 1) % 10
        next(model.predict(input_ids, cache=cache)(last_block))
    assert lengths == [16, 4, 8]
    with pytest.raises(ValueError, match="holds 2 sequences, got 1"):
        next(model.predict(input_ids[:1], cache=cache)(last_block[:1]))


def test_new_cache_serves_as_past_key_values():
    model = build_model(block_size=4)
    input_ids = torch.randint(10, (2, 8))
    cache = model.new_cache()
    model(input_ids[:, :4], past_key_values=cache)
    assert isinstance(cache, hd.KVCache)
    assert_close(model(input_ids[:, 4:], past_key_values=cache).logits, model(input_ids).logits[:, 4:])
    assert build_model().new_cache() is None
    with pytest.raises(ValueError, match="needs a model with a block_size"):
        build_model().predict(input_ids, cache=cache)


def test_exact_cache_step_costs_one_block_and_first_step_writes_previous_block():
    model = build_model("uniform", block_size=4)
    lengths = record_forward_lengths(model)
    options = {"max_new_tokens": 11, "num_inference_steps": 6, "num_return_sequences": 30, "seed": 0}
    model.generate([[1] * 9], **options)
    assert lengths == [12, 4, 8, 4, 8, 4]
    lengths.clear()
    model.generate([[1] * 9], use_cache=False, **options)
    assert lengths == [12, 12, 16, 16, 20, 20]


def test_long_prompt_is_prefilled_without_padding_other_sequences():
    model = build_model(block_size=4, max_position_embeddings=512)
    batch_sizes = record_forward_batch_sizes(model)
    lengths = record_forward_lengths(model)
    prompts = [torch.ones(length, dtype=torch.long) for length in (12, 400, 12)]
    model.generate(*pad_prompts(prompts), max_new_tokens=4, num_inference_steps=1)
    assert list(zip(batch_sizes, lengths, strict=True)) == [(1, 400), (2, 12), (3, 4)]


@pytest.mark.parametrize("name", ["absorbing", "time-conditioned absorbing", "uniform", "gaussian"])
@pytest.mark.parametrize(("prompt", "lengths", "steps"), [((), (2, 1), (3, 2)), ((1,), (1, 2), (2, 2))])
def test_block_model_samples_match_exact_distribution(name, prompt, lengths, steps):
    model = build_tiny_model(name, block_size=2)
    first = ExactReference(model, lengths[0], prompt)
    second = [
        ExactReference(model, lengths[1], (*prompt, *state)).compute_sample_probs(steps[1])
        for state in first.states.tolist()
    ]
    expected = (first.compute_sample_probs(steps[0])[:, None] * torch.stack(second)).flatten()
    output = model.generate(
        [[*prompt]], max_new_tokens=3, num_inference_steps=sum(steps), num_return_sequences=8000, seed=0
    )
    assert compute_p_value(first.index(output[:, len(prompt) :]), expected) > 1e-4


@each_case
@pytest.mark.parametrize("guidance", ["none", "prompt", "negative", "classifier"])
def test_cached_batch_equals_each_sequence_alone_without_cache(process, options, guidance):
    model = build_conditional_model(process, block_size=4)
    options = {"seed": 3, "max_new_tokens": 9, "num_inference_steps": 8, "eos_token_id": 2} | options
    options |= get_guidance_options(guidance, model)
    prompts = [torch.randint(10, (length,)) for length in (1, 19, 4)]
    batch_output = model.generate(*pad_prompts(prompts), **options)
    for prompt, actual in zip(prompts, batch_output[:, 19:], strict=True):
        assert torch.equal(actual, model.generate(prompt[None], use_cache=False, **options)[0, len(prompt) :])


def test_exact_cache_stays_valid_if_sampler_reads_no_logits_in_a_block():
    class SkipsOddBlocks(hd.Sampler):
        call_count = 0

        def __call__(self, step):
            self.call_count += 1
            sample = torch.ones_like(step.sample)
            for rows, columns, logits in step.read(step.noisy) if self.call_count % 2 else ():
                sample[rows, columns] = step.draw(rows, columns, logits)
            return sample

    model = build_model(block_size=4).double()
    options = {"max_new_tokens": 28, "num_inference_steps": 7, "num_return_sequences": 8, "seed": 0}
    cached, uncached = (model.generate(sampler=SkipsOddBlocks(), use_cache=flag, **options) for flag in (True, False))
    assert torch.equal(cached, uncached)


@pytest.mark.parametrize("name", ["absorbing", "absolute_positions", "gpt2"])
def test_generation_past_context_restarts_from_its_later_half(name):
    model = build_block_model(name, 4)
    prompts = [torch.randint(10, (length,)) for length in (3, 70, 22)]
    output = model.generate(*pad_prompts(prompts), max_new_tokens=61, temperature=0, block_length=1, eos_token_id=[])
    for prompt, generated in zip(prompts, output[:, 70:], strict=True):
        text = torch.cat([prompt, generated])
        for position in range(len(prompt), len(text), 3):
            end = min(position // 4 * 4 + 4, len(text))
            start = next(start for start in range(0, end, 16) if end - start <= 32)
            window = F.pad(text[start:position], (0, end - position), value=model.config.mask_token_id)
            if start and model.config.prefix_token_ids:
                window[0] = model.config.prefix_token_ids[0]
            logits = model.process.mask_excluded_logits_(model(window[None]).logits)
            assert logits[0, position - start].argmax() == text[position]


class ElementCounter(TorchDispatchMode):
    """Counts the tensor elements that operations other than views and in-place writes produce."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view and not operation._schema.is_mutable:
            self.count += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def test_block_generation_work_is_linear_in_length():
    model = build_model(block_size=16, num_hidden_layers=1, hidden_size=4, local_mixing=0)
    lengths = record_forward_lengths(model)
    elements_per_token = []
    for length in (160, 1600):
        lengths.clear()
        with ElementCounter() as counter:
            model.generate(
                max_new_tokens=length, num_inference_steps=length // 16, eos_token_id=0, suppress_tokens=[0], seed=0
            )
        elements_per_token.append(counter.count / length)
        assert length < sum(lengths) < 3 * length  # a token is read noisy, clean, and after the context moves
    assert elements_per_token[1] < 1.15 * elements_per_token[0]


@each_policy
@each_case
def test_approximate_cache_is_exact_with_one_layer_and_no_convolution(policy, process, options):
    model = build_conditional_model(process, num_hidden_layers=1, local_mixing=0)
    inputs = pad_prompts([torch.randint(10, (length,)) for length in (1, 17, 4)])
    options = {"max_new_tokens": 13, "block_length": 5, "num_inference_steps": 12, "seed": 0} | options
    assert torch.equal(model.generate(*inputs, cache_policy=policy, **options), model.generate(*inputs, **options))


@each_policy
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_approximate_cache_is_exact_for_one_layer_backbone_with_shifted_logits(policy, model_type):
    model = hd.DiffusionLM.from_backbone(*build_backbone(model_type, num_hidden_layers=1)).double()
    inputs = pad_prompts([torch.randint(50, (length,)) for length in (0, 30, 4)])
    options = {"max_new_tokens": 18, "block_length": 5, "sampler": "confidence", "seed": 0}
    assert model.config.shift_logits
    assert torch.equal(model.generate(*inputs, cache_policy=policy, **options), model.generate(*inputs, **options))


@each_policy
@pytest.mark.parametrize("guidance", ["none", "prompt", "negative", "classifier"])
@pytest.mark.parametrize("name", ["ancestral", "confidence", "uniform"])
def test_approximate_cache_output_does_not_depend_on_batch(policy, guidance, name):
    process, options = SAMPLING_CASES[name]
    model = build_conditional_model(process)
    options = options | {"block_length": 3, "num_inference_steps": 9, "seed": 0, "cache_policy": policy}
    options |= get_guidance_options(guidance, model)
    prompts = [torch.tensor(prompt) for prompt in ([1], [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2], [4, 4, 4])]
    if guidance != "negative":  # masked spans give the blocks unequal widths
        prompts[1][[1, 5, 9]] = 11
    batch_output = model.generate(*pad_prompts(prompts), max_new_tokens=6, **options)
    for prompt, actual in zip(prompts, batch_output, strict=True):
        expected = model.generate(prompt[None], max_new_tokens=6, **options)[0]
        assert torch.equal(actual[-len(expected) :], expected)


@pytest.mark.parametrize(
    ("policy", "expected_lengths"), [("prefix", [22, 12, 22, 8, 22, 4]), ("dual", [22, 4, 22, 4, 22, 4])]
)
def test_approximate_cache_refreshes_at_each_block_and_changes_deep_models_output(policy, expected_lengths):
    model = build_model()
    options = {"max_new_tokens": 12, "block_length": 4, "num_inference_steps": 6, "sampler": "confidence"}
    options |= {"num_return_sequences": 100, "seed": 0}
    uncached = model.generate([[1] * 10], **options)
    lengths = record_forward_lengths(model)
    assert not torch.equal(model.generate([[1] * 10], cache_policy=policy, **options), uncached)
    assert lengths == expected_lengths


def test_cache_policy_that_cannot_apply_is_refused_by_name():
    class ReadsEverything(hd.Sampler):
        def __call__(self, step):
            list(step.read(torch.ones_like(step.noisy)))
            return torch.zeros_like(step.sample)

    options = {"cache_policy": "dual", "block_length": 4}
    bert = hd.DiffusionLM.from_backbone(*build_backbone("bert"))
    for model, overrides, message in (
        (build_model(), {"block_length": None}, "cache_policy='dual' needs block_length"),
        (build_model(), {"cache_policy": "duel"}, "Did you mean 'dual'"),
        (build_model(), {"use_cache": False}, "cache_policy='dual' conflicts with use_cache=False"),
        (build_model(), {"strength": 0.5, "block_length": None}, "strength or cache_policy"),
        (build_model(), {"sampler": ReadsEverything()}, "outside the current block.*cache_policy"),
        (build_model(block_size=4), {}, "cache_policy='dual'.*block_size=4 already has an exact"),
        (bert, {}, "cache_policy='dual' needs a network with a KV cache"),
    ):
        with pytest.raises(ValueError, match=message):
            model.generate([[5, 6]], **options | overrides)


def test_block_model_refuses_too_few_steps_and_excessive_length():
    model = build_model(block_size=4)
    with pytest.raises(ValueError, match=r"num_inference_steps .* 2 is too few: block_size=4 makes 3"):
        model.generate([[1]], max_new_tokens=8, num_inference_steps=2)
    with pytest.raises(ValueError, match="at most 1,048,576"):
        model.generate(max_new_tokens=10**9)
    with pytest.raises(ValueError, match="classifier reads the whole"):
        model.generate(max_new_tokens=40, classifier=build_classifier(model), class_labels=0)


def test_bucket_holds_its_size_with_at_most_half_padding():
    assert sorted({round_up_to_bucket(size) for size in range(1, 25)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24]
    assert all(size <= round_up_to_bucket(size) < 1.5 * size for size in range(1, 5000))


def test_group_by_length_separates_only_very_different_lengths():
    assert group_by_length([3, 1000, 40, 600, 10]) == [[1, 3], [0, 2, 4]]
    assert group_by_length([]) == []
