"""Suppressed tokens, allowed tokens and logits processors."""

import pytest
import torch
import transformers
from helpers.exact_reference import ExactReference, build_tiny_model, compute_p_value
from helpers.factories import build_model


@pytest.mark.parametrize("name", ["absorbing", "uniform", "gaussian"])
def test_constraints_and_temperature_match_exact_distribution(name):
    model = build_tiny_model(name)
    reference = ExactReference(model, 3, [2])
    is_allowed = torch.tensor([[0, 1, 1, 0], [0, 1, 1, 1], [0, 0, 1, 1]])

    def compute_reverse_probs(s, t):
        weights = reference.predict_clean_probs(t) ** 0.5 * is_allowed
        return reference.reverse(s, t, weights / weights.sum(-1, keepdim=True))

    options = {"allowed_tokens": {0: [0, 1, 2], 2: [2, 3]}, "suppress_tokens": [0], "temperature": 2.0}
    output = model.generate(
        [[2]], max_new_tokens=3, num_inference_steps=3, num_return_sequences=8000, seed=0, **options
    )
    assert (
        compute_p_value(reference.index(output[:, 1:]), reference.compute_sample_probs(3, compute_reverse_probs)) > 1e-4
    )


@pytest.mark.parametrize("block_size", [None, 4])
def test_logits_processor_receives_the_unpadded_tokens_before_each_position(block_size):
    model = build_model(block_size=block_size)
    inputs = ([[0, 0, 4], [1, 2, 3]], [[0, 0, 1], [1, 1, 1]])
    processors = transformers.LogitsProcessorList([transformers.NoRepeatNGramLogitsProcessor(1)])
    output = model.generate(*inputs, logits_processor=processors, block_length=1, max_new_tokens=8, seed=0)
    assert len(output[0, 2:].unique()) == 9
    assert len(output[1].unique()) == 11
    output = model.generate(
        *inputs, max_new_tokens=8, logits_processor=transformers.ForcedEOSTokenLogitsProcessor(6, 7)
    )
    assert output[[0, 1], [7, 5]].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suppress_tokens": [*range(11)]}, "suppress_tokens leaves no token"),
        ({"allowed_tokens": {1: []}}, "leaves position 1 no token"),
        ({"allowed_tokens": {1: [3]}, "suppress_tokens": [3]}, "leaves position 1 no token"),
        ({"allowed_tokens": {2: [3]}}, "position in allowed_tokens.* from 0 to 1, got 2"),
        ({"allowed_tokens": {0: [999]}}, "id 999"),
        ({"allowed_tokens": [[1]]}, "must map positions"),
        ({"allowed_tokens": {0: [3]}, "eos_token_id": 3, "min_new_tokens": 1}, "min_new_tokens=1 forbids EOS"),
        ({"logits_processor": lambda input_ids, scores: scores - torch.inf}, "logits_processor leaves"),
    ],
)
def test_unsatisfiable_or_malformed_constraint_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build_model().generate([[1, 11, 11]], **options)
