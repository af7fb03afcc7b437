from dataclasses import replace

import pytest

from suite.checks import outcome
from suite.checks.drift import RECORD_AGAIN
from suite.checks.miniature import PART
from suite.report import junit, markdown
from suite.schema.course import Course, Shortening
from suite.schema.record import Effect, Failure, Note, Setup, Summary, Traits
from suite.schema.verdict import Verdict
from suite.store import baseline_files
from tests.records import STEPS, baseline_of, healthy, with_comparison, with_steps

WHOLE = Course(starts=(0, 4, 8), epochs=3, evaluations=(4, 8, 10), saves=(4, 8))
CANNOT = Note(Effect.NOT_APPLICABLE, "the script cannot live with short data sets", (PART,))


def small(course=WHOLE, score=0.5, **changes):
    record = healthy(setup=Setup(shortening=Shortening(steps=STEPS)))
    trace = replace(record.trace, summaries={"metric score": [Summary(4, score, score, -score, 0.0)]})
    return replace(record, **{"ranks": [replace(r, course=course) for r in record.ranks], "trace": trace} | changes)


def job(miniature):
    return healthy(miniature=miniature, patches={"capture": ["DataLoader.__init__"]})


def crashed(**changes):
    return small(Course(starts=(0,), epochs=1), failure=Failure("crashed", "rank", 1, "rank 1 raised"), **changes)


def test_a_failure_names_the_miniature_and_its_epoch():
    verdict = outcome.decide(job(with_comparison(small(), "gradients", 5, distance=0.5)), None)
    first = verdict.findings[0]
    assert (verdict.status, first.check, first.miniature, first.epoch, first.step) == ("fail", "gradients", True, 1, 5)
    assert first.message.startswith("in epoch 1 of the miniature, the gradient of w on rank 1")
    assert outcome.objection(job(with_comparison(small(), "gradients", 5, distance=0.5)))


def test_every_report_says_how_far_the_job_was_followed():
    verdict = Verdict.of([outcome.decide(job(small(replace(WHOLE, evaluations=()))), None)], [])
    for report in markdown.render(verdict).partition("<details>")[0], junit.render(verdict):
        assert "through 3 epochs, 0 evaluations and 2 saves. No evaluation was reached" in report


def test_a_crash_fails_unless_the_script_cannot_live_with_short_sets():
    assert outcome.decide(job(crashed()), None).status == "fail"
    verdict = outcome.decide(job(crashed(notes=[CANNOT])), None)
    assert (verdict.status, verdict.warnings) == ("pass", [])
    assert CANNOT.text in verdict.followed.text


LESS = {
    "cannot": crashed(notes=[CANNOT]),
    "none": None,
    "one epoch": small(replace(WHOLE, epochs=1)),
    "no evaluation": small(replace(WHOLE, evaluations=())),
    "copies lost": small(notes=[Note(Effect.UNVERIFIED, "the copy ended", ("loss", "gradients"), 4)]),
}


@pytest.mark.parametrize("name", LESS)
def test_getting_less_far_is_unverified_only_where_the_baseline_got_further(name):
    record = job(LESS[name])
    assert outcome.decide(record, None).status == outcome.decide(record, baseline_of(record)).status == "pass"
    verdict = outcome.decide(record, baseline_of(job(small())))
    assert (verdict.status, "got further" in verdict.reason) == ("error", True)


def test_a_difference_that_a_copy_measured_is_not_waved_through():
    doubted = small(notes=[Note(Effect.UNVERIFIED, "it draws", ("gradients",), 4)])
    assert outcome.decide(job(with_comparison(doubted, "gradients", 5, distance=0.5)), None).status == "error"


def test_a_change_to_evaluation_alone_is_red_against_a_file_until_that_is_exported_again(tmp_path):
    changed = job(small(score=0.4))
    path, _ = baseline_files.write(tmp_path, baseline_of(job(small())))
    first = outcome.decide(changed, baseline_files.read(path)).findings[0]
    assert (first.check, first.status, first.miniature, first.tensor) == ("drift", "fail", True, "score")
    assert baseline_files.write(tmp_path, baseline_of(changed)) == (path, True)
    assert outcome.decide(changed, baseline_files.read(path)).finding("drift").brief == "identical"


def test_a_baseline_with_no_miniature_serves_for_the_rest():
    verdict = outcome.decide(job(small()), baseline_of(healthy()))
    assert (verdict.status, verdict.finding("drift").brief) == ("pass", "identical")
    assert [RECORD_AGAIN in each and "holds no miniature" in each for each in verdict.warnings] == [True]


@pytest.mark.parametrize(("score", "status"), [(0.5, "pass"), (0.4, "fail")])
def test_miniatures_of_unequal_length_are_compared_as_far_as_both_go(score, status):
    baseline = baseline_of(job(small()))
    trace = baseline.miniature.trace
    shorter = replace(trace, digests=trace.digests[:7], losses={rank: each[:7] for rank, each in trace.losses.items()})
    baseline = replace(baseline, miniature=replace(baseline.miniature, trace=shorter))
    assert outcome.decide(job(small(score=score)), baseline).finding("drift").status == status


@pytest.mark.parametrize(("steps", "status"), [({3}, "pass"), ({3, 7}, "pass"), ({4, 5, 6, 7}, "fail")])
def test_padding_may_give_two_ranks_the_same_batch_but_not_the_same_epoch(steps, status):
    record = small(setup=Setup(traits=Traits(script=True), shortening=Shortening()))
    first = record.ranks[0].steps
    record = with_steps(record, 1, lambda each: {"samples": first[each.step].samples} if each.step in steps else {})
    assert outcome.decide(job(record), None).finding("data").status == status
