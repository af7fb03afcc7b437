"""Step time, memory and stragglers, from made-up numbers: nothing here is timed."""

import math
import random
from dataclasses import replace

import pytest

from suite.checks import memory, outcome, step_time, straggler
from suite.schema.record import Launched, Setup, Timed, Traits
from tests.records import MIB, baseline_of, healthy, with_comparison, with_step, with_steps


def sequential(rng, ratio, spread, cases=1):
    ratios = []
    while not ratios or not step_time.enough(ratios, cases, 1.05, spent=0):
        ratios.append(ratio * math.exp(rng.gauss(0, spread)))
    return step_time.paired(ratios, cases).status(1.05)


@pytest.mark.parametrize(("ratio", "least", "most"), [(1.0, 0, 0), (1.05, 0, 10), (1.10, 196, 200)])
def test_repeated_looks_keep_their_error_rates(ratio, least, most):
    rng = random.Random(0)
    assert least <= sum(sequential(rng, ratio, 0.04) == "fail" for _ in range(200)) <= most


@pytest.mark.parametrize(("ratio", "most"), [(1.05, 10), (1.10, 0)])
def test_a_slower_case_seldom_passes_in_a_large_sweep(ratio, most):
    rng = random.Random(0)
    assert sum(sequential(rng, ratio, 0.04, cases=12) == "pass" for _ in range(200)) <= most


def stalling(rng, slowed):
    """The verdict on a machine on which one step in ten has a hiccup. `slowed` gives our factor at a step."""

    def launch():
        pace = rng.lognormvariate(0, 0.02)
        return [pace * rng.lognormvariate(0, 0.04) * (1 + (rng.random() < 0.1) * rng.random()) for _ in range(30)]

    pairs = []
    while not pairs or not step_time.settled(pairs, 1, 1.05, spent=0):
        pairs.append(
            [(new * slowed(step), old) for step, (new, old) in enumerate(zip(launch(), launch(), strict=True))]
        )
    return step_time.paired(step_time.of_pairs(pairs), 1).status(1.05)


@pytest.mark.parametrize(
    ("slowed", "least", "most"),
    [
        (lambda rng, step: 1, 0, 0),
        (lambda rng, step: 1 + (step % 10 == 6), 30, 30),
        (lambda rng, step: 1 + 3 * (step == 17), 30, 30),
        (lambda rng, step: 1 + 2 * (rng.random() < 0.1), 26, 30),
        (lambda rng, step: {6: 2, 7: 0.01}.get(step % 10, 1), 0, 0),  # work that has only moved
    ],
)
def test_a_stall_counts_and_the_machines_hiccups_do_not(slowed, least, most):
    rng = random.Random(0)
    assert least <= sum(stalling(rng, lambda step: slowed(rng, step)) == "fail" for _ in range(30)) <= most


def test_more_cases_make_it_harder_to_fail_and_no_harder_to_pass():
    one, many = (step_time.paired([1.0, 1.02, 0.99, 1.01], cases) for cases in (1, 50))
    assert many.low < one.low < one.ratio < one.high == many.high


def test_noise_is_inconclusive_and_states_what_could_be_seen():
    (finding,) = step_time.check(healthy(timed=Timed(ratios=[0.9, 1.3, 1.1, 1.0])), None)
    assert finding.status == "inconclusive"
    assert "smallest detectable slowdown" in finding.message
    assert finding.interval[0] < 1.05 < finding.interval[1]


def test_an_accepted_slowdown_raises_the_limit_by_that_much():
    def status(ratio):
        return step_time.check(healthy(timed=Timed(ratios=[ratio] * 6, accepted=1.3)), None)[0].status

    assert (status(1.3), status(1.5)) == ("pass", "fail")


@pytest.mark.parametrize(
    ("launches", "recent", "expected"),
    [
        ([Launched(0.013)], [], "inconclusive"),
        ([Launched(0.03)] * 3, [], "fail"),
        ([Launched(0.03), Launched(0.01)], [], "inconclusive"),
        ([Launched(0.03, queued=0.02)] * 3, [], "inconclusive"),
        ([Launched(0.014)] * 3, [0.0100, 0.0101, 0.0099] * 5, "fail"),
        ([Launched(0.008)], [0.0100, 0.0101, 0.0099] * 5, "pass"),
    ],
)
def test_a_stored_baseline_fails_only_beyond_the_spread_between_runs(launches, recent, expected):
    record = healthy(timed=Timed(launches, recent=recent))
    assert step_time.check(record, baseline_of(healthy(), launches=[0.01]))[0].status == expected


def test_an_untimed_baseline_flatters_neither_the_ratio_nor_what_could_be_seen():
    (finding,) = step_time.check(healthy(timed=Timed([Launched(0.005)])), baseline_of(healthy()))
    assert (finding.status, finding.observed) == ("inconclusive", 1.0)
    assert finding.message.endswith("the smallest detectable slowdown is 244%")


def test_an_untimed_baseline_never_vouches_for_a_run():
    record = healthy(timed=Timed([Launched(0.01)]))
    assert step_time.check(record, baseline_of(healthy(), step_time=0.1))[0].status == "inconclusive"


@pytest.mark.parametrize(("seconds", "could_fail"), [(1.0, False), (1.5, False), (2.0, True)])
def test_long_verified_steps_tell_whether_a_timed_launch_could_fail(seconds, could_fail):
    record = with_steps(healthy(), 0, lambda step: {"seconds": seconds})
    baseline = baseline_of(healthy(), step_time=1.0)
    assert step_time.stands_in(baseline)
    assert step_time.could_fail(record, baseline) == could_fail
    (finding,) = step_time.check(replace(record, timed=Timed(spared=True)), baseline)
    assert (finding.status, finding.observed) == ("inconclusive", seconds)


def test_verified_steps_do_not_stand_in_for_short_ones_or_for_timed_ones():
    assert not step_time.stands_in(baseline_of(healthy(), step_time=0.01))
    assert not step_time.stands_in(baseline_of(healthy(), step_time=1.0, launches=[1.0]))


def test_times_and_peaks_from_other_hardware_are_not_compared():
    baseline = baseline_of(healthy(), hardware="another", peak_memory=1)
    record = healthy(timed=Timed([Launched(1.0)] * 3))
    assert step_time.check(record, baseline)[0].status == "skipped"
    assert [each.status for each in memory.check(record, baseline)] == ["pass"]


def test_the_peak_of_a_fork_is_not_compared_with_that_of_a_launched_rank():
    launched = with_step(healthy("launcher=launch"), 1, 9, peak=400 * MIB)
    assert [each.status for each in memory.check(launched, baseline_of(healthy()))] == ["pass"]
    assert memory.check(launched, baseline_of(healthy("launcher=launch")))[0].status == "fail"


def test_a_higher_peak_fails():
    finding = memory.check(with_step(healthy(), 1, 9, peak=400 * MIB), baseline_of(healthy()))[0]
    assert (finding.status, finding.rank) == ("fail", 1)


def test_steady_growth_fails_unless_the_baseline_has_it_and_one_allocation_passes():
    leaking = with_steps(healthy(), 1, lambda step: {"held": step.step * MIB})
    assert [(each.status, each.rank) for each in memory.check(leaking, None)] == [("fail", 1)]
    assert {each.status for each in memory.check(leaking, baseline_of(leaking))} == {"pass"}
    once = with_steps(healthy(), 1, lambda step: {"held": 500 * MIB * (step.step > 5)})
    assert memory.check(once, None)[0].status == "pass"


def test_step_0_is_not_a_baselines_step_time():
    record = with_steps(healthy(), 0, lambda step: {"seconds": 0.3 if step.step else 0.01})
    assert baseline_of(record).step_time == 0.3


def lagging(queued=0.0, rank=1, seconds=0.05):
    record = with_steps(healthy(), rank, lambda step: {"own": seconds, "seconds": seconds, "queued": queued})
    return with_steps(record, 1 - rank, lambda step: {"seconds": seconds})


def confirmed(record, script=False):
    record = with_comparison(record, "reduction")
    return replace(record, reruns=[record.ranks] * 2, setup=Setup(traits=Traits(script=script)))


def test_a_straggler_fails_only_when_reruns_confirm_it():
    def judged(*reruns):
        return straggler.check(replace(lagging(), reruns=[each.ranks for each in reruns]), None)[0]

    assert (judged(lagging(), lagging()).status, judged(lagging(), lagging()).rank) == ("fail", 1)
    assert judged(lagging(), healthy()).status == "pass"
    assert judged().status == "inconclusive"


def test_a_lag_that_a_rerun_cleared_excuses_no_later_one():
    once = baseline_of(replace(lagging(), reruns=[healthy().ranks]))
    assert straggler.check(confirmed(lagging()), once)[0].status == "fail"
    assert straggler.check(confirmed(lagging()), baseline_of(confirmed(lagging())))[0].status == "pass"


def test_a_rank_without_a_core_is_no_straggler():
    assert straggler.check(lagging(queued=0.042), None)[0].status == "pass"
    crowded = replace(lagging(), build=replace(healthy().build, cores=1))
    assert straggler.check(crowded, None)[0].status == "inconclusive"


@pytest.mark.parametrize("script", [False, True])
def test_only_a_lag_that_the_baseline_lacks_is_a_regression(script):
    def status(record, before):
        return straggler.check(confirmed(record, script), baseline_of(before))[0].status

    assert [status(lagging(seconds=each), lagging()) for each in (0.03, 0.05, 0.1, 0.15)] == [*["pass"] * 3, "fail"]
    assert status(lagging(), healthy()) == status(lagging(), lagging(rank=0)) == "fail"
    assert status(lagging(seconds=0.015), lagging(seconds=0.009)) == "fail"  # jitter excuses no more than itself
    assert outcome.objection(confirmed(lagging(), script)) is None


@pytest.mark.parametrize("baseline", [None, baseline_of(lagging(), lags=[])])
def test_a_scripts_lag_is_a_warning_while_nothing_says_that_it_is_new(baseline):
    verdict = outcome.decide(confirmed(lagging(), script=True), baseline)
    assert verdict.status == "pass"
    assert sum("84% of their time waiting for rank 1" in each for each in verdict.warnings) == 1
    assert outcome.decide(confirmed(lagging()), baseline).status == "fail"


@pytest.mark.parametrize("steps", [1, 4, 5, 30])
def test_a_pairs_ratio_follows_most_steps_and_ignores_a_stall(steps):
    stalled = [1.1] * steps + [50.0] * (steps // 4)
    assert step_time.of_pair(stalled) == pytest.approx(1.1)
    assert step_time.of_pair([1.0, 2.0] * steps) > 1.3
