"""Baselines as files in `baseline.dir`, kept in git."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from suite import storage
from suite.baseline import Baseline
from suite.case import fingerprint
from suite.errors import UsageError

MOST_BYTES = 32 * 2**20
MOST_FILES = 10_000
LARGEST = 1e100


@dataclass(frozen=True)
class Entry:
    path: Path
    settings: dict[str, Any]
    hardware: str
    run_id: str | None


def read(path: Path) -> Baseline:
    baseline = storage.load(path, Baseline, MOST_BYTES)
    if damage := _damage(baseline):
        raise UsageError(f"{path} is damaged: {damage}.")
    return replace(baseline, origin=replace(baseline.origin, source="file", name=path.name))


def _damage(baseline: Baseline) -> str | None:
    """What types alone let through. An infinite envelope or slowdown would let every change pass."""
    trace, steps = baseline.trace, baseline.settings.get("steps")
    summaries = [summary for each in trace.summaries.values() for summary in each]
    lengths = {len(trace.digests), *map(len, trace.losses.values())}
    if type(steps) is not int or lengths != {steps} or not all(0 <= summary.step < steps for summary in summaries):
        return "its trace does not cover its steps"
    times = [baseline.step_time, *baseline.launches, *([baseline.slowdown.ratio] if baseline.slowdown else [])]
    if not all(1 / LARGEST < value < LARGEST for value in times):
        return "a step time or slowdown is out of range"
    sizes = [baseline.peak_memory, baseline.growth, *trace.loss_envelope, *(each.envelope for each in summaries)]
    if not all(0 <= value < LARGEST for value in sizes):
        return "a memory size or envelope is out of range"
    if not all(math.isfinite(loss) for losses in trace.losses.values() for loss in losses):
        return "a loss is not finite"
    return None


def index(folder: Path) -> list[Entry]:
    """Read every file, so that a damaged one is refused before any training. An absent folder has none."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    paths = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".json")
    if len(paths) > MOST_FILES:
        raise UsageError(f"{folder} holds more than {MOST_FILES:,} baseline files, which is the limit.")
    baselines = ((path, read(path)) for path in paths)
    return [Entry(path, each.settings, each.hardware, each.origin.run_id) for path, each in baselines]


def match(entries: list[Entry], settings: dict[str, Any], hardware: str) -> Path | None:
    matching = [entry for entry in entries if entry.settings == settings]
    return max(matching, key=lambda entry: entry.hardware == hardware).path if matching else None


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
    # A list of numbers stays on one line, so that a diff shows which tensor moved at which step.
    text = json.dumps(storage.plain(baseline), indent=1, ensure_ascii=False)
    text = re.sub(r"\[\n[-+.\deE,\s]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    storage.write_text(path, text + "\n")
    return path, True


def _says_the_same(old: Baseline, new: Baseline) -> bool:
    same_numbers = (old.trace.digests, old.trace.losses) == (new.trace.digests, new.trace.losses)
    return same_numbers and (old.origin.run_id == new.origin.run_id or not new.waived)
