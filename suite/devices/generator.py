"""Paddle's random generator. Each device has its own, and a process draws from that of the device that it was given."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator

import paddle

from suite.devices.survey import PADDLE_2

IS_SAVED_WHOLE = not PADDLE_2
"""Paddle 2 pickles a generator's seed, and not how far it has got."""
_idled: dict[bytes, bytes] = {}
"""The state that the last idle kernel left, and the position that it stands for."""


def _own() -> int:
    return int(paddle.get_device().partition(":")[2] or 0)


def state() -> bytes:
    return pickle.dumps(paddle.get_rng_state()[_own()])


def position() -> bytes:
    """As `state`, but it moves only with a draw."""
    now = state()
    return _idled.get(now, now)


@contextlib.contextmanager
def idling() -> Iterator[None]:
    """Around a kernel that draws nothing. On a GPU, attention and RNNs move the generator all the same."""
    before = position()
    yield
    _idled.clear()
    _idled[state()] = before


def restore(saved: bytes) -> None:
    """It may have been another device's."""
    states = paddle.get_rng_state()
    states[_own()] = pickle.loads(saved)
    paddle.set_rng_state(states)


@contextlib.contextmanager
def kept(*device: str) -> Iterator[None]:
    states = paddle.get_rng_state(*device)
    try:
        yield
    finally:
        paddle.set_rng_state(states, *device)
