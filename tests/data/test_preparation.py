"""`prepare_data`: sequences, packing, labels, unknown tokens, datasets and the summary."""

import datasets
import pytest
from helpers.data_samples import build_subword_tokenizer, decode_records, decode_targets, make_chat, prepare_file
from helpers.factories import (
    build_backbone,
    build_bpe_tokenizer,
    build_text_model,
    build_wordpiece_tokenizer,
    make_sentences,
    write_file,
    write_jsonl_file,
    write_text_file,
)

import hf_diffusion_lm as hd
from hf_diffusion_lm.data import corpus
from hf_diffusion_lm.data.encoding import decode


@pytest.fixture
def validation_file():
    return write_jsonl_file(["held out"], "validation.jsonl")


def test_named_tokenizer_gains_distinct_mask_and_padding_ids_that_text_never_produces():
    build_bpe_tokenizer().save_pretrained("gpt2")
    data = prepare_file(write_file("a.txt", "the [MASK] cat <|endoftext|> [PAD]\n" * 50), tokenizer_name="gpt2")
    special_ids = {data.settings[f"{role}_token_id"] for role in ("mask", "pad", "eos")}
    assert len(special_ids) == 3
    assert special_ids.isdisjoint(data.train.tokens.tolist())


def test_records_are_padded_with_eos_and_long_ones_are_dropped_and_counted(validation_file):
    sentences = make_sentences(60)
    path = write_jsonl_file([*sentences, "long " * 30, ""])
    data = prepare_file(path, validation_file=validation_file, length_buckets=False)
    assert data.settings["max_position_embeddings"] == 151
    assert "Too long: none." in data.summary
    assert decode_targets(data)[0] == sentences[0] + "<eos>" * (151 - len(sentences[0]))
    data = prepare_file(path, validation_file=validation_file, max_seq_length=60)
    assert decode_records(data) == sentences
    assert data.summary[-2].startswith("Too long: 1 record, dropped")
    assert data.summary[-1] == "Skipped rows with no text: 1."
    with pytest.raises(ValueError, match="do not fit in 5 tokens; the longest needs 151"):
        prepare_file(path, validation_file=validation_file, max_seq_length=5)


def test_padded_layout_equals_tokenizers_own_padded_encoding(validation_file):
    build_wordpiece_tokenizer().save_pretrained("bert")
    options = {"tokenizer_name": "bert", "record_layout": "padded", "max_seq_length": 8}
    data = prepare_file(write_jsonl_file(["the cat sat."]), validation_file=validation_file, **options)
    expected = data.tokenizer.encode("the cat sat.", padding="max_length", max_length=8)
    assert data.train[0]["input_ids"].tolist() == expected
    assert data.train[0]["labels"].tolist() == [-100, *expected[1:]]
    assert data.settings["prefix_token_ids"] == [data.tokenizer.cls_token_id]
    assert data.settings["record_padding_token_id"] == data.tokenizer.pad_token_id
    assert data.settings["excluded_token_ids"] == [data.tokenizer.mask_token_id]


@pytest.mark.parametrize("streaming", [False, True])
def test_oversized_record_is_dropped_without_being_tokenized(streaming, validation_file, monkeypatch):
    tokenized_lengths = []
    encode_examples = corpus.encode_examples

    def record_lengths(tokenizer, examples, prefix):
        tokenized_lengths.extend(len(example.text) for example in examples)
        return encode_examples(tokenizer, examples, prefix)

    monkeypatch.setattr(corpus, "encode_examples", record_lengths)
    sentences = make_sentences(200)
    path = write_jsonl_file([*sentences[:100], "word " * 500_000, *sentences[100:]])
    data = prepare_file(path, validation_file=validation_file, streaming=streaming, tokenizer_name="bpe")
    assert sorted(decode_records(data, 200)) == sorted(sentences)
    assert max(tokenized_lengths) < 100
    assert any(line.startswith("Too long: 1 record") for line in data.summary)


def test_packing_is_inferred_from_all_rows_in_any_order_and_can_be_overridden():
    short_rows = make_sentences(250)
    long_rows = [" ".join(make_sentences(100, seed)) for seed in range(12)]
    for rows in (short_rows + long_rows, long_rows + short_rows):
        assert not prepare_file(write_jsonl_file(rows)).settings["records"]
    for rows in ([*short_rows, " ".join(long_rows)], [" ".join(long_rows), *short_rows]):
        assert prepare_file(write_jsonl_file(rows)).settings["records"]
    assert "running text" in prepare_file(write_jsonl_file(short_rows), packing=True).summary[0]
    assert "whole records" in prepare_file(write_text_file(), packing=False).summary[0]


def test_packing_rejects_prompt_in_any_row():
    rows = [*make_sentences(300), {"prompt": "a", "completion": "b"}]
    with pytest.raises(ValueError, match="line 301 has a prompt"):
        prepare_file(write_jsonl_file(rows), packing=True)


def test_corpus_in_single_cell_is_one_packed_document(validation_file):
    text = "one long cell of text " * 50_000
    data = prepare_file(write_jsonl_file([text]), validation_file=validation_file)
    assert data.num_documents == 1
    assert decode(data.tokenizer, data.train.tokens.tolist()) == text


def test_prompt_tokens_are_not_scored():
    path = write_file("a.csv", "puzzle,solution\n" + "".join(f"00{number},{number}5\n" for number in range(10, 40)))
    data = prepare_file(path, prompt_column="puzzle", completion_column="solution")
    assert data.settings["trained_on_prompts"]
    for index, completion in enumerate(decode_targets(data)):
        assert decode(data.tokenizer, data.train[index]["input_ids"]) == f"00{completion[:2]}{completion}"


def test_each_assistant_turn_is_one_sequence_under_models_template():
    backbone, tokenizer = build_backbone("llama")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    path = write_jsonl_file([{"messages": make_chat("a <|endoftext|>", "cat", "the", "dog")}])
    validation_file = write_jsonl_file([{"messages": make_chat("the", "dog")}], "validation.jsonl")
    data = prepare_file(path, model=hd.DiffusionLM.from_backbone(backbone, tokenizer), validation_file=validation_file)
    assert decode_records(data) == ["cat", "dog"]
    prompt_ids = data.train[1]["input_ids"][data.train[1]["labels"] < 0].tolist()
    assert decode(tokenizer, prompt_ids[1:]) == "a <|endoftext|><|endoftext|>cat<|endoftext|>the<|endoftext|>"
    assert prompt_ids.count(tokenizer.eos_token_id) == 4  # the model's prefix, and three from the template


@pytest.mark.parametrize("streaming", [False, True])
def test_named_dataset_provides_validation_split_and_class_names(streaming):
    for split, rows in (("train", make_sentences(20)), ("validation", ["held out"])):
        table = datasets.Dataset.from_dict({"sentence": rows, "label": [index % 2 for index in range(len(rows))]})
        table.cast_column("label", datasets.ClassLabel(names=["even", "odd"])).to_parquet(f"set/{split}.parquet")
    data = hd.prepare_data(hd.DataArguments(dataset_name="set", label_column="label", streaming=streaming))
    assert [(example.text, example.label) for example in data.validation] == [("held out", "even")]
    assert data.settings["class_names"] == ["even", "odd"]
    assert sorted(decode_records(data, 20)) == sorted(make_sentences(20))


def test_dataset_object_gives_same_data_as_file():
    rows = [{"text": text, "kind": str(len(text) % 2)} for text in make_sentences(50)]
    dataset = datasets.Dataset.from_list(rows)
    expected = prepare_file(write_jsonl_file(rows)).fingerprint
    for variant in (dataset, dataset.with_format("torch"), dataset.to_iterable_dataset()):
        assert hd.prepare_data(variant).fingerprint == expected
    splits = datasets.DatasetDict(train=dataset.select(range(45)), validation=dataset.select(range(45, 50)))
    data = hd.prepare_data(hd.DataArguments(label_column="kind"), dataset=splits)
    assert [(example.text, example.label) for example in data.validation] == [tuple(row.values()) for row in rows[45:]]
    with pytest.raises(ValueError, match="got str"):
        hd.prepare_data("rows.jsonl")


def test_class_ids_index_sorted_class_names_and_unseen_validation_label_is_rejected():
    rows = [{"text": f"{number}", "label": f"class {number // 2}"} for number in range(100, 0, -1)]
    data = prepare_file(write_jsonl_file(rows), label_column="label")
    for index, text in enumerate(decode_records(data)):
        assert data.settings["class_names"][data.train[index]["class_labels"]] == f"class {int(text) // 2}"
    validation_file = write_jsonl_file([{"text": "a", "label": "klass 1"}], "validation.jsonl")
    with pytest.raises(ValueError, match="validation label 'klass 1'"):
        prepare_file(write_jsonl_file(rows), label_column="label", validation_file=validation_file)


def test_public_summary_has_counts_and_no_names():
    rows = [{"body": text, "diagnosis": "secret", "ssn": 1} for text in make_sentences(30)]
    data = prepare_file(write_jsonl_file(rows, "patients.jsonl"), text_column="body", label_column="diagnosis")
    for name in ("patients", "body", "diagnosis", "secret", "ssn"):
        assert name in " ".join(data.summary)
        assert name not in " ".join(data.public_summary)
    assert data.summary[1] in data.public_summary


def test_unknown_tokens_are_counted_in_training_and_validation():
    data = prepare_file(write_file("a.txt", "☃☃ " + "the cat sat. " * 50 + "☃"), model=build_text_model())
    assert data.num_unknown_tokens == 3
    assert "2 unknown tokens in training" in " ".join(data.public_summary)


@pytest.mark.parametrize("streaming", [False, True])
def test_large_unknown_fraction_is_rejected_unless_allowed(streaming):
    path = write_jsonl_file([f"☃☃☃☃{text}" for text in make_sentences(30)])
    with pytest.raises(ValueError, match="outside the tokenizer's vocabulary"):
        prepare_file(path, model=build_text_model(), streaming=streaming)
    assert prepare_file(path, model=build_text_model(), max_unknown_fraction=0.5).num_unknown_tokens == 120


def test_unknown_token_that_spans_many_characters_counts_all_of_them():
    build_subword_tokenizer("unigram").save_pretrained("unigram")
    path = write_jsonl_file([" ".join(make_sentences(10, seed)) + "☃" * 100 for seed in range(20)])
    with pytest.raises(ValueError, match=r"3\d\.\d% of .* \(1\d unknown tokens\)"):
        prepare_file(path, tokenizer_name="unigram")


def test_fingerprint_covers_label_names_and_validation_data():
    def compute_fingerprint(label, validation_text):
        validation_file = write_jsonl_file([{"text": validation_text, "label": "x"}], "validation.jsonl")
        path = write_jsonl_file([{"text": "ab", "label": label}, {"text": "ba", "label": "x"}])
        return prepare_file(path, label_column="label", validation_file=validation_file).fingerprint

    assert compute_fingerprint("y", "a") == compute_fingerprint("y", "a")
    assert len({compute_fingerprint("y", "a"), compute_fingerprint("z", "a"), compute_fingerprint("y", "b")}) == 3
