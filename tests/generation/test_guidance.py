"""Guidance against enumeration."""

import pytest
import torch
from helpers.exact_reference import ExactReference, build_tiny_model, compute_p_value
from helpers.factories import build_classifier, build_model, record_forward_batch_sizes

each_process = pytest.mark.parametrize("process", ["absorbing", "uniform"])
each_rule = pytest.mark.parametrize("rule", ["logits", "step"])
NUM_STEPS = 3
SCALE = 2.5
MANY_SAMPLES = {"max_new_tokens": 3, "num_inference_steps": NUM_STEPS, "num_return_sequences": 8000, "seed": 0}


def normalize(weights):
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-300)


def compute_classifier_free_probs(rule, conditional, unconditional):
    def mix(first, second):
        return normalize(first**SCALE * second.clamp(min=1e-100) ** (1 - SCALE))

    def compute_reverse_probs(s, t):
        if rule == "step":
            return mix(conditional.reverse(s, t), unconditional.reverse(s, t))
        return conditional.reverse(s, t, mix(conditional.predict_clean_probs(t), unconditional.predict_clean_probs(t)))

    return conditional.compute_sample_probs(NUM_STEPS, compute_reverse_probs)


@each_rule
@pytest.mark.parametrize(
    ("name", "logits_kind"),
    [(name, "posterior") for name in ("absorbing", "time-conditioned absorbing", "uniform", "marginal", "gaussian")]
    + [("uniform", "denoiser")],
)
def test_guidance_by_label_matches_exact_distribution(name, logits_kind, rule):
    model = build_tiny_model(name, num_classes=2, logits_kind=logits_kind)
    conditional = ExactReference(model, 3, [1], label=0)
    unconditional = ExactReference(model, 3, [1])
    output = model.generate([[1]], class_labels=0, guidance_scale=SCALE, guidance_rule=rule, **MANY_SAMPLES)
    samples = conditional.index(output[:, 1:])
    assert compute_p_value(samples, compute_classifier_free_probs(rule, conditional, unconditional)) > 1e-4
    assert compute_p_value(samples, conditional.compute_sample_probs(NUM_STEPS)) < 1e-4


@each_process
def test_logits_rule_and_step_rule_have_different_distributions(process):
    model = build_tiny_model(process, num_classes=2)
    references = (ExactReference(model, 3, label=0), ExactReference(model, 3))
    logits_probs, step_probs = (compute_classifier_free_probs(rule, *references) for rule in ("logits", "step"))
    assert (logits_probs - step_probs).abs().sum() > 0.01


@each_process
@each_rule
@pytest.mark.parametrize("negative_prompt", [None, [], [0, 2, 2]])
def test_guidance_by_prompt_matches_exact_distribution(process, rule, negative_prompt):
    model = build_tiny_model(process)
    conditional = ExactReference(model, 3, [1])
    options = {"guidance_scale": SCALE, "guidance_rule": rule}
    if negative_prompt is None:  # the contrast's prompt is pure noise
        contrasts = [ExactReference(model, 3, [token_id], prompt_time=1.0) for token_id in range(4)]
        weights = conditional.prior
    else:
        contrasts = [ExactReference(model, 3, negative_prompt)]
        weights = [1]
        options["negative_prompt_ids"] = [negative_prompt]
    expected = sum(
        weight * compute_classifier_free_probs(rule, conditional, contrast)
        for weight, contrast in zip(weights, contrasts, strict=True)
    )
    assert compute_p_value(conditional.index(model.generate([[1]], **options, **MANY_SAMPLES)[:, 1:]), expected) > 1e-4


def compute_classifier_log_probs(classifier, reference, t, method):
    """Return log p(class 2 | the state with one token replaced), with shape [states, length, vocab_size]."""
    input_ids, timesteps = reference.inputs(t)
    if method == "exact":
        log_probs = classifier(input_ids, timesteps=timesteps).logits.log_softmax(-1)[:, 2]
        replaced = reference.states[:, None, None].repeat(1, 3, 4, 1)
        for position in range(3):
            replaced[:, position, :, position] = torch.arange(4)
        return log_probs[reference.index(replaced)]
    embedding = classifier.get_input_embeddings()
    with torch.enable_grad():
        one_hot = torch.eye(4).double()[input_ids].requires_grad_()
        with embedding.register_forward_hook(lambda *_: one_hot @ embedding.weight):
            log_prob = classifier(input_ids, timesteps=timesteps).logits.log_softmax(-1)[:, 2].sum()
        return torch.autograd.grad(log_prob, one_hot)[0][:, 1:]


@each_process
@each_rule
@pytest.mark.parametrize("method", ["exact", "first_order"])
def test_guidance_by_classifier_matches_exact_distribution(process, rule, method):
    model = build_tiny_model(process)
    reference = ExactReference(model, 3, [1])
    classifier = build_classifier(model)

    def compute_reverse_probs(s, t):
        weights = (SCALE * compute_classifier_log_probs(classifier, reference, t, method)).exp()
        if rule == "step":
            return normalize(reference.reverse(s, t) * weights)
        return reference.reverse(s, t, normalize(reference.predict_clean_probs(t) * weights))

    options = {"classifier": classifier, "classifier_method": method, "guidance_rule": rule, "guidance_scale": SCALE}
    with torch.inference_mode():
        output = model.generate([[1]], class_labels=2, **options | MANY_SAMPLES | {"num_return_sequences": 3000})
    samples = reference.index(output[:, 1:])
    assert compute_p_value(samples, reference.compute_sample_probs(NUM_STEPS, compute_reverse_probs)) > 1e-4
    assert compute_p_value(samples, reference.compute_sample_probs(NUM_STEPS)) < 1e-4


@each_process
def test_sequence_and_its_contrast_share_one_forward_pass(process):
    model = build_model(process, num_classes=2)
    batch_sizes = record_forward_batch_sizes(model)
    model.generate(class_labels=1, guidance_scale=2, num_inference_steps=2, num_return_sequences=3, seed=0)
    assert batch_sizes == [6, 6]


def test_exact_classifier_method_is_refused_for_a_large_vocabulary():
    model = build_model(vocab_size=5000)
    with pytest.raises(ValueError, match="at most 4,096"):
        model.generate(classifier=build_classifier(model), class_labels=0, classifier_method="exact")
