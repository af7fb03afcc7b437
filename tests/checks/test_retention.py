import random
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from suite.checks import against_reference, charted
from suite.checks.limits import Tolerance
from suite.checks.retention import CHARTED_STEPS, Retention
from suite.report.grid import Grid
from tests.records import comparison, healthy

STEPS, TENSORS = CHARTED_STEPS + 8, 6
SPOTS = st.tuples(st.integers(CHARTED_STEPS - 2, STEPS - 1), st.integers(0, TENSORS - 1))
ODDITIES = st.fixed_dictionaries(
    {"distance": st.sampled_from([1e-6, 1e-3, 0.5, float("nan")])},
    optional={"rounding": st.sampled_from([1e-3, 0.2]), "parts": st.just(1e6), "noise": st.just(1.0)},
)


@given(st.dictionaries(SPOTS, ODDITIES, max_size=5))
def test_thinning_changes_no_finding(odd):
    everything, thinning = [], Retention(Tolerance.of(healthy()))
    for step in range(STEPS):
        compared = [comparison("gradients", step, tensor=f"w{n}", **odd.get((step, n), {})) for n in range(TENSORS)]
        everything += compared
        thinning.add(step, compared)

    def findings(comparisons):
        return against_reference.check(replace(healthy(), comparisons=comparisons), "gradients")

    def noisy(comparisons):
        return {each.tensor for each in comparisons if each.noise is not None}

    assert findings(thinning.kept) == findings(everything)
    assert noisy(thinning.kept) == noisy(everything)
    assert len(thinning.kept) < len(everything)


def test_many_tensors_keep_their_findings_and_their_chart():
    everything, thinning, draw = [], Retention(Tolerance.of(healthy())), random.Random(0).random
    for step in range(10):
        compared = [
            comparison(
                "gradients", step, tensor=f"layer{n}.w", distance=draw() * (1 if n == 700 < step * 200 else 1e-7)
            )
            for n in range(2000)
        ]
        everything += compared
        thinning.add(step, compared)
    whole, thin = healthy(comparisons=everything), healthy(comparisons=thinning.kept)
    assert against_reference.check(thin, "gradients") == against_reference.check(whole, "gradients")

    def colours(record):
        grid = Grid.of("", charted.measured("gradients", record, None), 0, None)
        return grid.first_red, [(name, [cell and cell.level for cell in cells]) for name, cells in grid.rows]

    assert colours(thin) == colours(whole)
    assert len(thinning.kept) < len(everything) / 3
