"""Peak memory of loading a 1 GB checkpoint, and `generate` against a plain implementation of LLaDA's sampling loop.

python benchmarks/large_checkpoints.py {memory,llada}

All weights are random. The results are in docs/checkpoints.md.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from timing import get_peak_resident_megabytes, get_resident_megabytes, run_in_subprocess

import hf_diffusion_lm as hd

PROMPT_LENGTH = 768
NEW_TOKEN_COUNT = 256
BLOCK_LENGTH = 32
LARGE_SIZES = {"vocab_size": 32000, "hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 12}
# As in LLaDA-8B, the MLP is three times as wide as the network, and the head is under a tenth of a forward pass.
SMALL_SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}


def write_large_checkpoint(directory, stock_type, config_fields, published_type):
    config = transformers.AutoConfig.for_model(stock_type, **LARGE_SIZES | config_fields)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False)
    values = torch.randn(2**20 + 1).mul_(0.02).bfloat16()  # sampling every weight would take a minute
    for parameter in model.parameters():
        parameter.view(-1).copy_(values.repeat(parameter.numel() // len(values) + 1)[: parameter.numel()])
    model.save_pretrained(directory)
    if published_type is not None:
        path = Path(directory, "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": published_type}))


def measure_loading_megabytes(directory, is_published):
    """Return the increase in peak resident memory from loading a model and reading each weight once."""
    start_megabytes = get_resident_megabytes()
    if is_published:
        model = transformers.AutoModel.from_pretrained(directory, mask_token_id=5, block_size=4)
    else:
        model = hd.DiffusionLM.from_backbone(directory, mask_token_id=LARGE_SIZES["vocab_size"])
    for parameter in model.parameters():
        parameter.detach().max()  # weights are memory-mapped, and count only once they are read
    return get_peak_resident_megabytes() - start_megabytes


def benchmark_memory():
    dense_fields = {"intermediate_size": 4096, "num_hidden_layers": 14}
    expert_fields = {"moe_intermediate_size": 256, "num_experts": 16, "num_hidden_layers": 14}
    cases = {
        "from_pretrained, SDAR": ("qwen3", dense_fields, "sdar"),
        "from_pretrained, SDAR with experts": ("qwen3_moe", expert_fields, "sdar_moe"),
        "from_backbone, Llama with a new mask token": ("llama", dense_fields, None),
    }
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            run_in_subprocess(write_large_checkpoint, directory, *case)
            size = sum(path.stat().st_size for path in Path(directory).glob("*.safetensors")) / 2**20
            peak = run_in_subprocess(measure_loading_megabytes, directory, case[2] is not None)
        print(f"{name}: {size:.0f} MiB stored, {peak:.0f} MiB added, {peak / size:.2f}x")


@torch.no_grad()
def generate_reference(stock_model, prompt_ids, mask_token_id):
    """LLaDA's loop at one token per step: a full forward pass, then the current block's most confident token."""
    input_ids = F.pad(prompt_ids, (0, NEW_TOKEN_COUNT), value=mask_token_id)
    for step in range(NEW_TOKEN_COUNT):
        confidence, token_ids = stock_model(input_ids, use_cache=False).logits[0].softmax(-1).max(-1)
        confidence[input_ids[0] != mask_token_id] = -1
        position = confidence[: PROMPT_LENGTH + (step // BLOCK_LENGTH + 1) * BLOCK_LENGTH].argmax()
        input_ids[0, position] = token_ids[position]
    return input_ids


def benchmark_llada():
    """Compare CPU time on one thread, which other processes affect less than they do wall time."""
    torch.set_num_threads(1)
    config = transformers.LlamaConfig(**SMALL_SIZES, num_attention_heads=2, initializer_range=0.05, is_causal=False)
    stock_model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    mask_token_id = config.vocab_size - 1
    stock_model.lm_head.weight[mask_token_id] = 0  # a trained model does not predict its mask token
    published_fields = {
        "model_type": "llada",
        "d_model": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "mlp_hidden_size": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "max_sequence_length": 4096,
        "weight_tying": False,
        "rms_norm_eps": config.rms_norm_eps,
        "mask_token_id": mask_token_id,
    }
    with tempfile.TemporaryDirectory() as directory:
        stock_model.save_pretrained(directory)
        Path(directory, "config.json").write_text(json.dumps(published_fields))
        Path(directory, "generation_config.json").unlink()
        model = transformers.AutoModel.from_pretrained(directory)

    prompt_ids = torch.randint(mask_token_id, (1, PROMPT_LENGTH))
    start_time = time.process_time()
    expected = generate_reference(stock_model, prompt_ids, mask_token_id)
    reference_seconds = time.process_time() - start_time
    print(f"reference: {reference_seconds:.1f} s", flush=True)
    options = {"max_new_tokens": NEW_TOKEN_COUNT, "num_inference_steps": NEW_TOKEN_COUNT, "block_length": BLOCK_LENGTH}
    for cache_policy in (None, "prefix", "dual"):
        start_time = time.process_time()
        output_ids = model.generate(prompt_ids, cache_policy=cache_policy, **options)
        seconds = time.process_time() - start_time
        match_count = int((output_ids == expected)[0, PROMPT_LENGTH:].sum())
        print(f"{cache_policy=}: {seconds:.1f} s, {reference_seconds / seconds:.1f}x, {match_count} equal tokens")


def main():
    benchmarks = {"memory": benchmark_memory, "llada": benchmark_llada}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    benchmarks[parser.parse_args().benchmark]()


if __name__ == "__main__":
    main()
