"""`drift` on a script's tensors that are mostly rounding."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.checks import drift
from suite.checks.drift import noise
from suite.schema.record import Setup, Traits
from tests.records import baseline_of
from tests.traces import SUMMARISED, Run

SCRIPT = Setup(traits=Traits(script=True))
OLD = Run().scaled("gradient c", 1e-3)
"""The terms of that gradient nearly cancel."""


def moved(label, by, start=0):
    return OLD.rounded().scaled(label, 1 + by, start)


def pair(new, old=OLD, perturbed=None):
    baseline = baseline_of(old.record(setup=SCRIPT))
    measured = perturbed and noise.of(perturbed.trace(), old.trace(), "fp32")
    return new.record(setup=SCRIPT), replace(baseline, trace=replace(baseline.trace, noise=measured))


def judged(*arguments, **options):
    found = drift.check(*pair(*arguments, **options))[0]
    return found.status, found.tensor if found.status == "fail" else None


@given(st.floats(2e-5, 3e-4))
def test_a_tensor_gets_room_for_its_measured_noise_and_no_more(by):
    perturbed = moved("gradient c", by)
    assert judged(moved("gradient c", -by)) == ("fail", "c")
    assert judged(moved("gradient c", -by), perturbed=perturbed) == ("pass", None)
    assert judged(moved("gradient c", 15 * by), perturbed=perturbed) == ("fail", "c")


def test_tensors_that_carry_signal_keep_their_limits():
    perturbed = moved("gradient c", 1e-4).scaled("gradient b", 1 + 3e-6).scaled("update c", 1.5)
    assert judged(moved("update c", 0.3), perturbed=perturbed) == ("pass", None)
    assert judged(moved("gradient b", 1.5e-5), perturbed=perturbed) == ("fail", "b")
    assert judged(moved("update a", 2e-4), perturbed=perturbed) == ("fail", "a")


def test_noise_excuses_nothing_while_training_is_identical():
    old = OLD.with_("evaluation Net")
    perturbed, changed = old.rounded().scaled("evaluation", 1.02), old.scaled("evaluation", 1.01)
    assert judged(changed.rounded(), old, perturbed) == ("pass", None)
    assert judged(changed, old, perturbed) == ("fail", "Net")


def test_a_perturbed_run_that_tips_a_relu_widens_nothing_from_there_on():
    tipped = moved("gradient a", 1e-2, start=2).scaled("update c", 1.5)
    assert noise.of(tipped.trace(), OLD.trace(), "fp32").keys() == {"update c"}
    assert judged(moved("gradient a", 1e-3, start=2), perturbed=tipped) == ("fail", "a")


@pytest.mark.parametrize(
    ("label", "by", "worth"),
    [("gradient c", 1e-4, True), ("update c", 0.5, True), ("gradient a", 1e-2, False), ("loss", 1e-3, False)],
)
def test_noise_is_measured_only_where_it_could_clear_the_run(label, by, worth):
    assert drift.may_be_noise(*pair(moved(label, by))) == worth
    assert not drift.may_be_noise(*pair(moved(label, by), perturbed=OLD))


def test_a_gradient_that_stops_or_starts_being_zero_is_a_change():
    def with_d(run, size, steps=SUMMARISED):
        return run.with_("gradient d", steps=steps).scaled("gradient d", size)

    assert judged(with_d(OLD.rounded(), 0.01)) == ("fail", "d")
    assert judged(with_d(OLD.rounded(), 0.01, steps=(0, 1)), with_d(OLD, 0.01)) == ("fail", "d")
    assert judged(with_d(OLD.rounded(), 2e-4)) == ("pass", None)  # it has only crossed the line for being left out
