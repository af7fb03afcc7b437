"""The policy that holds, and what a pass says of itself."""

from dataclasses import replace

import pytest

from suite.checks import outcome, policy
from suite.schema.record import Method, Setup
from tests.records import MIB, baseline_of, composed, healthy, with_step, with_steps

EVERY_KEY = (*policy.DEFAULTS, *policy.LOCAL)


def judged(record, baseline=None):
    return outcome.decide(record, baseline)


def after(*overrides, before=()):
    return judged(healthy(*overrides, other_limits=policy.of(composed(*before), EVERY_KEY)))


def test_the_defaults_are_the_configs():
    assert policy.of(composed()) == policy.DEFAULTS


@pytest.mark.parametrize(
    ("override", "before", "words"),
    [
        ("memory.threshold=10", (), "memory.threshold=10 lets peak memory grow by 1,000%; the other version has 10%."),
        ("timing.threshold=0.5", (), "lets a step slow down by 50%; the other version has 5%."),
        ("timing.enabled=false", (), "timing.enabled=false turns step_time off"),
        ("timing.budget=1", (), "timing.budget=1 gives step_time 1 seconds"),
        ("timing.steps=5", (), "times fewer steps"),
        ("accept=[loss]", (), "accept=[loss] lets those checks stay unverified; the other version has []."),
        ("timeout=900", (), "hang for 900 seconds"),
        ("verify.steps=2", (), "only 2 of 10 steps"),
        ("verify.reference=none", (), "turns off every check against the reference"),
        ("verify.resume=false", ("verify.resume=true",), "turns resume off; the other version has true."),
        ("baseline.missing=ignore", (), "pass with no baseline"),
        ("baseline.dir=null", ("baseline.dir=baselines",), "files unread"),
    ],
)
def test_a_loosened_limit_is_said_in_words_and_a_tightened_one_is_not(override, before, words):
    (warning,) = after(override, before=before).warnings
    assert words in warning
    assert after(*before, before=[override]).warnings == []
    assert after(override, before=[override]).warnings == []


def test_an_override_that_reaches_both_versions_is_held_against_the_baseline():
    record = healthy("memory.threshold=10", other_limits=policy.of(composed("memory.threshold=10")))
    (warning,) = judged(record, baseline_of(healthy())).warnings
    assert warning.endswith("the baseline was recorded with 10%.")
    assert judged(record).notes == ["memory.threshold=10 lets peak memory grow by 1,000%; the default is 10%."]


def test_the_defaults_stand_in_where_nothing_else_is_known():
    record = healthy("memory.threshold=10", "timing.enabled=false")
    assert len(judged(record).warnings) == 1
    warnings = judged(record, baseline_of(healthy(), limits={})).warnings
    assert [each.partition("; ")[2] for each in warnings] == ["the default is 10%.", "the default is true."]


def test_the_checks_that_did_not_run_are_listed_with_their_reasons():
    assert judged(healthy()).unchecked == {"resume": "verify.resume is off"}
    unchecked = judged(healthy(setup=Setup(Method("none")), comparisons=[])).unchecked
    assert unchecked.keys() == {"loss", "gradients", "buffers", "update", "resume"}


def test_a_resume_that_was_asked_for_and_not_made_is_an_error():
    verdict = judged(healthy("verify.resume=true"))
    assert verdict.status == "error"
    assert "verify.resume=true cannot be honoured" in verdict.reason


def test_ranks_that_get_the_same_input_cannot_show_a_missing_exchange():
    same = healthy()
    for rank in range(2):
        same = with_steps(same, rank, lambda each: {"inputs": f"constant{each.step}"})
    assert (judged(same).status, judged(same).warnings) == ("pass", [outcome.SAME_INPUT])
    assert judged(healthy()).warnings == []
    one_model = replace(same, ranks=[replace(rank, position=same.ranks[0].position) for rank in same.ranks])
    assert judged(one_model).warnings == []


@pytest.mark.parametrize(
    ("looser", "stricter"),
    [
        ("memory.threshold=10", "memory.threshold=0.2"),
        ("timing.threshold=1", "timing.threshold=0.01"),
        ("timing.enabled=false", "timing.enabled=true"),
        ("timing.budget=1", "timing.budget=60"),
        ("timing.steps=2", "timing.steps=40"),
        ("timing.warmup=100", "timing.warmup=3"),
        ("verify.steps=1", "verify.steps=null"),
        ("verify.every=5", "verify.every=null"),
        ("verify.reference=none", "verify.reference=auto"),
        ("verify.reference=per_shard", "verify.reference=global_batch"),
        ("verify.resume=false", "verify.resume=true"),
        ("verify.resume=true", "verify.resume_world_size=1"),
        ("accept=[loss,gradients]", "accept=[loss]"),
    ],
)
def test_the_stricter_policy_holds_unless_the_key_was_typed(looser, stricter):
    loose, strict = composed(looser), composed(stricter)
    held = policy.stricter(loose, policy.of(strict))
    assert policy.of(policy.applied(loose, held)) == policy.of(strict)
    assert policy.stricter(strict, policy.of(loose)) == {}
    assert policy.stricter(loose, policy.of(strict), typed=held) == {}


def test_only_what_both_versions_accept_is_accepted():
    agreed = policy.of(composed("accept=[loss,buffers]"))
    assert policy.stricter(composed("accept=[loss,update]"), agreed) == {"accept": ["loss"]}


def test_with_no_other_version_the_baselines_limit_on_memory_holds():
    bigger = with_step(healthy("memory.threshold=100"), 0, 9, peak=1500 * MIB)
    verdict = judged(bigger, baseline_of(healthy()))
    assert (verdict.status, verdict.findings[0].check) == ("fail", "memory")
    assert "suite baseline export baselines" in verdict.remedy
    assert judged(replace(bigger, typed=("memory.threshold",)), baseline_of(healthy())).status == "pass"
    assert judged(bigger, baseline_of(healthy("memory.threshold=100"))).status == "pass"
