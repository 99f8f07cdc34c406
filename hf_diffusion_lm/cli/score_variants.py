"""Score substitutions in a protein, DNA or text sequence by their masked marginals, and write a CSV table."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .. import distributed
from ..data.files import get_file_format
from ..data.formats import iter_table_rows
from ..evaluation.variants import list_substitutions, score_variants
from ..pipelines.console import print_on_main_process
from ..validation import cli_field
from .loading import LoadingArguments
from .output import validate_output_path
from .parsing import CommandParser, build_arguments

VARIANT_COLUMNS = ("variant", "variants", "mutant", "mutation", "mutations")
SCORE_COLUMN = "masked_marginal"

Row = Mapping[str, object]


@dataclass
class ScoreVariantsArguments:
    """The flags of `score-variants`."""

    sequence: str | None = cli_field(None, "The wild-type sequence.")
    sequence_file: str | None = cli_field(None, "A FASTA file with one record, instead of --sequence.")
    variants_file: str | None = cli_field(None, "A CSV, TSV, JSONL or Parquet table of variants like T3A or K2R:A4G.")
    variant_column: str | None = cli_field(None, "Its column of variants. Default: variant, mutant or mutation.")
    scan: str | None = cli_field(None, "Score every substitution by protein, dna or rna residues, or by these letters.")
    batch_size: int = cli_field(16, "Masked copies of the sequence in a forward pass.")
    output: str | None = cli_field(None, "Write the table to this new CSV file. Default: standard output.")


def build_parser() -> CommandParser:
    """Return the parser of `diffusion-lm score-variants`."""
    groups = {"Variants": ScoreVariantsArguments, "Loading": LoadingArguments}
    return CommandParser("score-variants", __doc__, groups, positionals={"model": "A model directory or a Hub id."})


def main(arguments: Sequence[str]) -> None:
    """Run `diffusion-lm score-variants`."""
    options = build_parser().parse_options(arguments)
    args = build_arguments(ScoreVariantsArguments, options)
    if (args.sequence is None) == (args.sequence_file is None):
        raise ValueError("Give one of --sequence and --sequence_file.")
    if (args.variants_file is None) == (args.scan is None):
        raise ValueError("Give one of --variants_file and --scan.")
    if args.variant_column is not None and args.variants_file is None:
        raise ValueError("--variant_column requires --variants_file.")
    validate_output_path(args.output)

    sequence = _read_sequence(Path(args.sequence_file)) if args.sequence_file is not None else str(args.sequence)
    if args.variants_file is not None:
        rows, variants = _read_variants(Path(args.variants_file), args.variant_column)
    else:
        variants = list_substitutions(sequence, str(args.scan))
        rows = [{"variant": variant} for variant in variants]
    model = build_arguments(LoadingArguments, options).load_model(options["model"])
    scores = score_variants(model, sequence, variants, batch_size=args.batch_size, progress=True)

    table = _format_csv(
        [{**row, SCORE_COLUMN: f"{score:.6f}"} for row, score in zip(rows, scores.tolist(), strict=True)]
    )
    if args.output is None:
        print_on_main_process(table.removesuffix("\n"))
    elif distributed.get_rank() == 0:
        with open(args.output, "x", encoding="utf-8", newline="") as file:
            file.write(table)


def _read_sequence(path: Path) -> str:
    records = [row for _, row in islice(iter_table_rows(path, (), "fasta"), 2)]
    if len(records) != 1:
        raise ValueError(f"{path} must have exactly one FASTA record, but has {'several' if records else 'none'}.")
    return str(records[0]["text"])


def _read_variants(path: Path, column_name: str | None) -> tuple[list[Row], list[str]]:
    """Return the rows of a table, and the variant in each."""
    if get_file_format(path) not in ("csv", "tsv", "json", "jsonl", "parquet"):
        raise ValueError(f"{path} must be a table with a header: a .csv, .tsv, .json, .jsonl or .parquet file.")
    accepted_names = VARIANT_COLUMNS if column_name is None else (column_name.strip().casefold(),)
    rows: list[Row] = []
    variants = []
    for line_number, row in iter_table_rows(path, accepted_names):
        columns = [name for name in row if name.strip().casefold() in accepted_names]
        if len(columns) != 1:
            raise ValueError(
                f"{path} must have exactly one column named {' or '.join(map(repr, accepted_names))}, but its columns "
                f"are {', '.join(map(repr, row))}. Choose one with --variant_column."
            )
        if SCORE_COLUMN in row:
            raise ValueError(f"{path} already has a column {SCORE_COLUMN!r}. Rename it.")
        variant = str(row[columns[0]] or "").strip()
        if not variant:
            raise ValueError(f"{path}, line {line_number} has no variant in the column {columns[0]!r}.")
        rows.append(row)
        variants.append(variant)
    if not rows:
        raise ValueError(f"{path} has no variants below its header line.")
    return rows, variants


def _format_csv(rows: Sequence[Row]) -> str:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()
