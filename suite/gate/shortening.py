"""How short a miniature's data sets are. It must make no fault that the real job lacks.

- A training set keeps two full updates, and its remainder modulo ranks times batch times accumulation. So does a
  `Dataset` that is read with no loader, if the script counts in a variable named like `epoch`.
- An evaluation's set keeps a full batch for each rank, 16 samples at least, and its remainder. It stays whole if that
  would not halve it, if it is a stream, or if each rank cuts out its own share.
- A training stream is cut like a set, if it ends within 200,000 samples and 2 seconds. With several loader workers, its
  remainder is lost.
- A sampler that ignores its set's length keeps its first batches.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from suite.schema.course import Course, Feeder, Shortening, evaluated

LEAST_UPDATES = 2
"""Of full batches, in one epoch."""


def planned(courses: Sequence[Course], shards: int) -> Shortening:
    """From each rank's course in the verified launch."""
    training = [_first_of_each(course) for course in courses]
    spare = [min(_spare(own[n]) for own in training if n < len(own)) for n in range(max(map(len, training)))]
    training = [list(map(_without, own, spare)) for own in training]
    lengths = {each.label: each.shown for own in training for each in own if each.length and not each.stream}
    unit = shards * max((each.batch for own in training for each in own), default=1)
    return with_evaluations(Shortening(lengths, unit, training), courses, shards)


def with_evaluations(plan: Shortening, courses: Sequence[Course], shards: int) -> Shortening:
    """A set that does not train keeps its remainder modulo ranks times batch, so it is padded as the real one is."""
    trained = {each.label for own in plan.training for each in own}
    others = [[each for each in course.feeders if each.length and each.label not in trained] for course in courses]
    by_turn, units, real = defaultdict(set), dict[str, int](), {}
    for each in (each for own in others for each in own):
        by_turn[each.turn].add((each.label, each.fingerprint))
        units[each.label], real[each.label] = math.lcm(units.get(each.label, 1), shards * each.batch), each.length
    by_hand = {label for sets in by_turn.values() if len(sets) > 1 for label, _ in sets}
    lengths = {label: real[label] if label in by_hand else evaluated(real[label], units[label]) for label in real}
    # Where each rank has cut out its own share, a copy's set is another, which must stay whole as well.
    return replace(plan, lengths=plan.lengths | lengths, unit=0 if by_hand else plan.unit)


def corrected(plan: Shortening, courses: Sequence[Course], shards: int) -> Shortening | None:
    """For the sets that only the miniature met, and shortened by a guess. None if that was right."""
    right = with_evaluations(plan, courses, shards)
    shown = (each.shown == right.lengths.get(each.label, each.shown) for own in courses for each in own.feeders)
    return None if all(shown) and right.unit == plan.unit else right


def steps(plan: Shortening, courses: Sequence[Course], epochs: int) -> int:
    """Those that so many epochs take. 0 if they have no known end."""
    seen = (course.starts[1] - course.starts[0] for course in courses if len(course.starts) > 1)
    return epochs * (epoch(plan.training) or max(seen, default=0))


def epoch(by_rank: Sequence[Sequence[Feeder]]) -> int:
    """The steps of one."""
    training = (each for own in by_rank for each in own if each.trains)
    return max((-(-each.batches // each.accumulated) * each.steps for each in training), default=0)


def with_whole_evaluations(plan: Shortening, courses: Sequence[Course]) -> Shortening | None:
    """None if they are whole already."""
    trained = {each.label for own in plan.training for each in own}
    if all(each.shown == each.length for own in courses for each in own.feeders if each.label not in trained):
        return None
    return replace(plan, lengths={label: n for label, n in plan.lengths.items() if label in trained}, unit=0)


def _first_of_each(course: Course) -> list[Feeder]:
    """A loader may be made anew for each epoch."""
    return list({each.label: each for each in reversed(course.feeders) if each.trains}.values())[::-1]


def _follows_length(feeder: Feeder) -> bool:
    """Whether its sampler goes through the set once. Else the set stays whole, and only the sampler is cut."""
    return abs(feeder.length / (feeder.readers * feeder.batch) - feeder.batches) < 1


def _spare(feeder: Feeder) -> int:
    """How many batches an epoch can do without. All ranks drop as many, so that what is uneven stays so."""
    full = feeder.length // (feeder.readers * feeder.batch) if _follows_length(feeder) else feeder.batches
    return max(0, full // feeder.accumulated - LEAST_UPDATES) * feeder.accumulated


def _without(feeder: Feeder, spare: int) -> Feeder:
    if feeder.stream and feeder.workers > 1 and feeder.length:  # each has a stream of its own, of a length unknown
        return replace(feeder, shown=feeder.accumulated * feeder.batch, batches=feeder.accumulated * feeder.workers)
    shown = feeder.length - spare * feeder.readers * feeder.batch * _follows_length(feeder)
    return replace(feeder, shown=shown, batches=max(feeder.batches - spare, 0))
