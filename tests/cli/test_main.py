import re

import pytest
from helpers.factories import ROOT, build_text_model, run_python

from hf_diffusion_lm.cli import generate
from hf_diffusion_lm.cli.main import import_command, run_command
from hf_diffusion_lm.generation.configuration import OPTIONS
from hf_diffusion_lm.hub import cards
from hf_diffusion_lm_cli import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_stored_help_matches_parser(name, command):
    expected = import_command(name).build_parser().format_help()
    assert command(name, "--help") == expected, "Run `python -m hf_diffusion_lm.cli.write_help`."


def test_generate_help_lists_every_generation_option_by_group(command):
    sections = {section.partition(":")[0]: section for section in command("generate", "--help").split("\n\n")}
    assert set(OPTIONS) <= set(re.findall(r"(?m)^  --(\w+)", "".join(sections.values())))
    assert "--top_k" in sections["Sampling"]
    assert "--cache_policy" in sections["KV cache"]
    assert "--load_in_4bit" in sections["Model loading"]


@pytest.mark.parametrize(("name", "page"), [("generate", "pipeline.md"), ("push", "hub.md")])
def test_docs_mention_every_flag_outside_option_table(name, page, command):
    flags = set(re.findall(r"(?m)^  --(\w+)", command(name, "--help"))) - set(OPTIONS)
    assert flags <= set(re.findall(r"\w+", (ROOT / "docs" / page).read_text()))


def test_help_does_not_import_torch_and_generate_does_not_import_training_libraries():
    build_text_model().save_pretrained("model")
    code = """import sys, hf_diffusion_lm_cli as cli
for arguments in (["train", "--help"], ["generate", "model"]):
    cli.main(arguments)
    print("LOADED", *sys.modules.keys() & {"torch", "datasets", "evaluate", "transformers.trainer"})"""
    assert [line for line in run_python(code).splitlines() if line.startswith("LOADED")] == ["LOADED", "LOADED torch"]


def test_unexpected_exception_is_one_message_without_control_characters(command, monkeypatch):
    def raise_error(arguments):
        raise RuntimeError("a\x1b[2J\rb")

    monkeypatch.setattr(generate, "main", raise_error)
    error = command("generate", "model", fails=True)
    assert error.startswith("diffusion-lm generate: RuntimeError: a\ufffd[2J\ufffdb\n")
    assert "Traceback" not in error


def test_log_records_have_no_control_characters(monkeypatch, capsys):
    monkeypatch.setattr(generate, "main", lambda arguments: cards.logger.warning("file a\x1b[2J"))
    assert run_command("generate", []) == 0
    assert capsys.readouterr().err == "file a\ufffd[2J\n"
