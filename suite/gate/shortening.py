"""How short a miniature's data sets are. It must make no fault that the real job lacks."""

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


def was_followed(plan: Shortening, courses: Sequence[Course]) -> bool:
    return all(each.shown == plan.lengths.get(each.label, each.shown) for own in courses for each in own.feeders)


def steps(plan: Shortening, epochs: int) -> int:
    """Those that so many epochs take. 0 if they have no known end."""
    each_epoch = (-(-each.batches // each.accumulated) * each.steps for own in plan.training for each in own)
    return epochs * max(each_epoch, default=0)


def alone(plan: Shortening) -> Shortening:
    """For one process that is to take as many batches in an epoch as a rank does."""
    own = next(filter(None, plan.training), [])
    shares = {each.label: -(-each.shown // each.readers) for each in own if each.length and not each.stream}
    return replace(plan, lengths=plan.lengths | shares, training=[own], alone=True)


def _first_of_each(course: Course) -> list[Feeder]:
    """A loader may be made anew for each epoch."""
    return list({each.label: each for each in reversed(course.feeders) if each.trains}.values())[::-1]


def _spare(feeder: Feeder) -> int:
    """How many batches an epoch can do without. All ranks drop as many, so that what is uneven stays so."""
    full = min(feeder.batches, feeder.length // (feeder.readers * feeder.batch) or feeder.batches)
    return max(0, full // feeder.accumulated - LEAST_UPDATES) * feeder.accumulated


def _without(feeder: Feeder, spare: int) -> Feeder:
    shown = feeder.length - spare * feeder.readers * feeder.batch
    return replace(feeder, shown=shown, batches=max(feeder.batches - spare, 0))
