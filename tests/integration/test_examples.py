"""Each script in examples/ runs to completion on synthetic data and tiny models."""

import csv
import random
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.factories import (
    ROOT,
    build_backbone,
    build_bpe_tokenizer,
    make_sentences,
    shrink_default_sizes,
    write_file,
    write_text_file,
)
from helpers.published_checkpoints import write_published_checkpoint

SUDOKU_SOLUTION = "".join(str((3 * row + row // 3 + column) % 9 + 1) for row in range(9) for column in range(9))


@pytest.fixture
def run_example(monkeypatch, capsys):
    """A function that runs an example in this process and returns its stdout."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    shrink_default_sizes(monkeypatch)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def write_csv_file(name, header, rows):
    return write_file(name, "\n".join([header, *map(",".join, rows)]))


def read_csv_rows(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))[1:]


def test_compare_processes_reports_every_process(run_example):
    output = run_example("compare_processes", write_text_file(count=20), 0.001)
    names = re.findall(r"^\| (.*) \| \d\.\d+ ± \d\.\d+ \|$", output, re.M)
    assert names == ["absorbing", "uniform", "marginal", "mask + uniform"]
    assert Path("processes.png").exists()


def test_ordinal_reports_both_processes(run_example):
    assert run_example("ordinal", 0.001, "--steps", 2).count("jumps over 10 levels") == 2
    assert Path("ordinal.png").exists()


def test_molecule_examples_report_metrics_and_save_plots(run_example, train, command):
    molecules = [["C" * carbon_count + suffix] for carbon_count in range(1, 6) for suffix in ("", "O", "N")]
    assert "of 15 molecules" in run_example("prepare_logp", write_csv_file("qm9.csv", "smiles", molecules))
    labels = dict(read_csv_rows("logp.csv"))
    assert labels["CCCCC"] == "high"
    assert labels["CO"] == "low"

    data_flags = ("--train_file", "logp.csv", "--text_column", "smiles", "--label_column", "logp")
    train(*data_flags, "--max_steps", 20, "--per_device_train_batch_size", 8)
    command("train-classifier", "run", *data_flags, "--max_steps", 1, "--output_dir", "classifier")
    assert run_example("molecules", "run", "qm9.csv", "smiles", "--count", 32).count("% |\n") == 5
    assert re.search(r"remask: [1-9]\d*\.\d passes", run_example("compare_samplers", "run", "--count", 4))
    assert "first-order, step" in run_example("guidance", "logp", "run,classifier", "--count", 2, "--steps", 2)
    assert all(Path(f"{name}.png").exists() for name in ("molecules", "samplers", "guidance_logp"))


def test_molecule_control_examples_report_metrics_and_save_plots(run_example, train):
    molecules = [["C1" + "C" * carbon_count + "1" + suffix] for carbon_count in range(2, 12) for suffix in ("", "O")]
    run_example("molecule_values", "prepare", write_csv_file("qm9.csv", "smiles", molecules))
    train("--train_file", "logp_values.csv", "--value_column", "logp")
    output = run_example("molecule_constraints", "run", "qm9.csv", "--count", 4)
    assert "| 4 | smiles | 100.0% |" in output
    assert "| reward steering | 2 |" in run_example("molecule_rewards", "run", "--count", 2, "--sizes", 2)
    assert "| 2 | 1.5 |" in run_example("molecule_values", "plot", "run", "--values", 1.5, "--count", 2)
    assert all(Path(f"{name}.png").exists() for name in ("reward_steering", "value_conditioning"))


def test_guidance_on_intents_reports_scores(run_example, train, command):
    rows = [[text, "ab"[index % 2]] for index, text in enumerate(make_sentences(40))]
    data_flags = ("--train_file", write_csv_file("train.csv", "text,category", rows), "--label_column", "category")
    train(*data_flags)
    command("train-classifier", "run", *data_flags, "--max_steps", 1, "--output_dir", "classifier")
    flags = ("--judge_data", "train.csv", "--count", 8, "--steps", 2)
    assert "classifier-free, logits" in run_example("guidance", "intents", "run,classifier", *flags)


def test_prepare_sudoku_writes_distinct_valid_puzzles(run_example):
    rows = [["0" + SUDOKU_SOLUTION[1:], SUDOKU_SOLUTION]] * 501
    run_example("prepare_sudoku", write_csv_file("sudoku.csv", "puzzle,solution", rows))
    assert read_csv_rows("sudoku_test.csv") == rows[1:]
    training_rows = read_csv_rows("sudoku_train.csv")
    assert len({solution for _, solution in training_rows}) == 40
    for puzzle, solution in training_rows:
        assert [digit for digit, expected in zip(puzzle, solution, strict=True) if digit != expected] == ["0"]
        grid = np.array(list(solution), dtype=int).reshape(9, 9)
        boxes = grid.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)
        assert (np.sort([grid, grid.T, boxes]) == np.arange(1, 10)).all()


def test_solve_sudoku_and_completions_count_exact_matches(run_example, train):
    """The model learns one constant completion, which matches only some of the evaluated rows."""
    prompts = [f"{number:02d}" for number in range(60)]
    write_csv_file("train.csv", "puzzle,solution", [[prompt, "77"] for prompt in prompts])
    column_flags = ("--prompt_column", "puzzle", "--completion_column", "solution")
    train("--train_file", "train.csv", *column_flags, "--max_seq_length", 6, "--max_steps", 40, "--learning_rate", 0.05)

    write_csv_file("sudoku_test.csv", "puzzle,solution", [["01", "77"], ["02", "77"], ["03", "78"], ["04", "77"]])
    assert run_example("solve_sudoku", "run").count("| 75.0% |") == 10

    write_csv_file("mismatched.csv", "puzzle,solution", [[prompt, "78"] for prompt in prompts])
    for data_file, match_count in (("train.csv", 3), ("mismatched.csv", 0)):
        output = run_example("completions", "run", data_file, "puzzle", "solution", "--count", 3, "--temperature", 0)
        assert f"Of 3 completions, 3 ended with EOS and {match_count} matched exactly." in output


def test_lengths_reports_percentiles_of_data_and_samples(run_example, train):
    rng = random.Random(0)
    records = [f">{index}\n{''.join(rng.choices('ACDE', k=5 + index % 11))}\n" for index in range(33)]
    train("--train_file", write_file("proteins.fasta", "".join(records)), "--max_seq_length", 16)
    output = run_example("lengths", "run", "proteins.fasta", "--count", 20)
    assert "| Data | [6.0, 10.0, 14.0] |" in output
    assert len(re.findall(r"64 steps, couple_eos=\w+ .* [01]\.\d{3} \|", output)) == 2


def test_known_words_reports_a_fraction(run_example, train):
    train("--train_file", write_text_file(), "--max_seq_length", 32)
    assert re.fullmatch(r"[\d.]+% of [1-9]\d* words .*\n", run_example("known_words", "run", "text.txt", "--count", 2))


def test_few_steps_compares_teacher_and_student(run_example, train):
    train("--train_file", write_text_file(), "--max_seq_length", 16)
    build_backbone("gpt2", "judge")
    for task, metric in (("molecules", "valid"), ("text", "entropy")):
        output = run_example("few_steps", task, "run", "run", "--count", 2, "--judge", "judge")
        assert re.findall(rf"\| (\w+) \| (\d+) .*{metric}", output) == [
            ("teacher", "32"),
            ("teacher", "8"),
            ("student", "8"),
        ]


def test_check_published_fails_on_random_weights(run_example, hub):
    for name in ("mdlm-owt", "udlm-lm1b", "udlm-qm9", "bd3lm-owt-block_size16"):
        write_published_checkpoint(name, name.partition("-")[0], 300)
        build_bpe_tokenizer().save_pretrained(name)
        hub.publish(f"kuleshov-group/{name}", Path(name))
    with pytest.raises(SystemExit, match=r"NELBO above .*mdlm-owt.*bd3lm"):
        run_example("check_published")


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_every_example_is_run_by_a_test(path):
    calls = re.compile(rf'run_example\(\s*"{path.stem}"')
    assert calls.search(Path(__file__).read_text())


def test_post_training_examples_report_before_and_after(run_example, train):
    molecules = [["C" * carbon_count + suffix] for carbon_count in range(1, 8) for suffix in ("", "O", "N")]
    train("--train_file", write_csv_file("qm9.csv", "smiles", molecules))
    output = run_example("grpo_molecules", "run", "--steps", 1, "--seeds", 0, "--count", 8)
    assert re.search(r"Seed 0: [\d.]+% -> [\d.]+%", output)
    output = run_example("grpo_arithmetic", "--initial_steps", 1, "--seconds", 0.01)
    assert len(re.findall(r"% in 1 steps", output)) == 2
    text_file = write_text_file(count=60)
    train("--train_file", text_file, "--output_dir", "text")
    output = run_example("dpo_text", "text", text_file, "--steps", 2, "--variance_samples", 2)
    assert "preference accuracy: 50.0% ->" in output
    assert all(Path(f"{name}.png").exists() for name in ("grpo_molecules", "grpo_arithmetic", "dpo_text"))
