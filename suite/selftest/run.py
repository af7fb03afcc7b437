"""Running the trials as ordinary cases."""

from __future__ import annotations

import contextlib

from suite.case import Case, fingerprint
from suite.config.composer import Composer
from suite.errors import CannotJudgeError
from suite.gate import prepare, sweep
from suite.report.progress import Display
from suite.runtime.launch.servers import Servers
from suite.selftest.trials import Row, Trial, score
from suite.tracking.tracker import Tracker


def run(composer: Composer, trials: list[Trial]) -> list[Row]:
    """A trial of timing that cannot be decided is given a second chance."""
    tracker = Tracker.here()
    rows = _sweep(composer, trials, tracker)
    undecided = [row.trial for row in rows if row.answer == "undecided"]
    again = {row.trial.name: row for row in _sweep(composer, undecided, tracker)} if undecided else {}
    return [again.get(row.trial.name, row) for row in rows]


def _sweep(composer: Composer, trials: list[Trial], tracker: Tracker) -> list[Row]:
    cases: dict[str, tuple[Case, str]] = {}
    others: dict[int, Case] = {}
    keys = []
    for trial in trials:
        control = trial.control[0]
        shared = fingerprint([control.numerics(), control.verify.resume, trial.paired])  # many faults have one control
        keys.append((trial.name, shared))
        for key, composed in (trial.name, trial.faulty), (shared, trial.control):
            if trial.paired and key not in cases:
                others[len(cases)] = control
            cases.setdefault(key, composed)
    request = prepare.Request(composer, list(cases.values()), others=others, baselines=False)
    with contextlib.closing(Servers()) as servers:
        verdict, _ = sweep.run(request, servers, Display(), tracker)
    if verdict.problems and any(case.status != "unsupported" for case in verdict.cases):
        raise CannotJudgeError(" ".join(verdict.problems))
    by_key = dict(zip(cases, verdict.cases, strict=True))
    return [
        score(trial, by_key[faulty], by_key[control]) for trial, (faulty, control) in zip(trials, keys, strict=True)
    ]
