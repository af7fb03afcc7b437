"""The controller's account of a long run. It stays the same size however many steps there are."""

from __future__ import annotations

import copy
import json
import math
import time
from collections import deque
from dataclasses import replace
from typing import IO

from suite.checks.drift import curves
from suite.schema.case import SHORT, Case
from suite.schema.digits import significant
from suite.schema.messages import Checked, Tick
from suite.schema.record import AFTERWARDS, Rank, Step, Summary, Trace

MOST_CHECKED, MOST_WRONG = 32, 20


class RankLog:
    def __init__(self) -> None:
        self.taken, self.losses = 0, list[float]()
        self.unjoined: deque[Tick] = deque()
        """Steps that another rank has yet to report."""
        self.latest: Tick | None = None
        self.sketches: dict[str, tuple[float, ...]] = {}
        self.afterwards: dict[str, tuple[float, ...]] | None = None
        self._spaced, self._wrong, self._last = list[Step](), dict[int, Step](), list[Step]()
        self._checks, self._stride = 0, 1

    def checked(self, checked: Checked) -> None:
        assert self.latest
        step = replace(_step(self.latest), peak=checked.peak, held=checked.held, non_finite=checked.non_finite)
        self._spaced += [step] if self._checks % self._stride == 0 else []
        if len(self._spaced) > MOST_CHECKED:
            self._spaced, self._stride = self._spaced[::2], 2 * self._stride
        self._checks, self._last, self.sketches = self._checks + 1, [step], checked.sketches
        if checked.non_finite:
            self.keep(step)

    def keep(self, wrong: Step) -> None:
        if len(self._wrong) < MOST_WRONG:
            self._wrong[wrong.step] = wrong

    def later(self) -> list[Step]:
        by_step = self._wrong | {each.step: each for each in [*self._spaced, *self._last]}
        return [by_step[step] for step in sorted(by_step)]


class Logbook:
    def __init__(self, case: Case, file: IO[str] | None) -> None:
        """Each step's metrics go to `file`, as a line of JSON."""
        self._detailed, self._to_end, self._file = case.detailed_steps, case.to_end, file
        self.ranks = [RankLog() for _ in range(case.world_size)]
        self._folding, self.digest = curves.Folding(), ""

    def tick(self, rank: int, tick: Tick) -> None:
        log = self.ranks[rank]
        log.taken, log.latest = tick.step + 1, tick
        if tick.loss is not None and tick.step < max(SHORT, self._detailed):
            log.losses.append(tick.loss)
        if tick.loss is not None and tick.step >= self._detailed and not math.isfinite(tick.loss):
            log.keep(_step(tick))  # at once: the other ranks may never finish this step
        log.unjoined.append(tick)
        if all(each.unjoined for each in self.ranks):
            self._join([each.unjoined.popleft() for each in self.ranks])

    def checked(self, rank: int, checked: Checked) -> None:
        self.ranks[rank].checked(checked)
        weights = (sketch[0] for label, sketch in checked.sketches.items() if label.startswith("weight "))
        self._write(checked.step, time.time(), {f"rank{rank}/weight_norm": math.hypot(*weights)})

    def _join(self, ticks: list[Tick]) -> None:
        step, scored = ticks[0].step, [(tick.loss, tick.terms) for tick in ticks if tick.loss is not None]
        numbers = {label: sketch for tick in reversed(ticks) for label, sketch in tick.numbers.items()}
        self._folding.add([loss for loss, _ in scored], numbers)
        if step >= self._detailed and len({tick.overflow for tick in ticks}) > 1:
            for log, tick in zip(self.ranks, ticks, strict=True):
                log.keep(_step(tick))
        values = {"step_time": max(tick.seconds for tick in ticks)}
        if terms := sum(count for _, count in scored):
            values["loss"] = sum(loss * count for loss, count in scored) / terms
        for rank, tick in enumerate(ticks):
            values[f"rank{rank}/step_time"] = tick.seconds
            values |= {} if tick.loss is None else {f"rank{rank}/loss": tick.loss}
        self._write(step, max(tick.ended for tick in ticks), values)

    def _write(self, step: int, when: float, values: dict[str, float]) -> None:
        if self._file:
            self._file.write(json.dumps([step, when, values]) + "\n")

    def completed(self, ranks: list[Rank]) -> list[Rank]:
        """A script that has come to its end has finished, even if its rank still waits for the others."""
        return [
            replace(
                rank,
                finished=rank.finished or (self._to_end and log.afterwards is not None),
                late=max(0, log.taken - self._detailed),
                later=log.later(),
            )
            for rank, log in zip(ranks, self.ranks, strict=True)
        ]

    def traced(self, trace: Trace) -> Trace:
        """Each label is from the first rank that has it."""
        folding, held = copy.deepcopy(self._folding), {}
        afterwards = {label: sketch for log in reversed(self.ranks) for label, sketch in (log.afterwards or {}).items()}
        folding.observe(afterwards, AFTERWARDS)
        for label, sketch in (item for log in reversed(self.ranks) for item in log.sketches.items()):
            norm, first, second = (significant(each, 8) for each in sketch)
            held[label] = Summary(folding.steps - 1, norm, first, second, 0.0)
        losses = {rank: log.losses for rank, log in enumerate(self.ranks) if log.losses}
        return replace(trace, losses=losses, curve=replace(folding.curve(), digest=self.digest, held=held))


def _step(tick: Tick) -> Step:
    return Step(tick.step, tick.seconds, {}, tick.loss, tick.terms, None, "", 0, 0, overflow=tick.overflow)
