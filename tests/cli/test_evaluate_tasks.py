"""`diffusion-lm evaluate --tasks`."""

import json
import os
import subprocess
import sys

import pytest
from helpers.factories import build_text_model, find_free_port, read_jsonl
from helpers.harness_tasks import TASK_NAMES, write_tasks

pytest.importorskip("lm_eval")


@pytest.fixture
def flags():
    model = build_text_model().double()
    model.tokenizer.chat_template = "{% for message in messages %}{{ message.content }}:{% endfor %}"
    model.save_pretrained("model")
    return ["evaluate", "model", "--include_path", write_tasks(), "--json"]


def test_evaluate_reports_metrics_errors_and_truncation_for_each_task(command, flags):
    output = command(*flags, "--tasks", ",".join(TASK_NAMES), "--num_fewshot", 3, "--output", "out.jsonl")
    results = json.loads(output)
    assert 0 <= results["choice"]["acc"] <= 1
    assert results["choice"]["num_truncated_requests"] == 10
    assert results["choice"]["num_exact_requests"] == 5
    assert results["choice"]["monte_carlo_stderr"] > 0
    assert results["rolling"]["bits_per_byte"] > 0
    assert results["writing"]["num_requests"] == 5
    lines = [line for line in read_jsonl("out.jsonl") if line["task"] == "choice"]
    assert all((line["stderr"] > 0) == (line["index"] == 1) for line in lines)
    assert len(lines) == 10


def test_flags_override_the_generation_arguments_and_format_of_a_task(command, flags):
    task_flags = ("--tasks", "tasks/writing.yaml", "--limit", 2, "--max_new_tokens", 1, "--max_context_length", 8)
    command(*flags, *task_flags, "--output", "plain.jsonl")
    table = command(*flags[:-1], *task_flags, "--output", "chat.jsonl", "--apply_chat_template")
    assert "exact_match" in table
    for plain, chat in zip(read_jsonl("plain.jsonl"), read_jsonl("chat.jsonl"), strict=True):
        assert len(plain["text"]) <= 1
        assert chat["num_truncated_tokens"] == plain["num_truncated_tokens"] + 1


def test_two_ranks_give_the_results_of_one(command, flags):
    flags += ["--tasks", *TASK_NAMES, "--device", "cpu"]
    expected = json.loads(command(*flags))
    environment = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"}
    code = "import sys, hf_diffusion_lm_cli; sys.exit(hf_diffusion_lm_cli.main())"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code, *flags],
            env=os.environ | environment | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in ("0", "1")
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    actual = json.loads(outputs[0].splitlines()[-1])
    for task in TASK_NAMES:
        assert actual[task] == pytest.approx(expected[task])


@pytest.mark.parametrize(
    ("extra_flags", "message"),
    [
        ("", "--include_path requires --tasks"),
        ("--tasks choice --data a.txt", "--data cannot be combined with --tasks"),
        ("--tasks choice --limit 0", "limit"),
    ],
)
def test_evaluate_rejects_invalid_task_flags(command, flags, extra_flags, message):
    assert message in command(*flags, *extra_flags.split(), fails=True)
