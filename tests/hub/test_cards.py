import ast
import re
from pathlib import Path

import pytest
from helpers.factories import ROOT, make_sentences, write_file, write_jsonl_file
from huggingface_hub import ModelCard

import hf_diffusion_lm as hd
from hf_diffusion_lm.hub import cards

RESULTS = {"eval_nelbo": 1.25, "eval_nelbo_stderr": 0.01, "eval_perplexity": 3.49, "eval_bits_per_byte": None}
MARKUP = '"); raise SystemExit("```{{ 1 + 1 }} | <script>\x1b[2J'


def render_card(name="org/model", **options):
    return cards.render_card(name, hd.DiffusionLMConfig(vocab_size=12, class_names=["secret", "b"]), 100, **options)


def get_results_section(card):
    return card.split("## Results")[1].split("##")[0]


def test_render_card_by_default_has_no_class_names_or_samples():
    card = render_card(results=RESULTS)
    assert "secret" not in card
    assert "## Samples" not in card
    assert cards.is_generated(card)


def test_trained_model_card_has_no_data_values(train):
    rows = [{"text": f"Zq{text}", "diagnosis": f"Zq{index % 2}"} for index, text in enumerate(make_sentences(40))]
    train("--train_file", write_jsonl_file(rows), "--label_column", "diagnosis")
    card = Path("run/README.md").read_text()
    assert not re.search("Zq|diagnosis|## Samples", card)
    assert "label-conditional" in get_results_section(card)


@pytest.mark.parametrize("label", [MARKUP, "\U0001f600", "café`"])
def test_render_card_with_example_label_gives_valid_python(label):
    snippet = re.search("```python\n(.*?)```", render_card(example_label=label), re.S)[1]
    keywords = [node for node in ast.walk(ast.parse(snippet)) if isinstance(node, ast.keyword)]
    assert [node.value.value for node in keywords if node.arg == "label"] == [label]


def test_render_card_keeps_user_text_inside_code_spans():
    card = render_card(MARKUP, dataset_name=MARKUP, data_summary=[MARKUP], samples=[MARKUP], example_label=MARKUP)
    prose = re.sub(r"(?ms)^(`{3,})\w+$.*?^\1$", "", ModelCard(card).text)
    assert "<script>" not in re.sub("````.*?````", "", prose)
    assert "\x1b" not in card


def test_render_card_with_unknown_tokens_reports_count_and_no_bound():
    card = render_card(results=RESULTS | {"eval_num_unknown_tokens": 1234})
    assert "1,234 unknown tokens" in get_results_section(card)
    assert "3.49" not in card
    assert ModelCard(card).data.eval_results is None


@pytest.mark.parametrize("is_conditional", [False, True])
def test_render_card_marks_label_conditional_bound(is_conditional):
    card = render_card(results=RESULTS | {"eval_is_label_conditional": is_conditional})
    metric_names = [result.metric_name for result in ModelCard(card).data.eval_results]
    assert ["label-conditional" in name for name in metric_names] == [is_conditional] * 3
    assert ("label-conditional" in get_results_section(card)) == is_conditional


def test_save_card_replaces_generated_card_with_any_line_endings():
    write_file("README.md", render_card("old").replace("\n", "\r\n"))
    assert cards.save_card(render_card("new"), ".")
    assert "# `new`" in cards.read_card(".")
    assert cards.is_generated(cards.read_card("."))


@pytest.mark.parametrize(
    "content",
    [b"# Notes\n", b"", "café".encode("cp1252"), "notes".encode("utf-16"), b"---\nlicense: mit\n---\n"],
    ids=["text", "empty", "cp1252", "utf-16", "license"],
)
def test_save_card_keeps_user_readme_in_any_encoding(content):
    write_file("README.md", content)
    assert not cards.save_card(render_card(), ".")
    assert Path("README.md").read_bytes() == content
    assert cards.read_card(".") is None


@pytest.mark.parametrize("appended_text", [b"More.\n", b"caf\xe9\n"])
def test_save_card_keeps_edited_card(appended_text):
    content = render_card().encode() + appended_text
    write_file("README.md", content)
    assert not cards.save_card(render_card("new"), ".")
    assert Path("README.md").read_bytes() == content


def test_repository_model_cards_are_generated_and_have_results():
    paths = sorted((ROOT / "model_cards").glob("[a-z]*.md"))
    assert paths
    for path in paths:
        assert cards.is_generated(path.read_text())
        assert ModelCard.load(path).data.eval_results
