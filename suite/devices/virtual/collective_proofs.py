"""The device's collectives against NumPy, and its kernels that communicate against the CPU's for a whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.utils.moe_utils import global_gather, global_scatter

from suite.devices import trials
from suite.devices.virtual.kernel_proofs import HALVES, on_cpu, values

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


PROOFS: dict[str, Callable[[], None]] = {
    "collectives in five types": collectives,
    "max, min, product and average": reductions,
    "batched sends and receives": sends,
    "alltoall with unequal parts": unequal_parts,
    "slices of tensor parallelism": slices,
    "sync_batch_norm": sync_batch_norm,
    "parallel cross entropy": parallel_cross_entropy,
    "tokens to experts and back": experts,
}
