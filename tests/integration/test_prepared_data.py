"""The output of `prepare_data` with trainers, stock collators and the pipeline."""

from pathlib import Path

import datasets
import pytest
import torch
import transformers
from helpers.factories import TINY_MODEL_SIZE, build_classifier, build_pipeline, make_sentences, write_text_file
from helpers.training import QUIET_OPTIONS
from transformers.pipelines.pt_utils import KeyDataset

import hf_diffusion_lm as hd
from hf_diffusion_lm.data.encoding import encode
from hf_diffusion_lm.data.tokenizers import LookupEncoder
from hf_diffusion_lm.training.classifier import ClassifierTrainer


def prepare_records(model=None, **options):
    texts = [sentence * (1 + index % 3) for index, sentence in enumerate(make_sentences(60))]
    dataset = datasets.Dataset.from_dict({"text": texts, "label": ["a", "b"] * 30})
    return hd.prepare_data(hd.DataArguments(**{"length_buckets": True} | options), model, dataset=dataset)


def build_model_for(data):
    model = hd.DiffusionLM(hd.DiffusionLMConfig(**TINY_MODEL_SIZE, **data.settings))
    model.tokenizer = data.tokenizer
    return model


def build_trainer_for(model, data, trainer_class=hd.DiffusionTrainer, **options):
    args = hd.DiffusionTrainingArguments("run", max_steps=1, **QUIET_OPTIONS)
    return trainer_class(
        model, args, train_dataset=data.train, eval_dataset=data.validation, processing_class=data.tokenizer, **options
    )


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_stock_trainer_collates_bucketed_records_like_diffusion_collator(has_tokenizer):
    data = prepare_records(label_column="label")
    args = transformers.TrainingArguments("run", use_cpu=True, per_device_eval_batch_size=16)
    tokenizer = data.tokenizer if has_tokenizer else None
    trainer = transformers.Trainer(build_model_for(data), args, processing_class=tokenizer)
    batch = next(iter(trainer.get_eval_dataloader(data.train)))
    expected = hd.DiffusionCollator()([data.train[index] for index in range(16)])
    assert not expected["attention_mask"].all()
    torch.testing.assert_close(dict(batch), expected)


def test_evaluate_tokenizes_validation_examples_before_a_stock_collator():
    data = prepare_records()
    model = build_model_for(data)
    expected = build_trainer_for(model, data).evaluate()["eval_nelbo"]
    for collator in (transformers.default_data_collator, transformers.DataCollatorForSeq2Seq(data.tokenizer)):
        trainer = build_trainer_for(model, data, data_collator=collator)
        assert trainer.evaluate()["eval_nelbo"] == pytest.approx(expected)


@pytest.mark.parametrize("length_buckets", [False, True])
def test_fine_tuning_copies_the_length_buckets_of_its_data(length_buckets):
    model = build_model_for(prepare_records(length_buckets=not length_buckets))
    data = prepare_records(model, length_buckets=length_buckets)
    build_trainer_for(model, data).train()
    assert model.config.get_length_buckets() == data.train.template.length_buckets


def test_classifier_has_the_length_buckets_of_its_data_and_a_card_without_generation():
    data = prepare_records(label_column="label")
    trainer = build_trainer_for(build_classifier(build_model_for(data), "ab"), data, ClassifierTrainer)
    trainer.train()
    trainer.create_model_card()
    card = Path("run/README.md").read_text()
    assert trainer.model.config.length_buckets == data.settings["length_buckets"]
    assert "AutoModelForSequenceClassification" in card
    assert "generat" not in card


def test_wrapped_layout_puts_unscored_tokens_around_each_packed_sequence():
    data = hd.prepare_data(hd.DataArguments(train_file=write_text_file(), record_layout="wrapped", max_seq_length=16))
    eos_token_id = data.tokenizer.eos_token_id
    content_ids = data.train.tokens[14:28].tolist()
    assert data.train[1]["input_ids"].tolist() == [eos_token_id, *content_ids, eos_token_id]
    assert data.train[1]["labels"].tolist() == [-100, *content_ids, -100]
    config = build_model_for(data).config
    assert config.prefix_token_ids == config.suffix_token_ids == [eos_token_id]


def test_prepare_data_applies_a_transform_and_names_unused_splits():
    dataset = datasets.Dataset.from_dict({"text": make_sentences(30)})
    transformed = dataset.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    data = hd.prepare_data(datasets.DatasetDict(train=transformed, test=dataset))
    assert data.validation[0].text.isupper()
    assert "Unused splits: 'test'." in data.summary


@pytest.mark.parametrize("kind", ["char", "byte"])
def test_lookup_encoder_equals_the_tokenizer(kind):
    texts = ["a <mask> b<eos>", "", " café\t日本\n", "e\u0301\r"]
    tokenizer = hd.train_tokenizer(kind, texts)
    texts.append("z \U0001f600")  # unknown to the character tokenizer
    assert LookupEncoder(kind, tokenizer)(texts) == encode(tokenizer, texts)


def test_pipeline_takes_a_key_dataset():
    pipe = build_pipeline(build_model_for(prepare_records()))
    prompts = ["the", "a dog"]
    dataset = KeyDataset(datasets.Dataset.from_dict({"text": prompts}), "text")
    assert pipe(dataset, max_new_tokens=4, seed=0) == pipe(prompts, max_new_tokens=4, seed=0)


def test_equal_length_prompts_give_the_same_text_in_one_call_as_alone():
    pipe = build_pipeline(build_model_for(prepare_records()))
    prompts = ["the", "dog", "the", "a [MASK*2]t", "th[MASK*2]e"]
    seeds = [1, 2, 3, 4, 5]
    expected = [pipe(prompt, seed=[seed]) for prompt, seed in zip(prompts, seeds, strict=True)]
    assert pipe(prompts, seed=seeds) == expected
