import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.checks import limits
from suite.reference import compare, hints
from suite.trace.arrays import distance, norm, sketch
from suite.trace.digests import digest
from suite.trace.kinds import Key, Kind
from suite.trace.mesh import Position
from suite.trace.placements import Shard
from suite.trace.steps import Held, RankStep, Snapshot

RNG = np.random.default_rng(0)
OWN = {rank: RNG.normal(size=(8, 6)).astype("f4") for rank in (0, 1)}
MEAN = (OWN[0] + OWN[1]) / 2
LAST = RNG.normal(size=(8, 6)).astype("f4")
KEY = Key(Kind.WEIGHT, "w")


def snapshot(*held):
    frames = [RankStep(0, Position(), {KEY: Held(digest(array), (cut,) if cut else ())}) for array, cut in held]
    return Snapshot(frames, {digest(array): array for array, _ in held})


@pytest.mark.parametrize(
    ("run", "hint"),
    [
        (MEAN * 2, "exactly 2.00 times the reference, the world size: summed, not averaged?"),
        (MEAN / 2, "averaged twice?"),
        (OWN[1], "equals rank 1's own gradient: left out of the reduction?"),
        (MEAN * np.float32(1.0001), "1.00010 times"),
        ((MEAN.view("u4") & 0xFFFF0000).view("f4"), "bfloat16"),
        (MEAN + LAST, "not cleared?"),
        (LAST, "a stale buffer?"),
        (MEAN * 0, "is zero"),
        (MEAN * np.inf, "NaN or infinity"),
    ],
)
def test_a_hint_says_what_the_numbers_suggest(run, hint):
    assert hint in hints.gradient(run, MEAN, 2, OWN, LAST)


def test_a_single_number_is_shown_beside_the_references():
    assert hints.general(np.array(0.002), np.array(0.001)) == "is 0.002, and the reference's 0.001"


def test_no_hint_is_made_up():
    assert hints.gradient(RNG.normal(size=(8, 6)).astype("f4"), MEAN, 2, OWN, LAST) == ""


@pytest.mark.parametrize("axis", [-2, -1])
def test_slices_are_joined_and_the_wrong_one_is_blamed(axis):
    cuts = [Shard.even("mp", axis, MEAN.shape[axis] // 2, number, 2) for number in (0, 1)]
    assert np.array_equal(snapshot(*((cut.of(MEAN), cut) for cut in cuts)).named(Kind.WEIGHT)["w"], MEAN)
    swapped = snapshot((cuts[0].of(MEAN), cuts[0]), (cuts[0].of(MEAN), cuts[1]))
    found = compare.tensor("buffers", swapped, KEY, compare.constant(MEAN))
    assert (found.rank, limits.error(found) > 0.5) == (1, True)


def test_an_update_is_judged_on_the_move_and_forgives_only_rare_rounding():
    old = np.ones(1000, "f4")
    new = old - np.float32(1e-5)

    def error(end):
        return limits.error(
            next(compare.update(snapshot((end, None)), snapshot((old, None)), {"w": old}, {"w": new}, {}))
        )

    one_flip = new.copy()
    one_flip[3] = np.nextafter(new[3], np.float32(2))
    assert error(one_flip) == 0
    assert error(old) == pytest.approx(1)
    assert error(np.nextafter(new, np.float32(2))) > 1e-3


@given(size=st.integers(1, 5000), seed=st.integers(0, 1000))
def test_sketches_differ_by_about_the_distance(size, seed):
    first, second = np.random.default_rng(seed).normal(size=(2, size)).astype("f4")
    apart = np.linalg.norm(np.subtract(sketch(first)[1:], sketch(second)[1:])) / 8**0.5
    assert 0.1 < apart / distance(first, second) < 3
    assert sketch(first)[0] == pytest.approx(norm(first))


@given(seed=st.integers(0, 1000), rate=st.floats(1e-4, 1e-2))
def test_another_devices_decay_is_forgiven_and_a_decay_that_is_a_tenth_off_is_not(seed, rate):
    random, decay = np.random.default_rng(seed), np.float32(rate * 0.1)
    old, step = random.normal(1, 0.1, 1000).astype("f4"), random.normal(0, rate, 1000).astype("f4")

    def error(end, foreign):
        ran, new = snapshot((end, None)), {"w": old - decay * old + step}
        return limits.error(next(compare.update(ran, snapshot((old, None)), {"w": old}, new, {}, foreign=foreign)))

    assert error(old * (1 - decay) + step, True) == 0
    assert error(old * (1 - decay * np.float32(0.9)) + step, True) > 100 * limits.FLOOR["fp32"]
