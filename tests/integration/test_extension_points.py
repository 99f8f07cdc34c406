"""Registered components train, save, reload through `AutoModel`, evaluate and generate."""

import math

import pytest
import torch
import transformers
from helpers.exact_reference import ExactReference
from helpers.factories import build_model
from torch import nn
from torch.testing import assert_close

import hf_diffusion_lm as hd


@hd.register_noise_schedule("test_sine")
def compute_sine_level(t):
    return torch.sin(math.pi / 2 * t)


@hd.register_process("test_zipf")
def build_zipf_process(config, excluded_token_ids):
    prior = 1 / torch.arange(1, config.vocab_size + 1, dtype=torch.float64, device=excluded_token_ids.device)
    return hd.InterpolatingProcess(prior / prior.sum(), excluded_token_ids)


@hd.register_loss("test_focal")
class FocalLoss(hd.DiffusionLoss):
    def __call__(self, logits, targets):
        losses = nn.functional.cross_entropy(logits, targets.clean_ids, reduction="none")
        return targets.weights * (1 - torch.exp(-losses)) ** self.config.extension_options["gamma"] * losses


@hd.register_network("test_convolution")
class ConvolutionNetwork(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.convolution = nn.Conv1d(config.hidden_size, config.hidden_size, 3, padding=1)
        self.register_buffer("scale", torch.linspace(1, 2, config.hidden_size), persistent=False)

    def forward(self, inputs_embeds, attention_mask):
        states = inputs_embeds if attention_mask is None else inputs_embeds * attention_mask[..., None]
        return self.convolution(states.mT).mT * self.scale


@pytest.mark.parametrize(
    "fields",
    [
        {"noise_schedule": "test_sine", "training_loss": "cross_entropy"},
        {"process": "test_zipf"},
        {"training_loss": "test_focal", "extension_options": {"gamma": 2}},
        {"training_loss": "score_entropy"},
        {"network": "test_convolution"},
    ],
    ids=lambda fields: next(iter(fields.values())),
)
def test_a_registered_component_trains_saves_and_reloads(fields):
    model = build_model(num_hidden_layers=1, **fields)
    rows = [{"input_ids": [1, 2, 3] * 3}] * 32
    initial_nelbo = hd.evaluate_nelbo(model, rows).nelbo
    options = {"sample_steps": 0, "save_strategy": "no", "disable_tqdm": True, "learning_rate": 0.02}
    args = hd.DiffusionTrainingArguments("run", max_steps=20, per_device_train_batch_size=8, **options)
    trainer = hd.DiffusionTrainer(model, args, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    loaded = transformers.AutoModel.from_pretrained("run")
    assert {name: getattr(loaded.config, name) for name in fields} == fields
    assert hd.evaluate_nelbo(loaded, rows).nelbo < 0.7 * initial_nelbo
    assert torch.equal(loaded.generate(max_new_tokens=9, seed=0), model.generate(max_new_tokens=9, seed=0).cpu())


def test_a_registered_schedule_gives_the_exact_discrete_bound():
    model = build_model(vocab_size=4, noise_schedule="test_sine", time_conditioning=True).double()
    expected = (
        sum(ExactReference(model, 2, alpha=lambda t: 1 - compute_sine_level(t)).compute_nelbo_terms([0, 2], 3)).item()
        / 2
    )
    bound = hd.evaluate_nelbo(model, [[0, 2]], 4096, num_timesteps=3, batch_size=4096)
    assert abs(bound.nelbo - expected) < 5 * bound.stderr


def test_a_registered_process_equals_the_built_in_one_with_its_prior():
    model = build_model("test_zipf").double()
    expected_model = build_model("marginal", prior=model.process.prior.tolist()).double()
    input_ids = torch.randint(12, (4, 8))
    assert_close(hd.evaluate_nelbo(model, input_ids).nelbo, hd.evaluate_nelbo(expected_model, input_ids).nelbo)


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: hd.register_noise_schedule("test_alpha", lambda t: 1 - t), "must return the noise level 1 - alpha_t"),
        (lambda: hd.register_noise_schedule("linear", lambda t: t), "built-in"),
        (lambda: hd.register_loss("test_function", lambda logits, targets: 0), "subclass of DiffusionLoss"),
        (lambda: build_model("unregistered"), "hd.register_process"),
        (lambda: build_model(network="unregistered"), "hd.register_network"),
        (lambda: build_model(training_loss="unregistered"), "hd.register_loss"),
        (lambda: build_model(network="test_convolution", block_size=4), "does not support block_size=4"),
    ],
)
def test_an_invalid_or_missing_registration_names_the_cause(register, message):
    with pytest.raises(ValueError, match=message):
        register()
