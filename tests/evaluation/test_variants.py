"""`score_variants` against masked marginals from dense logits."""

import pytest
import torch
from helpers.factories import build_backbone, build_text_model, record_forward_batch_sizes
from torch.testing import assert_close

import hf_diffusion_lm as hd

SEQUENCE = "catmatdog"


@torch.no_grad()
def compute_log_ratio(logits_fn, token_ids, position, mutant_id, mask_token_id):
    input_ids = torch.tensor([token_ids])
    input_ids[0, position] = mask_token_id
    log_probs = logits_fn(input_ids).logits[0, position].log_softmax(-1)
    return float(log_probs[mutant_id] - log_probs[token_ids[position]])


def compute_character_log_ratio(model, text, position, mutant, padding_length=0):
    token_ids = model.tokenizer.convert_tokens_to_ids(list(text)) + [model.config.eos_token_id] * padding_length
    mutant_id = model.tokenizer.convert_tokens_to_ids(mutant)
    return compute_log_ratio(model, token_ids, position, mutant_id, model.config.mask_token_id)


@pytest.mark.parametrize("config_fields", [{}, {"records": True}, {"block_size": 4}])
def test_scores_are_sums_of_masked_marginals_in_input_order(config_fields):
    model = build_text_model(**config_fields)
    padding_length = 64 - len(SEQUENCE) if model.config.records else 0
    last, first = (
        compute_character_log_ratio(model, SEQUENCE, position, mutant, padding_length)
        for position, mutant in ((8, "t"), (0, "r"))
    )
    scores = hd.score_variants(model, SEQUENCE, ["g9t", "c1r", "g9t:c1r", "a2a"], batch_size=1)
    assert_close(scores, torch.tensor([last, first, last + first, 0]), atol=1e-4, rtol=0)


def test_full_scan_runs_one_forward_pass_per_position():
    model = build_text_model()
    batch_sizes = record_forward_batch_sizes(model)
    variants = hd.list_substitutions(SEQUENCE, "acdgmot")
    assert len(hd.score_variants(model, SEQUENCE, variants, batch_size=4)) == len(SEQUENCE) * 6
    assert batch_sizes == [4, 4, 1]


def test_list_substitutions_resolves_alphabet_names():
    assert hd.list_substitutions("AC", "dna") == ["A1C", "A1G", "A1T", "C2A", "C2G", "C2T"]
    assert len(hd.list_substitutions("MKT")) == 3 * 19


def test_sequence_longer_than_context_is_read_in_a_centered_window():
    model = build_text_model(max_position_embeddings=4)
    expected = [
        compute_character_log_ratio(model, window, position, "r")
        for window, position in (("catm", 0), ("tmat", 2), ("tdog", 3))
    ]
    assert_close(hd.score_variants(model, SEQUENCE, ["c1r", "a5r", "g9r"]), torch.tensor(expected), atol=1e-4, rtol=0)


def test_word_substitution_matches_the_masked_language_model():
    backbone, tokenizer = build_backbone("bert")
    model = hd.DiffusionLM.from_backbone(backbone, tokenizer)
    token_ids = tokenizer.encode("the cat sat")
    expected = compute_log_ratio(backbone, token_ids, 2, tokenizer.vocab["dog"], tokenizer.mask_token_id)
    assert hd.score_variants(model, "the cat sat", ["cat5dog"]).item() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match=r"'cat5dogs'.*from 3 to 4"):
        hd.score_variants(model, "the cat sat", ["cat5dogs"])


def test_time_conditioned_model_reads_the_level_of_one_masked_token():
    model = build_text_model(time_conditioning=True)
    token_ids = model.tokenizer.convert_tokens_to_ids(list("cat"))
    mutant_id = model.tokenizer.convert_tokens_to_ids("r")
    expected = compute_log_ratio(
        lambda input_ids: model(input_ids, timesteps=1 / 3), token_ids, 0, mutant_id, model.config.mask_token_id
    )
    assert hd.score_variants(model, "cat", ["c1r"]).item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("d1r", "has 'c' at position 1, not 'd'"),
        ("c0r", "outside the sequence's positions, 1 to 9"),
        ("g10r", "outside the sequence's positions, 1 to 9"),
        ("c1☃", "not in the model's vocabulary"),
        ("c1r:c1m", "substituted twice"),
        ("c1rr", "changes the number of tokens"),
        ("c1", "expected the wild type"),
        ("c1r;a2o", "expected the wild type"),
    ],
)
def test_invalid_variant_is_rejected_by_name(variant, message):
    with pytest.raises(ValueError, match=f"Variant '{variant}': .*{message}"):
        hd.score_variants(build_text_model(), SEQUENCE, ["a2o", variant])


def test_unknown_residue_and_unsupported_models_are_rejected():
    with pytest.raises(ValueError, match=r"1 unknown tokens.*☃"):
        hd.score_variants(build_text_model(), "ca☃", ["c1r"])
    with pytest.raises(ValueError, match="requires absorbing noise"):
        hd.score_variants(build_text_model("uniform"), "cat", ["c1r"])
    with pytest.raises(ValueError, match="from_backbone"):
        hd.score_variants(build_backbone("bert")[0], "cat", ["c1r"])
