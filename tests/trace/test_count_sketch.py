"""Sketches add up, keep distances, and show a single element."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.reference import hints
from suite.trace import count_sketch
from suite.trace.arrays import distance, norm

SHAPES = st.tuples(st.integers(200, 700), st.sampled_from([512, 1000, 1024]))
SEEDS = st.integers(0, 2**32)
FEW = settings(max_examples=25)
ERRORS = {
    "dense": lambda rng, shape: rng.normal(size=shape),
    "of rank one": lambda rng, shape: np.outer(rng.normal(size=shape[0]), rng.normal(size=shape[1])),
    "constant": lambda rng, shape: np.ones(shape),
    "in one row": lambda rng, shape: np.outer(np.arange(shape[0]) == 7, np.ones(shape[1])),
    "in one column": lambda rng, shape: np.outer(np.ones(shape[0]), np.arange(shape[1]) == 7),
}


def drawn(seed, shape, count=1):
    return np.random.default_rng(seed).standard_normal((count, *shape), np.float32)


@FEW
@given(SHAPES, SEEDS)
def test_the_sketches_of_shards_and_slices_add_up(shape, seed):
    shards = drawn(seed, shape, 3)
    whole, upper = shards.sum(0), np.arange(shape[0])[:, None] < 100
    for parts in shards, [whole * upper, whole * ~upper]:
        assert distance(sum(map(count_sketch.of, parts)), whole) < 3e-7 * norm(whole)


@FEW
@given(SHAPES, SEEDS, st.sampled_from(list(ERRORS)), st.sampled_from([1.2e-5, 4.5e-3, 3.5e-2]))
def test_the_least_error_that_must_be_caught_keeps_its_size(shape, seed, kind, share):
    (right,), error = drawn(seed, shape), ERRORS[kind](np.random.default_rng(seed + 1), shape)
    wrong = (right + error * share * norm(right) / norm(error)).astype(np.float32)
    assert distance(count_sketch.of(wrong), count_sketch.of(right)) == pytest.approx(distance(wrong, right), rel=0.04)


@FEW
@given(SHAPES, SEEDS, st.floats(0, 1, exclude_max=True))
def test_a_single_element_shows_at_its_size_and_is_named(shape, seed, where):
    (right,), position = drawn(seed, shape), int(where * shape[0] * shape[1])
    wrong = right.copy()
    wrong.flat[position] += 1.2e-5 * norm(right)
    assert distance(wrong, count_sketch.of(right)) == pytest.approx(distance(wrong, right), rel=1e-2)
    assert hints.gradient(wrong, count_sketch.of(right), 2, {}).startswith(f"differs in element {position} alone")


@FEW
@given(st.integers(0, 10_000), st.integers(1, 60), st.sampled_from(count_sketch.WIDTHS), st.sampled_from([1, -1]))
def test_two_elements_in_one_column_cannot_cancel(first, rows, width, sign):
    pair = np.zeros(300_000, np.float32)
    pair[first], pair[first + rows * width] = 1, sign
    assert norm(count_sketch.of(pair)) > 0.7 * norm(pair)


def test_hints_are_those_of_whole_tensors():
    one, other, last = drawn(0, (300, 1000), 3)
    mean, sketch = (one + other) / 2, count_sketch.of
    rounded = (mean.view("u4") & 0xFFFF0000).view("f4")
    for run in (
        mean * 2,
        mean / 2,
        other,
        mean * np.float32(1.0001),
        rounded,
        mean + last,
        last,
        mean * 0,
        mean * np.inf,
    ):
        hint = hints.gradient(run, mean, 2, {0: one, 1: other}, last)
        assert hint and hint == hints.gradient(run, sketch(mean), 2, {0: sketch(one), 1: sketch(other)}, sketch(last))
