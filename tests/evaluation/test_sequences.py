"""The input forms of the evaluation functions, and what their results report about the input."""

import math

import pytest
import torch
from helpers.factories import build_backbone, build_model, build_text_model, make_sentences
from torch.testing import assert_close

import hf_diffusion_lm as hd

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
CHAT = [
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "sat"},
    {"role": "user", "content": "a dog"},
    {"role": "assistant", "content": "ran home"},
]


def build_autoregressive_model():
    """Build a model whose NELBO is its exact likelihood, under a byte-level BPE tokenizer."""
    return hd.DiffusionLM.from_backbone(*build_backbone("gpt2"), block_size=1)


def test_text_longer_than_context_is_scored_completely():
    model = build_text_model()
    text = " ".join(make_sentences(30))
    torch.nn.init.zeros_(model.lm_head.weight)
    bound = hd.evaluate_nelbo(model, [text], prompts=["the cat " * 20])
    assert bound.num_tokens == len(text) > 5 * model.config.max_position_embeddings
    assert bound.bits_per_byte == pytest.approx(math.log2(len(model.tokenizer) - 2))


@pytest.mark.parametrize("evaluate", [hd.evaluate_nelbo, hd.evaluate_orders])
def test_score_is_independent_of_the_side_of_the_prompt_boundary_that_holds_the_space(evaluate):
    model = build_autoregressive_model()
    expected = evaluate(model, [" sat", " slowly", " 7"], prompts="the cat")
    from_prompts = evaluate(model, ["sat", "slowly", "7"], prompts="the cat ")
    from_records = evaluate(model, [{"prompt": "the cat ", "text": text} for text in ("sat", "slowly", "7")])
    for actual in (from_prompts, from_records):
        assert_close(actual.per_sequence, expected.per_sequence)
        assert actual.num_bytes == expected.num_bytes == len(" sat slowly 7")


@pytest.mark.parametrize("evaluate", [hd.evaluate_nelbo, hd.evaluate_orders])
def test_unknown_tokens_are_counted_and_the_score_is_not_a_bound(evaluate):
    model = build_text_model()
    known = evaluate(model, ["the cat"])
    assert (known.num_unknown_tokens, known.is_upper_bound, known.get_caveats()) == (0, True, [])
    token_ids = model.tokenizer.encode("the ☃ cat ☃", add_special_tokens=False)
    for score in (
        evaluate(model, ["the ☃ cat ☃"]),
        evaluate(model, [token_ids]),
        evaluate(model, ["cat ☃"], prompts="the ☃ "),
    ):
        assert (score.num_unknown_tokens, score.is_upper_bound, score.bits_per_byte) == (2, False, None)
        assert "not bounds" in score.get_caveats()[0]
        assert "num_unknown_tokens=2, is_upper_bound=False" in repr(score)


def test_unscored_record_padding_is_not_counted_and_the_score_is_not_a_bound():
    model = build_model("uniform", records=True, eos_token_id=2, record_padding_token_id=3)
    bound = hd.evaluate_nelbo(model, [[5, 6, 2, 3, 3, 3]])
    assert (bound.num_tokens, bound.is_upper_bound) == (3, False)
    assert "padding" in bound.get_caveats()[0]


def test_printed_bound_shows_perplexity():
    bound = hd.evaluate_nelbo(build_model(), [[1, 2, 3]])
    assert f"perplexity={bound.perplexity:.5g}" in str(bound)


def test_labelled_sequences_are_marked_conditional_and_can_be_mixed_with_unlabelled_ones():
    model = build_text_model(records=True, class_names=["a", "b"]).double()
    labelled = [{"text": "a cat", "label": "a"}, {"text": "a dog", "label": "b"}]
    conditional = hd.evaluate_nelbo(model, labelled)
    unconditional = hd.evaluate_nelbo(model, ["a cat", "a dog"])
    assert conditional.to_dict()["is_label_conditional"]
    assert "class labels" in conditional.get_caveats()[0]
    assert not unconditional.is_label_conditional
    mixed = hd.evaluate_nelbo(model, ["a cat", labelled[1]])
    assert_close(mixed.per_sequence, torch.stack([unconditional.per_sequence[0], conditional.per_sequence[1]]))


def test_chat_score_is_the_sum_over_its_assistant_turns_in_every_format():
    model = build_autoregressive_model()
    model.tokenizer.chat_template = CHAT_TEMPLATE
    turns = hd.evaluate_nelbo(model, ["sat", "ran home"], prompts=[CHAT[:1], CHAT[:3]])
    speakers = {"user": "human", "assistant": "gpt"}
    sharegpt = {"conversations": [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in CHAT]}
    bound = hd.evaluate_nelbo(model, [CHAT, {"messages": CHAT}, sharegpt])
    assert_close(bound.per_sequence, turns.per_sequence.sum().expand(3))
    assert bound.num_tokens == 3 * turns.num_tokens


def test_single_record_is_one_sequence_and_a_batch_of_columns_is_several():
    model = build_text_model()
    assert hd.evaluate_nelbo(model, {"text": "a cat"}).nelbo == hd.evaluate_nelbo(model, "a cat").nelbo
    batch = model.tokenizer(["a cat", "the dog ran"], padding=True, add_special_tokens=False)
    assert hd.evaluate_nelbo(model, batch).nelbo == hd.evaluate_nelbo(model, ["a cat", "the dog ran"]).nelbo


def test_collate_fn_determines_the_scored_tokens():
    def collate_with_prompt(rows):
        input_ids = torch.tensor([row["tokens"] for row in rows])
        return {"input_ids": input_ids, "labels": input_ids.index_fill(1, torch.tensor([0]), -100)}

    model = build_model()
    actual = hd.evaluate_nelbo(model, [{"tokens": [1, 2, 3]}], collate_fn=collate_with_prompt)
    assert actual.to_dict() == hd.evaluate_nelbo(model, [[2, 3]], prompts=[[1]]).to_dict()


def test_on_scores_receives_every_sequence_including_empty_ones():
    scores = []
    bound = hd.evaluate_nelbo(build_text_model(), ["a cat", "", "☃"], on_scores=scores.extend)
    scores.sort(key=lambda score: score["index"])
    assert [score["nats"] for score in scores] == bound.per_sequence.tolist()
    assert [(score["num_tokens"], score["num_unknown_tokens"]) for score in scores] == [(5, 0), (0, 0), (1, 1)]


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([], {}, "no sequences"),
        ([[]], {}, "nothing to score"),
        ([[1, 99]], {}, "99"),
        ([[1, 11]], {}, "never predicts"),
        (["text"], {}, "no tokenizer"),
        ([[1], "text"], {}, "all texts, or all lists"),
        ([{"input_ids": [1], "class_labels": 0}], {}, "no classes"),
        ([[1]], {"num_samples": 0}, "num_samples"),
        ([[1]], {"num_timesteps": 0}, "num_timesteps"),
        ([[1]], {"prompts": [[1], [2]]}, "2 prompts for 1 sequences"),
    ],
)
def test_evaluate_nelbo_rejects_invalid_input(sequences, options, message):
    with pytest.raises(ValueError, match=message):
        hd.evaluate_nelbo(build_model(), sequences, **options)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"words": "a cat"}, "Sequence 1: .*words"),
        ([1], "Sequence 1: got token ids"),
        ({"text": "a", "label": "x"}, "'x'"),
    ],
)
def test_evaluate_nelbo_names_an_invalid_text_input(item, message):
    with pytest.raises(ValueError, match=message):
        hd.evaluate_nelbo(build_text_model(), ["a cat", item])
