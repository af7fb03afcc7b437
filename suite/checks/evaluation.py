"""Does the job report of an evaluation what it reports alone, with the same weights and on the same samples?

A number is a result if its name says so, or if copies that trained on different shards agree on it to many digits: they
do not on a training loss or a time.

An integer is never one, nor a number that is named like a time, rate, size, date, count or `train`, nor one from inside
the evaluation's loop. A bare `loss` or `acc` beside a `val_acc` counts as unnamed. A rank's own result may differ where
it stands beside a right total.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from suite.checks import limits
from suite.checks.common import count, grouped, thinned
from suite.schema.evaluation import Evaluation, Printed
from suite.schema.record import Effect, Record
from suite.schema.verdict import Finding
from suite.trace import reported
from suite.trace.reported import Reported

NAME = "evaluation"
LEAST_LIMIT, NEAR_ZERO = 1e-4, 1e-6
"""Ranks add a result's terms in another order, and a perplexity magnifies that."""
FINE = 1.01e-4
"""Numbers that agree to this unit do not do so by chance."""
MOST_SHOWN, MOST_PRINTED = 4, 300
OWN_STATISTICS = (
    "each rank evaluates with its own {}, so the result depends on which rank has which sample. "
    "To have it checked, use SyncBatchNorm or broadcast the buffers first"
)
OTHER_OUTPUTS = (
    "alone, the model gives other outputs, as under dropout, random augmentation or a random choice of samples"
)
OTHER_BATCHES = "alone, the script puts the samples into other batches, on which a result may depend"
NumberId = tuple[str, str, int, int]


@dataclass(frozen=True)
class Paired:
    """A result, as a copy reports it and as each rank does."""

    alone: Reported
    ranks: dict[int, Reported]
    limit: float

    @property
    def first(self) -> Reported:
        return next(iter(self.ranks.values()))

    @property
    def wrong(self) -> list[int]:
        return [rank for rank, each in self.ranks.items() if not agree(each, self.alone, self.limit)]

    @property
    def by_rank(self) -> bool:
        """Whether the ranks report different values."""
        return not all(agree(each, self.first, self.limit) for each in self.ranks.values())


def allowed(one: Reported, other: Reported, limit: float) -> float:
    """The least difference can turn the last printed digit. Of two lengths the longer counts: `repr` drops zeros."""
    return limit * max(abs(one.value), abs(other.value)) + NEAR_ZERO + min(one.unit, other.unit)


def agree(one: Reported, other: Reported, limit: float) -> bool:
    if not (math.isfinite(one.value) and math.isfinite(other.value)):
        return repr(one.value) == repr(other.value)
    return abs(one.value - other.value) <= allowed(one, other, limit)


def check(record: Record) -> list[Finding]:
    reported_any = any(any(each.ranks) for each in record.evaluations)
    if not record.setup.traits.script or (record.miniature and not reported_any):  # the miniature's finding stands
        return []
    if why := _why_skipped(record):
        return [Finding(NAME, "skipped", why)]
    failures, doubts, right = [], [], []
    for evaluation, found in results(record):
        for result in found:
            if not (wrong := _wrong(result, found, evaluation)):
                right += [] if result.wrong and len(result.wrong) == len(result.ranks) else [(evaluation, result)]
            elif doubt := _doubt(evaluation, result, wrong):
                doubts.append(f"{_both(result, wrong[0])}, but {doubt}")
            else:
                failures.append(_failure(evaluation, result, wrong))
    if failures:
        return thinned(failures)
    if doubts or not right:
        return [Finding(NAME, "skipped", doubts[0], brief="not comparable") if doubts else _nothing_compared(record)]
    steps = {evaluation.step for evaluation, _ in right}
    last = dict.fromkeys(_shown(each.alone) for evaluation, each in right if evaluation.step == max(steps))
    message = f"{count(len(steps), 'evaluation')} gave what the script gives alone, the last "
    return [Finding(NAME, "pass", message + ", ".join(list(last)[:MOST_SHOWN]))]


def _why_skipped(record: Record) -> str:
    if not record.case.verify.evaluation:
        return "verify.evaluation is off"
    if record.setup.reference.mode == "none":
        return "the case has no reference"
    note = record.noted(Effect.NOT_APPLICABLE, NAME)
    return note.text if note else ""


def _nothing_compared(record: Record) -> Finding:
    if not any(_is_named(each) for evaluation in record.evaluations for rank in evaluation.ranks for each in rank):
        evaluates = any(rank.course.evaluations for rank in record.ranks)
        why = "no number that the script reports could be told to be a result" if evaluates else "none was reached"
        return Finding(NAME, "skipped", why)
    note = record.noted(Effect.UNVERIFIED, "loss")
    if note and not any(evaluation.alone for evaluation in record.evaluations):
        return Finding(NAME, "inconclusive", f"no copy got as far as the evaluation: {note.why}")
    return Finding(NAME, "skipped", "no copy reported the same results at the same steps")


def results(record: Record) -> Iterator[tuple[Evaluation, list[Paired]]]:
    """Of each evaluation that a copy has repeated."""
    varying = {key[:3] for evaluation in record.evaluations for key in _varying(evaluation)}
    for turn, evaluation in enumerate(each for each in record.evaluations if any(each.ranks)):
        if evaluation.alone:
            pairs = [each for key, each in _pairs(evaluation).items() if key[:3] not in varying]
            current = [each for each in pairs if not (turn and reported.is_best(each.alone))]
            yield evaluation, [each for each in current if _is_result(each, evaluation)]


def _limit(evaluation: Evaluation) -> float:
    return max(LEAST_LIMIT, limits.FLOOR[evaluation.precision])


def _keyed(numbers: list[Reported]) -> dict[NumberId, Reported]:
    """By name, line, turn among those, and their number: a line for each rank has no counterpart alone."""
    alike = grouped(numbers, lambda each: (each.name, each.line))
    return {(*key, turn, len(row)): each for key, row in alike.items() for turn, each in enumerate(row)}


def _varying(evaluation: Evaluation) -> Iterator[NumberId]:
    first, *others = map(_keyed, evaluation.alone or [[]])
    for key, number in first.items():
        values = [each[key].value for each in others if key in each]
        if not all(math.isclose(value, number.value, rel_tol=1e-6) or math.isnan(value) for value in values):
            yield key


def _pairs(evaluation: Evaluation) -> dict[NumberId, Paired]:
    alone, ranks = _keyed(evaluation.alone[0]), list(map(_keyed, evaluation.ranks))
    found: dict[NumberId, Paired] = {}
    unclaimed = [key for key in alone if not any(key in rank for rank in ranks)]
    for number, rank in enumerate(ranks):
        for key, own in rank.items():
            # Alone, the script may report it from another branch.
            elsewhere = [each for each in unclaimed if own.name and (each[0], *each[2:]) == (key[0], *key[2:])]
            if theirs := key if key in alone else elsewhere[0] if len(elsewhere) == 1 else None:
                found.setdefault(key, Paired(alone[theirs], {}, _limit(evaluation))).ranks[number] = own
    return found


def _is_named(number: Reported) -> bool:
    """A bare `loss` is as likely to be the training's."""
    return number.kind != "other" and number.scope != "training" and bool(number.scope or number.kind == "measure")


def _is_fine(number: Reported) -> bool:
    return number.unit <= FINE * min(1.0, 10 * abs(number.value)) or number.unit <= FINE * abs(number.value)


def _is_result(pair: Paired, evaluation: Evaluation) -> bool:
    number, named = pair.alone, [each for each in evaluation.alone[0] if _is_named(each)]
    if number.scope == "training" or not math.isfinite(number.value):
        return False
    marked = any(each.scope == "evaluation" for each in named)  # beside `val_acc`, a bare `acc` is the training's
    if _is_named(number) and (not marked or number.scope == "evaluation" or (number.scope and number.kind != "loss")):
        return True
    counts = number.value.is_integer() or pair.first.value.is_integer()
    counts |= (number.kind, number.scope) == ("other", "") and bool(_factor(evaluation, pair, next(iter(pair.ranks))))
    agreed = len(evaluation.alone) > 1 and _is_fine(number) and not counts
    divided = bool(evaluation.collectives or evaluation.left_out)  # or the ranks could only differ in something else
    return agreed and (number.kind != "other" or ((divided or not pair.wrong) and bool(number.scope or not named)))


def _wrong(result: Paired, beside: list[Paired], evaluation: Evaluation) -> list[int]:
    """The ranks that report it wrongly. Beside a total, a rank may well report its own shard's."""
    wrong, exchanged = result.wrong, set(evaluation.collectives) - {"barrier"}
    if not wrong or (exchanged and len(wrong) < len(result.ranks)):  # it may be reduced to one rank
        return []
    right = [each for each in beside if len(each.wrong) < len(each.ranks)]
    totalled = any(_is_same_result(each.alone, result.alone) for each in right)
    partial = result.first.partial
    if totalled and (partial or result.by_rank):
        return []
    return [] if (exchanged or right) and (partial == "named" or (partial and result.by_rank)) else wrong


def _is_same_result(one: Reported, other: Reported) -> bool:
    """Either may be in percent, and either the more rounded."""
    scales = (1, 1), (1, 100), (100, 1)
    return any(
        math.isclose(a * one.value, b * other.value, rel_tol=LEAST_LIMIT, abs_tol=max(a * one.unit, b * other.unit))
        for a, b in scales
    )


def _doubt(evaluation: Evaluation, result: Paired, wrong: list[int]) -> str:
    """Why the ranks may rightly differ from a copy. With no collective, a rank's result has only its own outputs."""
    unlike = set(evaluation.unlike)
    if evaluation.weight and evaluation.collectives and 0 not in unlike:
        return ""
    if evaluation.buffer and (evaluation.collectives or wrong[0]):
        return OWN_STATISTICS.format(evaluation.buffer)
    if wrong[0] in unlike or (unlike and evaluation.collectives):
        return OTHER_OUTPUTS
    return OTHER_BATCHES if evaluation.regrouped and not _factor(evaluation, result, wrong[0]) else ""


def _factor(evaluation: Evaluation, result: Paired, rank: int) -> float | None:
    """By which the rank's result is a copy's, if that is about the number of ranks or shards, or one over it."""
    ratio = result.ranks[rank].value / (result.alone.value or math.nan)
    sizes = {len(evaluation.shares), len(evaluation.ranks)} - {0, 1}
    near = (math.isclose(ratio, factor, rel_tol=0.1) for size in sizes for factor in (size, 1 / size))
    return ratio if any(near) else None


def _shown(number: Reported) -> str:
    return f"{number.name} {_value(number)}".strip()


def _value(number: Reported) -> str:
    """As it was printed, unless that is longer than anyone reads."""
    return format(number.value, f".{max(0, -round(math.log10(number.unit)))}f" if number.unit >= 1e-8 else ".8g")


def _both(result: Paired, rank: int) -> str:
    own = result.ranks[rank]
    return f"{own.name or 'a result'} is {_value(own)} at {own.line}, and {_value(result.alone)} alone"


def _failure(evaluation: Evaluation, result: Paired, wrong: list[int]) -> Finding:
    own, alone = result.ranks[wrong[0]], result.alone
    scale = max(abs(alone.value), NEAR_ZERO)
    figures = abs(own.value - alone.value) / scale, allowed(own, alone, result.limit) / scale
    message = _both(result, wrong[0]) + (f": {cause}" if (cause := _cause(evaluation, result, wrong[0])) else "")
    return Finding(NAME, "fail", message, evaluation.step, wrong[0], None, *figures, measure="relative difference")


def _cause(evaluation: Evaluation, result: Paired, rank: int) -> str:
    shares, samples = evaluation.shares, evaluation.samples
    if evaluation.collectives and (factor := _factor(evaluation, result, rank)):
        question = "summed, and not divided" if factor > 1 else "divided by too much"
        return f"that is {factor:.2f} times as much, on {len(evaluation.ranks)} ranks: {question}?"
    if evaluation.weight:
        return f"the ranks evaluate with different values of {evaluation.weight}"
    share = shares[rank * len(shares) // len(evaluation.ranks)] if shares else samples
    if share < samples and (result.by_rank or not set(evaluation.collectives) - {"barrier"}):
        return f"it is taken from one rank only, as rank {rank} evaluated {share} of {samples} samples"
    if evaluation.left_out:
        return f"{_samples(evaluation.left_out, samples)} left out: does the sampler drop the last batch?"
    if 0 < evaluation.twice < samples:
        return f"{_samples(evaluation.twice, samples)} counted twice: the sampler pads the ranks' shares to one length"
    taken = f"{' and '.join(map(str, shares))} samples" if len(set(shares) - {0}) > 1 else "the right samples"
    return f"the ranks evaluated {taken}: do they take a mean of their means, or divide by a wrong count?"


def _samples(number: int, of: int) -> str:
    return f"one sample of {of} was" if number == 1 else f"{number} samples of {of} were"


def printed(record: Record) -> list[Printed]:
    """What `drift` compares of the text: named results, and any other on which the run agrees with its copies."""
    agreed = {id(each.first) for _, found in results(record) for each in found if not each.wrong}
    found = []
    for evaluation in record.evaluations:
        numbers = next(filter(None, evaluation.ranks), [])
        chosen = [each for each in numbers if _is_named(each) or each.kind == "measure" or id(each) in agreed]
        for each in *chosen, *evaluation.aside:
            if each.unit and each.name and not each.drawn and math.isfinite(each.value):
                # When a bar is drawn depends on the clock.
                found.append(Printed(evaluation.step, each.name, each.value, each.unit))
    return found[:MOST_PRINTED]
