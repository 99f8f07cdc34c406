"""`corrupt`, `compute_log_probs` and the objectives, against enumeration and against each other."""

import pytest
import torch
from helpers.exact_reference import ExactReference, build_tiny_model
from helpers.factories import build_model, compute_loss_and_gradients
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.losses.objectives import ScoreEntropyLoss


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def compute_flat_gradient(model, value):
    gradients = torch.autograd.grad(value, [*model.parameters()], materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("name", "num_timesteps"),
    [("absorbing", None), ("time-conditioned absorbing", 3), ("uniform", None), ("marginal", 3), ("unmixed cycle", 3)],
)
def test_log_probs_and_their_gradient_match_enumeration(name, num_timesteps):
    model = build_tiny_model(name, num_train_timesteps=num_timesteps, num_hidden_layers=1).train()
    expected = -sum(ExactReference(model, 2, prompt=[1]).compute_nelbo_terms([2, 0], num_timesteps))
    input_ids = torch.tensor([[1, 2, 0]]).expand(10_000, -1)
    labels = torch.tensor([[-100, 2, 0]]).expand(10_000, -1)
    log_probs = model.compute_log_probs(input_ids, labels=labels, num_samples=2, generator=make_generator())
    assert log_probs.shape == (10_000,)
    assert abs(log_probs.mean() - expected) < 4 * log_probs.std() / 100
    expected_gradient = compute_flat_gradient(model, expected)
    assert (compute_flat_gradient(model, log_probs.mean()) - expected_gradient).norm() < 0.05 * expected_gradient.norm()


@pytest.mark.parametrize("process", ["absorbing", "uniform"])
@pytest.mark.parametrize("block_size", [None, 4])
def test_forward_composes_corrupt_and_the_loss(process, block_size):
    model = build_model(process, block_size=block_size).double()
    input_ids = torch.randint(11, (6, 10))
    attention_mask = torch.rand(6, 10) < 0.8
    expected = model(input_ids, attention_mask, labels=input_ids, generator=make_generator()).loss
    batch = model.corrupt(input_ids, attention_mask, generator=make_generator())
    sequence_losses = model(noised_batch=batch, reduction="none").loss
    assert isinstance(batch, hd.NoisedBatch)
    assert_close(model(noised_batch=batch).loss, expected)
    assert_close(sequence_losses.sum() / attention_mask.sum(), expected)
    assert_close(model.compute_log_probs(input_ids, attention_mask, generator=make_generator()), -sequence_losses)


def test_a_forward_hook_changes_log_probs():
    model = build_model()

    def flatten_logits(module, args, output):
        if output.logits is not None:
            output.logits = output.logits * 0

    model.register_forward_hook(flatten_logits)
    assert_close(model.compute_log_probs(torch.randint(11, (3, 8))), -8 * torch.full((3,), 11.0).log())


@pytest.mark.parametrize(
    ("fields", "mask_rate"),
    [({}, 1 / 2), ({"noise_schedule": "polynomial"}, 1 / 3), ({"noise_schedule": "cosine"}, 1 - 2 / torch.pi)],
)
def test_the_schedule_sets_the_mask_rates_of_cross_entropy_but_not_of_the_nelbo(fields, mask_rate):
    model = build_model(training_loss="cross_entropy", **fields)
    input_ids = torch.randint(11, (500, 32))
    for is_training, expected in ((True, mask_rate), (False, 1 / 2)):
        noisy_ids = model.train(is_training).corrupt(input_ids).noisy_ids
        assert (noisy_ids == 11).float().mean() == pytest.approx(expected + 1 / 64, abs=0.005)


def test_a_batch_for_cross_entropy_is_refused_as_a_bound():
    model = build_model(training_loss="cross_entropy", noise_schedule="cosine").train()
    batch = model.corrupt(torch.randint(11, (2, 8)))
    with pytest.raises(ValueError, match="not a bound"):
        model.eval()(noised_batch=batch)


@pytest.mark.parametrize("training_loss", ["nelbo", "cross_entropy"])
def test_loss_over_loss_weight_is_in_nats_per_predicted_token(training_loss):
    model = build_model(training_loss=training_loss).train()
    model.lm_head.weight.data.zero_()
    input_ids = torch.randint(11, (8, 16))
    output = model(input_ids, labels=input_ids)
    assert_close(output.loss / output.loss_weight, torch.tensor(11.0).log())


def test_score_entropy_matches_its_definition_and_bounds_the_nelbo():
    model = build_model(training_loss="score_entropy").double().train()
    input_ids = torch.randint(11, (6, 10))
    batch = model.corrupt(input_ids)
    levels = batch.noise_levels[..., None]
    scores = (1 - levels) / levels * model(batch.noisy_ids).logits[..., :11].exp() / 11
    ratios = (1 - levels) / levels * torch.nn.functional.one_hot(input_ids, 11)
    entropies = (scores - ratios * scores.log() + torch.xlogy(ratios, ratios) - ratios) / (1 - levels)
    expected = (entropies.sum(-1) * (batch.noisy_ids == 11) * batch.nelbo_weights).sum(1)
    assert_close(model(noised_batch=batch, reduction="none").loss, expected)
    mean_loss = model(noised_batch=batch).loss
    assert_close(compute_flat_gradient(model, mean_loss), compute_flat_gradient(model, expected.sum() / 60))
    assert (model.eval()(noised_batch=batch, reduction="none").loss <= expected).all()
    assert_close(model(noised_batch=batch, loss_fn=ScoreEntropyLoss(model.config)).loss, mean_loss)


def test_record_padding_is_noised_and_not_scored():
    model = build_model(record_padding_token_id=0, records=True, eos_token_id=1)
    model.lm_head.weight.data.zero_()
    batch = model.corrupt(torch.tensor([[5, 6, 1, 0, 0, 0]]).expand(4000, -1))
    assert (batch.noisy_ids[:, 3:] == 11).any()
    mean_loss = model(noised_batch=batch, reduction="none").loss.mean()
    assert mean_loss.item() == pytest.approx(3 * torch.tensor(11.0).log().item(), rel=0.03)


@pytest.mark.parametrize(
    "fields", [{}, {"process": "uniform", "num_classes": 2}, {"block_size": 4, "training_loss": "cross_entropy"}]
)
def test_static_shapes_give_the_eager_gradients_from_a_few_static_graphs(fields):
    torch.compiler.reset()
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        assert not any(isinstance(value, torch.SymInt) for value in example_inputs)
        return graph.forward

    eager = build_model(num_hidden_layers=1, **fields).double().train()
    compiled = build_model(num_hidden_layers=1, **fields).double().train()
    compiled.compile(static_shapes=True, fullgraph=True, backend=record_graph)
    for length in range(18, 31):
        input_ids = torch.randint(11, (8, length))
        attention_mask = torch.arange(length) >= torch.arange(8)[:, None]
        expected = compute_loss_and_gradients(eager, input_ids, attention_mask=attention_mask)
        assert_close(compute_loss_and_gradients(compiled, input_ids, attention_mask=attention_mask), expected)
    assert 1 <= len(graphs) <= 3
