"""The cases of against_release.py. Each call takes under a second on two cores, so that many rounds fit in a run."""

import contextlib
import io
from dataclasses import replace
from functools import cache, partial

import torch
import transformers
from dense import Shape
from timing import measure_seconds
from workloads import (
    CASES,
    build_character_model,
    build_model,
    build_sampling_workload,
    build_training_workload,
    run_trainer,
    sample_with_scheduler,
)

import hf_diffusion_lm as hd

CHARACTER_SHAPE = CASES["characters"][0].shape
BACKBONE_SHAPE = Shape("absorbing", 256, 4, 4, 8000, 128)


def build_backbone_model(shape):
    config = transformers.LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=3 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        max_position_embeddings=shape.length,
    )
    tokens = ["<|endoftext|>", *(f"t{index}" for index in range(1, shape.vocab))]
    tokenizer = transformers.GPT2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    return hd.DiffusionLM.from_backbone(transformers.LlamaForCausalLM(config), tokenizer)


# Name -> (model factory, shape, batch size of training and evaluation, batch size of sampling).
MODELS = {
    "mini, absorbing": (build_model, CASES["mini"][0].shape, 4, 1),
    "mini, uniform": (build_model, CASES["mini"][1].shape, 4, 1),
    "characters, absorbing": (build_model, CHARACTER_SHAPE, 32, 4),
    "characters, uniform": (build_model, replace(CHARACTER_SHAPE, process="uniform"), 32, 4),
    "blocks of 16": (partial(build_model, block_size=16), BACKBONE_SHAPE, 4, 1),
    "Llama backbone": (build_backbone_model, BACKBONE_SHAPE, 8, 1),
}
CASE_NAMES = [f"{model_name}: {task}" for model_name in MODELS for task in ("training", "sampling", "evaluate_nelbo")]
CASE_NAMES += ["mini, absorbing: scheduler loop", "characters: pipeline", "characters: Trainer"]


@cache
def build_workload(case_name):
    model_name, task = case_name.split(": ")
    torch.manual_seed(0)
    if task == "pipeline":
        model = build_character_model("tiny", 64, 128)
        pipe = transformers.pipeline("discrete-diffusion-generation", model=model, device="cpu")
        prompts = [model.tokenizer.decode(range(10, 10 + length)) for length in (4, 9, 20)]
        return partial(pipe, prompts, max_new_tokens=64, num_inference_steps=32, seed=0)
    if task == "Trainer":
        options = {"max_steps": 8, "per_device_train_batch_size": 8, "use_cpu": True, "bf16": False}
        return partial(run_trainer, build_model(CHARACTER_SHAPE), torch.randint(64, (64, 128)), **options)

    model_factory, shape, batch_size, sampling_batch_size = MODELS[model_name]
    model = model_factory(shape).train(task == "training")
    if task == "training":
        return build_training_workload(model, shape, batch_size)
    if task == "scheduler loop":
        return partial(sample_with_scheduler, model, sampling_batch_size, 8, use_predict=False)
    if task == "sampling":
        return build_sampling_workload(model, sampling_batch_size, 24, max_new_tokens=120, eos_token_id=[], seed=0)
    return partial(hd.evaluate_nelbo, model, torch.randint(1, shape.vocab - 1, (batch_size, shape.length - 1)), 2)


def measure_case(case_name, seed):
    workload = build_workload(case_name)
    torch.manual_seed(seed)
    with contextlib.redirect_stdout(io.StringIO()):
        return measure_seconds(workload)


def get_library_path():
    return hd.__file__
