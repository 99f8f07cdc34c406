"""`generate` with each family's defaults, against plain implementations of the authors' greedy loops."""

import pytest
import torch
import torch.nn.functional as F
from helpers.factories import record_forward_lengths
from helpers.published_layouts import MASK_TOKEN_ID, compute_reference_logits, load_layout, run_stock_model

PROMPT_LENGTH = 11
TOTAL_LENGTH = 32
NEW_TOKEN_COUNT = TOTAL_LENGTH - PROMPT_LENGTH
THRESHOLD = 0.12


def build_prompt(length=PROMPT_LENGTH):
    return torch.randint(200, (1, length))


def append_masks(prompt_ids):
    return F.pad(prompt_ids, (0, TOTAL_LENGTH - prompt_ids.shape[1]), value=MASK_TOKEN_ID)


def unmask_tokens(input_ids, logits, start, end, count=1, threshold=2.0, by_entropy=False):
    """Unmask the `count` most confident tokens from `start` to `end`, and all above `threshold`, in place."""
    probs = logits[0].index_fill(-1, torch.tensor(MASK_TOKEN_ID), -torch.inf).softmax(-1)
    scores = -torch.special.entr(probs).sum(-1) if by_entropy else probs.amax(-1)
    masked_positions = [position for position in range(start, end) if input_ids[0, position] == MASK_TOKEN_ID]
    for rank, position in enumerate(sorted(masked_positions, key=lambda position: -scores[position])):
        if rank < count or scores[position] > threshold:
            input_ids[0, position] = probs[position].argmax()


@pytest.mark.parametrize("name", ["llada", "llada-moe", "a2d-mdlm"])
def test_llada_sampler_unmasks_equal_quotas_with_remainder_first(name):
    model, stock_model = load_layout(name)
    prompt_ids = build_prompt()
    expected = append_masks(prompt_ids)
    for start in range(PROMPT_LENGTH, TOTAL_LENGTH, 7):
        for count in (3, 2, 2):
            unmask_tokens(expected, compute_reference_logits(name, stock_model, expected), start, start + 7, count)
    actual = model.generate(prompt_ids, max_new_tokens=NEW_TOKEN_COUNT, block_length=7, num_inference_steps=9)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("num_steps", [3, 8, 21, 100])
def test_dream_sampler_rounds_down_and_skips_empty_steps(num_steps):
    model, stock_model = load_layout("dream")
    prompt_ids = build_prompt()
    expected = append_masks(prompt_ids)
    times = torch.linspace(1, 0.001, num_steps + 1, dtype=torch.float64)
    expected_passes = 0
    for step in range(num_steps):
        fraction = 1 - times[step + 1] / times[step] if step < num_steps - 1 else 1
        if count := int((expected == MASK_TOKEN_ID).sum() * fraction):
            logits = compute_reference_logits("dream", stock_model, expected)
            unmask_tokens(expected, logits, 0, TOTAL_LENGTH, count, by_entropy=True)
            expected_passes += 1
    output = model.generate(
        prompt_ids, max_new_tokens=NEW_TOKEN_COUNT, num_inference_steps=num_steps, return_dict_in_generate=True
    )
    assert torch.equal(output.sequences, expected)
    assert output.num_forward_passes == expected_passes


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("name", ["sdar", "llada2", "fast-dllm-v2"])
def test_block_sampler_counts_blocks_from_position_zero(name, use_cache):
    model, stock_model = load_layout(name)
    prompt_ids = build_prompt()
    expected = append_masks(prompt_ids)
    for start in range(8, TOTAL_LENGTH, 4):
        if name == "fast-dllm-v2" and start % 8 == 0:
            unmask_tokens(expected, compute_reference_logits(name, stock_model, expected), start, start + 1)
        while MASK_TOKEN_ID in expected[0, start : start + 4]:
            logits = compute_reference_logits(name, stock_model, expected)
            unmask_tokens(expected, logits, start, start + 4, threshold=THRESHOLD)
    options = {"temperature": 0, "confidence_threshold": THRESHOLD, "block_length": 4, "use_cache": use_cache}
    assert torch.equal(model.generate(prompt_ids, max_new_tokens=NEW_TOKEN_COUNT, **options), expected)


def generate_nemotron_reference(stock_model, prompt_ids):
    input_ids = append_masks(prompt_ids)
    positions = torch.arange(TOTAL_LENGTH)
    for start in range(prompt_ids.shape[1], TOTAL_LENGTH, 4):
        end = min(start + 4, TOTAL_LENGTH)
        input_ids[0, start] = run_stock_model(stock_model, input_ids[:, :start], positions[:start])[0, -1].argmax()
        while MASK_TOKEN_ID in input_ids[0, start:end]:
            logits = run_stock_model(stock_model, input_ids[:, :end], positions[:end].clamp(max=start))
            unmask_tokens(input_ids, logits, start, end, threshold=THRESHOLD)
    return input_ids[0]


@pytest.mark.parametrize("use_cache", [True, False])
def test_nemotron_sampler_encodes_context_causally_for_prompts_of_any_length(use_cache):
    model, stock_model = load_layout("nemotron")
    prompts = [build_prompt(length) for length in (11, 1, 20, 6)]
    lengths = record_forward_lengths(model)
    actual = model.generate_batch(
        [prompt_ids[0] for prompt_ids in prompts],
        [TOTAL_LENGTH - prompt_ids.shape[1] for prompt_ids in prompts],
        max_batch_size=3,
        confidence_threshold=THRESHOLD,
        use_cache=use_cache,
    )
    for sequence, prompt_ids in zip(actual, prompts, strict=True):
        assert torch.equal(sequence, generate_nemotron_reference(stock_model, prompt_ids))
    assert (torch.tensor(lengths).median() <= 5) == use_cache


@pytest.mark.parametrize("name", ["nemotron", "fast-dllm-v2"])
@pytest.mark.parametrize(
    "options",
    [{"sampler": "ancestral"}, {"sampler": "remask"}, {"guidance_scale": 2.0}, {"block_length": 3}],
    ids=str,
)
def test_cache_does_not_change_sampled_infill_and_continuation(name, options):
    model = load_layout(name)[0].double()
    prompt_ids = torch.randint(200, (2, 14))
    prompt_ids[0, [0, 3, 4, 9]] = MASK_TOKEN_ID
    cached_ids, uncached_ids = (
        model.generate(prompt_ids, max_new_tokens=9, temperature=1, seed=0, use_cache=use_cache, **options)
        for use_cache in (True, False)
    )
    assert torch.equal(cached_ids, uncached_ids)
    assert MASK_TOKEN_ID not in cached_ids
