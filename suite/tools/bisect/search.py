"""A search from end to end: confirm both ends, then follow one symptom."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from suite.errors import CannotJudgeError, UsageError
from suite.schema.verdict import CaseVerdict
from suite.tools.bisect import probe
from suite.tools.bisect.probe import TIMED, Answer, Mark, Probe, Symptom, Unjudged, symptoms, uncompared

UNTIMED = ["timing.enabled=false"]


class Candidates(Protocol):
    """Commits or interpreters, from a good one to a bad one."""

    noun: str
    good: str
    bad: str

    def label(self, candidate: str) -> str: ...

    def prepare(self, candidate: str) -> Probe:
        """Make a candidate ready to run."""

    def search(self, mark: Callable[[str], Mark]) -> list[str]:
        """Those that may be the first bad one, oldest first. The last is bad, and any others were skipped."""


@dataclass(frozen=True)
class Found:
    symptom: Symptom
    suspects: list[str]
    case: CaseVerdict
    """As it failed at the last suspect."""


class Bisection:
    def __init__(
        self, candidates: Candidates, typed: dict[str, str], store: str, out: Path, say: Callable[[str], None]
    ) -> None:
        """`typed` holds the user's overrides by key. Each probe's reports go in a folder under `out`."""
        self._candidates, self._typed, self._store, self._out, self._say = candidates, typed, store, out, say
        self._answers: dict[str, Answer] = {}
        self._probes = 0

    def run(self, kind: str | None = None) -> Found | None:
        """None if the bad end does not fail, or not in the way asked for."""
        good, bad = self._candidates.good, self._candidates.bad
        case, symptom = self._confirm(kind)
        answer = self._note(bad, symptom.answer(case))
        if answer.mark != "bad":
            if answer.mark == "skip" and (kind or uncompared(case)):
                raise CannotJudgeError(f"{self._candidates.label(bad)} cannot be judged: {answer.why}")
            return None
        overrides = self._overrides(symptom, case)

        def mark(candidate: str) -> Mark:
            if candidate not in self._answers:
                seen = self._probe(candidate, overrides)
                self._note(candidate, Answer("skip", seen.why) if isinstance(seen, Unjudged) else symptom.answer(seen))
            return self._answers[candidate].mark

        # Or the commit after it would get the blame. No version is slower than itself, so that needs no probe.
        if symptom.kind != "slower" and mark(good) != "good":
            label, why = self._candidates.label(good), self._answers[good].why
            raise CannotJudgeError(f"The search needs a good {self._candidates.noun}, and {label} is not one: {why}")
        suspects = self._candidates.search(mark)
        failed = self._answers[suspects[-1]].case
        assert failed
        return Found(symptom, suspects, failed)

    def _confirm(self, kind: str | None) -> tuple[CaseVerdict, Symptom]:
        """Timing takes the longest, so it is tried only when nothing else fails."""
        case = self._at_bad([] if kind in TIMED else UNTIMED)
        may_time = self._typed.get("timing.enabled", "").lower() != "false"
        if kind is None and may_time and not symptoms(case) and not uncompared(case):
            case = self._at_bad([])
        shown = (symptom for symptom in symptoms(case) if kind in (None, symptom.kind))
        return case, next(shown, Symptom(kind or ("slower" if may_time else "changed")))

    def _at_bad(self, overrides: list[str]) -> CaseVerdict:
        seen = self._probe(self._candidates.bad, overrides)
        if isinstance(seen, Unjudged):
            error = UsageError if seen.status == 2 else CannotJudgeError
            raise error(f"At {self._candidates.label(self._candidates.bad)}: {seen.why}")
        return seen

    def _overrides(self, symptom: Symptom, case: CaseVerdict) -> list[str]:
        """With the limit halfway to a slowdown, both sides of the culprit lie far from it, and a few pairs decide."""
        timing = case.finding("step_time")
        if symptom.kind != "slower" or "timing.threshold" in self._typed:
            return [] if symptom.kind in TIMED else UNTIMED
        assert timing and timing.observed and timing.limit
        threshold = min(max(timing.limit, math.sqrt(timing.observed)) - 1, 100)
        self._say(f"Slower means by more than {threshold:.0%} from here on. timing.threshold sets another limit.")
        return [f"timing.threshold={threshold:.4f}"]

    def _probe(self, candidate: str, overrides: list[str]) -> CaseVerdict | Unjudged:
        self._probes += 1
        return probe.run(self._candidates.prepare(candidate), overrides, self._store, self._out / f"{self._probes:02}")

    def _note(self, candidate: str, answer: Answer) -> Answer:
        self._answers[candidate] = answer
        why = answer.why.partition("\n")[0]
        self._say(f"{answer.mark:<4}  {self._candidates.label(candidate)}  ({why})")
        return answer


class Interpreters:
    """Candidates that each have their own Paddle build. The code is the working tree's throughout."""

    noun = "interpreter"

    def __init__(self, pythons: list[str], arguments: list[str], workdir: Path) -> None:
        """`pythons` run from good to bad."""
        if len(set(pythons)) != len(pythons) or len(pythons) < 2:
            raise UsageError("python= must list at least two interpreters, each once, from good to bad.")
        for python in pythons:  # or a slip of the finger would pass for a build that cannot be judged
            if not shutil.which(Path(python).expanduser() if python.startswith("~/") else python):
                raise UsageError(f"python={python} is not an interpreter that can be run.")
        self._pythons, self._arguments, self._workdir = pythons, arguments, workdir
        self.good, self.bad = pythons[0], pythons[-1]

    def label(self, candidate: str) -> str:
        return candidate

    def prepare(self, candidate: str) -> Probe:
        return Probe(self._workdir, [*self._arguments, f"python={candidate}", f"against_python={self.good}"])

    def search(self, mark: Callable[[str], Mark]) -> list[str]:
        suspects, skipped = self._pythons[1:], set()
        while untried := [each for each in suspects[:-1] if each not in skipped]:
            middle = untried[len(untried) // 2]
            answer, after = mark(middle), suspects.index(middle) + 1
            if answer == "skip":
                skipped.add(middle)
            else:
                suspects = suspects[:after] if answer == "bad" else suspects[after:]
        return suspects
