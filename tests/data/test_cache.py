"""The token cache: its key, its integrity check, and failed or interrupted writes."""

import errno
from pathlib import Path

import datasets
import pytest
from filelock import FileLock
from helpers.data_samples import decode_targets, prepare_file
from helpers.factories import write_file, write_text_file

from hf_diffusion_lm.data import tokenization


@pytest.fixture(autouse=True)
def cache_root(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "diffusion_lm"


def test_cache_is_reused_until_content_tokenizer_or_options_change(monkeypatch):
    path = write_file("a.txt", "only in the test of the cache. " * 40)
    first = prepare_file(path)
    with monkeypatch.context() as patch:
        patch.delattr(tokenization, "write_store")
        second = prepare_file(path, seed=1)
    assert decode_targets(second) == decode_targets(first)
    assert second.summary == first.summary
    assert len(prepare_file(path, tokenizer_name="bpe").train.tokens) < len(first.train.tokens)
    assert len(prepare_file(path, validation_fraction=0.5).train.tokens) < len(first.train.tokens)
    assert "ONLY" in decode_targets(prepare_file(write_file("a.txt", "ONLY in the test of the cache. " * 40)))[0]


@pytest.mark.parametrize("name", ["tokens.int32", "index.npy", "metadata.json", "tokenizer.json", "checksum"])
@pytest.mark.parametrize("damage", ["truncate", "overwrite", "delete"])
def test_damaged_cache_entry_is_rebuilt(name, damage, cache_root):
    expected = decode_targets(prepare_file(write_text_file()))
    (path,) = cache_root.glob(f"*/{name}")
    content = path.read_bytes()
    path.unlink()
    if damage != "delete":
        path.write_bytes(content[:16] if damage == "truncate" else bytes(len(content)))
    assert decode_targets(prepare_file(write_text_file())) == expected


def test_abandoned_entry_is_removed_and_active_one_is_kept(cache_root):
    for name in ("tmp_abandoned", "tmp_active"):
        write_file(f"cache/diffusion_lm/{name}/store/tokens.int32", "partial")
    with FileLock(cache_root / "tmp_active" / "lock"):
        prepare_file(write_text_file())
    assert [path.name for path in cache_root.glob("tmp*")] == ["tmp_active"]


def test_failed_write_names_cache_and_cause_and_leaves_no_entry(monkeypatch, cache_root):
    def fail_to_write(directory, *_):
        Path(directory, "tokens.int32").write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tokenization, "write_store", fail_to_write)
    with pytest.raises(OSError, match=r"token cache in .*diffusion_lm: .*No space left"):
        prepare_file(write_text_file())
    assert not list(cache_root.iterdir())
