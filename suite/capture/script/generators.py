"""The state of the global random generators: Python's, NumPy's and Paddle's."""

from __future__ import annotations

import pickle
import random

import numpy as np
import paddle


def of_paddle() -> bytes:
    """This process's own device has one of the states that Paddle lists."""
    states, (_, _, number) = paddle.get_rng_state(), paddle.get_device().partition(":")
    return pickle.dumps(states[int(number or 0)])


def save() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), of_paddle()))


def restore(saved: bytes) -> None:
    of_python, of_numpy, own = pickle.loads(saved)
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    states, (_, _, number) = paddle.get_rng_state(), paddle.get_device().partition(":")
    states[int(number or 0)] = pickle.loads(own)
    paddle.set_rng_state(states)
