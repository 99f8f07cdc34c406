"""Stop strings and transformers' stopping criteria."""

import pytest
import torch
import transformers
from helpers.factories import build_backbone, build_model, build_text_model

import hf_diffusion_lm as hd


def test_stop_string_saves_forward_passes_and_is_followed_by_padding():
    model = build_text_model()
    options = {"block_length": 1, "seed": 0, "suppress_tokens": [model.config.eos_token_id]}
    unstopped = model.generate(**options)[0]
    output = model.generate(stop_strings=model.tokenizer.decode(unstopped[:5]), return_dict_in_generate=True, **options)
    assert output.num_forward_passes == 5
    assert output.sequences[0].tolist() == unstopped[:5].tolist() + [model.config.pad_token_id] * 59


def test_stop_string_is_found_late_in_a_long_text_without_decoding_all_of_it(monkeypatch):
    model = hd.DiffusionLM.from_backbone(*build_backbone("gpt2", num_hidden_layers=1), block_size=8)
    tokenizer = model.tokenizer
    stop_ids = tokenizer.encode("é€")  # five byte tokens, which straddle a block boundary
    allowed_tokens = {389 + index: [token_id] for index, token_id in enumerate(stop_ids)}
    decoded_lengths = []
    decode = type(tokenizer).decode
    monkeypatch.setattr(
        type(tokenizer), "decode", lambda self, ids, **kw: decoded_lengths.append(len(ids)) or decode(self, ids, **kw)
    )
    options = {"num_inference_steps": 55, "eos_token_id": [], "stop_strings": "é€", "seed": 0}
    (output,) = model.generate_batch([[]], 440, allowed_tokens=allowed_tokens, **options)
    assert output[389:].tolist() == stop_ids
    assert max(decoded_lengths) < 100


@pytest.mark.parametrize("block_size", [None, 4])
@pytest.mark.parametrize("process", ["absorbing", "uniform"])
def test_stopping_criterion_ends_each_sequence_at_the_first_token_that_meets_it(process, block_size):
    model = build_model(process, pad_token_id=10, block_size=block_size).double()
    options = {"max_new_tokens": 20, "num_return_sequences": 6, "num_inference_steps": 12, "seed": 0}
    expected = model.generate([[3, 3]], eos_token_id=[1, 2, 3], **options)
    criteria = transformers.StoppingCriteriaList([transformers.EosTokenCriteria([1, 2, 3])])
    actual = model.generate([[3, 3]], stopping_criteria=criteria, **options)
    assert torch.equal(actual, expected[:, : (expected != 10).sum(1).max()])


def test_max_length_criterion_cuts_the_output_and_saves_forward_passes():
    model = build_model()
    options = {"block_length": 2, "num_inference_steps": 15, "seed": 0, "return_dict_in_generate": True}
    output = model.generate([[1, 2]], stopping_criteria=transformers.MaxLengthCriteria(7), **options)
    assert torch.equal(output.sequences, model.generate([[1, 2]], **options).sequences[:, :7])
    assert output.num_forward_passes == 3


def test_cancellation_stops_generation_while_no_token_is_final():
    steps = []
    output = build_model("uniform").generate(
        [[1]], callback=steps.append, stopping_criteria=lambda input_ids, scores: len(steps) >= 3
    )
    assert output.tolist() == [[1]]
    assert len(steps) == 4


def test_edit_of_running_text_is_not_cut_by_eos_or_by_saved_stop_strings():
    model = build_text_model()
    input_ids = [[9, model.config.eos_token_id, 9, 9]]
    model.generation_config.stop_strings = [model.tokenizer.decode([9])]
    assert model.generate(input_ids, strength=0).tolist() == input_ids
