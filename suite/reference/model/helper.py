"""A copy of the model, alone in its process, that replays a few shards for the reference or a perturbed run."""

from __future__ import annotations

import functools
from dataclasses import replace

from suite.reference.model import helpers
from suite.reference.model.replay import Replay
from suite.trace import stream
from suite.trace.channel import Address


def serve(plain: Replay, root: Address, number: int) -> None:
    """Until the process above it has gone."""
    (above, branches), wide = helpers.join(root, number), functools.cache(plain.in_float64)
    while True:
        try:
            order: helpers.Order = stream.receive(above)
        except EOFError:
            return
        replay = wide() if order.wide else plain
        replay.model.load(order.weights)
        # Its shards' own gradients would only sharpen a hint, and would add up on their way to the reference.
        stream.send(above, replace(replay.shared_with(branches, order), own=[]))
