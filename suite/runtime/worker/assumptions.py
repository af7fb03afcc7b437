"""What the suite takes an accelerator to do, each as a trial. `suite doctor` runs each in processes of its own.

A trial's docstring is what a user reads. It raises if the assumption is broken, and may return what it found.
"""

from __future__ import annotations

import inspect
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.base import core

from suite.capture.offloading import Offloader
from suite.devices import local, room
from suite.schema.case import Case
from suite.schema.messages import Assumed, Tried

Trial = Callable[[Case], str | None]
_TRIALS: dict[str, tuple[Trial, int]] = {}


def listed() -> list[Assumed]:
    return [Assumed(name, inspect.getdoc(trial) or "", ranks) for name, (trial, ranks) in _TRIALS.items()]


def tried(name: str, case: Case) -> Tried:
    return Tried(name, None, _TRIALS[name][0](case) or "")


def _assumed(ranks: int = 1) -> Callable[[Trial], Trial]:
    return lambda trial: _TRIALS.setdefault(trial.__name__, (trial, ranks))[0]


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _noise(*shape: int, dtype: str = "float32") -> paddle.Tensor:
    return paddle.to_tensor(np.random.default_rng(shape).standard_normal(shape, np.float32)).astype(dtype)


@_assumed()
def build(case: Case) -> str:
    """Paddle says what it was built from."""
    found = {"commit": paddle.version.commit[:10], "NumPy": np.__version__}
    if case.device == "gpu":
        found |= {"CUDA": paddle.version.cuda(), "cuDNN": str(paddle.device.get_cudnn_version())}
        found["NCCL"] = str(vars(core)["nccl_version"]())
        found["capability"] = str(paddle.device.cuda.get_device_capability())
        found["driver"] = subprocess.getoutput("nvidia-smi -i 0 --query-gpu=driver_version --format=csv,noheader")
    return ", ".join(map(" ".join, found.items()))


@_assumed()
def full(case: Case) -> None:
    """A device that has no room says so in words that the suite knows."""
    try:
        paddle.empty([2**20, 2**18])
    except Exception as error:
        _require(room.lack(str(error)) == "room", " ".join(str(error).split())[-200:])
    else:
        raise AssertionError("it gave a tebibyte")


@_assumed()
def shared(case: Case) -> None:
    """Two processes can use one card at a time, as a script's copies do."""
    source = f"import paddle; paddle.set_device({paddle.get_device()!r}); paddle.ones([2]).numpy()"
    paddle.ones([2]).numpy()
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, errors="replace")
    exclusive = room.lack(done.stderr) == "turn"
    _require(not done.returncode, "its compute mode is EXCLUSIVE_PROCESS" if exclusive else done.stderr[-200:])


@_assumed()
def offloading(case: Case) -> None:
    """Training with its large tensors on the host gives the same bits, and leaves the card to others."""

    def trained() -> list[Any]:
        paddle.seed(0)
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256), 4)
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.1))
        for _ in range(2):
            model(_noise(2, 32, 128)).abs().mean().backward()
        optimizer.step()
        held.append(local.memory(case)[1])
        return [each.numpy() for each in model.parameters()]

    held: list[int] = []
    offloader = Offloader(local.place(case))
    with offloader.patches:
        offloader.install()
        offloaded = trained()
    _require(all(map(np.array_equal, offloaded, trained())), "the weights differ")
    _require(4 * held[0] < held[1], f"{held[0]} of {held[1]} bytes stay on the device")
