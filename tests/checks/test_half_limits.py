"""What half precision widens, and what it must still catch."""

from dataclasses import replace

import numpy as np
import pytest

from suite.checks import against_reference
from suite.checks.limits import Tolerance
from suite.reference import compare
from suite.reference.expected import Expected, measure
from suite.schema.record import Arithmetic, Effect, Note, Wider
from suite.trace.digests import digest
from suite.trace.kinds import MASTER, Key, Kind
from suite.trace.mesh import Position
from suite.trace.placements import FlatShard
from suite.trace.steps import Held, RankStep, Snapshot
from tests.records import comparison, healthy, with_comparison

WEIGHT, ITS_MASTER = Key(Kind.WEIGHT, "w"), Key(Kind.STATE, "w", MASTER)


def snapshot(tensors, placements=(), shards=1):
    held = {key: Held(digest(array), placements) for key, array in tensors.items()}
    ranks = [RankStep(0, Position(shard), held) for shard in range(shards)]
    return Snapshot(ranks, {digest(array): array for array in tensors.values()})


def passes(precision, comparisons):
    return Tolerance(precision, Arithmetic()).within_limits(comparisons)


def half(array):
    return array.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize(
    ("precision", "measured", "allowed", "caught"),
    [
        ("fp16", {}, 0.0039, 0.0041),
        ("bf16", {}, 0.029, 0.031),
        ("bf16", {"parts": 3.0}, 0.029, 0.031),
        ("bf16", {"parts": 8.0}, 0.06, 0.07),
        ("bf16", {"rounding": 0.005}, 0.049, 0.051),
        ("fp16", {"norm": 1e-3, "size": 100}, 0.0045e-3, 0.0047e-3),
    ],
)
def test_each_allowance_leaves_a_slightly_larger_error_caught(precision, measured, allowed, caught):
    assert passes(precision, [comparison("gradients", distance=allowed, **measured)])
    assert not passes(precision, [comparison("gradients", distance=caught, **measured)])


def test_a_scripts_comparison_is_held_to_its_own_precision():
    assert passes("fp32", [comparison("gradients", distance=0.02, precision="bf16")])
    assert not passes("fp32", [comparison("update", distance=1e-4, precision="bf16")])


@pytest.mark.parametrize("shards", [2, 16])
def test_a_small_slice_of_a_gradient_is_not_taken_to_cancel(shards):
    gradient, expected = np.array([1e-4, 1e-4, 10, 10], np.float32), Expected(buffers=[{}])
    for _ in range(shards):
        expected.add({"w": gradient}, shards)
    now = snapshot({Key(Kind.GRADIENT, "w"): gradient[:2] * 1.0001}, (FlatShard("sharding", 0, 2, (4,)),), shards)
    (measured,) = measure(now, expected, {}, {})
    assert measured.parts == pytest.approx(measured.norm)
    assert not passes("fp32", [measured])


@pytest.mark.parametrize(("factor", "right"), [(1, True), (1.01, False)])
def test_an_update_too_small_for_the_half_weight_is_judged_on_its_master(factor, right):
    old = half(np.random.default_rng(0).uniform(0.5, 1, 100))
    master = old + np.float32(1e-4 * factor)
    now = snapshot({WEIGHT: half(master), ITS_MASTER: master})
    assert np.array_equal(half(master), old)
    assert passes("fp16", compare.update(now, None, {"w": old}, {"w": old + np.float32(1e-4)}, {})) is right


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_weight_must_be_its_master_rounded_to_nearest(dtype):
    master = np.random.default_rng(0).uniform(1, 2, 100).astype(np.float32)
    steps = 2**10 if dtype == "float16" else 2**7
    for rounding, right in (np.round, True), (np.floor, False):
        now = snapshot({WEIGHT: rounding(master * steps) / steps, ITS_MASTER: master})
        assert passes("bf16", compare.update(now, None, {}, {}, {})) is right


@pytest.mark.parametrize(("factor", "right"), [(1.001, True), (1.01, False)])
def test_clipping_in_half_precision_may_round_and_no_more(factor, right):
    gradient = np.full(100, 0.5, np.float32)
    now = snapshot({Key(Kind.GRADIENT, "w"): gradient, Key(Kind.CLIPPED_GRADIENT, "w"): half(gradient / 5 * factor)})
    assert passes("fp16", compare.clipping(now, 0.2)) is right


@pytest.mark.parametrize("rounding", [0.005, 0.05])
def test_float64_decides_what_rounding_could_hide(rounding):
    record = with_comparison(healthy(), "gradients", 3, distance=0.02, rounding=rounding)
    assert any(map(Tolerance.of(record).is_doubtful, record.comparisons))

    def decided(error):
        return against_reference.check(
            replace(record, wider=Wider("fp64", [comparison("gradients", 3, distance=error)])), "gradients"
        )[0]

    assert (decided(1e-12).status, "float64" in decided(1e-12).message) == ("pass", True)
    assert (decided(1e-4).status, decided(1e-4).step, decided(1e-4).tensor) == ("fail", 3, "w")


@pytest.mark.parametrize(
    ("rounding", "error", "stopped_at", "status"),
    [(0.005, 1e-3, 3, "fail"), (0.005, 1e-3, 1, "inconclusive"), (0.005, 0, 3, "pass"), (0.05, 0, 3, "inconclusive")],
)
def test_a_wider_launch_that_was_cut_short_erases_nothing_and_settles_nothing(rounding, error, stopped_at, status):
    record = with_comparison(healthy(), "gradients", 3, distance=0.02, rounding=rounding)
    obstacle = Note(Effect.UNVERIFIED, "the copy hung", step=stopped_at)
    wider = Wider("fp64", [comparison("gradients", 2, distance=error)], obstacle)
    found = against_reference.check(replace(record, wider=wider), "gradients")[0]
    assert (found.status, "the copy hung" in found.message) == (status, status == "inconclusive")


def test_rounding_that_is_as_large_in_the_wider_launch_is_inconclusive():
    record = with_comparison(healthy(), "gradients", distance=0.02, rounding=0.05)
    record = replace(record, wider=Wider("fp64", record.comparisons))
    assert against_reference.check(record, "gradients")[0].status == "inconclusive"


def test_without_that_repeat_a_blind_limit_is_inconclusive():
    record = with_comparison(healthy(), "gradients", distance=0.02, rounding=0.05)
    assert against_reference.check(record, "gradients")[0].status == "inconclusive"
