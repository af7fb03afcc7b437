from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.checks import drift
from tests.records import STEPS, baseline_of, healthy


def judged(baseline=None, repeatable=None, **trace):
    moved = replace(healthy().trace, digests=["other"] * STEPS, **trace)
    return drift.check(healthy(trace=moved, repeatable=repeatable), baseline or baseline_of(healthy()))[0]


def losses(by, steps):
    old = healthy().trace.losses
    return old | {1: [loss + by * (step in steps) for step, loss in enumerate(old[1])]}


def summaries(step, **changes):
    old = healthy().trace.summaries["gradient w"]
    return {"gradient w": [each._replace(**changes) if each.step == step else each for each in old]}


def test_the_same_bits_are_identical():
    assert drift.check(healthy(), baseline_of(healthy()))[0].message.startswith("identical")


def test_rounding_passes_and_says_so():
    finding = judged(losses=losses(1e-6, range(STEPS)), summaries=summaries(3, norm=1.000002))
    assert (finding.status, finding.message[:13]) == ("pass", "rounding only")


@given(st.sets(st.integers(0, STEPS - 1), min_size=1))
def test_one_differing_step_fails_and_so_do_all_but_one(steps):
    finding = judged(losses=losses(1e-3, steps))
    assert (finding.status, finding.step, finding.rank) == ("fail", min(steps), 1)


@pytest.mark.parametrize("change", [{"norm": 1.001}, {"first": 0.501}, {"norm": float("nan")}])
def test_a_tensor_that_moves_is_named(change):
    finding = judged(summaries=summaries(4, **change))
    assert (finding.status, finding.step, finding.tensor) == ("fail", 4, "w")


def test_only_the_baselines_envelope_widens_the_limit():
    wide = [1e-3] * STEPS
    assert judged(losses=losses(1e-3, [5]), loss_envelope=wide).status == "fail"
    baseline = baseline_of(healthy(trace=replace(healthy().trace, loss_envelope=wide)))
    assert judged(baseline, losses=losses(1e-3, [5])).status == "pass"


def test_a_short_run_is_never_compared_on_shared_steps():
    short = healthy(ranks=[replace(rank, steps=rank.steps[:5]) for rank in healthy().ranks])
    assert drift.check(short, baseline_of(healthy()))[0].status == "skipped"


def test_an_edited_setting_is_named():
    finding = drift.check(healthy("optimizer.lr=0.002"), baseline_of(healthy()))[0]
    assert finding.status == "fail"
    assert "optimizer.lr is 0.002, was 0.001" in finding.message


def test_code_that_differs_from_itself_is_not_blamed():
    assert judged(repeatable=False, losses=losses(1, [0])).status == "inconclusive"
