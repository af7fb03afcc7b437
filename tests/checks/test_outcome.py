"""One function decides a case: `run`, `gate`, `check` and `promote` cannot disagree."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.checks import outcome, policy
from suite.gate import job, recheck
from suite.schema.record import Absence, Effect, Failure, Note
from suite.schema.results import CaseFolder
from suite.schema.verdict import ADVISORY, CHECKS, Origin
from tests.records import MIB, baseline_of, healthy, with_comparison, with_step

CRASHED = Absence("the other version did not finish")


def unverified(record, *checks, step=0):
    return replace(record, notes=[*record.notes, Note(Effect.UNVERIFIED, "a copy died", checks, step)])


def under(record, changes):
    return replace(record, case=policy.applied(record.case, changes))


EVENTS = {
    "wrong": lambda record: with_comparison(record, "gradients", 3, distance=0.5),
    "unverified": lambda record: unverified(record, "loss", "gradients"),
    "unverified late": lambda record: unverified(record, "gradients", step=5),
    "accepted": lambda record: under(record, {"accept": ["loss", "gradients"]}),
    "accepted in vain": lambda record: replace(record, own_limits={"accept": ["loss", "gradients"]}),
    "required": lambda record: under(record, {"baseline.missing": "error"}),
    "other crashed": lambda record: replace(under(record, {"against": "main"}), other_absence=CRASHED, absence=CRASHED),
    "stopped": lambda record: replace(record, stopped="Stopped by SIGTERM."),
    "crashed": lambda record: replace(record, failure=Failure("crashed", "rank", 1, "died")),
    "reference died": lambda record: replace(record, failure=Failure("crashed", "reference", None, "died")),
    "bigger": lambda record: with_step(record, 0, 9, peak=1500 * MIB),
    "generous": lambda record: under(record, {"memory.threshold": 100}),
    "resume": lambda record: under(record, {"verify.resume": True}),
}


def after(*events):
    record = healthy()
    for event in events:
        record = EVENTS[event](record)
    return record


@settings(max_examples=150)
@given(st.lists(st.sampled_from(list(EVENTS)), unique=True, max_size=4), st.booleans())
def test_every_command_gives_the_same_verdict(tmp_path_factory, events, has_baseline):
    record, folder = after(*events), CaseFolder(tmp_path_factory.mktemp("case"), "0123")
    baseline = baseline_of(healthy(), origin=Origin("file", "it.json")) if has_baseline else None
    ours = SimpleNamespace(case=record.case)
    stages = job.Stages(job.Job(mock.Mock(ours=ours), "", folder, "", "suite run", 1), None, None, None, None)
    stages._baseline = baseline
    ran = stages._result(record)
    folder.save(ran)
    with mock.patch.multiple(recheck, links=mock.Mock(root=lambda _: "", case=lambda *_: ""), promotions=mock.DEFAULT):
        recheck.promotions.choose.return_value = None
        checked = recheck._again(mock.Mock(), folder, [])
    assert replace(checked.verdict, link=None) == ran.verdict

    verdict, objection = ran.verdict, outcome.objection(folder.record())
    if verdict.status == "pass":
        assert objection is None
        assert {f.check for f in verdict.findings if f.status == "inconclusive" and f.correctness} <= {
            *record.case.accept
        }
    if any(each.status == "fail" and each.check not in ADVISORY for each in verdict.findings) or record.stopped:
        assert objection
    if verdict.status == "error" and not (record.own_limits or record.case.asks_for_comparison):
        assert objection


@pytest.mark.parametrize(
    ("events", "status", "promotable"),
    [
        ((), "pass", True),
        (("unverified",), "error", False),
        (("unverified", "accepted"), "pass", True),
        (("unverified", "accepted in vain"), "error", True),
        (("wrong", "accepted"), "fail", False),
        (("wrong", "unverified late", "accepted"), "fail", False),
        (("required",), "error", True),
        (("other crashed",), "error", True),
        (("stopped", "accepted"), "error", False),
        (("stopped", "wrong"), "fail", False),
        (("reference died", "accepted"), "error", False),
    ],
)
def test_no_pass_without_the_evidence(events, status, promotable):
    record = after(*events)
    assert (outcome.decide(record, None).status, outcome.objection(record) is None) == (status, promotable)


def test_a_difference_that_proves_nothing_is_still_shown():
    verdict = outcome.decide(after("wrong", "unverified"), None)
    found = verdict.finding("gradients")
    assert (found.status, found.observed, found.step, found.tensor) == ("inconclusive", 0.5, 3, "w")
    assert verdict.remedy[-1] == "accept: [loss, gradients]"


def test_a_promoted_run_is_no_stand_in_for_a_version_that_crashed():
    assert outcome.decide(after("other crashed"), baseline_of(healthy())).status == "error"


def test_accept_knows_every_check():
    assert {each.check for each in outcome.decide(healthy(), None).findings} <= set(CHECKS)
