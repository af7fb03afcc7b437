"""How far a model's perturbed runs stray from its run, step by step. `drift` makes its limits of that."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from suite.schema.digits import significant
from suite.schema.messages import PerturbedStep
from suite.schema.record import Record, Summary
from suite.trace.arrays import Sketches

PARTED = 0.9
"""Once most gradients are this far apart, two runs have nothing in common, and more steps say nothing of rounding."""
TENSOR_GROWTH, LOSS_GROWTH = 4, 2
"""From there on, distances are taken to grow so many times at each step. ResNet-50's buffers do."""
LEAST_LOSS_GAP, WIDEST_LOSS_GAP = 0.02, 0.1
"""As shares of the loss: where its gap starts from, since one step's may be small by chance, and where it ends."""


class Envelopes:
    def __init__(self) -> None:
        self.sketches: dict[int, Sketches] = {}
        """The run's own, by step."""
        self.parted: int | None = None
        """The step after which a costly perturbed run is of no more use."""
        self._unlike = False
        """The last step's gradients had nothing in common. Only the next forward pass shows what that does."""
        self._perturbed: defaultdict[int, list[PerturbedStep]] = defaultdict(list)

    def add(self, taken: PerturbedStep) -> None:
        if self.parted is not None:
            return
        self._perturbed[taken.step].append(taken)
        if self._unlike:
            self.parted = taken.step
            return
        ours = self.sketches.get(taken.step, {})
        gradients = [label for label in ours.keys() & taken.sketches.keys() if label.startswith("gradient ")]
        distances = [_apart(ours[label], taken.sketches[label]) for label in gradients]
        if taken.costly and distances and statistics.median(distances) >= PARTED:
            self._unlike = True

    def single_losses(self) -> list[float]:
        """Mirrored runs stray in opposite directions, so their mean is an unperturbed process's loss."""
        return [sum(run.mean_loss for run in runs) / len(runs) for runs in self._perturbed.values()]

    def of_losses(self, record: Record) -> list[float]:
        envelope, means = [], record.mean_losses()
        for steps, mean, runs in zip(record.by_step(), means, self._followed(record), strict=False):
            scored = [
                (step.loss, rank.position.shard) for step, rank in zip(steps, record.ranks, strict=True) if step.loss
            ]
            gaps = [abs(run.losses[shard] - loss) for run in runs if run.losses for loss, shard in scored]
            envelope.append(max(gaps + [abs(run.mean_loss - mean) for run in runs]))
        if self.parted == len(envelope) - 1:
            envelope += _onwards(max(envelope), means[len(envelope) :])
        return [significant(each, 2) for each in envelope]

    def summaries(self, record: Record) -> dict[str, list[Summary]]:
        found: defaultdict[str, list[Summary]] = defaultdict(list)
        beside = dict(enumerate(self._followed(record)))
        for step, sketches in self.sketches.items():
            last = step if self.parted is None else min(step, self.parted)
            for label, sketch in sketches.items():
                ours = self.sketches[last].get(label, sketch)
                others = [run.sketches[label] for run in beside.get(last, []) if label in run.sketches]
                strayed = max((_apart(ours, other) for other in others), default=0.0)
                strayed = max(strayed, min(strayed * TENSOR_GROWTH ** min(step - last, 64), 1.0))
                norm, first, second = (significant(value, 12) for value in sketch[:3])
                found[label].append(Summary(step, norm, first, second, significant(strayed, 2)))
        return dict(found)

    def _followed(self, record: Record) -> list[list[PerturbedStep]]:
        """By step, until one differs from the run on an overflow. From then on, more than rounding parts them."""
        pairs = zip(record.by_step(), self._perturbed.values(), strict=False)
        agreed = itertools.takewhile(lambda pair: all(run.overflow == pair[0][0].overflow for run in pair[1]), pairs)
        return [runs for _, runs in agreed]


def _onwards(gap: float, losses: list[float]) -> Iterator[float]:
    """The gaps between two runs that have parted, from the widest so far."""
    for loss in map(abs, losses):
        yield (gap := max(gap, min(LOSS_GROWTH * max(gap, LEAST_LOSS_GAP * loss), WIDEST_LOSS_GAP * loss)))


def _apart(sketch: tuple[float, ...], other: tuple[float, ...]) -> float:
    """The relative distance of two tensors, estimated from their projections."""
    estimate = math.dist(sketch[1:], other[1:]) / math.sqrt(len(sketch) - 1)
    return max(estimate, abs(sketch[0] - other[0])) / max(sketch[0], other[0]) if sketch[0] or other[0] else 0.0
