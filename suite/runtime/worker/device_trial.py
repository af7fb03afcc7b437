"""What works on a device, found by trying it on each rank with no shim."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
import paddle.distributed as dist

from suite.devices import trials
from suite.devices.kinds import VIRTUAL
from suite.devices.virtual import conformance
from suite.schema.messages import Tried


def collectives() -> Iterator[Tried]:
    """An error in the convolution or the first collective ends the rank: no case could run."""
    _convolve()
    if dist.get_world_size() > 1:  # a machine may have one device, and Paddle makes no group of one
        yield from _collectives()
    if paddle.get_device().startswith(f"{VIRTUAL}:"):
        yield from (Tried(name, None, answer) for name, answer in conformance.answers().items())


def _collectives() -> Iterator[Tried]:
    dist.init_parallel_env()
    trials.is_right(trials.all_reduce, "float32")
    for trial in trials.COLLECTIVES:
        for dtype in trials.DTYPES:
            try:
                answer = "right" if trials.is_right(trial, dtype) else "wrong"
            except Exception:
                answer = "missing"
            yield Tried(trial.__name__, dtype, answer)


def _convolve() -> None:
    """A GPU build loads cuDNN and cuBLAS, and finds whether it has code for the card, only when it first needs them."""
    layer = paddle.nn.Conv2D(1, 2, 3)
    features = layer(paddle.ones([2, 1, 4, 4])).flatten(1)
    paddle.matmul(features, features, transpose_y=True).sum().backward()
    layer.weight.grad.numpy()
