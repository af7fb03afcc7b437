"""A large record or baseline is stored compressed, and opens whole."""

import gzip
import random
from dataclasses import replace

import pytest

from suite.checks.drift import packing
from suite.errors import UsageError
from suite.schema import storage
from suite.schema.record import Record, Summary
from suite.schema.results import CaseFolder
from tests import records


@pytest.fixture(scope="module")
def large():
    draw, record = random.Random(0).random, records.healthy()
    summaries = {f"gradient w{n}": [Summary(s, draw(), draw(), draw(), 1e-7) for s in range(10)] for n in range(3000)}
    return replace(record, trace=replace(record.trace, summaries=summaries))


def test_it_replaces_the_plain_file_and_loses_nothing(large, tmp_path):
    folder = CaseFolder(tmp_path)
    folder.save(records.healthy())
    assert [path.name for path in tmp_path.iterdir()] == ["record.json"]
    folder.save(large)
    assert [path.name for path in tmp_path.iterdir()] == ["record.json.gz"]
    assert folder.record() == large
    folder.save(records.healthy())
    assert folder.record() == records.healthy()


def test_a_baseline_loses_nothing_either(large, tmp_path):
    folder, baseline = CaseFolder(tmp_path), records.baseline_of(large)
    folder.save(baseline)
    assert [path.name for path in tmp_path.iterdir()] == ["baseline.json.gz"]
    assert folder.baseline() == baseline


def test_a_packed_baseline_gets_its_numbers_back_and_keeps_what_was_measured_since(large):
    exact = replace(records.baseline_of(large), miniature=records.baseline_of(large))
    judged = replace(exact, repeatable=False, trace=replace(exact.trace, noise={"gradient w0": {1: 0.5}}))
    packed = packing.pack(judged)
    assert packed.packed and packed.miniature.packed
    assert packing.restored(packed, exact) == judged


@pytest.mark.parametrize("damage", [lambda whole: whole[:-40], lambda whole: whole[:20] + whole[40:], gzip.decompress])
def test_a_damaged_one_is_refused_by_name(tmp_path, damage):
    path = tmp_path / "record.json.gz"
    storage.save(path, records.healthy())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=r"record\.json\.gz of run 0123 is damaged"):
        CaseFolder(tmp_path, "0123").record()


def test_the_limit_is_on_what_it_unpacks_to(tmp_path):
    path = tmp_path / "record.json.gz"
    path.write_bytes(gzip.compress(b" " * 2**23))
    with pytest.raises(UsageError, match="larger than the limit of 2 MiB"):
        storage.load(path, Record, max_bytes=2**21)
