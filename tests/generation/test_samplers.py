"""Each sampler against its definition, and custom samplers."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from helpers.exact_reference import ExactReference, build_tiny_model, compute_p_value
from helpers.factories import build_model, record_forward_batch_sizes
from torch.testing import assert_close

import hf_diffusion_lm as hd
from hf_diffusion_lm.generation.samplers import SAMPLERS
from hf_diffusion_lm.generation.step import DenoisingStep

MANY_SAMPLES = {"num_return_sequences": 8000, "seed": 0}
MASK_ID = 11


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("name", ["absorbing", "time-conditioned absorbing"])
def test_remask_sampler_matches_exact_distribution(name, rate):
    model = build_tiny_model(name)
    reference = ExactReference(model, 3, [1])
    one_hot = torch.eye(4).double()

    def compute_reverse_probs(s, t):
        alpha_s, alpha_t = (float(reference.alpha(torch.tensor(time).double())) for time in (s, t))
        sigma = min(rate, (1 - alpha_s) / max(alpha_t, 1e-12))
        unmask_probability = (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t)
        from_mask = unmask_probability * reference.predict_clean_probs(t) + (1 - unmask_probability) * one_hot[3]
        from_token = (1 - sigma) * one_hot[reference.states] + sigma * one_hot[3]
        return torch.where(reference.states[..., None] == 3, from_mask, from_token)

    output = model.generate(
        [[1]], max_new_tokens=3, num_inference_steps=6, sampler="remask", remask_rate=rate, **MANY_SAMPLES
    )
    samples = reference.index(output[:, 1:])
    assert compute_p_value(samples, reference.compute_sample_probs(6, compute_reverse_probs)) > 1e-4
    assert rate == 0 or compute_p_value(samples, reference.compute_sample_probs(6)) < 1e-4


def test_remask_sampler_revises_generated_tokens_and_never_the_prompt():
    steps = []
    build_model().generate([[1, 2, 3]], sampler="remask", seed=0, callback=steps.append)
    history = torch.cat([step.ids for step in steps])
    assert (history[:, :3] == torch.tensor([1, 2, 3])).all()
    assert ((history != MASK_ID) & (history != history[-1])).any(0).sum() > 10


@pytest.mark.parametrize("rate", [0.1, 1.0])
@pytest.mark.parametrize(
    ("name", "logits_kind"), [("uniform", "posterior"), ("uniform, with a mask", "denoiser"), ("marginal", "posterior")]
)
@torch.no_grad()
def test_predictor_corrector_sampler_matches_exact_distribution(name, logits_kind, rate):
    model = build_tiny_model(name, logits_kind=logits_kind)
    reference = ExactReference(model, 3, [1])

    def compute_reverse_probs(s, t):
        alpha_s, alpha_t = (float(reference.alpha(torch.tensor(time).double())) for time in (s, t))
        sigma = min(rate, (1 - alpha_s) / max(alpha_t, 1e-12))
        kappa = max(1 - sigma / max(1 - alpha_s, 1e-12), 0)
        return kappa * reference.reverse(s, t) + (1 - kappa) * reference.reverse(0, t) @ reference.transition(0, s)

    steps = []
    options = {"sampler": "predictor_corrector", "corrector_rate": rate, "callback": steps.append}
    output = model.generate([[1]], max_new_tokens=3, num_inference_steps=6, **options, **MANY_SAMPLES)
    samples = reference.index(output[:, 1:])
    assert compute_p_value(samples, reference.compute_sample_probs(6, compute_reverse_probs)) > 1e-4

    # The marginals are those of ancestral sampling, so the two are told apart by the joint distribution of one step.
    pairs = reference.index(steps[3].ids[:, 1:]) * 4 + steps[4].ids[:, 1]
    state_probs = reference.index(steps[3].ids[:, 1:]).bincount(minlength=64)[:, None].double()
    assert compute_p_value(pairs, (state_probs * compute_reverse_probs(2 / 6, 3 / 6)[:, 0]).flatten()) > 1e-4
    assert compute_p_value(pairs, (state_probs * reference.reverse(2 / 6, 3 / 6)[:, 0]).flatten()) < 1e-4


def test_predictor_corrector_sampler_at_rate_zero_equals_ancestral_sampler():
    model = build_model("uniform")
    options = {"num_inference_steps": 8, "num_return_sequences": 4, "seed": 0}
    output = model.generate(sampler="predictor_corrector", corrector_rate=0, **options)
    assert torch.equal(output, model.generate(**options))


@pytest.mark.parametrize("name", ["absorbing", "gaussian"])
def test_predictor_corrector_sampler_refuses_other_processes(name):
    with pytest.raises(ValueError, match="needs uniform or marginal noise"):
        build_tiny_model(name).generate(sampler="predictor_corrector")


def decode_by_confidence(model, input_ids, metric, count_tokens):
    """Return the result of greedy confidence decoding on dense logits, and its number of forward passes."""
    input_ids = input_ids.clone()
    pass_count = 0
    while (input_ids == MASK_ID).any():
        probs = model(input_ids[None]).logits[0, :, :MASK_ID].softmax(-1)
        top = probs.topk(2).values
        entropy = -(probs * probs.log()).sum(-1)
        scores = {"probability": top[:, 0], "margin": top[:, 0] - top[:, 1], "entropy": (-entropy).exp()}[metric]
        order = sorted((input_ids == MASK_ID).nonzero()[:, 0].tolist(), key=lambda index: -scores[index].item())
        selected = order[: max(1, count_tokens(scores[order], entropy[order]))]
        input_ids[selected] = probs.argmax(-1)[selected]
        pass_count += 1
    return input_ids, pass_count


def count_within_entropy_bound(scores, entropy):
    return max(count for count in range(1, len(entropy) + 1) if entropy[:count].sum() - entropy[:count].max() <= 3)


@pytest.mark.parametrize("metric", ["probability", "margin", "entropy"])
@pytest.mark.parametrize(
    ("options", "count_tokens"),
    [
        ({"sampler": "confidence"}, lambda *_: 1),
        ({"sampler": "confidence", "num_inference_steps": 4}, lambda *_: 4),
        ({"sampler": "threshold", "confidence_threshold": 0.4}, lambda scores, _: int((scores >= 0.4).sum())),
        ({"sampler": "entropy_bound", "entropy_bound": 3.0}, count_within_entropy_bound),
    ],
    ids=["one", "four", "threshold", "entropy_bound"],
)
def test_confidence_sampler_equals_reference_loop(metric, options, count_tokens):
    model = build_model().double()
    model.trunk.embedding.weight.data[MASK_ID] = 0  # so that the context determines each prediction
    input_ids = torch.randint(MASK_ID, (24,))
    input_ids[torch.randperm(24)[:16]] = MASK_ID
    expected, pass_count = decode_by_confidence(model, input_ids, metric, count_tokens)
    assert not torch.equal(expected, decode_by_confidence(model, input_ids, metric, lambda *_: 16)[0])
    batch_sizes = record_forward_batch_sizes(model)
    assert torch.equal(model.generate(input_ids[None], confidence_by=metric, temperature=0, **options)[0], expected)
    assert len(batch_sizes) == pass_count


@pytest.mark.parametrize("sampler", ["threshold", "entropy_bound"])
def test_adaptive_sampler_takes_fewer_passes_when_confident_and_at_most_num_inference_steps(sampler):
    model = build_model()
    model.lm_head.weight.data /= 10
    options = {"sampler": sampler, "return_dict_in_generate": True}
    assert model.generate(**options).num_forward_passes == 32
    assert model.generate(num_inference_steps=5, **options).num_forward_passes == 5
    model.lm_head.bias.data[3] = 50
    output = model.generate(**options)
    assert (output.sequences == 3).all()
    assert output.num_forward_passes == 1


def test_confidence_sampler_timestep_follows_the_mask_rate():
    steps = []
    build_model(time_conditioning=True).generate(max_new_tokens=8, sampler="confidence", callback=steps.append)
    assert_close(torch.cat([step.timesteps for step in steps]), torch.linspace(1, 0, 9).double())


@pytest.mark.parametrize("name", ["absorbing", "time-conditioned absorbing", "uniform", "gaussian"])
@torch.no_grad()
def test_block_length_matches_exact_distribution(name):
    model = build_tiny_model(name)
    reference = ExactReference(model, 3)
    probs = reference.prior[reference.states].prod(-1)
    unchanged = torch.eye(4).double()[reference.states]
    positions = torch.arange(3)
    for block_mask, other_time, num_steps in ((positions < 2, 1.0, 3), (positions == 2, 0.0, 2)):

        def get_inputs(t, block_mask=block_mask, other_time=other_time):
            return reference.states, torch.where(block_mask, torch.tensor(t).double(), other_time).expand(64, 3)

        def compute_reverse_probs(s, t, block_mask=block_mask):
            return torch.where(block_mask[:, None], reference.reverse(s, t), unchanged)

        reference.inputs = get_inputs
        probs = reference.compute_sample_probs(num_steps, compute_reverse_probs, (num_steps, probs))
    output = model.generate(max_new_tokens=3, block_length=2, num_inference_steps=5, **MANY_SAMPLES)
    assert compute_p_value(reference.index(output), probs) > 1e-4


def test_blocks_run_left_to_right_and_share_the_steps():
    model = build_model()
    batch_sizes = record_forward_batch_sizes(model)
    steps = []
    model.generate(
        [[1]], max_new_tokens=22, block_length=8, num_inference_steps=10, sampler="confidence", callback=steps.append
    )
    masks = torch.stack([step.ids[0, 1:] == MASK_ID for step in steps])
    assert len(batch_sizes) == 10
    assert masks.sum(1).tolist() == [22, 20, 18, 16, 14, 11, 8, 6, 4, 2, 0]
    assert masks[:5, 8:].all()
    assert masks[:8, 16:].all()


@pytest.mark.parametrize("sampler", ["confidence", "threshold", "entropy_bound", "remask"])
def test_absorbing_only_sampler_is_refused_for_uniform_noise(sampler):
    with pytest.raises(ValueError, match=f"'{sampler}' needs absorbing noise"):
        hd.DiscreteDiffusionScheduler(vocab_size=9, process="uniform", sampler=sampler)


@pytest.mark.parametrize("sampler", ["ancestral", "confidence", "remask"])
def test_step_is_a_pure_function_of_its_state(sampler, monkeypatch):
    apply_step = DenoisingStep.__call__
    counters = []

    def apply_step_twice(step, state):
        original = {name: tensor.clone() for name, tensor in vars(state).items()}
        next_state = apply_step(step, state)
        assert_close(vars(state), original)
        assert_close(vars(apply_step(step, state)), vars(next_state))
        counters.append(next_state.rng_counter - state.rng_counter)
        return next_state

    monkeypatch.setattr(DenoisingStep, "__call__", apply_step_twice)
    build_model().generate([[11] * 2 + [1] * 6, [11] * 8], sampler=sampler, num_inference_steps=8, seed=0)
    assert counters[0].tolist() == [1, 1]
    assert sampler != "confidence" or counters[-1].tolist() == [0, 1]


class ConstantSampler(hd.Sampler):
    def __init__(self, token_id=0):
        self.token_id = token_id

    def __call__(self, step):
        return torch.full_like(step.sample, self.token_id)


def test_custom_sampler_cannot_change_the_prompt_or_return_invalid_ids():
    model = build_model()
    assert model.generate([[5, 6]], max_new_tokens=2, sampler=ConstantSampler()).tolist() == [[5, 6, 0, 0]]
    with pytest.raises(ValueError, match="sampler's result contains the id 12"):
        model.generate(sampler=ConstantSampler(12))


@pytest.mark.parametrize("block_size", [None, 4])
def test_custom_sampler_can_evaluate_the_network_twice_in_one_step(block_size):
    @dataclass
    class LeftToRight(hd.Sampler):
        tokens_per_step: int
        revises = False

        def __call__(self, step):
            for _ in range(self.tokens_per_step):
                leftmost = step.noisy & (step.noisy.cumsum(1) == 1)
                sample = step.sample.clone()
                for rows, columns, logits in step.read(leftmost):
                    sample[rows, columns] = step.draw(rows, columns, logits)
                step = replace(step, sample=sample, noisy=step.noisy & ~leftmost)
            return step.sample

    model = build_model(block_size=block_size).double()
    options = {"max_new_tokens": 10, "temperature": 0}
    expected = model.generate([[1, 2]], sampler=LeftToRight(1), **options)
    assert torch.equal(model.generate([[1, 2]], sampler=LeftToRight(2), **options), expected)


def test_registered_sampler_and_its_options_are_saved_by_name(monkeypatch):
    monkeypatch.setattr(SAMPLERS, "_components", dict(SAMPLERS))
    assert hd.register_sampler("constant")(ConstantSampler) is ConstantSampler
    model = build_model()
    model.generation_config = hd.DiffusionGenerationConfig(sampler="constant", sampler_options={"token_id": 4})
    model.save_pretrained("model")
    assert json.loads(Path("model/generation_config.json").read_text())["sampler"] == "constant"
    assert hd.DiffusionLM.from_pretrained("model").generate(max_new_tokens=2).tolist() == [[4, 4]]
    with pytest.raises(ValueError, match="'constant' has no option 'token'"):
        model.generate(sampler_options={"token": 1})
    with pytest.raises(ValueError, match="built-in"):
        hd.register_sampler("ancestral", ConstantSampler)
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"Unknown sampler 'constant'.*hd\.register_sampler"):
        model.generate()


def test_saved_sampler_options_apply_only_to_the_saved_sampler():
    model = build_model()
    model.generation_config = hd.DiffusionGenerationConfig(sampler="threshold", confidence_threshold=0.0)
    model.save_pretrained("model")
    model = hd.DiffusionLM.from_pretrained("model")
    assert model.generate(return_dict_in_generate=True).num_forward_passes == 1
    assert torch.equal(model.generate(sampler="ancestral", seed=0), build_model().generate(seed=0))


@pytest.mark.parametrize("sampler", [name for name in SAMPLERS if name != "predictor_corrector"])
def test_long_tail_of_bf16_logits_is_sampled_at_its_true_rate(sampler):
    logits = torch.full((50_000,), -13.0).index_fill(0, torch.tensor(0), 0).bfloat16()
    scheduler = hd.DiscreteDiffusionScheduler(vocab_size=50_000, mask_token_id=49_999, sampler=sampler)
    scheduler.set_timesteps(1000)
    sample = scheduler.sample_prior(4, 500)
    # Confidence order skews frequencies by design, so only the last step, which unmasks everything, is tested.
    output = scheduler.step(
        logits.expand(4, 500, -1), scheduler.timesteps[-1], sample, torch.Generator().manual_seed(0)
    )
    groups = (torch.arange(49_999) + 9999) // 10_000
    assert compute_p_value(groups[output.prev_sample], groups.bincount(logits[:-1].double().softmax(0))) > 1e-4
