"""Check and time the lm-evaluation-harness backend on real models and data. docs/tasks.md has the results.

python benchmarks/harness_tasks.py equivalence GSM8K_TEST.jsonl
python benchmarks/harness_tasks.py choice BANKING77_TEST.csv --models DIRECTORY ...
python benchmarks/harness_tasks.py generation GSM8K_TEST.jsonl

A model for `choice` is trained on banking77 with the prompt "{text}\\nIntent:" and the completion " {category}".
"""

import argparse
import csv
import json
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tables import print_table

import hf_diffusion_lm as hd
from hf_diffusion_lm.data.collator import SequenceTemplate
from hf_diffusion_lm.integrations.lm_eval import DiffusionHarnessLM

BACKBONE_NAME = "distilbert/distilgpt2"
LLADA_NUM_SAMPLES = 128
LLADA_BATCH_SIZE = 32
MAX_QUERY_CHARACTERS = 70
STOP_STRINGS = ["Question:"]


def run_requests(backend, request_type, arguments):
    requests = [Instance(request_type, {}, args, index) for index, args in enumerate(arguments)]
    return getattr(backend, request_type)(requests, disable_tqdm=True)


def run_timed(function, *arguments):
    """Return the result and its duration. With one thread that is CPU time, which other processes do not inflate."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start_time = clock()
    result = function(*arguments)
    return result, clock() - start_time


def read_gsm8k(path, count):
    rows = map(json.loads, Path(path).read_text().splitlines()[:count])
    return [(f"Question: {row['question']}\nAnswer:", f" {row['answer']}") for row in rows]


def check_equivalence(args):
    """Compare blocks of one token with the harness's `hf` backend. `max_length` forces truncation and windows."""
    reference = HFLM(BACKBONE_NAME, device="cpu", max_length=96)
    backend = DiffusionHarnessLM(BACKBONE_NAME, device="cpu", max_length=96, block_size=1)
    bos_token = reference.tokenizer.bos_token
    problems = read_gsm8k(args.data, args.num_questions)

    generation_requests = [(context, {"until": [".", *STOP_STRINGS], "max_gen_toks": 24}) for context, _ in problems]
    expected_texts = run_requests(reference, "generate_until", [(bos_token + c, o) for c, o in generation_requests])
    actual_texts = run_requests(backend, "generate_until", generation_requests)
    equal_count = sum(map(str.__eq__, expected_texts, actual_texts))
    yield "`generate_until`", f"{equal_count} of {len(problems)} texts are equal"

    pairs = [(context, answer[:120]) for context, answer in problems]
    pairs += [(context, text) for (context, _), text in zip(problems, expected_texts, strict=True) if text]
    expected = torch.tensor(run_requests(reference, "loglikelihood", [(bos_token + c, text) for c, text in pairs]))
    actual = torch.tensor(run_requests(backend, "loglikelihood", pairs))
    differences = (actual - expected).abs().amax(0)
    yield (
        "`loglikelihood`",
        (
            f"largest difference {differences[0]:.1e} nats in {len(pairs)} requests; `is_greedy` differs in "
            f"{(actual[:, 1] != expected[:, 1]).sum()} and is true in {int(actual[:, 1].sum())}"
        ),
    )

    texts = [(context + answer,) for context, answer in problems]
    expected = torch.tensor(run_requests(reference, "loglikelihood_rolling", texts))
    actual = torch.tensor(run_requests(backend, "loglikelihood_rolling", texts))
    yield (
        "`loglikelihood_rolling`",
        f"largest difference {(actual - expected).abs().max():.1e} nats in {len(texts)} texts",
    )


@torch.no_grad()
def estimate_like_llada(backend, context, continuation):
    """Return the variance of LLaDA's estimator: stratified mask counts, random positions and dense logits."""
    model = backend.model
    prompt_ids = backend.tok_encode(context)
    token_ids = backend.tok_encode(context + continuation)
    length = len(token_ids) - len(prompt_ids)
    template = SequenceTemplate.from_config(model.config)
    # LLaDA's input ends with the candidate, and has no padding.
    clean_ids = torch.tensor([*template.prefix, *token_ids]).repeat(LLADA_BATCH_SIZE, 1)
    batch_estimates = []
    for _ in range(LLADA_NUM_SAMPLES // LLADA_BATCH_SIZE):
        quantiles = (torch.rand(()) + torch.arange(LLADA_BATCH_SIZE) / LLADA_BATCH_SIZE) % 1
        mask_counts = (quantiles * length).long()[:, None] + 1
        is_masked = torch.rand(LLADA_BATCH_SIZE, length).argsort(1) < mask_counts
        is_masked = F.pad(is_masked, (clean_ids.shape[1] - length, 0))
        logits = model(clean_ids.masked_fill(is_masked, model.config.mask_token_id)).logits
        losses = F.cross_entropy(logits[is_masked], clean_ids[is_masked], reduction="none")
        weights = (length / mask_counts).expand_as(is_masked)[is_masked]
        batch_estimates.append((losses * weights).sum() / LLADA_BATCH_SIZE)
    return torch.stack(batch_estimates).var() / len(batch_estimates)


def estimate_block_model_without_cache(backend, context, continuation):
    """LLaDA's estimator is not a block model's bound. `evaluate_nelbo` is, and recomputes the context as LLaDA does."""
    prompt_ids = backend.tok_encode(context)
    token_ids = backend.tok_encode(context + continuation)[len(prompt_ids) :]
    prefix = backend.model.config.prefix_token_ids or []
    bound = hd.evaluate_nelbo(
        backend.model, [token_ids], LLADA_NUM_SAMPLES, batch_size=LLADA_BATCH_SIZE, prompts=[prefix + prompt_ids]
    )
    return bound.per_sequence_stderr[0].square()


def time_multiple_choice(args):
    """Score all 77 intents of each query. The baseline's cost is linear, so it runs on a subset and is scaled."""
    with open(args.data, newline="") as file:
        rows = list(csv.DictReader(file))
    intents = sorted({" " + row["category"].replace("_", " ") for row in rows})
    queries = [row["text"].strip() for row in rows if len(row["text"]) <= MAX_QUERY_CHARACTERS]
    queries = queries[:: len(queries) // args.num_questions][: args.num_questions]
    pairs = [(f"{query}\nIntent:", intent) for query in queries for intent in intents]
    subset = slice(None, None, args.baseline_stride)
    for name in args.models:
        backend = DiffusionHarnessLM(name, device="cpu")
        estimate = estimate_block_model_without_cache if backend.model.config.block_size else estimate_like_llada
        torch.manual_seed(0)
        estimate(backend, *pairs[0])
        variances, seconds = run_timed(lambda f=estimate, b=backend: [f(b, *pair) for pair in pairs[subset]])
        baseline_seconds = seconds * len(pairs) / len(variances) / len(queries)
        yield (
            Path(name).name,
            "baseline, 128",
            f"{torch.stack(variances).mean().sqrt():.3f}",
            f"{baseline_seconds:.2f}",
            "1",
        )
        for num_samples in args.num_samples:
            backend = DiffusionHarnessLM(backend.model, num_samples=num_samples)
            _, seconds = run_timed(run_requests, backend, "loglikelihood", pairs)
            # The error is the spread over seeds, not the backend's own estimate.
            scores = []
            for seed in range(args.num_seeds):
                backend = DiffusionHarnessLM(backend.model, num_samples=num_samples, seed=seed, check_greedy=False)
                scores.append([value for value, _ in run_requests(backend, "loglikelihood", pairs[subset])])
            stderr = torch.tensor(scores).var(0).mean().sqrt()
            seconds /= len(queries)
            yield (
                "",
                f"`num_samples={num_samples}`",
                f"{stderr:.3f}",
                f"{seconds:.2f}",
                f"{baseline_seconds / seconds:.1f}",
            )


def generate_one_at_a_time(backend, contexts, max_new_tokens, block_options):
    texts = []
    for context in contexts:
        prompt_ids = [*backend.model.config.prefix_token_ids, *backend.tok_encode(context)]
        output = backend.model.generate(
            [prompt_ids],
            max_new_tokens=max_new_tokens,
            temperature=0,
            sampler="confidence",
            use_cache=False,
            **block_options,
        )
        text = backend.tokenizer.decode(output[0, len(prompt_ids) :], skip_special_tokens=True)
        texts.append(text.partition(STOP_STRINGS[0])[0])
    return texts


def time_generation(args):
    """Both sides unmask one token per step."""
    contexts = [context for context, _ in read_gsm8k(args.data, args.num_questions)]
    requests = [(context, {"until": STOP_STRINGS, "max_gen_toks": args.max_new_tokens}) for context in contexts]
    cases = [
        ("`block_size=4`", 4, {}, {}),
        ("Full attention, `block_length=8`", None, {"block_length": 8}, {}),
        ('The same, `cache_policy="dual"`', None, {"block_length": 8}, {"cache_policy": "dual"}),
    ]
    baselines = {}
    for label, block_size, block_options, cache_options in cases:
        model = hd.DiffusionLM.from_backbone(BACKBONE_NAME, block_size=block_size)
        backend = DiffusionHarnessLM(model, **block_options, **cache_options)
        run_requests(backend, "generate_until", [("Warm up", {"max_gen_toks": 8})])
        texts, seconds = run_timed(run_requests, backend, "generate_until", requests)
        if block_size not in baselines:
            baselines[block_size] = run_timed(
                generate_one_at_a_time, backend, contexts, args.max_new_tokens, block_options
            )
        expected_texts, loop_seconds = baselines[block_size]
        loop_seconds /= len(expected_texts)
        seconds /= len(texts)
        equal_count = sum(map(str.__eq__, expected_texts, texts))
        yield (
            label,
            f"{loop_seconds:.2f}",
            f"{seconds:.2f}",
            f"{loop_seconds / seconds:.1f}",
            f"{equal_count} of {len(expected_texts)}",
        )


BENCHMARKS = {
    "equivalence": (check_equivalence, ["Request type", "Result"]),
    "choice": (time_multiple_choice, ["Model", "Estimator", "Standard error, nats", "Seconds per question", "Speedup"]),
    "generation": (time_generation, ["Model", "Loop, s per question", "Backend", "Speedup", "Equal texts"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("data", help="GSM8K's test.jsonl, or banking77's test.csv for choice.")
    parser.add_argument("--models", nargs="+", default=[BACKBONE_NAME], help="The models for choice.")
    parser.add_argument("--num_questions", type=int, default=8)
    parser.add_argument("--num_samples", type=int, nargs="+", default=[16, 32])
    parser.add_argument("--num_seeds", type=int, default=8, help="The seeds that measure the backend's error.")
    parser.add_argument("--baseline_stride", type=int, default=4, help="For choice: the baseline's subsampling.")
    parser.add_argument("--max_new_tokens", type=int, default=32)
    args = parser.parse_args()
    run_benchmark, column_names = BENCHMARKS[args.benchmark]
    print_table(column_names, run_benchmark(args))


if __name__ == "__main__":
    main()
