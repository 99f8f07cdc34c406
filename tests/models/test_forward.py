"""`DiffusionLM.forward` without labels, and `compile`."""

import pytest
import torch
from helpers.factories import build_model, compute_loss_and_gradients
from torch.testing import assert_close

ARCHITECTURES = pytest.mark.parametrize(
    "config_fields",
    [{}, {"absolute_positions": 9}, {"adaln_size": 8, "num_classes": 2}, {"block_size": 3}],
    ids=["default", "absolute_positions", "adaln", "blocks"],
)


@ARCHITECTURES
def test_logits_at_selected_positions_match_dense_logits(config_fields):
    model = build_model("uniform", **config_fields)
    input_ids = torch.randint(12, (4, 20))
    timesteps = torch.rand(4, 20)
    output_mask = torch.rand(4, 20) < 0.3
    output_mask[1] = False
    actual = model(input_ids, timesteps=timesteps, logits_to_keep=output_mask.nonzero()).logits
    assert_close(actual, model(input_ids, timesteps=timesteps).logits[output_mask])


@ARCHITECTURES
def test_padding_at_any_position_leaves_logits_unchanged(config_fields):
    model = build_model("uniform", **config_fields)
    input_ids = torch.randint(12, (5, 24))
    attention_mask = torch.rand(5, 24) < 0.6
    timesteps = torch.rand(5, 24)
    logits = model(input_ids, attention_mask, timesteps).logits
    for index, mask in enumerate(attention_mask):
        expected = model(input_ids[index, mask][None], timesteps=timesteps[index, mask][None]).logits[0]
        assert_close(logits[index, mask], expected)


def test_logits_depend_on_later_tokens_and_on_per_token_timesteps():
    model = build_model("uniform", local_mixing=0)
    input_ids = torch.randint(11, (1, 16))
    positions = torch.arange(16)[None]
    first_logits = model(input_ids, timesteps=0.5).logits[0, 0]
    assert not torch.allclose(model(input_ids + (positions == 15), timesteps=0.5).logits[0, 0], first_logits)
    assert not torch.allclose(model(input_ids, timesteps=0.5 * (positions > 0)).logits[0, 0], first_logits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.tensor([[-1]])}, "input_ids .*-1"),
        ({"input_ids": torch.ones(1, 33).long()}, "33 .*32"),
        ({"timesteps": None}, "timesteps"),
        ({"timesteps": 500}, "timesteps must"),
        ({"attention_mask": torch.ones(1, 3)}, r"attention_mask .*\[1, 3\]"),
        ({"timestep": 0.5}, "Unknown forward option 'timestep'"),
    ],
)
def test_invalid_forward_argument_raises_error_naming_it(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_model("uniform")(**{"input_ids": torch.ones(1, 4).long(), "timesteps": 0.5} | arguments)


@pytest.mark.parametrize("block_size", [None, 4])
def test_compiled_layers_match_eager_gradients_and_stop_recompiling(block_size):
    torch.compiler.reset()
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    eager_model = build_model(block_size=block_size, num_hidden_layers=12)
    compiled_model = build_model(block_size=block_size, num_hidden_layers=12)
    compiled_model.compile(backend=record_graph)
    input_ids = torch.randint(10, (16, 32))
    expected = compute_loss_and_gradients(eager_model, input_ids)
    assert_close(compute_loss_and_gradients(compiled_model, input_ids), expected)
    for num_labeled_sequences in range(1, 17):
        labels = input_ids.masked_fill(torch.arange(16)[:, None] >= num_labeled_sequences, -100)
        compiled_model(input_ids, labels=labels).loss.backward()
    assert 0 < len(graphs) <= 4
