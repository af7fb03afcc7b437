"""Having the controller start processes that work for the reference."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

from suite.case import Case
from suite.channel import Address, Channel, Listener
from suite.messages import Role, Summon

START_SECONDS = 120


def summoned(
    role: Role, beside: Sequence[int], case: Case, tell: Callable[[Summon], None], alive: Callable[[], None]
) -> list[tuple[Channel, Address]]:
    """One beside each of these ranks. Gives the connection that each made, and where it listens."""
    joined: dict[int, tuple[Channel, Address]] = {}

    def join(channel: Channel) -> None:
        number, address = channel.receive()
        joined[number] = channel, address

    with contextlib.closing(Listener(case.launcher.host, join)) as listener:
        tell(Summon(listener.address, len(beside), tuple(beside), role))
        deadline = time.monotonic() + START_SECONDS
        while len(joined) < len(beside):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the reference's {role} did not start: see its log")
            time.sleep(0.05)
            alive()
    return [joined[number] for number in sorted(joined)]
