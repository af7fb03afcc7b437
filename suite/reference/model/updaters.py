"""Updates checked on the nodes that hold their tensors, by one process beside each further node's ranks.

Optimizer state then stays on its node, and no process keeps more of it than its node's share.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from suite.reference.model import helpers
from suite.reference.model.replay import Replay
from suite.reference.model.updates import Share, Updates
from suite.schema.case import Case
from suite.schema.messages import Compared, Summon
from suite.trace.channel import Address, Channel
from suite.trace.stream import Inbox


class Updaters:
    """The reference's end."""

    def __init__(self, case: Case, tell: Callable[[Summon], None], alive: Callable[[], None]) -> None:
        self.share = Share(0, case.ranks_per_node)
        firsts = range(case.ranks_per_node, case.world_size, case.ranks_per_node)
        called = helpers.summoned("updater", firsts, case, tell, alive)
        self._channels, self.inboxes = [channel for channel, _ in called], [address for _, address in called]

    def elsewhere(self, square: float) -> float:
        """Each node gives the squared norm of its share of the gradients, and is told that of all the rest."""
        squares = [square, *self._answers()]
        for node, channel in enumerate(self._channels, 1):
            channel.send(sum(squares[:node] + squares[node + 1 :]))
        return sum(squares[1:])

    def joined(self, first: Compared, weights: Iterable[str]) -> Compared:
        """Every node's findings in the order of the weights, so that a failure names the same one on any cluster."""
        shares, order = [first, *self._answers()], {name: place for place, name in enumerate(weights)}

        def place(label: str | None) -> int:
            return order.get((label or "").rpartition(" ")[2], len(order))

        comparisons = sorted((each for share in shares for each in share.comparisons), key=lambda c: place(c.tensor))
        sketches = {label: sketch for share in shares for label, sketch in share.sketches.items()}
        return replace(first, comparisons=comparisons, sketches={k: sketches[k] for k in sorted(sketches, key=place)})

    def _answers(self) -> Iterator[Any]:
        for node, channel in enumerate(self._channels, 1):
            try:
                yield channel.receive()
            except EOFError:
                raise RuntimeError(f"the process that checks updates on node {node} is gone: see its log") from None


def serve(model: Callable[[], Replay], case: Case, reference: Address, number: int) -> None:
    """An updater's life. It calls the reference before it builds the model, since the ranks wait for that call."""
    above, share = Channel.connect(reference), Share(number + 1, case.ranks_per_node)

    def elsewhere(square: float) -> float:
        above.send(square)
        return above.receive()

    inbox = Inbox(above.socket.getsockname()[0], case.world_size, share)
    with contextlib.closing(inbox), contextlib.suppress(EOFError):
        above.send((number, inbox.listener.address))
        updates = Updates(model(), share, elsewhere)
        for before, now in itertools.pairwise(inbox):
            if now.step is not None and now.step < case.verified_steps:
                above.send(updates.compare(before, now))
