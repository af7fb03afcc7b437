"""Did it get slower? A ratio with an interval, in which the launch is the unit of evidence."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from suite.checks.common import complete, count
from suite.schema.baseline import Baseline
from suite.schema.record import Launched, Record
from suite.schema.verdict import Finding, Status

LOOKS = 3, 4, 6, 8, 11, 15, 20, 27, 36, 48
"""The numbers of pairs at which the evidence is looked at. Each look spends an equal share of ALPHA."""
ALPHA = 0.05
"""The chance, over a whole sweep, of failing a slowdown that lies exactly at the threshold."""
LEAST_PAIRED_SPREAD = 0.005
"""A few pairs can agree by luck."""
TRIMMED = 0.2
"""The share of a pair's steps that is left out at each end."""
STALL, STALLED_PAIRS = 1.25, 0.75
"""A step stalls if it is this many times slower than its pair's ratio accounts for, in this share of the pairs."""
WIDEST_SHOWN = 10
ASSUMED_SPREAD, LEAST_STORED_SPREAD, ENOUGH_RUNS = 0.15, 0.05, 5
"""Of log step times between days: assumed until there are enough runs to measure it."""
LONG_STEP = 0.3
"""Seconds from which being watched adds little to a step, and a further launch costs much."""


PairedSteps = Sequence[tuple[float, float]]
"""Of launches: at each step, this version's seconds and the other's."""


@dataclass(frozen=True)
class Estimate:
    ratio: float
    low: float
    high: float

    def status(self, limit: float) -> Status:
        return "fail" if self.low > limit else "pass" if self.high <= limit else "inconclusive"


def _quantile(freedom: float, alpha: float) -> float:
    from scipy import special  # slow to import, and most runs time nothing

    return float(special.stdtrit(freedom, 1 - alpha))


def of_pair(by_step: Sequence[float]) -> float:
    """One pair of launches' ratio. The geometric mean of the middle steps needs a quarter fewer than their median."""
    ordered, cut = sorted(by_step), round(TRIMMED * len(by_step))
    return statistics.geometric_mean(ordered[cut : len(ordered) - cut])


def _totals(pairs: Sequence[PairedSteps]) -> list[float]:
    return [sum(new for new, _ in pair) / sum(old for _, old in pair) for pair in pairs]


def of_pairs(pairs: Sequence[PairedSteps]) -> list[float]:
    """Each pair's ratio. The slow steps that `of_pair` leaves out count again if they are the code's doing.

    The machine's hiccups fall on any step and on either version. A stall comes back at the same step of each launch,
    or at least in the same version.
    """
    typical = [of_pair([new / old for new, old in pair]) for pair in pairs]
    if len(pairs) < LOOKS[0]:
        return typical
    added = total = 0.0
    for step in range(statistics.median_low(map(len, pairs))):
        seen = [(*pair[step], ratio) for pair, ratio in zip(pairs, typical, strict=True) if step < len(pair)]
        beyond, usual = [new / old / ratio for new, old, ratio in seen], statistics.median(old for _, old, _ in seen)
        stalled = max(sum(each > STALL for each in beyond), sum(each < 1 / STALL for each in beyond))
        added += usual * (statistics.median(beyond) - 1) if stalled >= max(STALLED_PAIRS * len(seen), LOOKS[0]) else 0
        total += usual
    ratios, totals = [ratio * (1 + added / total) for ratio in typical], _totals(pairs)
    return totals if paired([a / b for a, b in zip(totals, ratios, strict=True)], 1).low > 1 else ratios


def paired(ratios: Sequence[float], cases: int) -> Estimate:
    """A t interval on the log ratios, corrected for every look, and for the one at the budget's end.

    Any case can fail a sweep by chance, so the lower end is corrected for their number too. The upper end need not be:
    a slower case passes only by its own bad luck, however many others there are.
    """
    logs = [math.log(ratio) for ratio in ratios]
    error = max(statistics.stdev(logs), LEAST_PAIRED_SPREAD) / math.sqrt(len(logs))
    below, above = (_quantile(len(logs) - 1, ALPHA / (len(LOOKS) + 1) / among) * error for among in (cases, 1))
    mean = statistics.fmean(logs)
    return Estimate(math.exp(mean), math.exp(mean - below), math.exp(min(mean + above, 50)))


def enough(ratios: Sequence[float], cases: int, limit: float, spent: float) -> bool:
    """Whether to stop adding pairs. `spent` is the share of the time budget that has gone."""
    looking = len(ratios) in LOOKS
    return _is_spent(len(ratios), spent) or (looking and paired(ratios, cases).status(limit) != "inconclusive")


def settled(pairs: Sequence[PairedSteps], cases: int, limit: float, spent: float) -> bool:
    """As `enough`. While the totals are over the limit, no case passes early: it may stall at other steps each time."""
    ratios = of_pairs(pairs)
    if not enough(ratios, cases, limit, spent):
        return False
    doubtful = paired(ratios, cases).status(limit) == "pass" and statistics.geometric_mean(_totals(pairs)) > limit
    return not doubtful or _is_spent(len(pairs), spent)


def _is_spent(pairs: int, spent: float) -> bool:
    return pairs == LOOKS[-1] or (pairs >= LOOKS[0] and spent * (pairs + 1) / pairs > 1)


def stored(record: Record, baseline: Baseline) -> Estimate:
    """More launches today do not average out what differs between days, so they do not narrow the interval."""
    timed, then = record.timed, statistics.median(baseline.launches or [baseline.step_time])
    spread, freedom = ASSUMED_SPREAD, 1e6
    if len(timed.recent) >= ENOUGH_RUNS:
        spread = max(statistics.stdev(map(math.log, timed.recent)), LEAST_STORED_SPREAD)
        freedom = len(timed.recent) - 1
    width = math.exp(_quantile(freedom, ALPHA / 5 / timed.cases) * spread * math.sqrt(2))
    launches = timed.launches or [Launched(record.fastest_step())]
    ratio = statistics.median(launch.seconds for launch in launches) / then
    if not baseline.launches:  # a verified step is slower than a timed one, so only its like gives a fair ratio
        ratio = max(ratio, min(record.step_times()) / then)
    # Time spent in the queue for a core is the machine's doing, and a slowdown must show in every launch.
    least = min(max(launch.seconds - launch.queued, 0.0) for launch in launches) / then
    return Estimate(ratio, least / width, ratio * width)


def stands_in(baseline: Baseline) -> bool:
    """Whether verified steps are a fair measure beside this baseline, whose own were never timed in any other way."""
    return not baseline.launches and baseline.step_time >= LONG_STEP


def could_fail(record: Record, baseline: Baseline) -> bool:
    """By the verified steps, than which timed ones would be no slower."""
    return stored(record, baseline).status(_limit(record)) == "fail"


def _limit(record: Record) -> float:
    return (1 + record.case.timing.threshold) * record.timed.accepted


def check(record: Record, baseline: Baseline | None) -> list[Finding]:
    timed, limit = record.timed, _limit(record)
    if len(timed.ratios) >= 2:
        estimate = paired(timed.ratios, timed.cases)
        status = estimate.status(limit)
        basis = f"the other version, over {count(len(timed.ratios), 'pair')} of launches"
    elif timed.problem:
        return [Finding("step_time", "inconclusive", timed.problem)]
    elif baseline and (timed.launches or timed.spared) and baseline.hardware == record.hardware:
        estimate = stored(record, baseline)
        status, basis = estimate.status(limit), "the stored baseline"
        if timed.spared or (status == "pass" and not baseline.launches):
            status = "inconclusive"  # a verified launch may have shared its cores
    else:
        return [Finding("step_time", "skipped", _why_untimed(record, baseline))]
    between = f" ({estimate.low:.2f} to {estimate.high:.2f})" if estimate.high < WIDEST_SHOWN * estimate.ratio else ""
    message = f"{estimate.ratio:.2f} times {basis}{between}"
    if timed.accepted > 1:
        message += f"; the baseline file accepts {timed.accepted:.2f}"
    brief = f"{estimate.ratio:.2f}x" + {"fail": " slower", "inconclusive": " undecided"}.get(status, "")
    interval = estimate.low, estimate.high
    found = Finding("step_time", status, message, observed=estimate.ratio, limit=limit, interval=interval, brief=brief)
    return [replace(found, message=f"{message}; {why_undecided(found)}") if status == "inconclusive" else found]


def why_undecided(finding: Finding) -> str:
    if not (finding.interval and finding.observed and finding.limit):
        return finding.message
    # It would have to lift the interval's lower end over the limit.
    low, needed = finding.interval[0], finding.limit * finding.observed
    least = f"{needed / low - 1:.0%}" if needed < WIDEST_SHOWN * low else f"over {WIDEST_SHOWN} times"
    return f"the smallest detectable slowdown is {least}"


def _why_untimed(record: Record, baseline: Baseline | None) -> str:
    if not record.case.timing.enabled:
        return "timing.enabled is off"
    if not complete(record):
        return "the run did not finish"
    if baseline is None:
        return "there is nothing to compare with"
    if baseline.hardware != record.hardware:
        return f"the baseline was timed on other hardware ({baseline.hardware})"
    return "the run was not timed"
