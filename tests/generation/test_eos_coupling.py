"""The EOS tokens of a record's step share one random number."""

import pytest
import torch
from helpers.exact_reference import ExactReference, build_tiny_model, compute_p_value
from helpers.factories import build_model

EOS_ID = 0
LENGTH = 3
MANY_SAMPLES = {"num_return_sequences": 8000, "seed": 0}


def compute_coupled_transitions(reference, s, t):
    """Return p(z_s | z_t) as a [states, states] matrix, by integrating over the shared random number."""
    clean_probs = reference.predict_clean_probs(t) * reference.transition(0, t).T[reference.states].clamp(min=1e-30)
    clean_probs /= clean_probs.sum(-1, keepdim=True)
    eos_probs = clean_probs[..., EOS_ID]
    one_hot = torch.eye(reference.size).double()
    posteriors = torch.stack([reference.posterior(token, s, t) for token in one_hot], 2)
    if reference.config.process == "absorbing":  # an unmasked token stays
        is_unmasked = (reference.states != reference.config.mask_token_id)[..., None, None]
        posteriors = torch.where(is_unmasked, one_hot[reference.states][:, :, None], posteriors)
    other_probs = clean_probs * (1 - one_hot[EOS_ID]) + 1e-100 * (1 - one_hot[EOS_ID]) * reference.allowed
    given_other = (other_probs[..., None] * posteriors).sum(2) / other_probs.sum(-1, keepdim=True)
    edges = torch.cat([0 * eos_probs[:, :1], eos_probs.sort(1).values, 0 * eos_probs[:, :1] + 1], 1)
    transitions = 0
    for start, end in zip(edges.T, edges.T[1:], strict=False):
        is_eos = ((start + end)[:, None] / 2 < eos_probs)[..., None]
        token_probs = torch.where(is_eos, posteriors[:, :, EOS_ID], given_other)
        transitions += (end - start)[:, None] * token_probs[:, torch.arange(LENGTH), reference.states].prod(-1)
    return transitions


def compute_truncated_probs(reference, probs):
    """Move each state's probability to the state that has EOS from its first EOS on."""
    truncated_states = reference.states.masked_fill((reference.states == EOS_ID).cumsum(1) > 0, EOS_ID)
    return torch.zeros_like(probs).index_add(0, reference.index(truncated_states), probs)


@pytest.mark.parametrize("name", ["absorbing", "uniform", "gaussian"])
@torch.no_grad()
def test_record_generation_matches_exact_coupled_distribution(name):
    model = build_tiny_model(name, records=True, eos_token_id=EOS_ID)
    model.lm_head.weight /= 2
    reference = ExactReference(model, LENGTH, [1])
    coupled_probs = reference.prior[reference.states].prod(-1)
    for s, t in [(0.5, 1.0), (0.0, 0.5)]:
        coupled_probs = coupled_probs @ compute_coupled_transitions(reference, s, t)
    coupled_probs = compute_truncated_probs(reference, coupled_probs)
    independent_probs = compute_truncated_probs(reference, reference.compute_sample_probs(2))

    def generate_states(**options):
        output = model.generate([[1]], max_new_tokens=LENGTH, num_inference_steps=2, **MANY_SAMPLES, **options)
        return reference.index(output[:, 1:])

    samples = generate_states()
    assert compute_p_value(samples, coupled_probs) > 1e-4
    assert compute_p_value(samples, independent_probs) < 1e-4
    assert compute_p_value(generate_states(couple_eos=False), independent_probs) > 1e-4


@pytest.mark.parametrize(
    ("process", "sampler"),
    [
        ("absorbing", "ancestral"),
        ("absorbing", "remask"),
        ("absorbing", "confidence"),
        ("uniform", "ancestral"),
        ("uniform", "predictor_corrector"),
    ],
)
def test_one_step_samples_the_length_distribution_of_the_model(process, sampler):
    length_probs = torch.tensor([0.05, 0.1, 0.05, 0.2, 0.1, 0.3, 0.1, 0.1])
    eos_probs = length_probs.cumsum(0).clamp(max=1)
    model = build_model(process, records=True, eos_token_id=EOS_ID, max_position_embeddings=8)
    logits = torch.full((8, 12), -torch.inf)
    logits[:, EOS_ID] = eos_probs.log()
    logits[:, 1] = (1 - eos_probs).log()
    model.trunk.register_forward_hook(lambda module, inputs, output: (inputs[3] % 8)[:, None].expand_as(output))
    model._apply_head = lambda positions: logits[positions[:, 0]]

    def sample_lengths(**options):
        output = model.generate(sampler=sampler, num_inference_steps=1, **MANY_SAMPLES, **options)
        return (output != EOS_ID).sum(1)

    assert compute_p_value(sample_lengths(), length_probs) > 1e-4
    assert sample_lengths(couple_eos=False).float().mean() < length_probs @ torch.arange(8.0) - 0.5


def test_packed_text_is_not_coupled():
    model = build_model(eos_token_id=EOS_ID)
    options = {"num_inference_steps": 2, "num_return_sequences": 16, "seed": 0}
    assert torch.equal(model.generate(**options), model.generate(couple_eos=False, **options))
