"""Each fault beside its healthy control, and what the gate's verdicts on the two amount to."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from suite.config.composer import Composer
from suite.config.overrides import key_of
from suite.schema.case import Case
from suite.schema.verdict import CaseVerdict, Finding

UPSTREAM_LIMIT = 1e-5
"""Paddle's harness passes a run whose mean losses are this close to one process's."""
PLANTED = "steps=2", "timing.enabled=false"
SCRIPTS = Path(__file__).with_name("scripts")
IN_SCRIPTS = {"scripts": ("tagger.py", "verify.epochs=0"), "jobs": ("grader.py",)}
"""By the key that lists its mistakes, a script and its overrides."""
LEAST_SHARE = 0.95
"""Of the faults that are planted in layers, and of those in operators, how many must be traced there."""
Score = Literal["caught", "MISSED", "LATE", "FALSE ALARM", "MISNAMED", "undecided", "not run", "ERROR"]


@dataclass(frozen=True)
class Trial:
    title: str
    check: str | None
    """The check that must catch it, where a crash or another check would prove nothing. Else any of correctness."""
    faulty: tuple[Case, str]
    control: tuple[Case, str]
    layer: str | None = None
    """The one that the report must name, for a fault that is planted in one."""
    note: str | None = None
    """What a note must say, of something that some scripts do on purpose."""
    operator: str | None = None
    """Like `layer`. The case is compared with its control, as with another build."""

    @property
    def name(self) -> str:
        assert self.faulty[0].fault
        return self.title if self.planted or self.faulty[0].fault.name == "in_script" else self.faulty[0].fault.name

    @property
    def paired(self) -> bool:
        return self.check == "step_time" or self.operator is not None

    @property
    def planted(self) -> str | None:
        """What the report must name."""
        return "operator" if self.operator else "layer" if self.layer else None


@dataclass(frozen=True)
class Row:
    trial: Trial
    answer: Score
    finding: Finding | None = None
    by_loss: bool | None = None
    """Whether comparing mean losses would have caught it. Unknown where no process trained alone, as for a script."""
    why: str = ""


def of(composer: Composer, fault: str, typed: list[str]) -> list[Trial]:
    """None for a fault that is not one of training, and several for one that lists layers to be planted in."""

    def both(*own: str) -> list[tuple[Case, str]]:
        overrides = {key_of(each): each for each in [*own, *typed, f"fault={fault}"]}.values()
        return [composer.case([*overrides, *off]) for off in ([], ["fault.enabled=false"])]

    _, config = composer.case([*typed, f"fault={fault}"])
    about = (yaml.safe_load(config).get("fault") or {}).get("selftest") or {}
    found = []
    if "title" in about:
        faulty, control = both()
        found.append(Trial(about["title"], about.get("check"), faulty, control))
    for row in about.get("layers", ()):
        faulty, control = both(*PLANTED, *row.split())
        assert faulty[0].fault
        layer, kind = (faulty[0].fault.options[key] for key in ("layer", "kind"))
        found.append(Trial(f"{faulty[0].title}, {kind} of {layer}", None, faulty, control, layer))
    for row in about.get("operators", ()):
        faulty, control = both(*PLANTED, "strategy=single", *row.split())
        assert faulty[0].fault
        operator, backward = (faulty[0].fault.options[key] for key in ("operator", "backward"))
        title = f"{faulty[0].title}, {'gradient' if backward else 'output'} of {operator}"
        found.append(Trial(title, None, faulty, control, operator=operator))
    for key, (file, *fixed) in IN_SCRIPTS.items():
        for row in about.get(key, ()):
            common = ["model=script", f"model.file={SCRIPTS / file}", *PLANTED, *fixed]
            faulty, control = both(*common, *_told(row, row["mistake"]))[0], both(*common, *_told(row))[1]
            found.append(Trial(f"in a script, {row['title']}", row.get("check"), faulty, control, note=row.get("note")))
    return found


def _told(row: dict[str, str], *mistake: str) -> list[str]:
    words = " ".join([row.get("sound", "plain"), *mistake])
    resuming = ["verify.resume=true", f"model.resume_args={words} resumes"] if row.get("resumes") else []
    return [*row.get("overrides", "").split(), f"model.args={words}", *resuming]


def score(trial: Trial, faulty: CaseVerdict, control: CaseVerdict) -> Row:
    if "unsupported" in (faulty.status, control.status):
        return Row(trial, "not run", why=faulty.reason or control.reason)
    if control.status == "fail":
        return Row(trial, "FALSE ALARM", control.findings[0], why=control.findings[0].message)
    if control.status == "error":
        return Row(trial, "ERROR", why=control.reason)
    if trial.note:
        noted = [any(trial.note in note for note in case.notes + case.warnings) for case in (faulty, control)]
        wrongly = noted[1] or faulty.status != "pass"
        return Row(trial, "FALSE ALARM" if wrongly else "caught" if noted[0] else "MISSED")
    failures = faulty.failures
    # Upstream's harness also notices a rank that dies or hangs, and a loss that is not a number.
    obvious = any(each.check == "completion" or (each.check == "finite" and each.tensor is None) for each in failures)
    by_loss = obvious or (None if faulty.loss_gap is None else faulty.loss_gap > UPSTREAM_LIMIT)
    wanted = [each for each in failures if (each.check == trial.check if trial.check else each.correctness)]
    if wanted:
        assert trial.faulty[0].fault
        begins = trial.faulty[0].fault.options["step"]
        named = failures[0].layer if trial.layer else failures[0].site and failures[0].site.operator
        if trial.planted and named != (trial.layer or trial.operator):
            return Row(trial, "MISNAMED", failures[0], by_loss, f"It named {named or 'none'}.")
        if trial.check or wanted[0].step == begins:
            return Row(trial, "caught", wanted[0], by_loss)
        return Row(trial, "LATE", wanted[0], by_loss, f"It began at step {begins}.")
    finding = faulty.finding(trial.check or "")
    if finding and finding.status == "inconclusive":
        return Row(trial, "undecided", finding, by_loss, finding.message)
    if finding and finding.status == "skipped":
        return Row(trial, "not run", why=finding.message)
    return Row(trial, "ERROR" if faulty.status == "error" else "MISSED", None, by_loss, faulty.reason)
