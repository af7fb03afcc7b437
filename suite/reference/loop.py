"""The comparison loop: a trace in, measurements out. It judges nothing.

Each step is repeated from the run's own weights, so rounding does not build up, and a fault shows at its own step.
There are two back ends: a model that the reference builds (`model/`), and a script whose copies it steers (`script/`).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace

from suite.reference.base import Connections
from suite.schema.messages import Compared
from suite.schema.record import BEFORE_TRAINING, Comparison, Note
from suite.trace.arrays import Sketches, summarised
from suite.trace.arriving import RankGoneError
from suite.trace.steps import Snapshot


class Reference(ABC):
    """A back end fills in the stages of a step. They are called in the order in which they stand here."""

    def __init__(self, connections: Connections) -> None:
        self._connections, self._case, self._tolerance = connections, connections.case, connections.tolerance

    def compare(self, trace: Iterable[Snapshot]) -> Iterator[Compared]:
        try:
            for now in trace:
                self.begin(now)
                now.complete()
                if now.step is None:
                    yield self.afterwards(now)
                elif now.step != BEFORE_TRAINING:
                    yield self._step(now, now.step)
        except RankGoneError:  # which the controller reports
            return
        finally:
            self.close()

    def _step(self, now: Snapshot, step: int) -> Compared:
        passes, doubts = self.passes(now)
        for doubt in () if self._tolerance.within_limits(passes) else doubts:
            self._connections.note(replace(doubt, step=step))
        self._connections.alive()
        comparisons = [*self.exchange(now, passes), *passes, *self.update(now)]
        last = self._case.verified_steps - 1
        summaries = self.summaries(now, comparisons) if summarised(step, last) and not now.ranks[0].overflow else {}
        # A script's copies stay for the evaluation that may follow its last step.
        if step == last and not (self._connections.setup.traits.script and last == self._case.steps - 1):
            self.close()
        return Compared(step, comparisons, summaries | self.observed(now), now.received)

    @abstractmethod
    def begin(self, now: Snapshot) -> None:
        """Take up the trace's next snapshot. A model's first is what the ranks held before step 0.

        The ranks wait until this returns with those tensors that they have called foreseeable.
        """

    @abstractmethod
    def passes(self, now: Snapshot) -> tuple[list[Comparison], list[Note]]:
        """Losses, gradients and buffers; and what would explain a difference, or make it no proof of a fault."""

    def exchange(self, now: Snapshot, passes: list[Comparison]) -> list[Comparison]:
        """The exchange of gradients by itself, where the ranks show both of its sides."""
        return []

    @abstractmethod
    def update(self, now: Snapshot) -> list[Comparison]:
        """The optimizer's step, from the run's own gradients, so that wrong ones are not blamed on it."""

    @abstractmethod
    def summaries(self, now: Snapshot, comparisons: list[Comparison]) -> Sketches:
        """Of the run's tensors, for `drift`, without those that are only rounding."""

    def observed(self, now: Snapshot) -> Sketches:
        """Of what the program did beside training."""
        return {}

    @abstractmethod
    def afterwards(self, now: Snapshot) -> Compared:
        """What followed the last step, such as an evaluation."""

    def close(self) -> None:  # noqa: B027
        """No further step will be repeated. It may be called twice."""
