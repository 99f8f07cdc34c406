"""`--value_column` and `pipe(value=...)`."""

import json

import numpy as np
import pytest
import torch
from helpers.factories import build_pipeline, build_text_model, write_file, write_jsonl_file

import hf_diffusion_lm as hd
from hf_diffusion_lm.models.conversion import reconfigure
from hf_diffusion_lm.models.value_conditioning import fit_value_fields

VALUE_FIELDS = fit_value_fields("size", [0.0, 1.0, 5.0])


def write_value_file(name="values.jsonl"):
    """Write records in which the probability of the letter a is the value."""
    rng = np.random.default_rng(0)
    rows = [{"text": "".join(np.where(rng.random(12) < value, "a", "b")), "share": value} for value in rng.random(300)]
    return write_jsonl_file(rows, name)


def test_embedding_is_piecewise_linear_in_the_value():
    model = build_text_model(**VALUE_FIELDS)
    levels = torch.tensor([hd.convert_value_to_class_id(model.config, value) for value in (0, 0.5, 1, 2, 5)])
    embeddings = model.conditioning.classes(levels)
    torch.testing.assert_close(embeddings[1], embeddings[0].lerp(embeddings[2], 0.5))
    torch.testing.assert_close(embeddings[3], embeddings[2].lerp(embeddings[4], 0.25))
    no_value = model.conditioning.classes(torch.tensor([model.config.num_classes]))
    torch.testing.assert_close(no_value[0], model.conditioning.classes.weight[-1])


def test_adding_values_to_a_trained_model_keeps_its_logits():
    model = build_text_model(class_names=["a", "b"])
    model.conditioning.zero_init_output()
    input_ids = torch.tensor([[1, model.config.mask_token_id]])
    expected = model(input_ids).logits
    reconfigure(model, **VALUE_FIELDS)
    torch.testing.assert_close(model(input_ids, class_labels=torch.tensor([7])).logits, expected)


def test_trained_model_follows_the_value_and_guidance_amplifies_it(train, command):
    data_flags = ("--value_column", "share")
    train("--train_file", write_value_file(), *data_flags, "--max_steps", 80, "--learning_rate", 0.02)
    pipe = build_pipeline("run")

    def measure_shares(**options):
        outputs = pipe(value=[0.2, 0.5, 0.8], num_return_sequences=48, num_inference_steps=2, seed=0, **options)
        return [np.mean([output["generated_text"].count("a") / 12 for output in samples]) for samples in outputs]

    low, middle, high = measure_shares()
    assert low + 0.1 < middle < high - 0.1
    guided_low, _, guided_high = measure_shares(guidance_scale=3.0)
    assert guided_low < low < high < guided_high
    expected = pipe(value=0.8, seed=0)[0]["generated_text"]
    assert command("generate", "run", "--value", 0.8, "--seed", 0) == expected + "\n"
    conditional, unconditional = (
        hd.evaluate_nelbo(pipe.model, [{"text": "a" * 12} | label], num_samples=16) for label in ({"label": 2.0}, {})
    )
    assert conditional.nats_per_token < unconditional.nats_per_token


def test_streamed_values_get_the_levels_of_stored_ones():
    options = {"train_file": write_value_file(), "value_column": "share"}
    data = hd.prepare_data(hd.DataArguments(**options, streaming=True))
    level = next(iter(data.train))["class_labels"]
    assert 0 <= level < data.settings["num_classes"]
    assert data.settings["value_knots"] == hd.prepare_data(hd.DataArguments(**options)).settings["value_knots"]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.linspace(0, 1, 40), {"label_column": "y"}, "each would become a class.*--value_column 'y'"),
        (["1", "high"] * 20, {"value_column": "y"}, "the value column 'y' must be a finite number, got 'high'"),
        (["1", "inf"] * 20, {"value_column": "y"}, "must be a finite number"),
        ([2] * 40, {"value_column": "y"}, "nothing to condition on"),
        ([1, 2] * 20, {"value_column": "y", "label_column": "y"}, "not both"),
    ],
)
def test_invalid_column_is_refused(values, options, message):
    path = write_file("data.csv", "text,y\n" + "".join(f"t{index:b},{value}\n" for index, value in enumerate(values)))
    with pytest.raises(ValueError, match=message):
        hd.prepare_data(hd.DataArguments(train_file=path, tokenizer_name="byte", **options))


def test_a_few_fractional_labels_remain_classes():
    rows = [{"text": json.dumps(index), "stars": 0.5 * (index % 3)} for index in range(60)]
    data = hd.prepare_data(hd.DataArguments(train_file=write_jsonl_file(rows), label_column="stars"))
    assert data.settings["class_names"] == ["0.0", "0.5", "1.0"]


@pytest.mark.parametrize(
    ("config_fields", "options", "message"),
    [
        (VALUE_FIELDS, {"value": 6}, "outside the training range of 'size', 0 to 5"),
        (VALUE_FIELDS, {"value": float("nan")}, "value must be a finite number"),
        (VALUE_FIELDS, {"label": "3"}, "give value, not label"),
        ({}, {"value": 1}, "not trained with --value_column"),
    ],
)
def test_invalid_value_is_refused(config_fields, options, message):
    with pytest.raises(ValueError, match=message):
        build_pipeline(build_text_model(**config_fields))(**options)
