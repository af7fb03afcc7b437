"""The paired step-time check beside the stored 5% rule, on the same launches, idle and with a busy neighbour."""

from __future__ import annotations

import contextlib
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import common
from suite.checks import step_time
from suite.gate import timing
from suite.gate.version import Machine, Version
from suite.schema.record import Timed

PAIRS, RESAMPLES, LIMIT = 30, 500, 1.05
LIVE = {"idle": (2, 3, 3), "busy": (2, 3, 3)}
"""Live comparisons of unchanged, of slower and of stalling code."""
NEIGHBOUR = """
import random, time
while True:
    until = time.monotonic() + random.uniform(0.2, 3)
    while time.monotonic() < until: pass
    time.sleep(random.uniform(0, 1))
"""


@dataclass(frozen=True)
class Pair:
    steps: step_time.PairedSteps
    seconds: float
    """The candidate's median step time, which is all that the stored rule sees."""
    cost: float


@contextlib.contextmanager
def load(condition: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if condition == "busy":
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", NEIGHBOUR])).kill)
        yield


def record_pair(ours: Version, theirs: Version, machine: Machine, number: int) -> Pair:
    started = time.monotonic()
    steps, launched = timing.pair(ours, theirs, machine, number)
    return Pair(steps, launched.seconds, time.monotonic() - started)


def resampled(pool: list[Pair], budget: float, rng: random.Random) -> tuple[str, float]:
    """No pair is drawn twice: its hiccups would come back at the same steps, as only a stall does."""
    drawn: list[Pair] = []
    while not drawn or not step_time.settled([p.steps for p in drawn], 1, LIMIT, sum(p.cost for p in drawn) / budget):
        drawn.append(rng.choice([each for each in pool if each not in drawn] or pool))
    return step_time.paired(step_time.of_pairs([p.steps for p in drawn]), 1).status(LIMIT), sum(p.cost for p in drawn)


def measure(condition: str, candidates: dict[str, Version], machine: Machine) -> None:
    base, rng = candidates["unchanged"], random.Random(0)
    rounds = [{name: record_pair(each, base, machine, n) for name, each in candidates.items()} for n in range(PAIRS)]
    stored = [each["unchanged"] for each in rounds]
    for name, live_count in zip(candidates, LIVE[condition], strict=True):
        pool = [each[name] for each in rounds]
        answers = [resampled(pool, base.case.timing.budget, rng) for _ in range(RESAMPLES)]
        rates = {status: count / RESAMPLES for status, count in Counter(status for status, _ in answers).items()}
        by_rule = statistics.fmean(
            new.seconds > LIMIT * old.seconds for new in pool for old in stored if new is not old
        )
        ratios = step_time.of_pairs([pair.steps for pair in pool])
        print(f"{condition}, {name}: ratio {statistics.fmean(ratios):.3f}, deviation {statistics.stdev(ratios):.3f}")
        print(f"  paired: {rates}, after {statistics.fmean(cost for _, cost in answers):.0f} s")
        print(f"  the stored 5% rule fails {by_rule:.0%}")
        for _ in range(live_count):
            started, timed = time.monotonic(), timing.paired(candidates[name], base, machine, Timed())
            estimate = step_time.paired(timed.ratios, 1)
            print(
                f"  live: {estimate.status(LIMIT)} at {estimate.ratio:.3f} after {time.monotonic() - started:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    with common.machine() as machine:
        faults = {"unchanged": "none", "10% slower": "slow", "10% more in stalls": "stall"}
        candidates = {name: common.version(machine, f"fault={fault}") for name, fault in faults.items()}
        for condition in sys.argv[1:] or LIVE:
            with load(condition):
                measure(condition, candidates, machine)
