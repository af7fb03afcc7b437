"""Limits that were loosened and checks that were turned off, in words. A change can do either to itself."""

from __future__ import annotations

import math
from typing import Any

from suite.schema.baseline import Baseline
from suite.schema.case import Case
from suite.schema.record import Record

DEFAULTS: dict[str, Any] = {
    "memory.threshold": 0.1,
    "timing.budget": 50,
    "timing.enabled": True,
    "timing.steps": 30,
    "timing.threshold": 0.05,
    "verify.reference": "auto",
    "verify.resume": False,
    "verify.steps": None,
}


def limits(case: Case) -> dict[str, Any]:
    """The settings that say how strictly a case is judged, by config key."""
    return {key: _setting(case, key) for key in DEFAULTS}


def switches(case: Case) -> dict[str, Any]:
    """Those, and the ones that depend on where a gate runs, so that only the other version can be compared on them."""
    return limits(case) | {key: _setting(case, key) for key in ("baseline.dir", "baseline.missing", "timeout")}


def _setting(case: Case, key: str) -> Any:
    group, _, name = key.rpartition(".")
    return getattr(getattr(case, group) if group else case, name)


def warnings(record: Record, baseline: Baseline | None) -> list[str]:
    """Against the other version and against the baseline, since an override on the command line reaches both versions.

    The defaults stand in where neither is known. With nothing to compare with, nothing would have been timed anyway.
    """
    earlier = [("the other version has", record.other_limits)] if record.other_limits else []
    if baseline and baseline.limits and baseline.origin.source != "version":
        earlier.append(("the baseline was recorded with", baseline.limits))
    if not earlier:
        relevant = {key: value for key, value in DEFAULTS.items() if baseline or not key.startswith("timing.")}
        earlier.append(("the default is", relevant))
    return _looser(record.case, earlier)


def notes(record: Record, warned: list[str]) -> list[str]:
    """Thresholds that this change did not loosen, and that are still wider than a reader would assume."""
    keys = [key for key in DEFAULTS if key.endswith("threshold") and not any(key in each for each in warned)]
    return _looser(record.case, [("the default is", {key: DEFAULTS[key] for key in keys})])


def _looser(case: Case, earlier: list[tuple[str, dict[str, Any]]]) -> list[str]:
    said: dict[str, str] = {}
    for source, then in earlier:
        for key, now in switches(case).items():
            if key in then and _looseness(case, key, now) > _looseness(case, key, then[key]):
                was = _percent(then[key]) if key.endswith("threshold") else _typed(then[key])
                said.setdefault(key, f"{key}={_typed(now)} {_meaning(case, key, now)}; {source} {was}.")
    return list(said.values())


def _looseness(case: Case, key: str, value: Any) -> float:
    """Larger where more would pass. A stored value that makes no sense is beyond comparison."""
    match key, value:
        case "verify.reference", _:
            return bool(value == "none")
        case "baseline.missing", _:
            return value in ("ignore", "record")
        case "timing.enabled" | "verify.resume" | "baseline.dir", _:
            return not value
        case "verify.steps", None | int():
            return -min(value or case.steps, case.steps)
        case _, int() | float() if abs(value) < 1e100 and (case.timing.enabled or not key.startswith("timing.")):
            return -value if key in ("timing.steps", "timing.budget") else value
    return math.nan


def _meaning(case: Case, key: str, value: Any) -> str:
    if key.endswith("threshold"):
        growing = "peak memory grow" if key.startswith("memory") else "a step slow down"
        return f"lets {growing} by {_percent(value)}"
    return {
        "baseline.dir": "leaves the baseline files unread",
        "baseline.missing": "lets a case pass with no baseline",
        "timeout": f"lets a rank hang for {_typed(value)} seconds",
        "timing.budget": f"gives step_time {_typed(value)} seconds to decide, after which it does not block",
        "timing.enabled": "turns step_time off",
        "timing.steps": "times fewer steps, so a later slowdown is not seen",
        "verify.reference": "turns off every check against the reference, and drift's view of tensors",
        "verify.resume": "turns resume off",
        "verify.steps": f"checks tensors at only {value} of {case.steps} steps",
    }[key]


def _percent(fraction: float) -> str:
    return f"{fraction * 100:,.10g}%"


def _typed(value: Any) -> str:
    """As in an override."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
