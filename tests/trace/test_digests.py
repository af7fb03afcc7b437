import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.trace.digests import FOLDED_FROM, digest, quick

LARGE = np.random.default_rng(0).standard_normal(FOLDED_FROM // 4 + 777).astype(np.float32)
PLACES = st.integers(0, LARGE.size - 1)


def test_stored_baselines_depend_on_these_values():
    counted = np.arange(100_000, dtype=np.float32)
    assert (digest(counted), quick(counted)) == ("22d660ea025bca19fcfb902b", "d414c192639bf06d0414d9c8")
    assert quick(counted[:100]) == digest(counted[:100])


@given(st.sets(st.tuples(PLACES, st.sampled_from([0, 13, 30, 31])), min_size=1, max_size=6))
def test_any_flipped_bits_change_it(flips):
    changed = LARGE.copy()
    for place, bit in flips:
        changed.view(np.uint32)[place] ^= np.uint32(1 << bit)
    assert quick(changed) != quick(LARGE)


@given(PLACES, PLACES, st.sampled_from([1, 2, 2048]))
def test_two_stretches_that_change_places_change_it(one, other, length):
    one, other = (place // length * length for place in (one, other))
    changed = LARGE.copy()
    if one != other and max(one, other) + length <= LARGE.size:
        changed[one : one + length], changed[other : other + length] = LARGE[other:][:length], LARGE[one:][:length]
        assert quick(changed) != quick(LARGE)


@pytest.mark.parametrize("change", [np.negative, lambda each: each.view(np.int32), lambda each: each.reshape(1, -1)])
def test_signs_type_and_shape_count(change):
    assert quick(change(LARGE)) != quick(LARGE)


def test_the_layout_in_memory_does_not():
    matrix = LARGE[: 256 * 256].reshape(256, 256)
    unaligned = np.frombuffer(b"\0" + matrix.tobytes(), np.float32, offset=1).reshape(matrix.shape)
    assert quick(np.asfortranarray(matrix)) == quick(unaligned) == quick(matrix)
