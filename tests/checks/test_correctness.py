import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite import checks
from suite.checks import data
from suite.checks.outcome import decide
from suite.schema import storage
from suite.schema.record import Arithmetic, Divergence, Effect, Failure, Note, Resumed, Rewrite, Setup, Traits
from tests.records import STEPS, baseline_of, comparison, healthy, with_comparison, with_step, with_steps

CHECKS = ["completion", "finite", "data", "replicas", "loss", "gradients", "buffers", "update", "resume", "drift"]


def first(record, check=None):
    return next(each for each in checks.judge(record, None) if check in (None, each.check))


def outcome(record):
    return decide(record, None).status


def where(finding):
    return finding.check, finding.status, finding.step, finding.rank, finding.tensor


def test_a_healthy_record_passes_and_every_check_leaves_a_finding():
    assert outcome(healthy()) == "pass"
    assert {*CHECKS, "step_time", "memory", "straggler"} == {each.check for each in checks.judge(healthy(), None)}


@given(rank=st.integers(0, 1), kept=st.integers(0, STEPS - 1))
def test_completion_names_the_first_missing_step(rank, kept):
    ranks = healthy().ranks
    ranks[rank] = replace(ranks[rank], steps=ranks[rank].steps[:kept])
    assert where(first(healthy(ranks=ranks))) == ("completion", "fail", kept, rank, None)


def test_a_rank_that_reported_every_step_and_then_died_fails():
    assert outcome(healthy(failure=Failure("crashed", "rank", 1, "rank 1 died"))) == "fail"


@pytest.mark.parametrize(
    "failure", [Failure("killed", "rank", None, "SIGTERM"), Failure("crashed", "perturbed", None, "died")]
)
def test_a_run_that_ended_through_no_fault_of_its_own_is_an_error(failure):
    assert outcome(healthy(failure=failure)) == "error"


@given(loss=st.sampled_from([math.nan, math.inf, -math.inf]), rank=st.integers(0, 1), step=st.integers(0, STEPS - 1))
def test_finite_names_the_step_and_rank(loss, rank, step):
    assert where(first(with_step(healthy(), rank, step, loss=loss))) == ("finite", "fail", step, rank, None)


def test_an_overflow_passes_only_if_every_rank_skips():
    overflow = {"overflow": True, "non_finite": (("gradient", "w"),)}
    one = with_step(healthy(), 1, 3, **overflow)
    assert where(first(one)) == ("finite", "fail", 3, 1, None)
    assert outcome(with_step(one, 0, 3, **overflow)) == "pass"
    assert outcome(with_step(one, 0, 3, overflow=True, non_finite=(("weight", "w"),))) == "fail"


def test_a_run_that_overflows_at_every_step_proves_nothing():
    record = healthy()
    for rank in 0, 1:
        record = with_steps(record, rank, lambda step: {"overflow": True})
    assert outcome(record) == "error"


@pytest.mark.parametrize("samples", [(16, 18, 20, 22), (17, 19, 21), (17, 19, 21, 99), (17, 19, 21, 23, 23)])
def test_data_must_be_disjoint_and_whole(samples):
    assert where(first(with_step(healthy(), 1, 2, samples=samples)))[:3] == ("data", "fail", 2)


@pytest.mark.parametrize(("alike", "status"), [({3}, "pass"), (set(range(10)), "fail")])
def test_a_script_may_feed_its_ranks_the_same_between_steps_on_their_own_samples(alike, status):
    record = healthy(setup=Setup(traits=Traits(script=True)))
    for rank in 0, 1:
        record = with_steps(record, rank, lambda each: {"inputs": "noise"} if each.step in alike else {})
    assert data.check(record)[0].status == status


def test_replicas_that_start_apart_come_before_their_effects():
    record = healthy(divergences=[Divergence(-1, "weight", "w", ((0,), (1,)))])
    finding = first(with_comparison(record, "gradients", distance=1.0))
    assert where(finding) == ("replicas", "fail", 0, 1, "w")
    assert "not broadcast" in finding.message


@pytest.mark.parametrize("check", ["loss", "gradients", "buffers", "update"])
@given(error=st.floats(1.01e-5, 1e30) | st.sampled_from([math.nan, math.inf]), step=st.integers(0, STEPS - 1))
def test_any_error_over_the_floor_fails_at_its_step(check, error, step):
    assert where(first(with_comparison(healthy(), check, step, distance=error)))[:4] == (check, "fail", step, 1)


@given(error=st.floats(0, 1e-5))
def test_rounding_passes(error):
    assert outcome(with_comparison(healthy(), "gradients", distance=error)) == "pass"


@pytest.mark.parametrize(
    ("error", "perturbed_run", "expected"),
    [(1e-4, 0, "fail"), (1e-4, 1e-4, "pass"), (1e-2, 1e-4, "fail"), (1e-2, 2e-2, "error"), (1, 2e-2, "fail")],
)
def test_the_float64_repeat_widens_the_limit_until_it_is_blind(error, perturbed_run, expected):
    assert outcome(with_comparison(healthy(), "gradients", distance=error, rounding=perturbed_run)) == expected


def test_the_wire_format_sets_the_limit_of_gradients_alone():
    record = healthy(setup=Setup(arithmetic=Arithmetic(wire="fp16")))
    assert outcome(with_comparison(record, "gradients", distance=1e-3)) == "pass"
    assert outcome(with_comparison(record, "gradients", distance=1e-2)) == "fail"
    assert outcome(with_comparison(record, "update", distance=1e-3)) == "fail"


def test_a_zero_gradient_may_hold_noise_and_nothing_more():
    assert outcome(with_comparison(healthy(), "gradients", distance=1e-8, norm=1e-9, noise=1e-4)) == "pass"
    assert outcome(with_comparison(healthy(), "gradients", distance=1e-2, norm=1e-9, noise=1e-4)) == "fail"


def test_a_loss_that_gives_no_gradient_is_inconclusive():
    kept = [each for each in healthy().comparisons if each.check != "gradients"]
    record = healthy(comparisons=[*kept, comparison("gradients", norm=1e-9, noise=1e-4)])
    assert (first(record, "gradients").status, outcome(record)) == ("inconclusive", "error")


@pytest.mark.parametrize("changes", [{"compared_steps": STEPS - 1}, {"comparisons": []}])
def test_missing_evidence_never_passes(changes):
    assert outcome(healthy(**changes)) == "error"


def test_a_collective_in_the_loss_is_named_and_is_no_failure():
    record = with_comparison(
        healthy(notes=[Note(Effect.UNVERIFIED, "all_reduce at loss.py:7", ("gradients",))]), "gradients", distance=0.4
    )
    assert outcome(record) == "error"
    assert "all_reduce at loss.py:7" in first(record, "gradients").message


def test_resume_and_rewrite_can_fail():
    resumed = healthy("verify.resume=true", resumed=Resumed(5, [(5, 1, "moment1", "w")]))
    assert where(first(resumed)) == ("resume", "fail", 5, 1, "w")
    assert first(healthy(rewrites=[Rewrite("recompute", "operators", 0, 0)])).check == "rewrite"


@given(
    st.lists(st.tuples(st.sampled_from(["loss", "gradients", "update"]), st.integers(0, 9), st.floats(), st.floats()))
)
def test_any_numbers_give_ordered_findings_that_are_strict_json(measured):
    record = healthy()
    for check, step, distance, norm in measured:
        record = with_comparison(record, check, step, distance=abs(distance), norm=abs(norm))
    findings = checks.judge(record, baseline_of(healthy()))
    json.dumps([storage.plain(each) for each in findings], allow_nan=False)
    failed = [each.step for each in findings if each.status == "fail"]
    assert [each.step for each in findings[: len(failed)]] == sorted(failed)


def scaled(check, kind, hints, distance=0.5):
    """A step 3 at which each tensor is off by one of these hints."""
    own = [
        comparison(check, 3, kind=kind, tensor=f"w{n}", size=4, distance=distance, hint=h) for n, h in enumerate(hints)
    ]
    return [each for each in healthy().comparisons if (each.check, each.step) != (check, 3)] + own


HALF = "is 0.50 times the reference"


@pytest.mark.parametrize(
    ("comparisons", "headline"),
    [
        (scaled("gradients", "gradient", [HALF] * 3), f"every gradient {HALF}"),
        (scaled("update", "update", [HALF] * 2), f"every weight's update {HALF}"),
        (scaled("gradients", "gradient", [HALF, HALF, ""]), f"the gradient of w0 on rank 1 {HALF}"),
        (scaled("gradients", "gradient", [HALF]), f"the gradient of w0 on rank 1 {HALF}"),
        (
            [*scaled("gradients", "gradient", [HALF] * 2), comparison("gradients", 3)],
            f"the gradient of w0 on rank 1 {HALF}",
        ),
        (
            [*scaled("gradients", "gradient", [HALF] * 2), comparison("loss", 3, distance=0.5, hint="is 1, not 2")],
            f"the loss on rank 1 is 1, not 2, and every gradient {HALF}",
        ),
    ],
)
def test_a_factor_that_all_tensors_share_is_named_once(comparisons, headline):
    assert checks.judge(healthy(comparisons=comparisons), None)[0].message == headline


def test_ranks_whose_learning_rates_differ_are_said_to_before_any_weight():
    divergences = [Divergence(3, kind, name, ((0,), (1,))) for kind, name in [("weight", "w"), ("learning rate", "")]]
    record = with_comparison(healthy(divergences=divergences), "update", 3, distance=0.5)
    assert checks.judge(record, None)[0].message.startswith("the ranks' learning rates differ")
