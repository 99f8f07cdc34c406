"""`diffusion-lm evaluate` on files and on generated samples."""

import json
from pathlib import Path

import pytest
from helpers.factories import (
    build_backbone,
    build_text_model,
    read_jsonl,
    write_file,
    write_jsonl_file,
    write_text_file,
)

import hf_diffusion_lm as hd
from hf_diffusion_lm_cli import main


@pytest.fixture
def run_evaluate(capsys):
    """A function that evaluates the directory `model`, and returns the JSON results and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        exit_code = main(["evaluate", "model", "--json", *map(str, arguments)])
        captured = capsys.readouterr()
        assert exit_code == 0, captured.err
        return json.loads(captured.out), captured.err

    return run_command


def test_evaluate_reports_orders_and_sample_quality_and_saves_plot(run_evaluate):
    build_text_model().save_pretrained("model")
    build_backbone("gpt2", "judge")
    flags = ("--plot", "--order", "left_to_right", "--generate", 5, "--judge", "judge")
    results, _ = run_evaluate("--data", write_text_file(count=4), *flags)
    assert {"stderr", "order_nll", "generative_perplexity", "entropy", "repetition"} <= results.keys()
    assert results["generated_samples"] == 5
    assert Path("loss_by_time.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_writes_one_line_per_sequence(run_evaluate):
    build_text_model(records=True).save_pretrained("model")
    flags = ("--output", "out.jsonl", "--batch_size", 1, "--num_samples", 2)
    results, _ = run_evaluate("--data", write_text_file(count=20), *flags)
    lines = read_jsonl("out.jsonl")
    assert sorted(line["index"] for line in lines) == list(range(20))
    assert sum(line["nats"] for line in lines) / results["num_tokens"] == pytest.approx(results["nelbo"])


def test_evaluate_matches_python_on_labelled_records_and_states_the_conditioning(run_evaluate):
    model = build_text_model(records=True, class_names=["3", "7"])
    model.save_pretrained("model")
    records = [{"text": "a cat", "label": 7}, {"text": "the dog", "label": "3"}]
    results, notes = run_evaluate("--data", write_jsonl_file(records), "--label_column", "label")
    assert results["nelbo"] == pytest.approx(hd.evaluate_nelbo(model, records).nelbo)
    assert results["is_label_conditional"]
    assert "conditional on the class labels" in notes
    results, notes = run_evaluate("--data", write_jsonl_file(records))
    assert not results["is_label_conditional"]
    assert "--label_column" in notes


def test_evaluate_reports_unknown_tokens_empty_rows_and_unused_columns(run_evaluate, command):
    build_text_model(records=True).save_pretrained("model")
    path = write_jsonl_file([{"text": "a ☃☃", "source": "web"}, {"text": "", "source": "web"}])
    results, notes = run_evaluate("--data", path)
    assert (results["num_unknown_tokens"], results["is_upper_bound"]) == (2, False)
    assert (results["num_sequences"], results["num_empty_rows"]) == (1, 1)
    assert "unknown token" in notes
    assert "source" in notes
    assert ["is_upper_bound", "false"] in map(str.split, command("evaluate", "model", "--data", path).splitlines())


def test_evaluate_scores_each_assistant_turn_of_a_chat(run_evaluate):
    model = build_text_model(records=True)
    model.tokenizer.chat_template = "{% for message in messages %}:{{ message.content }}{% endfor %}"
    model.tokenizer.chat_template += "{% if add_generation_prompt %}:{% endif %}"
    model.save_pretrained("model")
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
    results, _ = run_evaluate("--data", write_jsonl_file([{"messages": chat * 2}]))
    assert results["num_sequences"] == 2
    assert results["num_tokens"] == 2 * (len("sat") + 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data"),
        ("--data text.txt --top_k 2", "--top_k requires --generate"),
        ("--data text.txt --num_samples 1", "num_samples"),
        ("--data text.txt --num_orders 4", "--num_orders requires"),
        ("--data text.txt --order sideways", "Unknown order"),
        ("--data text.txt --plot text.txt", "never overwritten"),
        ("--data text.txt --output text.txt", "never overwritten"),
    ],
)
def test_evaluate_rejects_invalid_flags(command, flags, message):
    build_text_model().save_pretrained("model")
    write_file("text.txt", "a cat")
    assert message in command("evaluate", "model", *flags.split(), fails=True)
    assert Path("text.txt").read_text() == "a cat"
