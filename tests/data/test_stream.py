"""Streaming: shuffling, sharding across ranks, and resuming from a saved position."""

import json
import pickle
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import pytest
import torch
from helpers.data_samples import decode_records, prepare_file
from helpers.factories import make_sentences, write_file, write_jsonl_file

import hf_diffusion_lm as hd
from hf_diffusion_lm.data import corpus
from hf_diffusion_lm.data.stream import StreamLoader

RECORDS = [f"record {number:03}" for number in range(200)]


def prepare_stream(**options):
    """Four files of 50 records."""
    for index in range(4):
        write_file(f"shards/{index}.jsonl", "\n".join(map(json.dumps, RECORDS[50 * index : 50 * index + 50])))
    validation_file = write_jsonl_file(["held out"], "validation.jsonl")
    return prepare_file("shards", validation_file=validation_file, streaming=True, shuffle_buffer=16, **options)


def create_loader(data, **options):
    return StreamLoader(data.train, 5, hd.DiffusionCollator(), **options)


def read_batches(data, batches, count):
    rows = (row for batch in islice(batches, count) for row in batch["input_ids"])
    return [data.tokenizer.decode(row, skip_special_tokens=True) for row in rows]


def test_ranks_get_disjoint_shuffled_reproducible_records():
    data = prepare_stream()
    records = []
    for rank in range(2):
        rank_records = read_batches(data, create_loader(data, rank=rank, world_size=2), 20)
        assert rank_records != sorted(rank_records)
        assert read_batches(data, create_loader(data, rank=rank, world_size=2), 20) == rank_records
        records += rank_records
    assert Counter(records) == Counter(RECORDS)


def test_order_differs_by_epoch_and_seed():
    records = decode_records(prepare_stream(), 400)
    assert sorted(records[200:]) == RECORDS
    assert records[200:] != records[:200] != decode_records(prepare_stream(seed=1), 200)


@pytest.mark.parametrize(
    ("options", "num_workers"),
    [({}, 0), ({"packing": True, "max_seq_length": 7}, 0), ({"legacy_seed": 3}, 0), ({}, 2)],
    ids=["records", "packed", "legacy", "workers"],
)
def test_resumed_loader_equals_uninterrupted_loader(options, num_workers):
    data = prepare_stream(**options)
    loader = create_loader(data, num_workers=num_workers)
    batches = iter(loader)
    states = []
    expected = []
    for _ in range(100):
        states.append(json.dumps(loader.state_dict()))
        expected += read_batches(data, batches, 1)
    for step in (7, 41) if num_workers else range(70):
        resumed = create_loader(data, num_workers=num_workers)
        resumed.load_state_dict(json.loads(states[step]))
        assert read_batches(data, resumed, 30) == expected[5 * step : 5 * step + 150]
        assert resumed.state_dict()["num_batches"] == step + 30
    skipping = create_loader(data, num_workers=num_workers)
    skipping.load_state_dict({"num_batches": 7})
    assert read_batches(data, skipping, 3) == expected[35:50]


def test_resumed_loader_does_not_open_finished_files():
    data = prepare_stream()
    loader = create_loader(data)
    batches = iter(loader)
    first_file_index = int(read_batches(data, batches, 25)[0].split()[1]) // 50
    resumed = create_loader(data)
    resumed.load_state_dict(loader.state_dict())
    expected = read_batches(data, batches, 10)
    Path(f"shards/{first_file_index}.jsonl").unlink()
    assert read_batches(data, resumed, 10) == expected


def test_state_with_other_worker_count_is_rejected():
    data = prepare_stream()
    with pytest.raises(ValueError, match="dataloader_num_workers"):
        create_loader(data, num_workers=2).load_state_dict(create_loader(data).state_dict())


def test_loader_is_picklable_and_does_not_advance_global_rng():
    loader = pickle.loads(pickle.dumps(create_loader(prepare_stream())))
    state = torch.get_rng_state()
    next(iter(loader))
    assert torch.equal(torch.get_rng_state(), state)


def test_named_dataset_streams_every_shard():
    for index in range(4):
        datasets.Dataset.from_dict({"text": RECORDS[index::4]}).to_parquet(f"set/train-{index}.parquet")
    data = hd.prepare_data(hd.DataArguments(dataset_name="set", streaming=True, shuffle_buffer=16))
    validation = [example.text for example in data.validation]
    assert len(data.train.source.get_shards()) == 4
    assert sorted(decode_records(data, 200 - len(validation)) + validation) == RECORDS


def test_stream_prepares_from_its_head_and_covers_later_characters(monkeypatch):
    monkeypatch.setattr(corpus, "STREAM_HEAD_CHARACTERS", 1000)
    data = prepare_file(write_jsonl_file([*make_sentences(400), "☃"]), streaming=True, tokenizer_name="char")
    assert 0 < data.num_documents < 100
    assert "☃" in decode_records(data, 401)


def test_stream_fingerprint_covers_data_after_its_head(monkeypatch):
    monkeypatch.setattr(corpus, "STREAM_HEAD_CHARACTERS", 1000)
    fingerprints = [
        prepare_file(write_jsonl_file([*RECORDS, ending]), streaming=True).fingerprint for ending in ("a", "a", "b")
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
