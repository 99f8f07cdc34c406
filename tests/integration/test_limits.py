"""Size limits, and a property test over processes, schedules, samplers and dtypes."""

import sys

import pytest
import torch
from helpers.exact_reference import PROCESSES, build_tiny_model
from helpers.factories import ROOT, run_python, write_file
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hf_diffusion_lm as hd
from hf_diffusion_lm.generation.samplers import SAMPLERS

# Each expression, and a pattern of its error message.
OVERSIZED_CALLS = {
    "model.generate(max_new_tokens=10**9)": "context.* is 64",
    "block_model.generate(max_new_tokens=10**9)": "1,048,576",
    "block_model.generate(max_new_tokens=10**6, num_return_sequences=1000)": "33,554,432",
    "model.generate(num_return_sequences=10**9)": "num_return_sequences",
    "model.generate(num_inference_steps=10**9)": "to 1,000,000",
    "pipe('[MASK*999999999]')": "from 1 to the model's context",
    "pipe('[MASK*' + '9' * 9999 + ']')": "from 1 to the model's context",
    "build_pipeline(block_model)('[MASK*60]' * 100_000)": "1,048,576",
    "pipe('a' * 10**8)": "8,388,608 characters",
    "pipe([{'role': 'user', 'content': 'a' * 10**8}])": "8,388,608 characters",
    "pipe(itertools.repeat('a'))": "number of prompts",
    "hd.evaluate_nelbo(model, ['a'], num_samples=10**9)": "num_samples",
    "hd.evaluate_orders(model, ['a'], 'random', 10**9)": "num_orders",
    "hd.DiffusionLMConfig(vocab_size=10**9)": "vocab_size",
    "hd.DiffusionLMConfig(num_hidden_layers=10**9)": "num_hidden_layers",
    "hd.DiffusionLMConfig(max_position_embeddings=10**9)": "max_position_embeddings",
    "hd.gaussian_rates(10**6)": "4,096",
    "hd.DataArguments(max_seq_length=10**9)": "max_seq_length",
    "hd.DiffusionTrainingArguments(per_device_train_batch_size=10**9)": "per_device_train_batch_size",
    "read_recipe('nested_aliases.yaml')": "alias",
    "read_recipe('/dev/zero')": "at most 65,536 bytes",
}
LIMITED_PROCESS_CODE = """
import itertools, resource, sys
import psutil, pytest
sys.path.insert(0, sys.argv[1])
import hf_diffusion_lm as hd
from helpers.factories import build_pipeline, build_text_model
from hf_diffusion_lm.cli.recipes import read_recipe

model = build_text_model()
block_model = build_text_model(block_size=4)
pipe = build_pipeline(model)
# Finish the lazy imports and allocations before the limits apply.
pipe()
for name in ("DiffusionTrainer", "evaluate_nelbo", "DataArguments"):
    getattr(hd, name)
max_bytes = psutil.Process().memory_info().data + 2**30
max_seconds = int(sum(psutil.Process().cpu_times()[:2])) + 30
resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
resource.setrlimit(resource.RLIMIT_CPU, (max_seconds, max_seconds))
for expression, message in %r.items():
    with pytest.raises(ValueError, match=message):
        eval(expression)
    print("refused")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Uses Linux resource limits.")
def test_oversized_input_is_refused_within_one_gigabyte():
    levels = (f"a{level}: &a{level} {{x: [{f'*a{level - 1}, ' * 9}]}}\n" for level in range(1, 20))
    write_file("nested_aliases.yaml", "a0: &a0 [1]\n" + "".join(levels))
    output = run_python(LIMITED_PROCESS_CODE % OVERSIZED_CALLS, str(ROOT / "tests"), CUDA_VISIBLE_DEVICES="")
    assert output.count("refused") == len(OVERSIZED_CALLS)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck], max_examples=80)
@given(st.data())
def test_any_configuration_preserves_prompt_tokens_and_has_finite_bound_and_gradients(data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    process_name = draw_choice(*PROCESSES)
    length = data.draw(st.integers(1, 9))
    seed = data.draw(st.integers(0, 2**31))
    model = build_tiny_model(process_name, block_size=draw_choice(None, 1, 4))
    options = {"seed": seed, "temperature": draw_choice(0, 0.5, 1, 5), "top_p": draw_choice(0.3, 1)}
    if "absorbing" in process_name:
        options["sampler"] = draw_choice(*SAMPLERS)
    if model.config.transition_matrices is None:
        model.config.noise_schedule = draw_choice("linear", "cosine", "polynomial")
        options["num_inference_steps"] = data.draw(st.integers(length, 12))
    model.to(draw_choice(torch.float64, torch.float32, torch.bfloat16, torch.float16))
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(3, (3, length), generator=generator)
    editable_mask = torch.rand(3, length, generator=generator) < 0.6

    output_ids = model.generate(input_ids, editable_mask=editable_mask, **options)
    assert torch.equal(output_ids[~editable_mask], input_ids[~editable_mask])
    assert not torch.isin(output_ids, model.process.excluded_token_ids).any()
    assert torch.equal(model.generate(input_ids, editable_mask=editable_mask, **options), output_ids)
    bound = hd.evaluate_nelbo(model, input_ids, 2, seed=seed)
    assert -1e-4 < bound.nelbo < 1e4
    assert bound.nelbo == pytest.approx(bound.per_sequence.sum() / input_ids.numel())
    model.train()(input_ids, labels=input_ids, generator=generator).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
