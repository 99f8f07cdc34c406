"""Tests that need a real GPU. test_devices.py also uses one if it is available."""

import copy

import pytest
import torch
from helpers.factories import (
    SAMPLING_CASES,
    build_backbone,
    build_model,
    build_pipeline,
    build_text_model,
    compute_gradient,
    read_results,
    write_text_file,
)
from torch._dynamo.utils import counters
from torch.testing import assert_close

import hf_diffusion_lm as hd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and CUDA_VISIBLE_DEVICES=0")
each_process = pytest.mark.parametrize("process", ["absorbing", "uniform"])


@each_process
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_padding_and_chunked_head_is_close_to_float32(process, dtype):
    model = build_model(process, vocab_size=50_000, max_position_embeddings=256, hidden_size=64).cuda()
    input_ids = torch.randint(49_000, (16, 256))
    attention_mask = torch.arange(256) < torch.randint(128, 257, (16, 1))
    expected = compute_gradient(model, input_ids, attention_mask)
    with torch.autocast("cuda", dtype):
        assert (compute_gradient(model, input_ids, attention_mask) - expected).norm() < 0.05 * expected.norm()
    half_model = copy.deepcopy(model).to(dtype)
    expected_nelbo = hd.evaluate_nelbo(model, input_ids[:4]).nelbo
    assert_close(hd.evaluate_nelbo(half_model, input_ids[:4]).nelbo, expected_nelbo, rtol=5e-3, atol=0)
    assert half_model.generate(num_inference_steps=4).shape == (1, 256)


@each_process
def test_pipeline_on_gpu_equals_cpu(process):
    build_text_model(process).double().save_pretrained("model")
    prompts = ["the [MASK*4] sat", "a dog"]
    expected = build_pipeline("model", device="cpu")(prompts, seed=0)
    for options in ({"device": 0}, {"device_map": "auto"}):
        pipe = build_pipeline("model", **options)
        assert pipe.model.device.type == "cuda"
        assert pipe(prompts, seed=0) == expected


def test_scheduler_accepts_a_cuda_generator():
    model = build_model().cuda()
    generator = torch.Generator("cuda").manual_seed(0)
    scheduler = hd.DiscreteDiffusionScheduler.from_config(model.config)
    scheduler.set_timesteps(4, "cuda")
    sample = scheduler.sample_prior(2, 8, generator, "cuda")
    for timestep in scheduler.timesteps:
        sample = scheduler.step(model(sample, timesteps=timestep).logits, timestep, sample, generator).prev_sample
    assert sample.is_cuda
    assert sample.max() < 11


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "gpt2", "llama"])
def test_backbone_gradient_on_gpu_equals_cpu(model_type):
    build_backbone(model_type, "source")
    model = hd.DiffusionLM.from_backbone("source").eval()
    inputs = (torch.randint(5, 15, (4, 20)), torch.arange(20) < torch.tensor([20, 9, 14, 3])[:, None])
    actual = compute_gradient(copy.deepcopy(model).cuda(), *inputs)
    assert_close(actual, compute_gradient(model, *inputs), rtol=1e-2, atol=1e-4)


@each_process
def test_block_model_on_gpu_equals_cpu_with_and_without_flex_attention(process):
    model = build_model(process, block_size=8, hidden_size=64, max_position_embeddings=256)
    inputs = (torch.randint(10, (4, 256)), torch.arange(256) < torch.tensor([[256], [100], [37], [200]]))
    gpu_model = copy.deepcopy(model).cuda()
    expected = compute_gradient(model, *inputs)
    assert_close(compute_gradient(gpu_model, *inputs), expected, rtol=1e-2, atol=1e-4)
    gpu_model.compile()
    assert_close(compute_gradient(gpu_model, *inputs), expected, rtol=1e-2, atol=1e-3)
    options = {"max_new_tokens": 70, "num_inference_steps": 30, "seed": 0, "guidance_scale": 2}
    expected = model.double().generate(*inputs, **options)
    assert torch.equal(model.cuda().generate(*inputs, **options).cpu(), expected)


@pytest.mark.parametrize(("name", "block_size"), [("ancestral", None), ("confidence", 8)])
def test_generation_with_cuda_graphs_equals_eager(name, block_size):
    process, options = SAMPLING_CASES[name]
    model = build_model(process, block_size=block_size, num_hidden_layers=1).double().cuda()
    options = options | {"max_new_tokens": 24, "num_inference_steps": 12, "num_return_sequences": 2}
    expected = [model.generate(seed=seed, **options) for seed in range(3)]
    model.compile(static_shapes=True, mode="reduce-overhead", fullgraph=True)
    skip_count = counters["inductor"]["cudagraph_skips"]
    assert_close([model.generate(seed=seed, **options) for seed in range(3)], expected)
    assert counters["inductor"]["cudagraph_skips"] == skip_count


@pytest.mark.parametrize("precision_flag", ["--bf16", "--fp16"])
def test_model_trained_on_gpu_learns_and_loads_on_cpu(train, precision_flag):
    pytest.importorskip("datasets")
    train("--train_file", write_text_file(), "--max_steps", 100, precision_flag)
    model = hd.DiffusionLM.from_pretrained("run")
    assert read_results()["eval_perplexity"] < model.config.vocab_size * 0.7
    assert model.generate().is_cpu
