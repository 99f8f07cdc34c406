"""An accelerator gives the CPU's results, without a synchronization at each step."""

import copy
from collections import Counter

import pytest
import torch
from accelerate import PartialState
from helpers import fake_device
from helpers.exact_reference import PROCESSES, build_tiny_model
from helpers.factories import (
    SAMPLING_CASES,
    build_classifier,
    build_model,
    build_pipeline,
    build_text_model,
    compute_gradient,
)
from torch.testing import assert_close
from transformers import RepetitionPenaltyLogitsProcessor

import hf_diffusion_lm as hd
from hf_diffusion_lm.generation import step

each_process = pytest.mark.parametrize("process", ["absorbing", "uniform"])
PROMPTS = [[1, 2, 3], [4, 10, 10]]


class Accelerator:
    def __init__(self, device, synchronizations):
        self.device = torch.device(device)
        self.synchronizations = synchronizations

    def copy_model(self, model):
        copied = copy.deepcopy(model).to(self.device)
        assert copied.device.type == self.device.type
        return copied

    def record_synchronizations(self, function, *args, **kwargs):
        function(*args, **kwargs)  # the first call copies the process's tables to the device
        self.synchronizations.clear()
        function(*args, **kwargs)
        return list(self.synchronizations)


@pytest.fixture(params=["meta", "cuda"] if torch.cuda.is_available() else ["meta"])
def accelerator(request):
    record = fake_device.record_cuda_synchronizations if request.param == "cuda" else fake_device.emulate_accelerator
    with record() as synchronizations:
        yield Accelerator(request.param, synchronizations)


def build_conditional_model(process, **config_fields):
    return build_model(process, mask_token_id=11, pad_token_id=10, num_classes=2, **config_fields).double()


@pytest.mark.parametrize("name", PROCESSES)
def test_samples_nelbo_and_gradients_equal_cpu(accelerator, name):
    models = (build_tiny_model(name), accelerator.copy_model(build_tiny_model(name)))
    input_ids = torch.randint(3, (8, 3))
    options = {"max_new_tokens": 3, "num_inference_steps": 7, "num_return_sequences": 50, "seed": 0}
    assert torch.equal(*(model.generate(**options).cpu() for model in models))
    assert_close(*(hd.evaluate_nelbo(model, input_ids, 2).nelbo for model in models), rtol=1e-4, atol=0)
    assert_close(*(compute_gradient(model, input_ids) for model in models), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("process", "options"), SAMPLING_CASES.values(), ids=SAMPLING_CASES)
def test_guided_and_constrained_samples_equal_cpu(accelerator, process, options):
    model = build_conditional_model(process, num_hidden_layers=1)
    classifier = build_classifier(model)
    device_model = accelerator.copy_model(model)
    for control_options in (
        {"allowed_tokens": {1: [2, 3]}, "logits_processor": RepetitionPenaltyLogitsProcessor(2.0)},
        {"negative_prompt_ids": [[5]], "guidance_scale": 2},
        {"cache_policy": "dual", "block_length": 4},
        {"classifier": classifier, "classifier_method": "exact", "class_labels": 1},
        {"classifier": classifier, "classifier_method": "first_order", "class_labels": 1},
    ):
        call_options = {"max_new_tokens": 6, "num_inference_steps": 3, "seed": 0} | options | control_options
        expected = model.generate(PROMPTS, **call_options)
        if "classifier" in call_options:
            call_options["classifier"] = accelerator.copy_model(classifier)
        assert torch.equal(device_model.generate(PROMPTS, **call_options).cpu(), expected)


@pytest.mark.parametrize("name", ["ancestral", "remask", "confidence", "uniform", "guided"])
@pytest.mark.parametrize("block_size", [None, 4])
def test_eos_that_is_detected_late_gives_the_same_tokens(accelerator, name, block_size):
    process, options = SAMPLING_CASES[name]
    model = build_conditional_model(process, block_size=block_size, num_hidden_layers=1)
    options = options | {"max_new_tokens": 12, "num_inference_steps": 18, "num_return_sequences": 8, "seed": 0}
    options["eos_token_id"] = int(model.generate(PROMPTS, **options)[:, 3:8].flatten().mode().values)
    expected = model.generate(PROMPTS, **options)
    assert (expected[:, -1] == 10).any()
    assert torch.equal(accelerator.copy_model(model).generate(PROMPTS, **options).cpu(), expected)


@pytest.mark.parametrize("block_size", [None, 4])
def test_generate_batch_equals_cpu(accelerator, block_size):
    model = build_conditional_model("absorbing", block_size=block_size, num_hidden_layers=1)
    options = {"max_new_tokens": [3, 9, 5, 4], "max_batch_size": 2, "eos_token_id": 2, "seed": 0}
    actual = accelerator.copy_model(model).generate_batch(PROMPTS * 2, **options)
    assert all(output.device.type == accelerator.device.type for output in actual)
    assert_close([output.cpu() for output in actual], model.generate_batch(PROMPTS * 2, **options))


def test_batch_too_large_for_cpu_position_selection_equals_cpu(accelerator, monkeypatch):
    monkeypatch.setattr(step, "MAX_CPU_SELECTION_TOKENS", 0)
    model = build_conditional_model("absorbing")
    options = {"max_new_tokens": 6, "allowed_tokens": {1: [2]}, "seed": 0}
    actual = accelerator.copy_model(model).generate(PROMPTS, **options)
    assert torch.equal(actual.cpu(), model.generate(PROMPTS, **options))


@pytest.mark.parametrize("name", ["ancestral", "remask", "uniform", "guided"])
@pytest.mark.parametrize("block_size", [None, 32])
def test_more_sampling_steps_add_no_synchronization(accelerator, name, block_size):
    process, options = SAMPLING_CASES[name]
    model = build_conditional_model(process, block_size=block_size, eos_token_id=9, num_hidden_layers=1)
    generate = accelerator.copy_model(model).generate
    options = options | {"max_new_tokens": 20, "allowed_tokens": {1: [2, 3]}, "top_k": 5, "seed": 0}
    few = accelerator.record_synchronizations(generate, PROMPTS, num_inference_steps=2, **options)
    many = accelerator.record_synchronizations(generate, PROMPTS, num_inference_steps=12, **options)
    assert 0 < len(few) == len(many)


@pytest.mark.parametrize("name", ["ancestral", "confidence", "margin", "uniform", "guided"])
@pytest.mark.parametrize("block_size", [None, 32])
def test_static_step_equals_cpu_and_more_steps_add_no_synchronization(accelerator, name, block_size):
    process, options = SAMPLING_CASES[name]
    model = build_conditional_model(process, block_size=block_size, num_hidden_layers=1, time_conditioning=True)
    device_model = accelerator.copy_model(model)
    device_model.compile(static_shapes=True, disable=True)
    options = options | {"max_new_tokens": 24, "allowed_tokens": {1: [2, 3]}, "top_k": 5, "seed": 0}
    few = accelerator.record_synchronizations(device_model.generate, PROMPTS, num_inference_steps=2, **options)
    many = accelerator.record_synchronizations(device_model.generate, PROMPTS, num_inference_steps=8, **options)
    assert 0 < len(few) == len(many)
    options["num_inference_steps"] = 4
    assert torch.equal(device_model.generate(PROMPTS, **options).cpu(), model.generate(PROMPTS, **options))


def test_pipeline_equals_cpu_and_more_steps_add_no_synchronization(accelerator):
    pipe = build_pipeline(build_text_model().double(), device="cpu", seed=0)
    prompts = ["the [MASK*20] sat", "a dog"]
    expected = pipe(prompts, num_inference_steps=12)
    pipe.model.to(accelerator.device)
    few = accelerator.record_synchronizations(pipe, prompts, num_inference_steps=2)
    many = accelerator.record_synchronizations(pipe, prompts, num_inference_steps=12)
    assert 0 < len(few) == len(many)
    with accelerator.device:
        assert pipe(prompts, num_inference_steps=12) == expected


@each_process
@pytest.mark.parametrize("block_size", [None, 4])
def test_loss_and_gradient_of_a_cpu_batch_need_no_synchronization(accelerator, process, block_size):
    model = accelerator.copy_model(build_conditional_model(process, block_size=block_size)).train()
    input_ids = torch.randint(10, (4, 14))
    batch = {
        "input_ids": input_ids,
        "labels": input_ids.where(input_ids > 1, -100),
        "attention_mask": torch.arange(14) >= torch.arange(4)[:, None],
        "class_labels": input_ids[:, 0] % 2,
    }
    assert accelerator.record_synchronizations(lambda: model(**batch).loss.backward()) == []


def test_more_trainer_steps_add_no_synchronization(accelerator, monkeypatch):
    dataset = [{"input_ids": torch.randint(10, (5 + index % 9,))} for index in range(200)]
    options = {"save_strategy": "no", "logging_strategy": "no", "sample_steps": 0, "disable_tqdm": True}
    counts = []
    for index, max_steps in enumerate((2, 2, 6)):
        args = hd.DiffusionTrainingArguments(
            f"run{index}", max_steps=max_steps, per_device_train_batch_size=8, **options
        )
        with monkeypatch.context() as patch:
            patch.setattr(type(args), "device", accelerator.device)
            patch.setitem(PartialState._shared_state, "device", accelerator.device)
            trainer = hd.DiffusionTrainer(build_model(), args, train_dataset=dataset)
            accelerator.synchronizations.clear()
            trainer.train()
        assert trainer.model.device.type == accelerator.device.type
        counts.append(Counter(accelerator.synchronizations))
    assert counts[1] == counts[2]


@each_process
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("static_shapes", [False, True])
def test_non_finite_logits_are_reported(accelerator, process, temperature, static_shapes):
    model = build_model(process, vocab_size=1300).requires_grad_(False)
    model.lm_head.bias[0] = torch.nan
    model = accelerator.copy_model(model)
    model.compile(static_shapes=static_shapes, disable=True)
    with pytest.raises(ValueError, match="not finite"):
        model.generate(num_inference_steps=3, temperature=temperature)


@each_process
def test_scheduler_loop_keeps_its_tensors_on_the_device_and_equals_cpu(accelerator, process):
    results = []
    for model in (build_model(process, block_size=8), accelerator.copy_model(build_model(process, block_size=8))):
        scheduler = hd.DiscreteDiffusionScheduler.from_model(model)
        scheduler.set_timesteps(3, model.device)
        generator = torch.Generator()
        cache = model.new_cache()
        sample = scheduler.sample_prior(2, 16, generator, model.device)
        sample = scheduler.add_noise(sample, scheduler.timesteps[0], generator)
        for timestep in scheduler.timesteps:
            sample = scheduler.step(model(sample, timesteps=timestep).logits, timestep, sample, generator).prev_sample
            sample = scheduler.step(
                model.predict(sample, timestep, cache=cache), timestep, sample, generator
            ).prev_sample
        assert sample.device == model.device
        results.append(sample.cpu())
    assert torch.equal(*results)


def test_default_device_does_not_change_results(accelerator):
    def compute_results(model):
        input_ids = torch.arange(8)[None]
        scheduler = hd.DiscreteDiffusionScheduler.from_model(model)
        scheduler.set_timesteps(2)
        sample = scheduler.add_noise(input_ids, 1.0, torch.Generator())
        results = [
            scheduler.step(model.predict(sample, cache=model.new_cache()), 1.0, sample, torch.Generator()).prev_sample,
            model.generate(input_ids, max_new_tokens=4, seed=0),
            model.generate_batch(input_ids, 4, seed=0)[0],
            model(input_ids, labels=input_ids, generator=torch.Generator()).loss,
            hd.evaluate_nelbo(model, input_ids, 2).per_sequence,
            hd.evaluate_orders(model, input_ids).per_sequence,
        ]
        return [result.cpu() for result in results]

    model = build_model(block_size=4)
    expected = compute_results(model)
    device_model = accelerator.copy_model(model)
    with accelerator.device:
        actual = compute_results(device_model)
    assert_close(actual, expected, rtol=1e-4, atol=0)


def test_classifier_training_loss_equals_cpu(accelerator):
    classifier = build_classifier(build_conditional_model("uniform")).train()
    losses = []
    input_ids = torch.randint(10, (4, 9))
    for model in (classifier, accelerator.copy_model(classifier)):
        device_ids = input_ids.to(model.device)
        losses.append(model(device_ids, labels=device_ids[:, 0] % 2, generator=torch.Generator()).loss.cpu())
    assert_close(*losses, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "[at]+ [0-9]", "sampler": "confidence"},
        {"regex": "[at]+ [0-9]", "top_k": 3},
        {"reward_fn": lambda texts: [text.count("a") for text in texts], "reward_temperature": 0.1},
    ],
)
def test_automaton_reward_and_span_samples_equal_cpu(accelerator, options):
    model = build_text_model(num_hidden_layers=1).double()
    outputs = [
        build_pipeline(candidate, device=candidate.device)("a[MASK*3-4]t", seed=0, **options)
        for candidate in (model, accelerator.copy_model(model))
    ]
    assert outputs[0] == outputs[1]
