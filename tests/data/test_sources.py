"""Reading files, directories and their compressed forms."""

import bz2
import gzip
import json
import lzma
import os
import sys

import datasets
import pytest
from helpers.data_samples import make_chat, open_source, read_examples, read_texts
from helpers.factories import write_file, write_jsonl_file

from hf_diffusion_lm.data import files
from hf_diffusion_lm.data.arguments import ReadingArguments
from hf_diffusion_lm.data.sources import read_prompts

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ROWS = [("004", "x"), ("NA", "y"), ("café, and; more", "x"), ('say "null"', "007")]
CSV = 'text,kind\n004,x\nNA,y\n"café, and; more",x\n"say ""null""",007\n'
OBJECTS = [{"text": text, "kind": kind} for text, kind in ROWS]
JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def replace_delimiter(delimiter):
    return CSV.replace(", ", "\0").replace(",", delimiter).replace("\0", ", ")


EQUIVALENT_FILES = {
    "clean.csv": CSV,
    "byte_order_mark.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": replace_delimiter(";"),
    "pipes.csv": replace_delimiter("|"),
    "tabs.csv": replace_delimiter("\t"),
    "tabs.tsv": replace_delimiter("\t"),
    "commas.tsv": CSV,
    "blank_rows.csv": "\n" + CSV.replace("y\n", "y\n\n,\n") + ",\n\n",
    "UPPER.CSV": CSV.replace("text,kind", " Text , KIND"),
    "title.csv": "My export\n\n" + CSV,
    "padded title.csv": "My export;\n;\n" + replace_delimiter(";"),
    "title with comma.csv": "Export, March\n" + CSV,
    "excel_hint.csv": "sep=;\n" + replace_delimiter(";"),
    "trailing_delimiter.csv": CSV.replace("\n", ",\n"),
    "concatenated.csv": CSV.replace("NA,y", "\ufefftext,kind\nNA,y"),
    "rows.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "rows.CSV.BZ2": bz2.compress(CSV.encode()),
    "rows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "rows.jsonl.xz": lzma.compress(JSONL.encode()),
    "two_frames.jsonl.zst": zstd.compress(JSONL[:50].encode()) + zstd.compress(JSONL[50:].encode()),
    "list.json": json.dumps(OBJECTS, indent=2),
    "container.json": json.dumps({"version": 1, "data": OBJECTS}),
    "single_key.json": json.dumps({"reviews": OBJECTS}),
    "lines.json": JSONL,
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_equal_examples(name):
    examples = read_examples(write_file(name, EQUIVALENT_FILES[name]), label_column="kind")
    assert [(example.text, example.label) for example in examples] == ROWS


def test_file_format_overrides_extension():
    assert read_texts(write_file("rows.txt", JSONL), file_format="jsonl") == [text for text, _ in ROWS]
    assert read_texts(write_file("rows.csv", CSV), file_format="text") == [CSV]


def test_parquet_class_indices_become_names():
    datasets.Dataset.from_list(OBJECTS).class_encode_column("kind").to_parquet("rows [1].parquet")
    assert [(e.text, e.label) for e in read_examples("rows [1].parquet", label_column="kind")] == ROWS


@pytest.mark.parametrize("extension", ["csv", "tsv"])
@pytest.mark.parametrize("separator", [";", ",", "|", ", "])
def test_single_column_table_keeps_delimiter_characters(extension, separator):
    expected = [f"x = {index}{separator} y" for index in range(30)]
    assert read_texts(write_file(f"a.{extension}", "\n".join(["text", *expected]))) == expected
    assert read_texts(write_file(f"b.{extension}", "\n".join(["code", *expected])), text_column="code") == expected


def test_single_column_csv_unquotes_cells_and_keeps_tabs():
    assert read_texts(write_file("a.csv", 'text\n"yes, ""and""\nno"\na\tb\n')) == ['yes, "and"\nno', "a\tb"]


def test_title_above_single_column_header_is_skipped_and_reported():
    source = open_source(write_file("a.csv", "Survey export\nsentence\none\ntwo\n"))
    assert [example.text for example in source.iter_examples()] == ["one", "two"]
    assert source.describe_unused() == ["Skipped title lines above a header: 1."]


def test_column_name_may_contain_another_delimiter():
    assert read_texts(write_file("a.csv", "text;price, net, EUR\na, b;1,5\n")) == ["a, b"]


def test_tsv_with_uniform_tab_count_has_one_record_per_line():
    expected = ['"Bring the ladder', "plain", 'and the paint."', '"Wait," she said.', '"Yes, sir."', '"Go."']
    lines = [*expected, '"a ""quoted"" cell"']
    path = write_file("a.tsv", "label\ttext\n" + "".join(f"x\t{line}\n" for line in lines))
    assert read_texts(path) == [*expected, 'a "quoted" cell']


@pytest.mark.parametrize("quoting", [0, 1])
@pytest.mark.parametrize("extra", ["plain", "two\nlines", "a\ttab"])
def test_tsv_written_by_pandas_round_trips(extra, quoting):
    expected = ['say "hi"', '"quoted"', "a, b", extra]
    table = datasets.Dataset.from_dict({"label": ["x"] * 4, "text": expected})
    table.to_pandas().to_csv("a.tsv", sep="\t", index=False, quoting=quoting)
    assert read_texts("a.tsv") == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'index,smiles,mu\n1,CCO ,0.\n2,"C#N\n",-1.5e-3\n'),
        ("a.csv", "QM9 sample\nname,SMILES\nethanol, CCO\ncyanide,C#N\n"),
        ("a.SMI", "SMILES Name\r\n# a comment\r\nCCO\t1\r\n\r\nC#N hydrogen cyanide\r\n"),
    ],
)
def test_smiles_are_read_without_whitespace_or_names(name, content):
    assert read_texts(write_file(name, content)) == ["CCO", "C#N"]


def test_json_numbers_keep_their_spelling():
    path = write_file("a.jsonl", '{"text": 1.10, "label": 2.50}\n{"text": NaN, "label": 1}\n{"text": 7, "label": 1}')
    assert [(e.text, e.label) for e in read_examples(path, label_column="label")] == [("1.10", "2.50"), ("7", "1")]


@pytest.mark.parametrize("other", [{"tags": ["pets"]}, {"comments": [{"text": "no"}]}, {"data": [{"text": "no"}]}])
def test_json_document_with_list_field_is_one_row(other):
    source = open_source(write_file("a.json", json.dumps({"text": "the article", **other})))
    assert [example.text for example in source.iter_examples()] == ["the article"]
    assert source.describe_unused() == [f"Unused columns: {next(iter(other))!r}."]


def test_fasta_joins_sequence_lines():
    path = write_file("proteins.FAA", "\r\n>one\r\nMKV\r\nLA\r\n\r\n>two -> more\r\nNA\r\n")
    assert read_texts(path) == ["MKVLA", "NA"]


def test_a3m_gives_unaligned_sequences_or_match_columns():
    path = write_file("a.a3m", "#4\t1\n>ss_pred\nCCHH\n>query\nMKTA\n>hit\nM-qeTA\n")
    assert read_texts(path) == ["MKTA", "MQETA"]
    assert read_texts(path, text_column="aligned") == ["MKTA", "M-TA"]


def test_directory_reads_data_files_and_names_the_others():
    for name in ("b.txt", "a.txt", "inner/c.md", ".hidden", "README.md", "dataset_info.json"):
        write_file(f"corpus/{name}", f"\ufeffin {name}\r\n")
    assert read_texts("corpus") == ["in a.txt\n", "in b.txt\n", "in inner/c.md\n"]
    assert read_texts("corpus/*.txt", packing=False) == ["in a.txt", "in b.txt"]
    assert open_source("corpus").describe_files() == ["Files: 'c.md', 'a.txt', 'b.txt'."]
    assert open_source("corpus").describe_unused() == ["Unused files: '.hidden', 'README.md', 'dataset_info.json'."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("labels.json", '["x", "y"]', "mixes file formats"), ("stats.jsonl", '{"name": "mine"}', "stats.jsonl, line 1")],
)
def test_directory_with_stray_file_is_rejected(name, content, message):
    write_file("corpus/a.jsonl", JSONL)
    write_file(f"corpus/{name}", content)
    with pytest.raises(ValueError, match=message):
        read_texts("corpus")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "a.txt is empty"),
        ("a.txt", " \n\n", "a.txt is empty"),
        ("a.csv", "text\n", "a.csv is empty"),
        ("a.txt", ("tea\n" * 9000 + "café").encode("cp1252"), "a.txt, line 9001 is not UTF-8"),
        ("a.csv", CSV.encode("cp1252"), "a.csv, line 4 is not UTF-8"),
        ("a.json", '[\n"café"]'.encode("cp1252"), "a.json, line 2 is not UTF-8"),
        ("a.fasta", ">a\nMK\n>é\nMK".encode("cp1252"), "a.fasta, line 3 is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "a.csv, line 1 is not UTF-8"),
        ("a.csv", "question,answer\nwhy,because\n", "'question', 'answer'. Pass --text_column"),
        ("a.csv", "first record,1\nsecond record,0\n", "must have a header"),
        ("a.csv", "first record\nsecond record\n", "must have a header"),
        ("a.csv", "body,kind\nhello,text\nbye,image\n", "columns are: 'body', 'kind'"),
        ("a.csv", "smiles,sentence\nCCO,ethanol\n", "both 'sentence' and 'smiles'"),
        ("a.csv", "SMILES\nname,smiles\nethanol,CCO\n", "line 1 and line 2 could be the header"),
        ("a.csv", "```csv\ntext\na\n```\n", "line 1 is a Markdown code fence"),
        ("a.jsonl", json.dumps(OBJECTS, indent=2), "line 1 .* --file_format json"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", CSV + "one,two,three\n", "a.csv, line 6 has 3 cells"),
        ("a.tsv", "text\tkind\na\tx\nb\n", "a.tsv, line 3 has 1 cells"),
        ("a.csv", CSV + '"never closed,x\nmore,y\n', "a.csv, line 6 has an unbalanced quote"),
        ("a.jsonl", JSONL + '{"text": \n', "a.jsonl, line 5 is not valid JSON"),
        ("a.jsonl", JSONL + '{"body": "x"}\n', "a.jsonl, line 5: no column"),
        ("a.jsonl", JSONL + '{"text": ["x"]}\n', "a.jsonl, line 5: .* type list"),
        ("a.jsonl", JSONL + '"cut \\ud83d"\n', "a.jsonl, line 5: .*unpaired surrogate"),
        ("a.jsonl", json.dumps({"messages": make_chat("\ud83d", "b")}), "a.jsonl, line 1: .*unpaired surrogate"),
        ("a.jsonl", json.dumps({"messages": make_chat("Hi")}), "line 1: .*no 'assistant' reply"),
        ("a.json", '{"body": "the article", "tags": ["pets"]}', "columns are: 'body', 'tags'"),
        ("a.fasta", "MKV\n>one\nLA\n", "a.fasta, line 1"),
        ("a.fasta", ">a\nACGT>b\nGG\n", "a.fasta, line 2 has '>'"),
        ("a.parquet", "not Parquet", "a.parquet is not a valid Parquet file"),
        ("a.txt.gz", gzip.compress(b"words " * 100, mtime=0)[:-9], "a.txt.gz cannot be read"),
        ("a.txt.zst", zstd.compress(b"words " * 100)[:-3], "a.txt.zst cannot be read"),
        ("a.xlsx", "", "xlsx files are not supported"),
        ("a.fastq.gz", "", "fastq files are not supported"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_invalid_file_raises_error_with_location_and_cause(name, content, message):
    with pytest.raises((ValueError, OSError), match=message):
        read_texts(write_file(name, content))


def test_line_over_size_limit_raises_error_with_line_number(monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_CHARACTERS", 20)
    with pytest.raises(ValueError, match="line 3 has over 20 characters"):
        read_texts(write_jsonl_file(["a", "a", "b" * 30]))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires named pipes")
def test_pipe_is_rejected_since_it_cannot_be_read_twice():
    os.mkfifo("rows.jsonl")
    with pytest.raises(ValueError, match="pipe or a device"):
        open_source("rows.jsonl")


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": "a"}, {}, "a"),
        ({"prompt": "a"}, {}, "a"),
        ({"prompt": "a", "completion": "answer"}, {}, "a"),
        ({"prompt": "a", "completion": ""}, {}, "a"),
        ({"question": "a", "answer": "answer"}, {"text_column": "question"}, "a"),
        ({"question": "a", "text": "answer"}, {"prompt_column": "question"}, "a"),
        ({"instruction": "a", "input": "b"}, {"prompt_column": "instruction"}, "a\n\nb"),
        ({"instruction": "a", "input": "b", "output": "answer"}, {}, make_chat("a\n\nb")),
        ({"messages": make_chat("a", "b", "c", "answer")}, {}, make_chat("a", "b", "c")),
        ({"messages": make_chat("a", "b", "c")}, {}, make_chat("a", "b", "c")),
        ({"prompt": make_chat("a"), "completion": make_chat("", "answer")[1:]}, {}, make_chat("a")),
    ],
)
def test_read_prompts_gives_one_prompt_per_row_without_reference_answer(row, options, expected):
    examples = read_prompts(write_jsonl_file([row, row]), ReadingArguments(**options))
    assert [example.prompt for example in examples] == [expected] * 2


def test_read_prompts_never_selects_completion_column():
    with pytest.raises(ValueError, match="'question', 'completion'"):
        read_prompts(write_jsonl_file([{"question": "a", "completion": "answer"}]), ReadingArguments())


def test_read_prompts_logs_skipped_rows(caplog):
    examples = read_prompts(write_jsonl_file([{"prompt": "a"}, {"prompt": ""}]), ReadingArguments())
    assert len(examples) == 1
    assert "Skipped rows with no text: 1." in caplog.text
