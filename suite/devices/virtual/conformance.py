"""Proves a build of the device once: its kernels against the CPU's, and its collectives against NumPy.

Each proof raises AssertionError where they differ.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.utils.moe_utils import global_gather, global_scatter

from suite.devices import trials
from suite.devices.virtual.fused import OF_FUSED_KERNELS
from suite.devices.virtual.proofs import HALVES, differentiated, on_cpu, values


def answers() -> dict[str, str]:
    """By what is proved: `right`, or what went wrong. Every rank of the default group must call this."""
    alone = dist.get_world_size() == 1
    kept = Path(os.environ["CUSTOM_DEVICE_ROOT"]) / ("proved-alone.json" if alone else "proved.json")
    proofs = OF_KERNELS | OF_FUSED_KERNELS | ({} if alone else OF_COLLECTIVES)
    if _on_every_rank(kept.exists() and json.loads(kept.read_text()) == list(proofs)):
        return dict.fromkeys(proofs, "right")
    found = {}
    for name, proof in proofs.items():
        try:
            proof()
            found[name] = "right"
        except AssertionError as error:
            found[name] = " ".join(str(error).split())[:300]
    if _on_every_rank(set(found.values()) == {"right"}) and dist.get_rank() == 0:
        partial = kept.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):  # a cache that is read-only only costs proving it again
            partial.write_text(json.dumps(list(proofs)))
            partial.replace(kept)
    return found


def _on_every_rank(holds: bool) -> bool:
    everywhere = paddle.to_tensor([int(holds)])
    if dist.get_world_size() > 1:
        dist.all_reduce(everywhere, dist.ReduceOp.MIN)
    return bool(everywhere.item())


LABELS = [[0], [3], [1], [2]]
# Between them they take every kind of argument: lists, optional tensors, scalars, strings, floats and types.
OPERATIONS: dict[str, tuple[Callable[..., paddle.Tensor], list[tuple[int, ...]]]] = {
    "matmul": (lambda x, y: paddle.matmul(x, y, transpose_y=True), [(2, 3, 8), (5, 8)]),
    "conv2d": (lambda x, w: F.conv2d(x, w, stride=2, padding=1), [(2, 3, 6, 6), (4, 3, 3, 3)]),
    "pool2d": (lambda x: F.avg_pool2d(x, 2), [(2, 3, 4, 4)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, 8, w, b, 1e-3), [(4, 8), (8,), (8,)]),
    "softmax": (lambda x: F.softmax(x, axis=0), [(4, 8)]),
    "gelu": (lambda x: F.gelu(x, approximate=True), [(4, 8)]),
    "scale": (lambda x: paddle.scale(x, 0.3, 0.7), [(4, 8)]),
    "sum": (lambda x: x.sum(axis=[0, 2]), [(40, 3, 50)]),
    "add_n": (lambda x, y: paddle.add_n([x, y]), [(4, 8), (4, 8)]),
    "concat": (lambda x, y: paddle.concat([x, y], 1), [(4, 8), (4, 2)]),
    "slice": (lambda x: x.T[1:6:2] * 2, [(4, 8)]),
    "index": (lambda x: x[1:, paddle.to_tensor([5, 2])], [(4, 8)]),
    "index_put": (lambda x, row: _put(x * 2, row), [(4, 8), (8,)]),
    "embedding": (lambda w: F.embedding(paddle.to_tensor(LABELS), w), [(4, 8)]),
    "cross_entropy": (lambda x: F.cross_entropy(x, paddle.to_tensor(LABELS), reduction="none"), [(4, 8)]),
}


def _put(x: paddle.Tensor, row: paddle.Tensor) -> paddle.Tensor:
    x[paddle.to_tensor([3, 1])] = row
    return x


def _differentiate(name: str, dtype: str) -> list[Any]:
    tensors = differentiated(*OPERATIONS[name], dtype)
    # Paddle gives a loss of bfloat16 logits in float32, on any device.
    typed = tensors[1:] if name == "cross_entropy" else tensors
    assert all(each.dtype == getattr(paddle, dtype) for each in typed), f"{name} in {dtype} gives another type"
    return [each.astype("float64").numpy() for each in tensors]


def full_precision() -> None:
    for name in OPERATIONS:
        for dtype, rounding in ("float32", 1e-5), ("float64", 1e-13):
            if (name, dtype) == ("index_put", "float64"):  # the CPU's gradient is wrong, so the device has none
                continue
            for got, wanted in zip(_differentiate(name, dtype), on_cpu(_differentiate, name, dtype), strict=True):
                assert_allclose(got, wanted, rtol=0, atol=rounding * abs(wanted).max(), err_msg=f"{name} in {dtype}")


def half_precision() -> None:
    """A result is rounded once. A gradient may also start from a result that was rounded."""
    for name in OPERATIONS:
        result, *gradients = on_cpu(_differentiate, name, "float32")
        for dtype, rounding in HALVES.items():
            got, *got_gradients = _differentiate(name, dtype)
            assert_allclose(got, result, rtol=rounding, atol=1e-6, err_msg=f"{name} in {dtype}")
            for got, wanted in zip(got_gradients, gradients, strict=True):
                assert_allclose(got, wanted, atol=4 * rounding * abs(wanted).max(), err_msg=f"{name}_grad in {dtype}")


def rounding() -> None:
    """Every finite float16, and the points halfway between neighbours, which round to the even one."""
    exact = np.arange(0x7C00, dtype="uint16").view("float16").astype("float32")
    given = np.concatenate([exact, -(exact[1:] + exact[:-1]) / 2, [65519, 65520, np.inf, np.nan]], dtype="float32")
    with np.errstate(over="ignore"):
        assert_array_equal(paddle.to_tensor(given).astype("float16").astype("float32"), given.astype("float16"))
    ties = paddle.to_tensor([257, 259, 258.9, 257.1], "float32")
    assert_array_equal(ties.astype("bfloat16").astype("float32"), [256, 260, 258, 258])


def _weight(given: Any, dtype: str) -> paddle.Tensor:
    return paddle.base.framework.EagerParamBase.from_tensor(paddle.to_tensor(given).astype(dtype))


def views() -> None:
    """Sharding and tensor fusion keep weights and gradients as slices of one buffer."""
    for dtype in "float32", *HALVES:
        buffer = paddle.ones([8], dtype)
        buffer._slice(2, 4).scale_(3)
        buffer[4::2].add_(paddle.ones([2], dtype))
        weight = _weight(np.zeros(2), dtype)
        buffer._slice(0, 2)._share_buffer_to(weight)
        weight.sum().backward()
        paddle.optimizer.SGD(0.5, [weight], multi_precision=True).step()
        assert_array_equal(buffer.astype("float32"), [0.5, 0.5, 3, 3, 2, 1, 2, 1], err_msg=dtype)


def _optimize(name: str, options: dict[str, Any], dtype: str) -> tuple[Any, Any]:
    weight = _weight(values(16), dtype)
    optimizer = getattr(paddle.optimizer, name)(1e-3, parameters=[weight], multi_precision=dtype in HALVES, **options)
    for step in range(3):
        weight.backward(paddle.to_tensor(values(16, seed=step + 1)).astype(dtype))
        optimizer.step()
        optimizer.clear_grad()
    return optimizer._master_weights.get(weight.name, weight).numpy(), weight.astype("float32").numpy()


def optimizers() -> None:
    """Master weights must move as float32 weights do, by steps that are too small for half precision to hold."""
    merged = {"use_multi_tensor": True}
    plain: list[tuple[str, dict[str, Any]]] = [(name, {}) for name in ("SGD", "Momentum", "Adam", "AdamW", "Lamb")]
    for name, options in [*plain, ("Momentum", merged), ("Adam", merged)]:
        wanted, _ = on_cpu(_optimize, name, {}, "float32")
        for dtype in "float32", *HALVES:
            master, weight = _optimize(name, options, dtype)
            assert_allclose(master, wanted, rtol=1e-6, atol=1e-8, err_msg=f"{name} in {dtype}")
            assert_allclose(weight, master, rtol=HALVES.get(dtype, 0), atol=1e-7, err_msg=f"{name} in {dtype}")


def random_state() -> None:
    state = paddle.get_rng_state()
    first, second = (F.dropout(paddle.ones([256])).numpy() for _ in range(2))
    paddle.set_rng_state(state)
    assert not np.array_equal(first, second), "dropout repeats its mask"
    assert_array_equal(F.dropout(paddle.ones([256], "float16")), first)


OF_KERNELS: dict[str, Callable[[], None]] = {
    "kernels in float32 and float64": full_precision,
    "kernels in float16 and bfloat16": half_precision,
    "rounding to half precision": rounding,
    "updates in place, through views": views,
    "optimizers and master weights": optimizers,
    "random state": random_state,
}


# A proof makes all of its calls before it asserts, so that a rank that fails leaves no other waiting.


def collectives() -> None:
    right = {(t.__name__, dtype): trials.is_right(t, dtype) for t in trials.COLLECTIVES for dtype in trials.DTYPES}
    assert all(right.values()), f"wrong: {[key for key in right if not right[key]]}"


def reductions() -> None:
    rows = values(dist.get_world_size(), 5)
    wanted = {"MAX": rows.max(0), "MIN": rows.min(0), "PROD": rows.prod(0), "AVG": rows.mean(0)}
    got = {name: paddle.to_tensor(rows[dist.get_rank()]) for name in wanted}
    for name, tensor in got.items():
        dist.all_reduce(tensor, getattr(dist.ReduceOp, name))
    for name, tensor in got.items():
        assert_allclose(tensor, wanted[name], atol=1e-6, err_msg=name)


def sends() -> None:
    """Round a ring, with the receive first, and more than a socket holds."""
    rank, size = dist.get_rank(), dist.get_world_size()
    own, got = paddle.full([300_000], rank, "float32"), paddle.empty([300_000], "float32")
    calls = [dist.P2POp(dist.irecv, got, (rank - 1) % size), dist.P2POp(dist.isend, own, (rank + 1) % size)]
    for task in dist.batch_isend_irecv(calls):
        task.wait()
    assert_array_equal(got, (rank - 1) % size)


def unequal_parts() -> None:
    """Rank r sends n + 1 copies of r to rank n."""
    rank, size = dist.get_rank(), dist.get_world_size()
    sent, got = list(range(1, size + 1)), paddle.empty([size * (rank + 1)], "int64")
    dist.alltoall_single(got, paddle.full([sum(sent)], rank, "int64"), sent, [rank + 1] * size)
    assert_array_equal(got, np.repeat(range(size), rank + 1))


def slices() -> None:
    """Each layer of tensor parallelism, out and back: a rank's slice of the whole, and the ranks' slices joined."""
    world, found = dist.get_group(), {}
    whole, table = values(2, 3 * world.nranks), values(2 * world.nranks, 3)
    for dtype in "float64", "float32", *HALVES:
        x = mp_ops._c_split(paddle.to_tensor(whole).astype(dtype), world)
        rows = paddle.to_tensor(table[2 * world.rank : 2 * world.rank + 2]).astype(dtype)
        x.stop_gradient = rows.stop_gradient = False
        joined = mp_ops._c_concat(mp_ops._c_identity(x, world), world)
        looked_up = mp_ops._c_lookup_table(rows, paddle.arange(len(table))[None], 2 * world.rank, len(table))
        looked_up = mp_ops._mp_allreduce(looked_up, group=world)[0]
        paddle.autograd.backward([joined, looked_up], [joined.detach(), looked_up.detach()])
        found[dtype] = [each.astype("float64") for each in (joined, x.grad, looked_up, rows.grad - rows)]
    for dtype, got in found.items():
        for ours, wanted in zip(got, [whole, sum(np.split(whole, world.nranks, 1)), table, 0], strict=True):
            assert_allclose(ours, wanted, rtol=0, atol=8 * world.nranks * HALVES.get(dtype, 0), err_msg=dtype)


def _with_gradient(function: Callable[[paddle.Tensor], paddle.Tensor], given: Any, upstream: Any) -> list[Any]:
    x = paddle.to_tensor(given, "float32", stop_gradient=False)
    y = function(x)
    y.backward(paddle.to_tensor(upstream, "float32"))
    return [y.numpy(), x.grad.numpy()]


def _normalize(kind: Any, x: Any, upstream: Any) -> list[Any]:
    layer = kind(3)
    layer.weight.set_value(values(3).astype("float32"))
    return [*_with_gradient(layer, x, upstream), layer._mean.numpy(), layer._variance.numpy(), layer.weight.grad]


def sync_batch_norm() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    x, upstream, own = values(2 * size, 3, 4, 5), values(2 * size, 3, 4, 5, seed=1), slice(2 * rank, 2 * rank + 2)
    got = _normalize(paddle.nn.SyncBatchNorm, x[own], upstream[own])
    dist.all_reduce(got[-1])
    y, dx, *shared = on_cpu(_normalize, paddle.nn.BatchNorm2D, x, upstream)
    for ours, theirs in zip(got, [y[own], dx[own], *shared], strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def parallel_cross_entropy() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    x, upstream, own = values(4, 3 * size), values(4, 1), slice(3 * rank, 3 * rank + 3)
    labels = [[0], [3 * size - 1], [-100], [2]]
    got = _with_gradient(
        lambda x: mp_ops._c_softmax_with_cross_entropy(x, paddle.to_tensor(labels)), x[:, own], upstream
    )
    loss, dx = on_cpu(
        _with_gradient, lambda x: F.cross_entropy(x, paddle.to_tensor(labels), reduction="none"), x, upstream
    )
    assert_allclose(got[0], loss, atol=1e-5)
    assert_allclose(got[1], dx[:, own], atol=1e-5)


def experts() -> None:
    """Each rank has two experts, and expert n multiplies by n."""
    rank, size = dist.get_rank(), dist.get_world_size()
    counts = np.arange(size * size * 2).reshape(size, size, 2) % 3  # by sender, receiver and expert
    own, held = paddle.to_tensor(counts[rank].ravel()), paddle.to_tensor(counts[:, rank].ravel())
    here = paddle.to_tensor(np.repeat([2 * rank, 2 * rank + 1], counts[:, rank].sum(0))[:, None], "float32")
    factors = np.repeat(range(2 * size), counts[rank].ravel())[:, None]
    x = values(len(factors), 4, seed=rank)
    got = _with_gradient(lambda x: global_gather(global_scatter(x, own, held) * here, own, held), x, x)
    assert_array_equal(got, [x * factors] * 2)


OF_COLLECTIVES: dict[str, Callable[[], None]] = {
    "collectives in five types": collectives,
    "max, min, product and average": reductions,
    "batched sends and receives": sends,
    "alltoall with unequal parts": unequal_parts,
    "slices of tensor parallelism": slices,
    "sync_batch_norm": sync_batch_norm,
    "parallel cross entropy": parallel_cross_entropy,
    "tokens to experts and back": experts,
}
