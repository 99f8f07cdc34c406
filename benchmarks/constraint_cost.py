"""The CPU time that a four-field JSON schema adds to confidence sampling, at 768 x 12 with GPT-2's vocabulary."""

import statistics
import time
from functools import partial

import torch
from transformers import AutoTokenizer

import hf_diffusion_lm as hd

FIELD_TYPES = {"name": "string", "age": "integer", "city": "string", "is_member": "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": type_name} for name, type_name in FIELD_TYPES.items()},
    "required": list(FIELD_TYPES),
}


def measure_cpu_seconds(function, **options):
    start_time = time.process_time()
    function(**options)
    return time.process_time() - start_time


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = hd.DiffusionLM(hd.DiffusionLMConfig.from_size("base", eos_token_id=tokenizer.eos_token_id)).eval()
    generate = partial(model.generate, max_new_tokens=64, sampler="confidence", tokenizer=tokenizer, seed=0)
    generate(num_inference_steps=2)
    first_seconds = measure_cpu_seconds(generate, num_inference_steps=1, json_schema=SCHEMA)
    print(f"First call of one step, with compilation: {first_seconds:.1f} s", flush=True)
    # min_new_tokens gives both runs the same number of forward passes.
    generate = partial(generate, num_inference_steps=16, min_new_tokens=64)
    rounds = [[measure_cpu_seconds(generate, json_schema=schema) for schema in (None, SCHEMA)] for _ in range(3)]
    plain, constrained = map(statistics.median, zip(*rounds, strict=True))
    print(f"64 tokens in 16 steps: {plain:.2f} s, and with the schema {constrained:.2f} s")
    print("Added time in each round:", *(f"{second / first - 1:+.1%}" for first, second in rounds))


if __name__ == "__main__":
    main()
