"""The effect of compilation, bf16 and int8 weights on speed and on the NELBO."""

import copy
from functools import partial

import torch
from tables import print_table
from timing import measure_interleaved, measure_seconds, measure_time_ratio
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_
from workloads import CASES, build_model, build_sampling_workload, build_training_workload

import hf_diffusion_lm as hd
from hf_diffusion_lm.data.sources import BuiltInSource

BACKBONE_NAME = "google-bert/bert-base-uncased"  # The NELBO needs trained weights, of the "paper" size.
CONVERSIONS = {
    "bf16": torch.nn.Module.bfloat16,
    "int8 weights (torchao)": partial(quantize_, config=Int8WeightOnlyConfig()),
    "int8 weights and activations (torchao)": partial(quantize_, config=Int8DynamicActivationInt8WeightConfig()),
}


def convert_copy(model, convert_in_place):
    converted_model = copy.deepcopy(model)
    convert_in_place(converted_model)
    return converted_model


def iter_compilation_rows():
    for name, num_rounds in (("characters", 9), ("paper", 3)):
        case = CASES[name][0]
        model = build_model(case.shape)
        models = [model, convert_copy(model, hd.DiffusionLM.compile)]
        tasks = {
            "sample": [build_sampling_workload(variant, case.sampling_batch_size, 4) for variant in models],
            "loss and gradient": [
                build_training_workload(variant, case.shape, case.training_batch_size) for variant in models
            ],
        }
        for task, (eager_workload, compiled_workload) in tasks.items():
            eager_workload()
            # The second call recompiles, with a dynamic number of positions.
            warmup_seconds = measure_seconds(compiled_workload) + measure_seconds(compiled_workload)
            eager_seconds, seconds = measure_interleaved([eager_workload, compiled_workload], num_rounds)
            yield f"{name}, {task}", f"{eager_seconds / seconds:.2f}", f"{warmup_seconds - 2 * seconds:.0f} s"


def measure_sampling_speedup(model, convert_in_place, max_new_tokens):
    workloads = [
        build_sampling_workload(variant, 1, 4, max_new_tokens=max_new_tokens)
        for variant in (model, convert_copy(model, convert_in_place))
    ]
    return measure_time_ratio(*workloads)


def iter_precision_rows():
    shape = CASES["paper"][0].shape
    full_attention_model = build_model(shape)
    block_model = build_model(shape, block_size=16)
    trained_model = hd.DiffusionLM.from_backbone(BACKBONE_NAME)
    # Untie the head, which is quantized, from the embedding, which is not.
    trained_model.lm_head.weight = torch.nn.Parameter(trained_model.lm_head.weight.clone())
    text = BuiltInSource(hd.DataArguments(), True).text
    texts = [text[start : start + 250] for start in range(0, 1000, 250)]
    float32_nelbo = hd.evaluate_nelbo(trained_model, texts, 2).nelbo
    for name, convert_in_place in CONVERSIONS.items():
        nelbo = hd.evaluate_nelbo(convert_copy(trained_model, convert_in_place), texts, 2).nelbo
        yield (
            name,
            f"{measure_sampling_speedup(full_attention_model, convert_in_place, 128):.2f}",
            f"{measure_sampling_speedup(block_model, convert_in_place, 16):.2f}",
            f"{nelbo - float32_nelbo:+.4f} on {float32_nelbo:.2f}",
        )


def run_benchmark(args):
    compilation_table = print_table(["`model.compile()`", "Speedup", "Compile time"], iter_compilation_rows())
    column_names = ["Against float32", "Speed, 128 tokens", "Speed, a block of 16", "NELBO, nats per token"]
    return compilation_table + "\n" + print_table(column_names, iter_precision_rows())
