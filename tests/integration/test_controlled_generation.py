"""Guidance, constraints, stop strings and editing through the pipeline and the command line."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import (
    QUICK_RUN_FLAGS,
    build_classifier,
    build_model,
    build_pipeline,
    build_text_model,
    read_results,
    write_jsonl_file,
)
from torch.testing import assert_close

import hf_diffusion_lm as hd

each_process = pytest.mark.parametrize("process", ["absorbing", "uniform"])


def get_texts(outputs):
    return [output["generated_text"] for output in outputs]


@each_process
@pytest.mark.parametrize("rule", ["logits", "step"])
def test_guidance_scale_1_is_plain_conditioning_and_0_is_unconditional(process, rule):
    model = build_text_model(process, class_names=["x", "y"]).double()
    pipe = build_pipeline(model, seed=0, num_inference_steps=6, num_return_sequences=3, temperature=0.8, top_k=9)
    prompts = ["a [MASK*9]", "the dog [MASK*5] home"]
    conditional = pipe(prompts, label="y")
    unconditional = pipe(prompts)
    assert conditional != unconditional
    assert pipe(prompts, label="y", guidance_scale=1, guidance_rule=rule) == conditional
    assert pipe(prompts, label="y", guidance_scale=3, guidance_rule=rule) != conditional
    for options in (
        {"label": "y", "guidance_scale": 0},
        {"label": "b", "classifier": build_classifier(model), "guidance_scale": 0},
        {"negative_prompt": ["[MASK*9]", "[MASK*5]."], "guidance_scale": 1},
    ):
        assert pipe(prompts, guidance_rule=rule, **options) == unconditional
    assert pipe("the", negative_prompt="a" * 60, guidance_scale=1, guidance_rule=rule) == pipe("the")
    empty, masks_only = (pipe(prompts[0], negative_prompt=text, guidance_scale=2) for text in ("", "[MASK*9]"))
    assert empty == masks_only


@each_process
@pytest.mark.parametrize("records", [False, True])
def test_guided_prompt_gives_the_same_text_in_any_batch(process, records):
    model = build_text_model(process, class_names=["x", "y"], records=records, max_position_embeddings=24).double()
    pipe = build_pipeline(model, seed=0, num_inference_steps=5, guidance_scale=2)
    prompts = ["the", "", "", "a [MASK*2] sat"]
    for name, values in (("label", [None, "x", "y", "x"]), ("negative_prompt", ["a dog ran", "a", "on", "[MASK*2]"])):
        expected = [pipe(prompt, **{name: value}) for prompt, value in zip(prompts, values, strict=True)]
        assert pipe(prompts, **{name: values}, seed=0 if name == "label" else [0] * 4) == expected


@each_process
def test_model_and_classifier_trained_by_the_commands_both_guide(process, train, command):
    rows = [
        {"text": "".join(("abc", "cde")[index % 2][letter] for letter in letters), "kind": "xy"[index % 2]}
        for index, letters in enumerate(torch.randint(3, (600, 6)).tolist())
    ]
    flags = ["--train_file", write_jsonl_file(rows), "--label_column", "kind", "--text_column", "text"]
    flags += ["--max_steps", 60, "--per_device_train_batch_size", 64]
    train(*flags, "--process", process)
    flags += ["--hidden_size", 16, "--num_hidden_layers", 1, "--output_dir", "classifier", "--save_strategy", "steps"]
    stdout = command("train-classifier", "run", *QUICK_RUN_FLAGS, *flags)
    results = read_results("classifier")
    assert results["eval_accuracy_at_0"] > 0.95 > results["eval_accuracy_at_0.75"]
    assert not any(Path("classifier").glob("*.bin"))

    def count_class_x(*flags):
        lines = command("generate", "run", "--num_return_sequences", 100, "--seed", 0, "--json", *flags).splitlines()
        return sum(not {"d", "e"} & set(json.loads(line)["generated_text"]) for line in lines)

    suggested_flags = shlex.split(re.search("diffusion-lm generate run (.*)", stdout)[1])
    unguided_count = count_class_x()
    assert unguided_count < 60
    assert count_class_x("--label", "x", "--guidance_scale", 3) > 90
    assert count_class_x(*suggested_flags, "--guidance_scale", 5) > unguided_count + 20
    paper_flags = ("--classifier_method", "first_order", "--guidance_rule", "step", "--guidance_scale", 10)
    assert count_class_x(*suggested_flags, *paper_flags) > unguided_count + 10
    assert "a DiffusionClassifier" in command("generate", "classifier", fails=True)
    assert "a DiffusionLM" in command("generate", "run", "--classifier", "run", "--label", "x", fails=True)


def test_classifier_loads_from_the_hub_through_its_auto_class_and_ignores_padding(hub):
    classifier = build_classifier(build_text_model("uniform"))
    classifier.push_to_hub("org/classifier")
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained("org/classifier")
    input_ids = torch.randint(5, 20, (2, 9))
    actual = loaded(input_ids, torch.arange(9).expand(2, -1) > 3, timesteps=0.3).logits
    assert_close(actual, classifier(input_ids[:, 4:], timesteps=0.3).logits)


def test_classifier_without_classes_is_refused():
    with pytest.raises(ValueError, match="num_classes"):
        hd.DiffusionClassifier(build_model().config)


@each_process
def test_pipeline_accepts_tokens_as_text_and_constraints_per_prompt(process):
    pipe = build_pipeline(build_text_model(process), seed=0, num_return_sequences=5, num_inference_steps=4)
    allowed_tokens = [{0: ["c"], 2: ["t", "r"]}, {1: ["7"]}]
    first, second = pipe(["a [MASK*3].", "[MASK] on [MASK]"], allowed_tokens=allowed_tokens, suppress_tokens=[*"aeo"])
    assert all(re.fullmatch(r"a c[^aeo][tr]\.", text) for text in get_texts(first))
    assert all(text.endswith(" on 7") for text in get_texts(second))


@pytest.mark.parametrize(
    ("process", "options"),
    [("absorbing", {}), ("absorbing", {"sampler": "remask"}), ("absorbing", {"block_length": 4}), ("uniform", {})],
)
def test_text_ends_with_its_first_generated_stop_string(process, options):
    model = build_text_model(process)
    options = options | {"num_return_sequences": 30, "num_inference_steps": 16, "return_full_text": False, "seed": 0}
    pipe = build_pipeline(model, suppress_tokens=[model.config.eos_token_id], **options)
    unstopped = get_texts(pipe("the cat"))
    stops = [unstopped[0][9:11], unstopped[1][20:23], "the"]
    ends = [min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None) for text in unstopped]
    expected = [text[:end] for text, end in zip(unstopped, ends, strict=True)]
    assert get_texts(pipe("the cat", stop_strings=stops)) == expected


@pytest.mark.parametrize(
    ("process", "sampler"),
    [("absorbing", "ancestral"), ("absorbing", "threshold"), ("absorbing", "remask"), ("uniform", None)],
)
def test_higher_strength_changes_more_characters(process, sampler):
    pipe = build_pipeline(build_text_model(process).double(), seed=0, sampler=sampler)
    text = "the cat sat on a mat. the dog ran home."
    change_counts = []
    for strength in (0, 0.1, 1):
        edits = get_texts(pipe(text, strength=strength, num_return_sequences=8))
        change_counts.append(sum(old != new for edit in edits for old, new in zip(text, edit, strict=True)))
    assert change_counts[0] == 0 < change_counts[1] < change_counts[2] / 2
    assert pipe([text[::-1], text], strength=0.5)[1] == pipe(text, strength=0.5)


def test_edit_obeys_constraints_and_ignores_saved_stop_strings():
    pipe = build_pipeline(build_text_model())
    assert "t" not in get_texts(pipe("the cat sat", strength=0.01, suppress_tokens=["t"]))[0]
    pipe.model.generation_config.stop_strings = ["a"]
    assert get_texts(pipe("the cat sat", strength=0)) == ["the cat sat"]


def test_edit_can_change_the_length_of_a_record():
    pipe = build_pipeline(build_text_model(records=True, max_position_embeddings=12))
    assert get_texts(pipe("the", strength=0)) == ["the"]
    assert max(map(len, get_texts(pipe("the", strength=0.7, num_return_sequences=20, seed=0)))) > 3


@each_process
def test_block_model_streams_infills_and_edits(process):
    chunks = []

    class Streamer:
        def put(self, token_ids):
            chunks.append(token_ids)

        def end(self):
            chunks.append(None)

    pipe = build_pipeline(build_text_model(process, block_size=4), seed=0, eos_token_id=[])
    assert pipe("", max_new_tokens=150, streamer=Streamer()) == pipe(max_new_tokens=150)
    assert chunks[-1] is None
    assert sum(map(len, chunks[1:-1])) == 150
    assert max(map(len, chunks[1:-1])) <= 4
    assert re.fullmatch(r"the .* sat on .*\.", get_texts(pipe("the [MASK*3] sat on [MASK*6]."))[0], re.DOTALL)
    text = "the cat sat on a mat."
    light, heavy = (get_texts(pipe(text, strength=strength, num_inference_steps=62))[0] for strength in (0.2, 1))
    assert len(text) > sum(map(str.__eq__, light, text)) > sum(map(str.__eq__, heavy, text))


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {"guidance_scale": 2}, "something to guide by"),
        ("", {"label": "x", "guidance_scale": 2}, "no classes"),
        ("", {"negative_prompt": "a"}, "Give guidance_scale too"),
        ("", {"guidance_rule": "step"}, "Give guidance_scale too"),
        ("", {"guidance_scale": float("nan")}, "guidance_scale must be"),
        ("", {"guidance_scale": 2, "negative_prompt": "a [MASK]"}, "negative.prompt"),
        ("", {"guidance_scale": 2, "negative_prompt": 5}, "negative_prompt must be a"),
        ("", {"guidance_scale": 2, "negative_prompt": "a" * 70}, "negative prompt has 70 tokens"),
        ("", {"guidance_scale": 2, "guidance_rule": "step", "sampler": "remask"}, "goes with sampler='ancestral'"),
        ("", {"classifier_method": "exact"}, "goes with classifier"),
        ("", {"classifier": "absorbing"}, "needs a label"),
        ("", {"classifier": "absorbing", "label": "z"}, "Unknown label 'z'"),
        ("", {"classifier": "absorbing", "label": "a", "negative_prompt": "a"}, "not both"),
        ("", {"classifier": "uniform", "label": "a"}, "classifier's process is 'uniform'"),
        ("a[MASK*2]", {"allowed_tokens": {1: ["a"]}, "suppress_tokens": ["a"]}, "leaves position 1 no token"),
        ("a", {"allowed_tokens": {0: ["cat"]}}, "'cat', which is not one token"),
        ("a", {"allowed_tokens": {0: "cat"}}, "must .*list"),
        ("a", {"stop_strings": [""]}, "none empty"),
        ("a", {"remask_rate": 0.1}, "remask_rate goes with sampler='remask'"),
        ("a", {"sampler": "confidence", "entropy_bound": 1}, "entropy_bound goes with sampler='entropy_bound'"),
        ("a", {"sampler": "confidence", "confidence_by": "margn"}, "Did you mean 'margin'"),
        ("a", {"block_length": 4, "num_inference_steps": 3}, "total for all blocks.* 16 blocks"),
        ("a", {"strength": 1.5}, "strength must be"),
        ("a", {"strength": 0.1, "num_inference_steps": 4}, "less than one of 4 steps"),
        ("a", {"strength": 0.5, "max_new_tokens": 4}, "strength or max_new_tokens, not both"),
        ("a", {"strength": 0.5, "block_length": 4}, "strength or block_length, not both"),
        ("a [MASK]", {"strength": 0.5}, r"\[MASK\*n\]"),
        ("a", {"strength": 0.5, "stop_strings": "."}, "strength or stop_strings, not both"),
        ("a", {"eos_token_id": 999}, "eos_token_id must be"),
        ("", {"strength": 0.5}, "text to edit"),
        ("a" * 70, {"strength": 0.5}, "70 tokens.*context is 64"),
    ],
)
def test_invalid_pipeline_option_is_refused(prompt, options, message):
    if "classifier" in options:
        options = options | {"classifier": build_classifier(build_text_model(options["classifier"]))}
    with pytest.raises(ValueError, match=message):
        build_pipeline(build_text_model())(prompt, **options)
