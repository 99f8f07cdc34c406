"""The cost of preparing, collating and streaming data, on corpora sampled from the lines of a text file."""

import argparse
import random
import tempfile
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import torch
from timing import get_peak_resident_megabytes, measure_seconds, run_in_subprocess
from transformers import AutoTokenizer

import hf_diffusion_lm as hd

TOKENIZER_NAME = "openai-community/gpt2"
NUM_RECORDS = 400_000
NUM_READ_SEQUENCES = 50_000


def write_corpus(path, lines, megabytes):
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            file.write("".join(random.choices(lines, k=1000)))


def prepare_file(path, **data_options):
    datasets.config.HF_DATASETS_CACHE = path.parent
    return hd.prepare_data(hd.DataArguments(train_file=str(path), tokenizer_name=TOKENIZER_NAME, **data_options))


def tokenize_file(path):
    """The baseline for running text: the tokenizer alone, on large batches."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER_NAME)
    with path.open() as file:
        while batch := [text for _ in range(64) if (text := file.read(2**14))]:
            tokenizer(batch, return_attention_mask=False, verbose=False)


def tokenize_records(records):
    """The baseline for records."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER_NAME)
    for start in range(0, len(records), 4096):
        tokenizer(records[start : start + 4096], return_attention_mask=False)


def compare_with_tokenizer(name, tokenize, path):
    tokenizer_seconds = measure_seconds(tokenize)
    uncached_seconds = measure_seconds(partial(prepare_file, path))
    cached_seconds = measure_seconds(partial(prepare_file, path))
    print(
        f"{name}: tokenizer {tokenizer_seconds:.1f} s; prepare_data {uncached_seconds:.1f} s "
        f"({uncached_seconds / tokenizer_seconds:.2f}x); from the cache {cached_seconds:.1f} s"
    )


def measure_peak_megabytes(path, streaming):
    dataset = prepare_file(path, streaming=streaming).train
    sequences = iter(dataset) if streaming else map(dataset.__getitem__, range(len(dataset)))
    deque(islice(sequences, NUM_READ_SEQUENCES), maxlen=0)
    return get_peak_resident_megabytes()


def measure_collation_fraction(text_path):
    """Return the time to read and collate a batch, as a fraction of the smallest model's training step."""
    data = hd.prepare_data(hd.DataArguments(train_file=str(text_path)))
    model = hd.DiffusionLM(hd.DiffusionLMConfig.from_size("tiny", **data.settings))

    def collate_batch():
        return hd.DiffusionCollator()([data.train[random.randrange(len(data.train))] for _ in range(16)])

    batch = collate_batch()
    with torch.autocast("cpu", enabled=bool(hd.DiffusionTrainingArguments().bf16)):
        return measure_seconds(collate_batch, 50) / measure_seconds(lambda: model(**batch).loss.backward(), 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("megabytes", type=int, nargs="*", help="Corpus sizes at which to measure peak memory.")
    args = parser.parse_args()
    print(f"Reading and collating: {measure_collation_fraction(args.text_file):.1%} of the smallest model's step")
    lines = args.text_file.read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as directory:
        records = random.choices([line.strip() for line in lines if line.strip()], k=NUM_RECORDS)
        records_path = Path(directory, "records.csv")
        datasets.Dataset.from_dict({"text": records}).to_csv(records_path)
        compare_with_tokenizer(f"{NUM_RECORDS:,} records", partial(tokenize_records, records), records_path)

        corpus_path = Path(directory, "corpus.txt")
        write_corpus(corpus_path, lines, 50)
        compare_with_tokenizer("50 MB of text", partial(tokenize_file, corpus_path), corpus_path)
        for megabytes in args.megabytes:
            write_corpus(corpus_path, lines, megabytes)
            cached_peak = run_in_subprocess(measure_peak_megabytes, corpus_path, False)
            streamed_peak = run_in_subprocess(measure_peak_megabytes, corpus_path, True)
            print(f"{megabytes} MB: peak {cached_peak:.0f} MB cached, {streamed_peak:.0f} MB streamed", flush=True)


if __name__ == "__main__":
    main()
