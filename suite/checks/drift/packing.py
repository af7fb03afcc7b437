"""Summaries of very many tensors in a tenth of the space, each still compared at each of its steps.

A norm and an envelope are kept as rounded logarithms. Of a projection only the low digits are kept, since the run that
is being judged supplies the high ones. If it lies within ten limits of the baseline, that gives the true distance. If
it lies farther, the distance that comes out is arbitrary, and 99 times in 100 still beyond the limit.

The rounding can use up a quarter of a limit, and a direction's limit grows as if the runs had parted at step 0.
"""

from __future__ import annotations

import base64
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from suite.checks import limits
from suite.checks.drift import kinds
from suite.checks.drift.differences import Allowance
from suite.schema.baseline import Baseline, Packed, Table, Total
from suite.schema.case import fingerprint
from suite.schema.digits import significant
from suite.schema.record import Summary, Trace

MOST_PLAIN = 2000
"""Summaries that a file holds as plain numbers."""

# These are part of the file format.
_LEAST, _SPAN = -46, 60
"""The logarithms of the norms that can be packed: from 1e-20 to 1e6."""
_ENVELOPES, _RESIDUES = 32, 45

Summaries = dict[str, list[Summary]]
Digits = tuple[int, ...]
"""The levels of a norm and an envelope, and the residues of the two projections."""


def pack(baseline: Baseline) -> Baseline:
    baseline = replace(baseline, miniature=baseline.miniature and pack(baseline.miniature))
    trace, precision = baseline.trace, baseline.settings["precision"]
    chosen = {label: rows for label, rows in trace.summaries.items() if _fits(label, rows)}
    if sum(map(len, chosen.values())) <= MOST_PLAIN:
        return baseline
    resolution, allowance = limits.FLOOR[precision] / 2.5, Allowance(trace, precision)
    totals: defaultdict[str, list[Total]] = defaultdict(list)
    for (kind, step), rows in _by_kind_and_step(chosen, chosen).items():
        norm, grain = math.hypot(*(each.norm for each in rows)), allowance.direction(kind, step) / 2
        totals[kind].append(Total(step, significant(norm, 8), significant(grain, 2), _digest(rows)))
    packed = Packed(resolution, dict(totals), [])
    code, grains = _Code(resolution), _grains(packed)
    by_tensor: defaultdict[tuple[str, tuple[int, ...]], list[str]] = defaultdict(list)
    for label, rows in chosen.items():
        kind, name = kinds.split(label)
        by_tensor[name, tuple(each.step for each in rows)].append(kind)
    tables: defaultdict[tuple[tuple[str, ...], tuple[int, ...]], dict[str, str]] = defaultdict(dict)
    for (name, steps), held in by_tensor.items():
        cells = [code.cell(each, grains[kind, each.step]) for kind in held for each in chosen[f"{kind} {name}"]]
        tables[tuple(held), steps][name] = code.text(cells)
    packed = replace(packed, tables=[Table(list(held), list(steps), texts) for (held, steps), texts in tables.items()])
    plain = {label: rows for label, rows in trace.summaries.items() if label not in chosen}
    return replace(baseline, trace=replace(trace, summaries=plain), packed=packed)


def unpack(baseline: Baseline, near: Trace) -> Trace:
    """The baseline's trace with all its summaries, as seen from a run's."""
    if (packed := baseline.packed) is None:
        return baseline.trace
    ours = _by_kind_and_step(near.summaries, labels(packed))
    totals = [(kind, total) for kind, rows in packed.totals.items() for total in rows]
    exact = {(kind, total.step) for kind, total in totals if total.digest == _digest(ours.get((kind, total.step), []))}
    code, grains, summaries = _Code(packed.resolution), _grains(packed), defaultdict(list)
    for table in packed.tables:
        places = list(itertools.product(table.kinds, table.steps))
        for name, text in table.tensors.items():
            for (kind, step), cell in zip(places, code.cells(text, len(places)), strict=True):
                label = f"{kind} {name}"
                now = next((each for each in near.summaries.get(label, []) if each.step == step), None)
                then = code.summary(step, cell, grains[kind, step], now)
                summaries[label].append(now._replace(envelope=then.envelope) if now and (kind, step) in exact else then)
    return replace(baseline.trace, summaries=dict(summaries) | baseline.trace.summaries)


def restored(baseline: Baseline, exact: Baseline) -> Baseline:
    """As it was before it was packed, given another baseline of the same run that never was."""
    small = baseline.miniature and exact.miniature and restored(baseline.miniature, exact.miniature)
    trace = replace(baseline.trace, summaries=exact.trace.summaries)
    return replace(baseline, trace=trace, packed=None, miniature=small)


def labels(packed: Packed | None) -> list[str]:
    tables = packed.tables if packed else []
    return [f"{kind} {name}" for table in tables for name in table.tensors for kind in table.kinds]


def coarsest(packed: Packed | None) -> dict[tuple[str, int], float]:
    """By kind and step, the tightest limit on a direction that the rounding of projections leaves room for."""
    return {place: 2 * grain for place, grain in _grains(packed).items()} if packed else {}


def _grains(packed: Packed) -> dict[tuple[str, int], float]:
    return {(kind, total.step): total.grain for kind, rows in packed.totals.items() for total in rows}


def _fits(label: str, rows: list[Summary]) -> bool:
    in_range = (not each.norm or math.exp(_LEAST) < each.norm < math.exp(_LEAST + _SPAN) for each in rows)
    return kinds.split(label)[0] not in kinds.UNDIGESTED and all(in_range) and math.isfinite(sum(map(sum, rows)))


def _by_kind_and_step(summaries: Summaries, wanted: Iterable[str]) -> dict[tuple[str, int], list[Summary]]:
    grouped = defaultdict(list)
    for label in sorted(wanted):
        for each in summaries.get(label, []):
            grouped[kinds.split(label)[0], each.step].append(each)
    return grouped


def _digest(rows: list[Summary]) -> str:
    return fingerprint([each[:4] for each in rows])


class _Code:
    """Between summaries and text. A level of zero stands for zero."""

    def __init__(self, resolution: float) -> None:
        self._resolution = resolution
        self._radices = math.ceil(_SPAN / resolution) + 2, _ENVELOPES, _RESIDUES, _RESIDUES
        self._least_envelope = resolution / 8
        self._envelope_step = math.log(2 / self._least_envelope) / (_ENVELOPES - 2)

    def cell(self, summary: Summary, grain: float) -> Digits:
        level = 1 + round((math.log(summary.norm) - _LEAST) / self._resolution) if summary.norm else 0
        envelope = 0
        if summary.envelope:
            envelope = 1 + round(math.log(summary.envelope / self._least_envelope) / self._envelope_step)
        unit = grain * self._norm(level) or 1.0
        residues = (round(each / unit) % _RESIDUES for each in (summary.first, summary.second))
        return level, min(max(envelope, 0), _ENVELOPES - 1), *residues

    def summary(self, step: int, cell: Digits, grain: float, near: Summary | None) -> Summary:
        level, envelope, *residues = cell
        norm, projections = self._norm(level), [0.0, 0.0]
        if near and norm and 0 < near.norm < math.inf and math.isfinite(near.first + near.second):
            # Scaled to the baseline's norm, so that a tensor which only grew is still decoded exactly.
            guesses = (each / near.norm / grain for each in (near.first, near.second))
            pairs = zip(residues, guesses, strict=True)
            projections = [grain * norm * (low + _RESIDUES * round((guess - low) / _RESIDUES)) for low, guess in pairs]
        strayed = self._least_envelope * math.exp((envelope - 1) * self._envelope_step) if envelope else 0.0
        return Summary(step, norm, projections[0], projections[1], strayed)

    def text(self, cells: list[Digits]) -> str:
        number = 0
        for cell in reversed(cells):
            for digit, radix in zip(reversed(cell), reversed(self._radices), strict=True):
                number = number * radix + digit
        return base64.b85encode(number.to_bytes(self._size(len(cells)), "little")).decode()

    def cells(self, text: str, count: int) -> Iterator[Digits]:
        content = base64.b85decode(text)
        if len(content) != self._size(count):
            raise ValueError("a line has the wrong length")
        number = int.from_bytes(content, "little")
        for _ in range(count):
            cell = []
            for radix in self._radices:
                number, digit = divmod(number, radix)
                cell.append(digit)
            yield tuple(cell)

    def _size(self, count: int) -> int:
        return math.ceil(count * math.prod(self._radices).bit_length() / 8)

    def _norm(self, level: int) -> float:
        return math.exp(_LEAST + (level - 1) * self._resolution) if level else 0.0
