"""`diffusion-lm score-variants`."""

import csv
from pathlib import Path

import pytest
from helpers.factories import build_text_model, write_file

import hf_diffusion_lm as hd


@pytest.fixture
def model():
    model = build_text_model()
    model.save_pretrained("model")
    return model


@pytest.mark.parametrize(
    "table",
    ["mutant,fitness\nt3r,0.5\nc1m:a2o,007\n", "\ufeffAssay 1\r\n\r\nMutant;fitness\r\n t3r ;0.5\r\nc1m:a2o;007\r\n"],
)
def test_score_variants_appends_scores_to_the_input_table(command, model, table):
    flags = ("--sequence_file", write_file("a.fasta", ">a\nca\nt\n"), "--variants_file", write_file("a.csv", table))
    command("score-variants", "model", *flags, "--output", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    expected = hd.score_variants(model, "cat", ["t3r", "c1m:a2o"]).tolist()
    assert [float(row["masked_marginal"]) for row in rows] == pytest.approx(expected, abs=1e-5)
    assert [row["fitness"] for row in rows] == ["0.5", "007"]


def test_scan_prints_every_substitution(command, model):
    rows = list(csv.DictReader(command("score-variants", "model", "--sequence", "ca", "--scan", "act").splitlines()))
    variants = [row["variant"] for row in rows]
    assert variants == ["c1a", "c1t", "a2c", "a2t"]
    expected = hd.score_variants(model, "ca", variants).tolist()
    assert [float(row["masked_marginal"]) for row in rows] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "table", "message"),
    [
        ("--scan dna", "", "--sequence and --sequence_file"),
        ("--sequence cat", "", "--variants_file and --scan"),
        ("--sequence cat --scan act --output a.csv", "", "never overwritten"),
        ("--sequence_file a.csv --scan act", ">a\ncat\n>b\ndog\n", "exactly one FASTA record"),
        ("--sequence cat --variants_file a.csv", "c1r\nt3r\n", "--variant_column"),
        ("--sequence cat --variants_file a.csv", "variant\n", "no variants"),
        ("--sequence cat --variants_file a.csv", "variant,id\n,1\n", "line 2 has no variant"),
        ("--sequence cat --variants_file a.csv --variant_column change", "change\nd1r\n", "Variant 'd1r'"),
    ],
)
def test_score_variants_rejects_invalid_input(command, model, flags, table, message):
    write_file("a.csv", table)
    assert message in command("score-variants", "model", *flags.split(), fails=True)
