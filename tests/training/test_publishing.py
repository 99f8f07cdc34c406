"""Samples, model cards and pushes from `DiffusionTrainer`."""

from pathlib import Path

import pytest
from helpers.factories import build_text_model, write_file, write_jsonl_file, write_text_file
from helpers.training import build_trainer

from hf_diffusion_lm.data.examples import Example
from hf_diffusion_lm.training import publishing

TEXT_ROWS = [{"input_ids": [5, 6, 7]}]


@pytest.mark.parametrize("card_samples", [False, True])
def test_card_has_samples_and_class_names_only_on_request(train, card_samples):
    rows = [{"text": f"record {index}", "diagnosis": "secret-class"} for index in range(20)]
    train("--train_file", write_jsonl_file(rows), "--label_column", "diagnosis", "--card_samples", card_samples)
    card = Path("run/README.md").read_text()
    assert ("## Samples" in card) == card_samples
    assert ("secret-class" in card) == card_samples


@pytest.mark.parametrize("readme", [b"# Private notes", "Private café".encode("cp1252")], ids=["utf-8", "cp1252"])
def test_users_readme_is_neither_replaced_nor_pushed(hub, train, readme):
    write_file("run/README.md", readme)
    train("--train_file", write_text_file(), "--push_to_hub", "--hub_model_id", "org/model")
    assert Path("run/README.md").read_bytes() == readme
    pushed_card = hub.repos["org/model"]["main"]["README.md"]
    assert b"Private" not in pushed_card
    assert b"## Results" in pushed_card


def test_init_hf_repo_with_private_creates_private_repository(hub):
    trainer = build_trainer(build_text_model(), TEXT_ROWS, hub_model_id="org/model")
    trainer.init_hf_repo(private=True)
    assert "org/model" in hub.private


def test_printed_samples_escape_control_characters(monkeypatch, train):
    monkeypatch.setattr(publishing, "iter_samples", lambda *_, **__: iter(["\x1b[2J\x9b"]))
    output = train("--train_file", write_text_file(), "--sample_steps", 1)
    assert "Sample at step 1: '\\x1b[2J\\x9b'" in output
    assert "Sample: '\\x1b[2J\\x9b'" in output
    assert "\x1b" not in output


def test_results_are_saved_before_final_samples(monkeypatch, train):
    saved_names = set()

    def record_saved_files(*_, **__):
        saved_names.update(path.name for path in Path("run").iterdir())
        return iter(())

    monkeypatch.setattr(publishing, "iter_samples", record_saved_files)
    train("--train_file", write_text_file(), "--sample_steps", 100)
    assert {"model.safetensors", "all_results.json", "README.md"} <= saved_names


def test_iter_samples_stops_at_timeout():
    trainer = build_trainer(build_text_model(), TEXT_ROWS)
    assert list(trainer.iter_samples(2, timeout=1e-9)) == []
    assert list(trainer.iter_samples(2, timeout=1e9)) == trainer.samples(2)


def test_samples_use_empty_prompt_when_validation_prompt_is_too_long():
    trainer = build_trainer(build_text_model(), TEXT_ROWS)
    expected = trainer.samples(1)
    trainer.eval_dataset = [Example("a", "the cat " * 50)]
    assert trainer.samples(1) == expected
