"""`model.compile(static_shapes=True)` against eager generation.

Tracing takes seconds, so most tests pass `disable=True`, which runs the static-shape step without compiling it.
"""

import copy

import pytest
import torch
from helpers.factories import SAMPLING_CASES, build_backbone, build_model, record_forward_lengths
from transformers import RepetitionPenaltyLogitsProcessor

import hf_diffusion_lm as hd
from hf_diffusion_lm.generation import static_shapes

PROMPTS = [[10, 10, 10, 10, 1], [2, 3, 4, 5, 6], [10, 10, 7, 11, 8], [10, 10, 10, 3, 3], [10, 10, 10, 10, 9]]
MODES = {
    "full attention": ({}, {}),
    "exact cache": ({"block_size": 4}, {}),
    "prefix cache": ({}, {"cache_policy": "prefix", "block_length": 5}),
    "dual cache": ({}, {"cache_policy": "dual", "block_length": 5}),
}
SYNCHRONIZING_OPERATIONS = {"item", "tolist", "nonzero", "masked_select", "unique", "_local_scalar_dense"}


class RecordingBackend:
    """A `torch.compile` backend that stores each graph and runs it eagerly."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph_module, example_inputs):
        self.graphs.append(graph_module.graph)
        return graph_module.forward


@pytest.fixture(autouse=True)
def _reset_compiler():
    yield
    torch.compiler.reset()


def build_model_pair(process="absorbing", compile_options=None, **config_fields):
    eager = build_model(process, mask_token_id=11, pad_token_id=10, num_classes=2, **config_fields).double()
    static = copy.deepcopy(eager)
    static.compile(static_shapes=True, **compile_options or {"disable": True})
    return eager, static


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("process", "options"), SAMPLING_CASES.values(), ids=SAMPLING_CASES)
def test_static_step_equals_dynamic_step(mode, process, options):
    config_fields, mode_options = MODES[mode]
    eager, static = build_model_pair(process, **config_fields)
    options = options | mode_options | {"num_inference_steps": 9, "eos_token_id": 2, "seed": 0}
    expected = eager.generate(PROMPTS, max_new_tokens=13, **options)
    assert torch.equal(static.generate(PROMPTS, max_new_tokens=13, **options), expected)
    # The second call reuses the first one's KV cache, and refills slots.
    expected, actual = (
        model.generate_batch(PROMPTS * 2, [3, 13] * 5, max_batch_size=5, **options) for model in (eager, static)
    )
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize(
    ("config_fields", "options"),
    [
        ({"block_size": 4}, {"max_new_tokens": 70}),
        ({"block_size": 4}, {"use_cache": False, "max_new_tokens": 40}),
        ({"block_size": 4}, {"guidance_scale": 2, "negative_prompt_ids": [[3] * 6], "max_new_tokens": 9}),
        ({}, {"guidance_scale": 2, "negative_prompt_ids": [[3] * 20]}),
        ({}, {"allowed_tokens": {0: [3]}, "suppress_tokens": [4], "min_new_tokens": 3, "eos_token_id": 1}),
        ({}, {"strength": 0.7}),
        ({}, {"logits_processor": RepetitionPenaltyLogitsProcessor(2.0)}),
    ],
)
def test_static_step_equals_dynamic_step_with_options(config_fields, options):
    eager, static = build_model_pair(**config_fields)
    prompts = PROMPTS[:2]
    assert torch.equal(static.generate(prompts, seed=0, **options), eager.generate(prompts, seed=0, **options))


@pytest.mark.parametrize("name", ["ancestral", "remask"])
def test_positions_that_overflow_the_capacity_are_deferred_and_not_dropped(name, monkeypatch):
    # Under this schedule the steps reveal more and more tokens, so the capacity of the first ones is too small.
    eager, static = build_model_pair(noise_schedule="polynomial", schedule_power=0.1, time_conditioning=True)
    monkeypatch.setattr(static_shapes, "_MIN_CAPACITY", 1)
    options = {"sampler": name, "num_inference_steps": 6, "num_return_sequences": 8, "seed": 0}
    expected, actual = (model.generate(return_dict_in_generate=True, **options) for model in (eager, static))
    assert actual.num_forward_passes > expected.num_forward_passes
    assert torch.equal(actual.sequences, expected.sequences)


def test_static_step_uses_one_width_for_nearby_lengths():
    _, static = build_model_pair(max_position_embeddings=128)
    lengths = record_forward_lengths(static)
    for count in (65, 80, 96):
        static.generate(max_new_tokens=count, num_inference_steps=2)
    assert set(lengths) == {96}


def test_steps_between_checks_do_not_overshoot_a_block():
    eager, static = build_model_pair(block_size=8)
    for options in ({"sampler": "confidence"}, {"sampler": "threshold", "confidence_threshold": 0.0}):
        counts = [
            model.generate(return_dict_in_generate=True, **options).num_forward_passes for model in (eager, static)
        ]
        assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("ancestral", "full attention"),
        ("uniform", "full attention"),
        ("guided", "exact cache"),
        ("threshold", "dual cache"),
    ],
)
def test_compiled_step_equals_eager_with_static_graphs_that_stop_recompiling(name, mode):
    process, options = SAMPLING_CASES[name]
    config_fields, mode_options = MODES[mode]
    backend = RecordingBackend()
    compile_options = {"backend": backend, "fullgraph": True}
    eager, static = build_model_pair(process, compile_options, num_hidden_layers=1, **config_fields)
    graph_counts = []
    for seed, prompt_length, num_steps in ((0, 4, 6), (1, 8, 9), (2, 12, 7)):
        call_options = options | mode_options | {"max_new_tokens": 10, "num_inference_steps": num_steps, "seed": seed}
        prompts = torch.randint(10, (2, prompt_length))
        assert torch.equal(static.generate(prompts, **call_options), eager.generate(prompts, **call_options))
        graph_counts.append(len(backend.graphs))
    assert 0 < graph_counts[0] == graph_counts[-1] <= 3
    for node in (node for graph in backend.graphs for node in graph.nodes):
        assert getattr(node.target, "__name__", node.target) not in SYNCHRONIZING_OPERATIONS
        value = node.meta.get("example_value")
        assert not isinstance(value, torch.SymInt | torch.SymFloat)
        assert all(isinstance(size, int) for size in getattr(value, "shape", ()))


def test_compiled_backbone_with_filters_and_constraints_equals_eager():
    eager = hd.DiffusionLM.from_backbone(*build_backbone("llama", num_hidden_layers=1), block_size=4).double()
    static = copy.deepcopy(eager)
    static.compile(static_shapes=True, backend="aot_eager", fullgraph=True)
    options = {"sampler": "entropy_bound", "top_p": 0.9, "top_k": 20, "temperature": 0.8, "min_new_tokens": 2}
    options |= {"max_new_tokens": 4, "seed": 0}
    assert torch.equal(static.generate([[5] * 4], **options), eager.generate([[5] * 4], **options))
