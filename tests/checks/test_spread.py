"""`drift` for code that does not repeat its own numbers."""

import math
import random

import pytest

from suite.checks import drift
from suite.checks.drift import spread
from tests.records import baseline_of
from tests.traces import Run


def unrepeatable(seed, run=None, scatter=0.15):
    """A record, with the spread of launches whose losses and tensors each scatter by that much."""
    rng, launches = random.Random(seed), []
    for _ in range(spread.LAUNCHES):
        launch = (run or Run()).other_bits(0)
        for prefix in "loss", "gradient", "update":
            factors = [math.exp(rng.gauss(0, scatter)) for _ in launch.losses]
            launch = launch.scaled(prefix, factors.__getitem__)
        launches.append(launch)
    return launches[0].record(repeatable=False, spread=spread.of([each.trace() for each in launches]))


def judged(record, old):
    return drift.check(record, baseline_of(old))[0]


def test_newly_unrepeatable_fails():
    finding = judged(unrepeatable(0), Run().record(repeatable=True))
    assert (finding.status, finding.brief) == ("fail", "not repeatable")
    assert "was a seed dropped?" in finding.message


def test_unchanged_code_lies_within_its_spread():
    assert {judged(unrepeatable(seed), unrepeatable(1000 + seed)).brief for seed in range(1, 100)} == {"within spread"}


@pytest.mark.parametrize("old", [unrepeatable(1), Run().record()], ids=["unrepeatable", "not known"])
def test_a_change_beyond_the_spread_fails(old):
    finding = judged(unrepeatable(2, Run().scaled("update", 100)), old)
    assert (finding.status, finding.step) == ("fail", 0)
    assert "the typical update tensor is" in finding.message


def test_the_runs_own_spread_never_makes_it_pass():
    assert judged(unrepeatable(2), unrepeatable(1, scatter=1e-4)).status == "fail"
    assert judged(unrepeatable(2), Run().record()).status == "inconclusive"


def test_what_repeats_exactly_is_still_held_tightly():
    old = Run().with_("learning rate Adam", "saved last.pdopt")
    finding = judged(unrepeatable(2, old.scaled("learning rate", 1.01, start=8)), unrepeatable(1, old))
    assert (finding.status, finding.step) == ("fail", 8)
    assert "no longer saved" in judged(unrepeatable(2, Run().with_("learning rate Adam")), unrepeatable(1, old)).message


def test_where_launches_differ_only_by_rounding_one_tensor_that_turns_is_named():
    turned = Run().changed("gradient b", lambda each: each._replace(first=-each.first))
    finding = judged(unrepeatable(2, turned, scatter=1e-4), unrepeatable(1, scatter=1e-4))
    assert (finding.status, finding.step, finding.tensor) == ("fail", 0, "b")
    assert judged(unrepeatable(2, scatter=1e-4), unrepeatable(1, scatter=1e-4)).brief == "within spread"


def test_adding_a_seed_is_no_change():
    assert judged(Run().record(repeatable=True), unrepeatable(1)).status == "pass"
