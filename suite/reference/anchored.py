"""The anchored reference: take the run's weights before each step, and repeat that one step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from suite import limits
from suite.messages import Compared
from suite.record import Comparison, Promise
from suite.reference import compare, hints
from suite.reference.replay import Expected, Replay
from suite.reference.twin import NUDGE
from suite.reference.updates import Updates
from suite.training.problem import Problem
from suite.training.stream import Snapshot
from suite.training.tensors import Key, Named, distance, norm, nudged, sketches, summarised

NOISE_ULPS = 1000
"""A gradient below this many epsilons of the step's largest one, or of 1, may be nothing but rounding."""
KINK_PROBES = 6
LARGEST_KINK = 0.3
UNREPEATABLE = "the model draws random numbers even with dropout off, and the reference cannot repeat them here"


class Anchored:
    def __init__(self, problem: Problem, promise: Promise, alive: Callable[[], None]) -> None:
        self._case, self._promise = problem.case, promise
        self._replay = Replay(problem, promise, alive)
        self._updates = Updates(self._replay)
        self._epsilon = limits.EPSILON[limits.stored(self._case.precision)]
        self._is_noise: dict[str, bool] = {}
        self._last_gradients: Named = {}

    @functools.cached_property
    def _wide(self) -> Replay:
        return Replay(self._replay.problem, self._promise, self._replay.alive, "float64")

    def step(self, before: Snapshot, now: Snapshot) -> Compared:
        assert now.step is not None
        weights, self._last_gradients = before.named("weight"), before.named("gradient")
        buffers = [before.named("buffer", group) for group in range(self._case.mesh.dp)]

        def expect(replay: Replay, anchor: Named) -> Expected:
            replay.model.load(anchor)
            return replay.expect(now.step or 0, buffers, now.frames[0].loss_scale)

        def nearby(seed: int, sign: int) -> Expected:
            return expect(self._replay, nudged(weights, seed, sign * NUDGE * self._epsilon))

        expected = expect(self._replay, weights)
        noise = self._noise(expected, nearby)
        comparisons = self._compare(now, expected, noise)
        if not self._promise.same_arithmetic and self._over_floor(comparisons) > 1:
            comparisons = self._nearest(now, comparisons, noise, nearby)
            if self._over_floor(comparisons) > 1 and self._case.precision == "fp32":
                comparisons = _widened(comparisons, expected, expect(self._wide, weights))
                # In a large model some unit always sits on a kink, and the float64 twin tips other ones than the run.
                if self._beyond_limits(comparisons) and not self._replay.is_small():
                    for sign in 1, -1:
                        comparisons = _widened(comparisons, expected, nearby(0, sign))

        gradients = now.named("gradient")
        comparisons += self._updates.compare(before, now, weights, gradients)
        summaries = {}
        if summarised(now.step, self._case.verified_steps - 1):
            moves = {name: array - weights[name] for name, array in now.named("weight").items()}
            summaries = sketches(gradients, moves, now.whole(lambda kind: kind == "buffer" or compare.is_state(kind)))
        quiet = {comparison.tensor for comparison in comparisons if comparison.noise is not None and comparison.norm}
        summaries = {label: value for label, value in summaries.items() if label.rpartition(" ")[2] not in quiet}
        remarks = {"random": UNREPEATABLE} if expected.unrepeatable else {}
        return Compared(now.step, comparisons, summaries, now.received, remarks)

    def _compare(self, now: Snapshot, expected: Expected, noise: dict[str, float]) -> list[Comparison]:
        comparisons = [*self._losses(now, expected)]
        if not any(frame.overflow for frame in now.frames):
            comparisons += self._gradients(now, expected, noise)
        groups = [frame.place.dp for frame in now.frames]
        for name in expected.buffers[0]:
            by_rank = [expected.buffers[group][name] for group in groups]
            comparisons.append(compare.tensor("buffers", now, Key("buffer", name), by_rank.__getitem__))
        return comparisons

    @staticmethod
    def _losses(now: Snapshot, expected: Expected) -> Iterator[Comparison]:
        scored = [(rank, frame, frame.loss) for rank, frame in enumerate(now.frames) if frame.loss is not None]
        if expected.losses:
            for rank, frame, loss in scored:
                yield compare.loss(now.step, rank, loss, expected.losses[frame.place.dp])
        elif scored:
            mean = sum(loss * frame.terms for _, frame, loss in scored) / sum(frame.terms for _, frame, _ in scored)
            yield compare.loss(now.step, None, mean, expected.mean_loss)

    def _gradients(self, now: Snapshot, expected: Expected, noise: dict[str, float]) -> Iterator[Comparison]:
        first_ranks = {frame.place.dp: rank for rank, frame in reversed(list(enumerate(now.frames)))}
        reported = {key.name for frame in now.frames for key in frame.pieces if key.kind == "gradient"}
        unexpected = reported - expected.gradients.keys()
        zeros = {name: np.zeros_like(array) for name, array in now.named("weight").items() if name in unexpected}
        for name, gradient in (expected.gradients | zeros).items():
            own = {first_ranks[group]: alone[name] for group, alone in enumerate(expected.own) if name in alone}
            last = self._last_gradients.get(name)
            hint = functools.partial(hints.gradient, groups=self._case.mesh.dp, own=own, last=last)
            measured = compare.tensor("gradients", now, Key("gradient", name), compare.constant(gradient), hint)
            floor = 0.0 if name in zeros else noise.get(name)
            yield replace(measured, parts=expected.parts.get(name, 0.0), noise=floor)

    def _noise(self, expected: Expected, nearby: Callable[[int, int], Expected]) -> dict[str, float]:
        """The tensors whose true gradient is zero, each with the size of what rounding may leave in it.

        A gradient that is merely small survives a nudge of the weights. One that is only rounding does not.
        """
        norms = {name: norm(gradient) for name, gradient in expected.gradients.items()}
        bound = NOISE_ULPS * self._epsilon * max([self._case.loss_factor, *norms.values()])
        small = {name: size for name, size in norms.items() if size <= bound}
        if unknown := [name for name, size in small.items() if size and name not in self._is_noise]:
            probe = nearby(0, 1).gradients
            self._is_noise |= {n: distance(probe[n], expected.gradients[n]) > 0.1 * norms[n] for n in unknown}
        return {name: bound for name, size in small.items() if not size or self._is_noise[name]}

    def _over_floor(self, comparisons: list[Comparison]) -> float:
        """The worst error, as a multiple of its floor."""
        real = [comparison for comparison in comparisons if not limits.is_noise(comparison)]
        return max((limits.error(c) / limits.floor(c, self._case.precision, self._promise) for c in real), default=0.0)

    def _beyond_limits(self, comparisons: list[Comparison]) -> bool:
        real = [comparison for comparison in comparisons if not limits.is_noise(comparison)]
        return any(limits.excess(c, self._case.precision, self._promise) > 1 for c in real)

    def _nearest(
        self, now: Snapshot, found: list[Comparison], noise: dict[str, float], nearby: Callable[[int, int], Expected]
    ) -> list[Comparison]:
        """Look for an equally right reference that the run meets within the floor.

        A ReLU or pooling window within rounding of its kink may tip either way, and moves whole gradients by a
        per cent. Nudged weights tip it too.
        """
        worst = max(limits.error(comparison) for comparison in found if not limits.is_noise(comparison))
        if worst < LARGEST_KINK and self._replay.is_small():
            for seed, sign in ((seed, sign) for seed in range(KINK_PROBES) for sign in (1, -1)):
                comparisons = self._compare(now, nearby(seed, sign), noise)
                if self._over_floor(comparisons) <= 1:
                    return comparisons
        return found

    def evaluation(self, now: Snapshot) -> Compared:
        problem, model, comparisons = self._replay.problem, self._replay.model, []
        batch = problem.batch(problem.ids(0), test=True)
        by_group = {}
        for group in range(self._case.mesh.dp):
            model.load(now.named("weight", group) | now.named("buffer", group))
            by_group[group] = {name: np.asarray(value) for name, value in model.predict(batch).items()}
        for key in dict.fromkeys(key for frame in now.frames for key in frame.pieces if key.kind == "output"):
            by_rank = [by_group[frame.place.dp][key.name.rpartition(" ")[2]] for frame in now.frames]
            comparisons.append(compare.tensor("inference", now, key, by_rank.__getitem__))
        return Compared(None, comparisons, streamed=now.received)


def _widened(comparisons: list[Comparison], narrow: Expected, wide: Expected) -> list[Comparison]:
    """Attach the reference's own distance from a twin of it, if that is the largest so far."""
    pairs = zip([narrow.mean_loss, *narrow.losses], [wide.mean_loss, *wide.losses], strict=True)
    loss_twin = max(abs(first - second) for first, second in pairs)
    widened = []
    for comparison in comparisons:
        name, noise = comparison.tensor or "", comparison.noise
        if comparison.check == "loss":
            twin = loss_twin
        elif comparison.check == "buffers":
            twin = max(distance(a[name], b[name]) for a, b in zip(narrow.buffers, wide.buffers, strict=True))
        elif name in narrow.gradients:
            twin = distance(narrow.gradients[name], wide.gradients[name])
            if norm(wide.gradients[name]) < 1e-3 * twin:
                noise = max(noise or 0.0, limits.TWIN_MARGIN * twin)
        else:
            twin = 0.0
        widened.append(replace(comparison, twin=max(comparison.twin, twin), noise=noise))
    return widened
