"""A case's policy: its limits, `accept`, and every key that turns a check off or shortens it.

A change must not pass by loosening its own, so it is held to the stricter of that and the one that was agreed before.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from suite.schema.baseline import Baseline
from suite.schema.case import ALL, MOST_STEPS, Case
from suite.schema.record import Record

Policy = dict[str, Any]
"""By config key."""

DEFAULTS: Policy = {
    "accept": [],
    "memory.threshold": 0.1,
    "timing.budget": 50,
    "timing.enabled": True,
    "timing.steps": 30,
    "timing.threshold": 0.05,
    "timing.warmup": 3,
    "verify.every": None,
    "verify.epochs": 3,
    "verify.evaluation": True,
    "verify.reference": "auto",
    "verify.resume": False,
    "verify.resume_world_size": None,
    "verify.steps": None,
}
LOCAL = "baseline.dir", "baseline.missing", "timeout"
"""They depend on where a gate runs, so no baseline holds them. Loosening one is only reported."""
OF_COST = tuple(key for key in DEFAULTS if key.startswith(("memory.", "timing.")))


def of(case: Case, keys: Iterable[str] = DEFAULTS) -> Policy:
    def value(key: str) -> Any:
        group, _, name = key.rpartition(".")
        found = getattr(getattr(case, group) if group else case, name)
        return sorted(found) if key == "accept" else found

    return {key: value(key) for key in keys}


def applied(case: Case, policy: Policy) -> Case:
    for key, value in policy.items():
        group, _, name = key.rpartition(".")
        changed = {group: replace(getattr(case, group), **{name: value})} if group else {name: value}
        case = replace(case, **changed)
    return replace(case, accept=tuple(case.accept))


def stricter(case: Case, agreed: Policy, typed: Iterable[str] = ()) -> Policy:
    """The keys in which the case is looser than `agreed`, with the values that hold instead. A typed key stays."""
    keys = agreed.keys() & DEFAULTS.keys() - set(typed)
    held = {key: agreed[key] for key in sorted(keys) if _is_looser(case, key, agreed[key])}
    return held | {"accept": sorted(set(case.accept) & set(held["accept"]))} if "accept" in held else held


def held_to(record: Record, baseline: Baseline | None) -> Record:
    """With no other version to speak for what was agreed, the baseline's limits on time and memory do."""
    if baseline is None or baseline.origin.source == "version" or record.other_limits is not None:
        return record
    held = stricter(record.case, {key: baseline.limits[key] for key in OF_COST if key in baseline.limits}, record.typed)
    return replace(record, case=applied(record.case, held), own_limits=of(record.case, held) | record.own_limits)


def as_its_own(record: Record) -> Record:
    """Under the policy that its own version gives it."""
    return replace(record, case=applied(record.case, record.own_limits), own_limits={})


def warnings(record: Record, baseline: Baseline | None) -> list[str]:
    """What the change loosened in vain, and what is looser than the other version, the baseline or the default."""
    own, whose = as_its_own(record).case, "The other version's" if record.other_limits else "The baseline's"
    found = [
        f"{whose} {key}={spelled(value)} holds, though {_said(own, key)}."
        for key, value in of(record.case, record.own_limits).items()
    ]
    earlier = [("the other version has", record.other_limits)] if record.other_limits else []
    if baseline and baseline.limits and baseline.origin.source != "version":
        earlier.append(("the baseline was recorded with", baseline.limits))
    # With nothing to compare with, nothing would have been timed anyway.
    relevant = [key for key in DEFAULTS if baseline or not key.startswith("timing.")]
    named = {key: DEFAULTS[key] for key in relevant if key in record.typed or not earlier}
    return found + _looser(record.case, [*earlier, ("the default is", named)])


def notes(record: Record, warned: list[str]) -> list[str]:
    """Thresholds that this change did not loosen, and that are still wider than a reader would assume."""
    keys = [key for key in DEFAULTS if key.endswith("threshold") and not any(key in each for each in warned)]
    return _looser(record.case, [("the default is", {key: DEFAULTS[key] for key in keys})])


def _looser(case: Case, earlier: list[tuple[str, Policy]]) -> list[str]:
    said: dict[str, str] = {}
    for source, then in earlier:
        for key in (*DEFAULTS, *LOCAL):
            if key in then and _is_looser(case, key, then[key]):
                was = _percent(then[key]) if key.endswith("threshold") else spelled(then[key])
                said.setdefault(key, f"{_said(case, key)}; {source} {was}.")
    return list(said.values())


def _is_looser(case: Case, key: str, other: Any) -> bool:
    now = of(case, [key])[key]
    if key == "accept":
        return isinstance(other, list) and any(check not in other for check in now)
    return _looseness(case, key, now) > _looseness(case, key, other)


def _looseness(case: Case, key: str, value: Any) -> float:
    """Larger where more would pass. A stored value that makes no sense is beyond comparison."""
    match key, value:
        case "verify.reference", "none" | "auto" | "per_shard" | "global_batch":
            return {"none": 1, "global_batch": -1}.get(value, 0)
        case "baseline.missing", _:
            return value in ("ignore", "record")
        case ("timing.enabled" | "verify.resume", bool()) | ("verify.resume_world_size", None | int()):
            return not value
        case "baseline.dir", _:
            return not value
        case "verify.steps", None | int() if value is None or value > 0:
            return -min(value or case.steps, case.steps)
        case "verify.every", None | int() if value is None or value > 0:
            return min(value or 1, case.steps)
        case "verify.evaluation", bool():
            return case.is_script and not value
        case "verify.epochs", int():
            return -value if case.is_script else 0
        case "timing.steps" | "timing.budget", int() | float() if 0 < value < 1e100:
            return -value
        case "timing.threshold" | "timing.warmup" | "memory.threshold" | "timeout", int() | float() if (
            0 <= value < 1e100
        ):
            return value
    return math.nan


def _said(case: Case, key: str) -> str:
    """The case's setting, and what it means."""
    value = of(case, [key])[key]
    shown, share = spelled(value), _percent(value) if key.endswith("threshold") else ""
    meaning = {
        "accept": "lets those checks stay unverified",
        "baseline.dir": "leaves the baseline files unread",
        "baseline.missing": "lets a case pass with no baseline",
        "memory.threshold": f"lets peak memory grow by {share}",
        "timeout": f"lets a rank hang for {shown} seconds",
        "timing.budget": f"gives step_time {shown} seconds to decide, after which it does not block",
        "timing.enabled": "turns step_time off",
        "timing.steps": "times fewer steps, so a later slowdown is not seen",
        "timing.threshold": f"lets a step slow down by {share}",
        "timing.warmup": "leaves more of the first steps untimed",
        "verify.every": f"compares the ranks' tensors only once in {shown} steps after verify.steps",
        "verify.epochs": "follows fewer epochs" if value else "leaves later epochs, evaluations and saves unchecked",
        "verify.reference": "turns off every check against the reference, and drift's comparison of tensors"
        if value == "none"
        else "does not hold the ranks to the global batch",
        "verify.evaluation": "turns evaluation off",
        "verify.resume": "turns resume off",
        "verify.resume_world_size": "does not resume on another number of ranks",
        "verify.steps": f"checks tensors at only {shown} of {ALL if case.steps == MOST_STEPS else case.steps} steps",
    }[key]
    return f"{key}={shown} {meaning}"


def _percent(fraction: float) -> str:
    return f"{fraction * 100:,.10g}%"


def spelled(value: Any) -> str:
    """As in an override."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value)
