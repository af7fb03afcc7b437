"""What the findings in a script's miniature mean for its case, and how far the job was followed.

A script is not wrong for having no epochs, or for failing with short data sets even alone. So what the miniature does
not reach is only reported, unless the baseline's reached it.
"""

from __future__ import annotations

from dataclasses import replace

from suite.checks.common import complete, count
from suite.schema.baseline import Baseline
from suite.schema.record import Effect, Note, Record
from suite.schema.verdict import Finding, Reach

PART = "miniature"
"""What a note names, in place of a check, to say why the job was followed no further."""


def joined(own: list[Finding], small: Record, found: list[Finding]) -> list[Finding]:
    """The verified launch's findings, with those `found` in the miniature that say more of their check."""
    said = {each.check: _weight(each) for each in sorted(own, key=_weight)}
    followed = not any((each.check, each.status) == ("loss", "inconclusive") for each in own)
    found = [replace(each, status="skipped") if _is_excused(small, each, followed) else each for each in found]
    more = [located(small, each) for each in found if _weight(each) > said.get(each.check, -1)]
    checks = {each.check for each in more}
    return [*(each for each in own if each.check not in checks), *more]


def _weight(finding: Finding) -> int:
    return ("skipped", "pass", "inconclusive", "fail").index(finding.status)


def _is_excused(small: Record, finding: Finding, followed: bool) -> bool:
    """Never a difference that was measured, nor a breakdown of the machine or of the suite.

    `followed` if copies repeated the verified launch, so that only the short sets can have kept them from this one.
    """
    if finding.check == "completion":
        return bool(_cut_short(small))
    unmeasured = finding.status == "inconclusive" and (finding.observed or 0) <= (finding.limit or 0)
    return unmeasured and bool(followed or _cut_short(small))


def _cut_short(small: Record) -> Note | None:
    return small.noted(Effect.NOT_APPLICABLE, PART) or small.noted(Effect.UNVERIFIED, "completion")


def located(small: Record, finding: Finding) -> Finding:
    if finding.status == "skipped":
        return finding
    course = max((rank.course for rank in small.ranks), key=lambda each: len(each.starts))
    epoch = None if finding.step is None or finding.status == "pass" else course.epoch_of(finding.step)
    where = "in the miniature" if epoch is None else f"in epoch {epoch} of the miniature"
    return replace(finding, message=f"{where}, {finding.message}", miniature=True, epoch=epoch)


def reach(record: Record) -> Reach | None:
    """None for a model, and for a run of a release that did not follow a script's course."""
    if "DataLoader.__init__" not in record.patches.get("capture", ()):
        return None
    small = record.miniature
    courses = [rank.course for rank in (small or record).ranks]
    epochs = min((each.epochs for each in courses if each.starts), default=0)
    evaluations, saves = (max(len(getattr(each, name)) for each in courses) for name in ("evaluations", "saves"))
    lost = small.noted(Effect.UNVERIFIED, "gradients") if small else None
    whole = bool(small and complete(small) and not _cut_short(small))
    found = Reach(epochs, evaluations, saves, bool(small), whole, whole and not lost)
    taken, listed = min(rank.taken for rank in record.ranks), len(record.by_step())
    how = ", and then in miniature through" if small else f", with in the first {listed}" if listed < taken else ":"
    said = [f"Followed the job for {count(taken, 'step')}{how} {_counted(found)}."]
    if note := _cut_short(small) if small else record.noted(Effect.NOT_APPLICABLE, PART):
        said.append(f"The miniature does not apply{' beyond that' if small else ''}: {note.text.rstrip('.')}.")
    elif small and whole and small.case.steps < (small.setup.shortening.steps if small.setup.shortening else 0):
        said.append("The script ends there.")
    if whole and (lacking := [name for name, seen in [("evaluation", evaluations), ("save", saves)] if not seen]):
        said.append(f"No {' or '.join(lacking)} was reached: model.miniature_args can bring one forward.")
    if whole and lost and not record.noted(Effect.UNVERIFIED, "gradients"):
        said.append(f"In the miniature, loss and gradients were not checked throughout: {lost.why.rstrip('.')}.")
    return replace(found, text=" ".join(said))


def _counted(found: Reach) -> str:
    return f"{count(found.epochs, 'epoch')}, {count(found.evaluations, 'evaluation')} and {count(found.saves, 'save')}"


def shortfall(record: Record, baseline: Baseline | None, findings: list[Finding]) -> list[Finding]:
    """`completion` is unverified where the baseline's miniature got further, and no failure explains that."""
    now, then, asked = reach(record), baseline.reach if baseline else None, record.case.verify.epochs
    if not (baseline and now and then and then.miniature and asked) or any(each.status == "fail" for each in findings):
        return findings
    fewer = now.epochs < min(then.epochs, asked) or then.whole > now.whole or then.repeated > now.repeated
    if asked >= baseline.limits.get("verify.epochs", 0):  # else there is less time for them to come round
        fewer |= bool(then.evaluations and not now.evaluations) or bool(then.saves and not now.saves)
    if not (fewer or not now.miniature):
        return findings
    message = f"{baseline.origin.name} got further in miniature, through {_counted(then)}. {now.text}"
    unverified = Finding("completion", "inconclusive", message.rstrip("."))
    return [unverified if (each.check, each.status) == ("completion", "pass") else each for each in findings]
