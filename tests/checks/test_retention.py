from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from suite.checks import anchored
from suite.checks.limits import Tolerance
from suite.checks.retention import WHOLE_STEPS, Retention
from tests.records import comparison, healthy

STEPS, TENSORS = WHOLE_STEPS + 8, 6
SPOTS = st.tuples(st.integers(WHOLE_STEPS - 2, STEPS - 1), st.integers(0, TENSORS - 1))
ODDITIES = st.fixed_dictionaries(
    {"distance": st.sampled_from([1e-6, 1e-3, 0.5, float("nan")])},
    optional={"rounding": st.sampled_from([1e-3, 0.2]), "parts": st.just(1e6), "noise": st.just(1.0)},
)


@given(st.dictionaries(SPOTS, ODDITIES, max_size=5))
def test_thinning_changes_no_verdict_and_nothing_of_the_first_failing_step(odd):
    everything, thinning = [], Retention(Tolerance.of(healthy()))
    for step in range(STEPS):
        compared = [comparison("gradients", step, tensor=f"w{n}", **odd.get((step, n), {})) for n in range(TENSORS)]
        everything += compared
        thinning.add(step, compared)

    def first_step(comparisons):
        found = anchored.check(replace(healthy(), comparisons=comparisons), "gradients")
        return [(each.status, each.step, each.tensor) for each in found if each.step == found[0].step]

    assert first_step(thinning.kept) == first_step(everything)
    assert len(thinning.kept) < len(everything)
