"""Large arrays on disk: they keep their values, and take no memory while they wait."""

import os
import threading

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis.extra import numpy as drawn

from suite.trace import arrays, digests, spill
from suite.trace.kinds import Key, Kind
from suite.trace.mesh import Position
from suite.trace.steps import Held, RankStep
from suite.trace.stream import Inbox, Outbox
from tests.support import explained, finding

MIB = 2**20


@pytest.fixture(autouse=True, scope="module")
def everything_spills():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spill, "ALLOWANCE", -1)
        patch.setattr(spill, "SMALLEST", 1)
        yield


@given(drawn.arrays(drawn.floating_dtypes(endianness="=") | drawn.boolean_dtypes(), drawn.array_shapes(min_dims=0)))
def test_a_spilled_array_has_the_same_bits(array):
    for view in array, array.T:
        kept = spill.kept(view)
        spill.let_go()
        assert kept is not view and spill.kept(kept) is kept
        assert digests.digest(kept) == digests.digest(view)


def on_disk():
    return sum(os.fstat(file.writer.fileno()).st_blocks * 512 for file in spill._spill._files)


def test_reading_many_takes_the_memory_of_one_and_their_room_is_used_again():
    process = psutil.Process()
    memory = process.memory_info().rss
    kept = [spill.kept(np.full(2 * MIB, number, np.float32)) for number in range(32)]
    for read in digests.digest, arrays.norm, arrays.is_finite, lambda array: arrays.distance(array, kept[0]):
        assert len(list(map(read, kept))) == 32
        assert process.memory_info().rss - memory < 64 * MIB
    assert [array[-1] for array in kept] == list(range(32))
    view, disk = kept[5][1:], on_disk()
    for size in 2 * MIB, MIB + 7, 3 * MIB:
        kept.clear()
        kept += (spill.kept(np.full(size, -1, np.float32)) for _ in range(62 * MIB // size))
        assert on_disk() <= disk + 16 * MIB
    assert (view == 5).all() and all((array == -1).all() for array in kept)


def test_an_array_stays_in_memory_if_the_disk_is_nearly_full(monkeypatch):
    monkeypatch.setattr(spill, "SPARED", 2**60)
    array = np.zeros(spill.FILE + 1, np.uint8)
    assert spill.kept(array) is array


def test_a_step_crosses_in_parcels_and_arrives_whole():
    tensors = {Key(Kind.WEIGHT, str(size)): np.arange(size, dtype=np.float32) for size in (1, 2 * MIB, 3, 4, MIB, 0)}
    held, inbox = {key: Held(digests.digest(array)) for key, array in tensors.items()}, Inbox("127.0.0.1", 1)

    def rank():
        outbox = Outbox(inbox.listener.address, 0)
        for step in range(3):
            outbox.send(RankStep(step, Position(), held), tensors)
        outbox.close()

    threading.Thread(target=rank).start()
    snapshots = list(inbox)
    assert [each.received for each in snapshots] == [sum(array.nbytes for array in tensors.values()), 0, 0]
    assert all(np.array_equal(snapshots[2].whole(Kind.WEIGHT)[key], array) for key, array in tensors.items())


SPILL_ALL = """
import sys
from suite.models.tiny_gpt import TinyGpt

spill = sys.modules["suite.trace.spill"]
spill.ALLOWANCE, spill.SMALLEST = -1, 1
"""


@pytest.mark.long
def test_a_run_whose_tensors_all_wait_on_disk_is_judged_the_same(project):
    rows = ["strategy=sharding", "strategy=tensor_parallel", "device=virtual precision=fp16"]
    shared = "model=tiny_gpt", "optimizer.clip=0.1", "steps=3", "timing.enabled=false"
    project.write("spilling.py", SPILL_ALL)
    plain = project.matrix(rows, *shared, "baseline.missing=record")
    spilled = project.matrix([*rows, "fault=skipped_update"], *shared, "model._target_=spilling.TinyGpt")
    for row in rows:
        assert spilled[row]["status"] == "pass", explained(spilled[row])
        assert finding(spilled[row], "drift")["brief"] == "identical"
        for check in "gradients", "update":
            assert finding(spilled[row], check)["observed"] == finding(plain[row], check)["observed"]
    assert finding(spilled["fault=skipped_update"], "update")["status"] == "fail"
