"""What the suite takes an accelerator to do, each as a trial. `suite doctor` runs each in processes of its own.

A trial's docstring is what a user reads. It raises if the assumption is broken, and may return what it found.
"""

from __future__ import annotations

import inspect
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal, assert_array_max_ulp
from paddle import nn
from paddle.base import core

from suite.capture.offloading import Offloader
from suite.devices import attention, generator, local, room, running_variance
from suite.devices.kinds import VIRTUAL
from suite.schema.case import Case
from suite.schema.messages import Assumed, Tried

TryOut = Callable[[Case], str | None]
_TRIALS: dict[str, tuple[TryOut, int]] = {}


def listed() -> list[Assumed]:
    return [Assumed(name, inspect.getdoc(trial) or "", ranks) for name, (trial, ranks) in _TRIALS.items()]


def tried(name: str, case: Case) -> Tried:
    try:
        return Tried(name, None, _TRIALS[name][0](case) or "")
    except AssertionError as error:  # NumPy's take several lines, and only the first would be reported
        raise AssertionError(" ".join(str(error).split())[:300]) from None


def _assumed(ranks: int = 1) -> Callable[[TryOut], TryOut]:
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


@_assumed(ranks=2)
def own_cards(case: Case) -> None:
    """Paddle's launcher gives each rank a card of its own."""
    dist.init_parallel_env()
    cards: list[paddle.Tensor] = []
    dist.all_gather(cards, paddle.to_tensor([local.place(case).get_device_id()]))
    _require(cards[0].item() != cards[1].item(), f"both have card {cards[0].item()}")


@_assumed(ranks=2)
def overlap(case: Case) -> None:
    """Reading a tensor does not wait for an asynchronous collective of another, so watching hides no race."""
    dist.init_parallel_env()
    summed, other, read = paddle.ones([4]), paddle.ones([4]), Path(tempfile.gettempdir(), "read")
    dist.all_reduce(summed)  # the first also connects the ranks
    summed.numpy()
    if dist.get_rank():
        deadline = time.monotonic() + 10
        while not read.exists():
            _require(time.monotonic() < deadline, "rank 0 waited for a collective that it had only begun")
            time.sleep(0.01)
    task = dist.all_reduce(summed, sync_op=False)
    local.await_computation(case)
    other.numpy()
    read.touch()
    task.wait()
    assert_array_equal(summed, 4)


@_assumed(ranks=2)
def variance(case: Case) -> str:
    """The running variance of SyncBatchNorm is the biased one."""
    dist.init_parallel_env()
    norm = nn.SyncBatchNorm(1, momentum=0.0)
    norm(paddle.to_tensor([1.0, -1, 1, -1]).reshape([2, 1, 2, 1]))
    assert_allclose(norm._variance, 1, rtol=1e-5)
    return f"that of BatchNorm is {'unbiased' if running_variance.is_unbiased() else 'biased'}"


@_assumed()
def attention_mask(case: Case) -> str | None:
    """The dropout of fused attention can be read off its kernel, and plain operators then give the same output."""
    if case.device == "gpu" and paddle.device.cuda.get_device_capability() < (8, 0):
        return "this card has no flash attention"
    query, key, value = (_noise(3, 2, 16, 2, 8, dtype="float16")[number].clone() for number in range(3))
    arguments = query, key, value, None, None, 0.25, True, False, False, ""
    given = dict(zip(attention.ARGUMENTS["flash_attn"].split(), arguments, strict=True))
    call = attention.Attention("flash_attn", paddle._C_ops.flash_attn, given)
    wanted = call.by_formula(call.kept())[0]
    assert_allclose(call.run()[0].astype("float32"), wanted.astype("float32"), atol=0.02)
    return None


@_assumed()
def draws(case: Case) -> None:
    """A generator's saved state repeats what a kernel draws, also in a recurrent layer's dropout."""
    recurrent, x = nn.GRU(8, 8, 2, dropout=0.5), paddle.ones([2, 4, 8])
    saved, first = generator.state(), F.gumbel_softmax(x)
    generator.restore(saved)
    assert_array_equal(F.gumbel_softmax(x), first)
    with generator.kept():
        first = recurrent(x)[0]
    assert_array_equal(recurrent(x)[0], first)


@_assumed()
def no_draws(case: Case) -> None:
    """Kernels that draw nothing leave the generator alone."""
    before, x = generator.state(), paddle.ones([2, 2, 4, 4])
    nn.Sequential(nn.GELU(), nn.Softmax(), nn.Dropout(0.0))(F.layer_norm(F.conv2d(x, x), 1))
    _require(generator.state() == before, "it has moved")


@_assumed()
def same_bits(case: Case) -> None:
    """In a verified launch, convolutions and embeddings repeat their bits, even if a script asks cuDNN to search."""
    if case.device in ("gpu", VIRTUAL):
        paddle.set_flags({"FLAGS_cudnn_exhaustive_search": True})
    for layer, x in (nn.Conv2D(8, 8, 3), _noise(8, 8, 32, 32)), (nn.Embedding(4, 64), paddle.zeros([4096], "int64")):
        above = _noise(*layer(x).shape)
        found = {paddle.grad((layer(x) * above).sum(), layer.weight)[0].numpy().tobytes() for _ in range(3)}
        _require(len(found) == 1, f"the gradient of {type(layer).__name__} varies")


@_assumed()
def adamw(case: Case) -> None:
    """AdamW lands within two units in the last place of the CPU's, as verify.device=cpu needs."""

    def stepped(place: Any) -> Any:
        with paddle.base.dygraph.guard(place):
            weight = paddle.base.framework.EagerParamBase.from_tensor(paddle.to_tensor(start))
            (weight * _noise(999)).sum().backward()
            paddle.optimizer.AdamW(1e-3, parameters=[weight], weight_decay=0.1).step()
            return weight.numpy()

    start = np.linspace(0.7, 1.3, 999, dtype=np.float32)
    assert_array_max_ulp(stepped(local.place(case)), stepped(paddle.CPUPlace()), 2)


@_assumed()
def fork(case: Case) -> None:
    """A child that is forked from a process on the device can still compute on the CPU."""
    paddle.ones([1]).numpy()
    if not (child := os.fork()):
        try:
            with paddle.base.dygraph.guard(paddle.CPUPlace()):
                paddle.seed(0)
                paddle.rand([2]).numpy()
            os._exit(0)
        finally:
            os._exit(1)
    _require(not os.waitpid(child, 0)[1], "it failed")
