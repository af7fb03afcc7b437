"""Running the trials as ordinary cases."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from suite.config.composer import Composer
from suite.config.overrides import key_of
from suite.devices.kinds import VIRTUAL
from suite.errors import CannotJudgeError, UsageError
from suite.gate import prepare, sweep
from suite.report.progress import Display
from suite.runtime.launch.servers import Servers
from suite.schema.case import Case, fingerprint
from suite.store.tracker import Tracker
from suite.tools.selftest.trials import Row, Trial, score


def run(composer: Composer, trials: list[Trial]) -> list[Row]:
    """A trial of timing that cannot be decided gets a second chance, and so does one that needs an accelerator."""
    tracker = Tracker.here()
    rows = _sweep(composer, trials, tracker)
    undecided = [row.trial for row in rows if row.answer == "undecided"]
    again = {row.trial.name: row for row in _sweep(composer, undecided, tracker)} if undecided else {}
    if unrun := [row for row in rows if row.answer == "not run" and row.trial.faulty[0].device == "auto"]:
        again |= {row.trial.name: row for row in _on_the_virtual_device(composer, unrun, tracker)}
    return [again.get(row.trial.name, row) for row in rows]


def _on_the_virtual_device(composer: Composer, rows: list[Row], tracker: Tracker) -> list[Row]:
    def moved(case: Case) -> tuple[Case, str]:
        return composer.case([*(each for each in case.overrides if key_of(each) != "device"), f"device={VIRTUAL}"])

    trials = [replace(r.trial, faulty=moved(r.trial.faulty[0]), control=moved(r.trial.control[0])) for r in rows]
    try:
        return _sweep(composer, trials, tracker)
    except UsageError as error:  # no compiler, say
        return [replace(row, why=f"It needs an accelerator, and {error}") for row in rows]


def _sweep(composer: Composer, trials: list[Trial], tracker: Tracker) -> list[Row]:
    cases: dict[str, tuple[Case, str]] = {}
    others: dict[int, Case] = {}
    keys = []
    for trial in trials:
        control = trial.control[0]
        shared = fingerprint([control.numerics(), vars(control.verify), trial.paired])  # many faults have one control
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
