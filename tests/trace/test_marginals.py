import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.trace.marginals import Marginals, apart

SHAPES = st.lists(st.sampled_from([1, 2, 3, 5, 16, 96, 256]), min_size=1, max_size=3).filter(
    lambda shape: math.prod(shape) <= 30_000
)


def drawn(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@settings(max_examples=40)
@given(SHAPES, st.data())
def test_every_equal_slice_agrees_with_its_whole(shape, data):
    dim, parts = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.sampled_from([2, 3, 8]))
    shape[dim] *= parts
    whole = drawn(shape)
    for part in np.split(whole, parts, dim):
        assert apart(Marginals.of(part), Marginals.of(whole)) < 1e-12


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("cut", [slice(None), slice(128, 256)])
def test_a_distance_is_known_to_a_factor_of_two(seed, cut):
    whole = drawn((4, 16, 512), seed)
    part = (whole + 1e-3 * drawn(whole.shape, seed + 100))[..., cut]
    assert 0.5e-3 < apart(Marginals.of(part), Marginals.of(whole)) < 2e-3


@pytest.mark.parametrize("change", [np.transpose, np.flipud, lambda array: np.where(array == array.max(), 0, array)])
def test_rearranged_values_and_a_single_one_show(change):
    array = drawn((32, 32))
    assert apart(Marginals.of(change(array)), Marginals.of(array)) > 1e-2


def test_terms_add_up():
    one, another = drawn((4, 8)), drawn((4, 8), 1)
    assert apart(Marginals.of(one) * 2 + Marginals.of(another), Marginals.of(2 * one + another)) < 1e-12


def test_a_mask_agrees_with_itself_and_a_nan_with_nothing():
    mask = np.triu(np.full((4, 4), -np.inf), 1)
    assert apart(Marginals.of(mask), Marginals.of(mask)) == 0
    assert apart(Marginals.of(np.array([1, np.nan])), Marginals.of(np.array([1.0, 0]))) == math.inf


@pytest.mark.parametrize("shape", [(2, 4), (3, 8), (32,), (8, 8)])
def test_other_shapes_cannot_be_compared(shape):
    assert apart(Marginals.of(drawn(shape)), Marginals.of(drawn((4, 8)))) is None


def test_a_large_tensor_takes_a_few_kilobytes():
    assert sum(map(len, Marginals.of(np.ones((2, 512, 1024), np.float32)).sums)) < 4096
