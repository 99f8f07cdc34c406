"""The validation split: its size, its independence of the seed, and its disjointness from training."""

import random

import pytest
from helpers.data_samples import decode_records, decode_targets, make_chat, prepare_file
from helpers.factories import make_sentences, write_file, write_jsonl_file

from hf_diffusion_lm.data.encoding import decode

SENTENCES = list(dict.fromkeys(make_sentences(1500)))[:1200]


def get_validation_texts(data):
    return [example.text for example in data.validation]


def decode_training_text(data):
    return decode(data.tokenizer, data.train.tokens.tolist())


def test_running_text_holds_out_its_last_tenth_and_trains_on_the_rest():
    text = "".join(f"{number} " for number in range(10_000))
    data = prepare_file(write_file("a.txt", text), max_seq_length=50)
    validation_text = "".join(get_validation_texts(data))
    assert text.endswith(validation_text)
    assert len(validation_text) == pytest.approx(len(text) / 10, abs=1)
    assert "".join(decode_targets(data)).startswith(text.removesuffix(validation_text))
    assert set(map(len, decode_targets(data))) == {50}


def test_single_packed_record_holds_out_its_end():
    sequence = "".join(random.Random(0).choices("ACGT", k=1000))
    data = prepare_file(write_file("a.fasta", f">chromosome\n{sequence}\n"), packing=True)
    assert [decode_training_text(data), *get_validation_texts(data)] == [sequence[:900], sequence[900:]]


@pytest.mark.parametrize("streaming", [False, True])
def test_split_of_sorted_repeats_is_disjoint_and_depends_only_on_split_seed(streaming):
    rows = sorted([f"record {number:03}" for number in range(300)] * 3)
    path = write_jsonl_file(rows)
    data = prepare_file(path, streaming=streaming)
    validation = get_validation_texts(data)
    training = decode_records(data, 900 - len(validation))
    assert set(validation).isdisjoint(training)
    assert sorted(validation + training) == rows
    assert 80 <= len(validation) <= 90
    assert min(validation) < "record 100" < "record 200" < max(validation)
    assert get_validation_texts(prepare_file(path, seed=1, tokenizer_name="bpe")) == validation
    assert get_validation_texts(prepare_file(write_jsonl_file(rows[::-1], "reversed.jsonl"))) == validation[::-1]
    assert get_validation_texts(prepare_file(path, split_seed=1)) != validation


def test_default_split_of_plain_records_equals_that_of_released_default_seed():
    path = write_jsonl_file(SENTENCES)
    assert prepare_file(path).validation == prepare_file(path, legacy_seed=42).validation
    assert prepare_file(path).validation != prepare_file(path, legacy_seed=7).validation


@pytest.mark.parametrize("opening", [None, "Hello"])
def test_all_turns_of_chat_are_on_one_side(opening):
    chats = [make_chat(opening or SENTENCES[start], *SENTENCES[start + 1 : start + 6]) for start in range(0, 1200, 6)]
    data = prepare_file(write_jsonl_file([{"messages": chat} for chat in chats]))
    validation = set(get_validation_texts(data))
    assert {sum(message["content"] in validation for message in chat[1::2]) for chat in chats} == {0, 3}
    assert validation.isdisjoint(decode_records(data))
    assert 45 <= len(validation) <= 75


@pytest.mark.parametrize("num_prompts", [1, 3, 15])
def test_frequent_prompts_are_split_by_completion(num_prompts):
    rows = [{"prompt": f"{index % num_prompts}:", "completion": text} for index, text in enumerate(SENTENCES)]
    data = prepare_file(write_jsonl_file(rows))
    assert 100 <= len(data.validation) <= 140
    prompts = {decode(data.tokenizer, data.train[index]["input_ids"]).split(":")[0] for index in range(len(data.train))}
    assert len(prompts) == num_prompts


def test_completions_of_infrequent_prompt_are_on_one_side():
    rows = [{"prompt": f"{index // 3}:", "completion": text} for index, text in enumerate(SENTENCES)]
    validation = prepare_file(write_jsonl_file(rows)).validation
    assert len(validation) == 3 * len({example.prompt for example in validation})


@pytest.mark.parametrize("outliers", [["word " * 20_000], ["again and again"] * 600], ids=["long", "repeated"])
def test_outlier_does_not_change_held_out_share(outliers):
    path = write_jsonl_file(SENTENCES + outliers)
    for split_seed in range(8):
        validation = get_validation_texts(prepare_file(path, split_seed=split_seed))
        assert outliers[0] not in validation
        assert len(validation) == pytest.approx((len(SENTENCES) + len(outliers)) / 10, rel=0.2)


def test_records_in_validation_file_are_removed_from_training_and_counted():
    validation_file = write_jsonl_file(["b", "d"], "validation.jsonl")
    data = prepare_file(write_jsonl_file(["a", "b", "c", "b"]), validation_file=validation_file)
    assert decode_records(data) == ["a", "c"]
    assert "also occur in validation: 2" in data.summary[-1]


@pytest.mark.parametrize("num_prompts", [2, 300])
def test_validation_file_with_same_prompts_removes_only_its_records(num_prompts):
    rows = [{"prompt": f"{index % num_prompts}:", "completion": text} for index, text in enumerate(SENTENCES)]
    data = prepare_file(write_jsonl_file(rows), validation_file=write_jsonl_file(rows[:300], "validation.jsonl"))
    assert decode_records(data) == SENTENCES[300:]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("separator", ["\n", " "])
def test_validation_slice_of_running_text_is_removed_from_training(separator, streaming):
    text = separator.join(SENTENCES)
    validation_text = text[15_003:18_003]
    validation_file = write_file("validation.txt", validation_text)
    data = prepare_file(write_file("a.txt", text), validation_file=validation_file, streaming=streaming)
    training_text = "".join(decode_targets(data, 400) if streaming else decode_targets(data))
    assert not any(validation_text[start : start + 40] in training_text for start in range(2960))
    assert text[:100] in training_text
    assert "removed for overlap" in data.summary[-1]
    if not streaming:
        assert len(text) - 3300 < len(data.train.tokens) <= len(text) - 2950


def test_validation_lines_sampled_from_running_text_are_removed_from_training():
    validation_file = write_file("validation.txt", "\n".join(SENTENCES[5::10]))
    data = prepare_file(write_file("a.txt", "\n".join(SENTENCES)), validation_file=validation_file)
    assert decode_training_text(data).split("\n") == [line for index, line in enumerate(SENTENCES) if index % 10 != 5]


def test_short_line_that_both_texts_happen_to_contain_is_kept():
    text = "\nCHAPTER\n".join(SENTENCES[:1000])
    validation_file = write_file("validation.txt", "\nCHAPTER\n".join(SENTENCES[1000:]))
    assert decode_training_text(prepare_file(write_file("a.txt", text), validation_file=validation_file)) == text


def test_held_out_end_that_occurs_earlier_in_file_is_removed_from_training():
    text = " ".join(SENTENCES)
    data = prepare_file(write_file("a.txt", text + text))
    assert text[-2000:-1900] not in decode_training_text(data)


def test_text_that_mostly_repeats_is_kept_and_reported():
    data = prepare_file(write_file("a.txt", " ".join(SENTENCES[:20]) * 50))
    assert "do not measure generalization" in data.public_summary[-1]


def test_validation_file_equal_to_training_file_is_rejected():
    path = write_file("a.txt", "\n".join(SENTENCES))
    with pytest.raises(ValueError, match="no tokens to train on"):
        prepare_file(path, validation_file=path)
