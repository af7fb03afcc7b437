"""Baselines as files in `baseline.dir`, kept in git."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from suite.checks import policy, straggler
from suite.checks.drift import bits, packing
from suite.errors import UsageError
from suite.redaction import MASK
from suite.schema import storage
from suite.schema.baseline import Baseline
from suite.schema.case import ALL, fingerprint
from suite.schema.record import Trace

MOST_BYTES = 32 * 2**20
MOST_FILES = 10_000
LARGEST = 1e100


@dataclass(frozen=True)
class Entry:
    path: Path
    settings: dict[str, Any]
    hardware: str
    run_id: str | None
    started: float


def read(path: Path) -> Baseline:
    baseline = storage.load(path, Baseline, MOST_BYTES, damage=_edited)
    if damage := _damage(baseline):
        raise UsageError(f"{path} is damaged: {damage}.")
    return replace(baseline, origin=replace(baseline.origin, source="file", name=path.name))


def _digest(content: storage.Content) -> str:
    """Of all that bears on a verdict. A tool that reformats the file, or writes 1.0 as 1, leaves it as it is."""
    judged = {key: value for key, value in content.items() if key not in ("digest", "origin")}
    return fingerprint(json.loads(json.dumps(judged), parse_int=float))


def _edited(content: storage.Content) -> str:
    if content["format"] == 1 and "digest" not in content:
        return ""
    remedy = "Restore it, or delete it and run `suite baseline export`"
    return "" if content.get("digest") == _digest(content) else f"its numbers no longer fit its digest. {remedy}"


def _damage(baseline: Baseline) -> str | None:
    """What types alone let through. An infinite envelope or slowdown would let every change pass."""
    trace, steps = baseline.trace, baseline.settings.get("steps")
    try:
        summaries = [summary for each in packing.unpack(baseline, Trace()).summaries.values() for summary in each]
    except (ArithmeticError, LookupError, ValueError):
        return "its packed summaries cannot be read"
    lengths = {len(trace.digests), *map(len, trace.losses.values())}
    if (curve := trace.curve) and steps in (ALL, curve.steps) and curve.width > 0 and max(lengths) <= curve.steps:
        steps, lengths = curve.steps, {curve.steps}
    if type(steps) is not int or lengths != {steps} or not all(0 <= summary.step < steps for summary in summaries):
        return "its trace does not cover its steps"
    times = [baseline.step_time, *baseline.launches, *([baseline.slowdown.ratio] if baseline.slowdown else [])]
    if not all(1 / LARGEST < value < LARGEST for value in times):
        return "a step time or slowdown is out of range"
    sizes = [
        baseline.peak_memory,
        baseline.lighter_by,
        baseline.growth,
        *trace.loss_envelope,
        *(each.envelope for each in summaries),
    ]
    sizes += [apart for by_step in (trace.noise or {}).values() for apart in by_step.values()]
    spreads = [*baseline.spread.values(), *(curve.spread.values() if curve else ())]
    sizes += [each.deviation for series in spreads for each in series]
    sizes += [*packing.coarsest(baseline.packed).values(), *baseline.lags]
    if not all(0 <= value < LARGEST for value in sizes):
        return "a memory size, lag or envelope is out of range"
    if not all(math.isfinite(loss) for losses in [*trace.losses.values(), baseline.single_losses] for loss in losses):
        return "a loss is not finite"
    return _damage(baseline.miniature) if baseline.miniature else None


def index(folder: Path) -> list[Entry]:
    """Read every file, so that a damaged one is refused before any training. An absent folder has none."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".json")
    if len(paths) > MOST_FILES:
        raise UsageError(f"{folder} holds more than {MOST_FILES:,} baseline files, which is the limit.")
    baselines = ((path, read(path)) for path in paths)
    return [Entry(path, b.settings, b.hardware, b.origin.run_id, b.origin.started or 0) for path, b in baselines]


def match(entries: list[Entry], settings: dict[str, Any], hardware: str) -> Path | None:
    matching = [entry for entry in entries if entry.settings == settings]
    return max(matching, key=lambda entry: (entry.hardware == hardware, entry.started)).path if matching else None


def name(settings: dict[str, Any]) -> str:
    words = [settings["model.name"], settings["strategy.name"], settings["world_size"], settings["device"]]
    return re.sub(r"[^\w.-]", "_", "-".join(map(str, [*words, fingerprint(settings)[:12]])), flags=re.ASCII)


def write(folder: Path, baseline: Baseline) -> tuple[Path, bool]:
    """Return the file, and whether it changed. One that says the same but for timing noise is left alone."""
    gpu = f"-{fingerprint(baseline.hardware)[:4]}" if baseline.settings["device"] == "gpu" else ""
    path = folder / f"{name(baseline.settings)}{gpu}.json"
    if path.exists() and _says_the_same(read(path), baseline):
        return path, False
    if damage := _damage(baseline):
        raise UsageError(f"{baseline.origin.name.capitalize()} cannot be exported: {damage}.")
    content = storage.plain(replace(packing.pack(baseline), format=storage.newest(Baseline)))
    storage.write_text(path, _laid_out({"format": content["format"], "digest": _digest(content)} | content) + "\n")
    for entry in index(folder) if MASK in json.dumps(baseline.settings) else ():
        same = entry.settings == baseline.settings and (not gpu or entry.hardware == baseline.hardware)
        if same and entry.path != path:  # before format 4, a file held the secret and was named after it
            entry.path.unlink()
    return path, True


def _laid_out(value: Any, depth: int = 1) -> str:
    """As JSON with a list of numbers on one line, so that a diff shows which tensor moved at which step."""
    if value and isinstance(value, dict):
        ends, items = "{}", [f"{_laid_out(key)}: {_laid_out(each, depth + 1)}" for key, each in value.items()]
    elif value and isinstance(value, list) and isinstance(value[0], dict | list):
        ends, items = "[]", [_laid_out(each, depth + 1) for each in value]
    else:
        return json.dumps(value, ensure_ascii=False)
    lines = ",\n".join(" " * depth + item for item in items)
    return f"{ends[0]}\n{lines}\n{' ' * (depth - 1)}{ends[1]}"


def _same_numbers(old: Baseline | None, new: Baseline | None) -> bool:
    """With nothing new among them."""
    if not (old and new):
        return old == new
    same = all(getattr(old.trace, part) == getattr(new.trace, part) for part in ("digests", "losses", "curve"))
    same &= new.trace.summaries.keys() <= {*old.trace.summaries, *packing.labels(old.packed)}
    same &= bits.undigested(new.trace).items() <= bits.undigested(old.trace).items()
    same &= new.trace.noise is None or old.trace.noise is not None
    same &= (old.settings, old.reach) == (new.settings, new.reach)
    return same and _same_numbers(old.miniature, new.miniature)


def _says_the_same(old: Baseline, new: Baseline) -> bool:
    same_numbers = _same_numbers(old, new)
    nothing_new = bool(old.lags) or max(new.lags, default=0) <= straggler.LIMIT * new.step_time
    nothing_new &= [each.kind for each in old.habits] == [each.kind for each in new.habits]
    if old.origin.run_id and old.origin.run_id == new.origin.run_id:
        return same_numbers and nothing_new
    return same_numbers and nothing_new and policy.DEFAULTS | old.limits == new.limits and not new.waived
