"""A layer's class, its lines in the code, and what changed there since the other version."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

from suite.callers import PADDLE, Line
from suite.checks.first_layer.gaps import Pair
from suite.trace.activations import Call, Recording, Sublayer
from suite.trace.site import Phase, Site

MOST_LINES, WIDEST = 60, 200


def of(pair: Pair, layer: str, phase: Phase, evidence: str, call: Call | None = None) -> Site:
    """A rank's parallel layer has taken the place of the user's, whose lines the one-rank model then gives."""
    ours, theirs = _lines(pair.ours, layer, call), _lines(pair.theirs, layer, None)
    sublayer = pair.ours.sublayers.get(layer) or pair.theirs.sublayers.get(layer) or Sublayer("")
    defined = _best([*ours[:2], *(theirs[:2] if pair.whole else ())])
    called = _best([ours[2], theirs[2] if pair.whole else None])
    relevant = 2 if ours[2] and ours[2].owner == PADDLE else 3  # how a container of Paddle's has changed says nothing
    changes = "" if pair.whole else _changes(pair, ours[:relevant], theirs[:relevant])
    return Site(phase, sublayer.kind, str(defined or ""), str(called or ""), changes, evidence)


def outside(pair: Pair, call: Call, phase: Phase, evidence: str) -> Site:
    """For what happens before or after an outermost call. The code that makes that call is the nearest."""
    if call.called is None or call.called.owner == PADDLE:
        return Site(phase, evidence=evidence)
    changes = "" if pair.whole else _changes(pair, [call.called], _lines(pair.theirs, call.layer, None)[2:])
    return Site(phase, called=str(call.called), changes=changes, evidence=evidence)


def _lines(recording: Recording, layer: str, call: Call | None) -> list[Line | None]:
    sublayer = recording.sublayers.get(layer, Sublayer(""))
    call = call or next((each for each in recording.calls if each.layer == layer), None)
    return [sublayer.defined, sublayer.constructed, call.called if call else None]


def _best(lines: Iterable[Line | None]) -> Line | None:
    return min(filter(None, lines), key=lambda line: line.owner, default=None)


def _changes(pair: Pair, ours: list[Line | None], theirs: list[Line | None]) -> str:
    """In the files of those lines. Paddle's own count only if none of the user's has changed."""
    files = {now.file: (now, then) for now, then in reversed([*zip(ours, theirs, strict=True)]) if now and then}
    for owner in sorted({now.owner for now, _ in files.values()}):
        found = [each for now, then in files.values() if now.owner == owner for each in _diff(pair, now, then)]
        if found:
            return "\n".join(line[:WIDEST] for line in found)
    return ""


def _diff(pair: Pair, now: Line, then: Line) -> list[str]:
    """Of a file that changed in many places, those nearest to the line."""
    new, old = pair.ours.sources.get(now.file), pair.theirs.sources.get(then.file)
    if new is None or old is None:
        return []
    lines = list(difflib.unified_diff(old.splitlines(), new.splitlines(), then.file, now.file, n=2, lineterm=""))
    hunks: dict[int, list[str]] = {}
    for line in lines[2:]:
        if start := re.match(r"@@ \S+ \+(\d+)", line):
            hunk = hunks[int(start[1])] = []
        hunk.append(line)
    shown, room = {}, MOST_LINES
    for begins in sorted(hunks, key=lambda begins: abs(begins - now.number)):
        if room > 0:
            shown[begins], room = hunks[begins][:room], room - len(hunks[begins])
    left_out = len(lines[2:]) - sum(map(len, shown.values()))
    body = [line for begins in sorted(shown) for line in shown[begins]]
    return [*lines[:2], *body, *([f"... and {left_out} more lines"] if left_out else [])]
