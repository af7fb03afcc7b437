"""What eager Gloo lacks: groups beyond the one of all ranks, a pipeline's send and receive, and all-to-all."""

from __future__ import annotations

import os
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import collective, fleet
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication

from suite.devices.virtual import experts
from suite.patches import Function, Patches
from suite.trace.channel import send_at_once

core = paddle.base.core
STORE_SECONDS = 900
_stores: list[Any] = []  # a group does not keep its store alive


def private_store(name: str, hosts: bool) -> Any:
    """A store for one group. Its address is published only once it listens, which spares the others a 3 s retry."""
    shared, key = core.create_or_get_global_tcp_store(), f"suite/store/{name}"
    if hosts:
        host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
        with socket.socket() as holder:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((host, 0))
            port = holder.getsockname()[1]
            _stores.append(core.TCPStore(host, port, True, 1, STORE_SECONDS))
        send_at_once(port)
        shared.set(key, f"{host}:{port}")
    else:
        host, _, published = shared.get(key).decode().rpartition(":")
        _stores.append(core.TCPStore(host, port := int(published), False, 1, STORE_SECONDS))
        send_at_once(port)
    return _stores[-1]


def groups(patches: Patches) -> None:
    """Every Gloo group publishes its members under the same store keys, so give each subgroup a store of its own."""
    create = collective._new_process_group_impl

    def isolated(backend: str, store: Any, rank: int, size: int, name: str, *rest: Any, **options: Any) -> Any:
        own = store if name == collective._default_group_name else private_store(name, hosts=rank == 0)
        return create(backend, own, rank, size, name, *rest, **options)

    patches.set(collective, "_new_process_group_impl", isolated)


GLOO = paddle.base.core.ProcessGroupGloo


class _Link:
    """One direction between two ranks. A Gloo group stalls once its members have made different numbers of calls.

    Gloo's send blocks until it is received, which deadlocks a ring of stages. So a thread sends a copy, and the send
    counts as complete, as it does on a GPU's stream.
    """

    def __init__(self, group: Any, source: int, target: int) -> None:
        sends, number = group.rank == source, 1_000_000 + (group.id * group.nranks + source) * group.nranks + target
        store = private_store(f"{group.id}/{source}/{target}", hosts=sends)
        self._thread = ThreadPoolExecutor(1)
        self._pair = self._thread.submit(GLOO.create, store, int(not sends), 2, number)
        self._last: Future[Any] = self._pair

    def send(self, transfer: Function, tensor: paddle.Tensor) -> _Link:
        if self._last.done():
            self._last.result()  # raises what went wrong
        earlier, copy = self._last, tensor.detach().clone()
        self._last = self._thread.submit(lambda: (earlier.result(), transfer(self._pair.result(), copy, 1, True))[0])
        return self

    def receive(self, transfer: Function, tensor: paddle.Tensor) -> Any:
        return transfer(self._pair.result(), tensor, 0, True)

    def wait(self) -> bool:
        """A link stands for the task of its last send."""
        return True

    is_completed = wait


def _part(tensor: paddle.Tensor, parts: int, number: int) -> paddle.Tensor:
    """A stretch of the tensor's own memory."""
    size = int(tensor.size) // parts
    return tensor.detach().reshape([-1])._slice(number * size, (number + 1) * size)


def _of_a_part(transfer: Any) -> Any:
    """Tensor-parallel ranks hold the same activation, so each passes on one part of it."""
    return lambda group, tensor, peer, parts, number, *flags: transfer(group, _part(tensor, parts, number), peer)


def _gather_parts(group: Any, out: paddle.Tensor, tensor: paddle.Tensor, parts: int, number: int) -> Any:
    assert out is tensor  # as a pipeline calls it
    return [group.broadcast(_part(out, parts, each), each, True) for each in range(parts)][-1]


def point_to_point(patches: Patches) -> None:
    links: dict[tuple[int, int, int], _Link] = {}

    def over_link(transfer: Function, sends: bool) -> Function:
        def call(process_group: Any, tensor: paddle.Tensor, peer: int, *rest: Any, **options: Any) -> Any:
            group = next(each for each in collective._group_map.values() if each.process_group is process_group)
            ends = (group.rank, peer) if sends else (peer, group.rank)
            if (key := (group.id, *ends)) not in links:
                links[key] = _Link(group, *ends)
            return links[key].send(transfer, tensor) if sends else links[key].receive(transfer, tensor)

        return call

    for name in "send", "recv":
        whole = over_link(getattr(GLOO, name), sends=name == "send")
        for form in "", "_on_calc_stream":
            patches.set(GLOO, f"{name}{form}", whole)
            patches.set(GLOO, f"{name}_partial{form}", _of_a_part(whole))
    for form in "", "_on_calc_stream":
        patches.set(GLOO, f"all_gather_partial{form}", _gather_parts)

    @patches.around(p2p_communication, "batch_send_recv_on_calc_stream")
    def _(run: Function, /, batch: list[Any]) -> Any:
        """On a GPU they all start at once. Here a receive waits, so the sends go first."""
        return run(sorted(batch, key=lambda each: "send" not in each.op.__name__))

    patches.set(dist.ParallelEnv, "_device_id", 0)  # a pipeline asks which GPU it is on
    patches.set(fleet.base.topology, "check_nccl_version_for_p2p", lambda: None)


def _gathered(group: Any, tensor: paddle.Tensor) -> tuple[paddle.Tensor, Any]:
    """Every rank's, along a new first axis, and the finished task."""
    everyone = paddle.empty([group.size() * tensor.shape[0], *tensor.shape[1:]], tensor.dtype)
    task = group.all_gather(tensor.contiguous(), everyone)
    task.wait()
    return everyone.reshape([group.size(), *tensor.shape]), task


def all_to_all(patches: Patches) -> None:
    """Also `global_scatter` and `global_gather`, which take tokens to the ranks of their experts and back."""

    def exchange(group: Any, output: paddle.Tensor, sent: paddle.Tensor, sizes: list[int] | None = None) -> Any:
        own = sizes or [sent.shape[0] // group.size()] * group.size()
        ends = np.cumsum(_gathered(group, paddle.to_tensor([0, *own]))[0].numpy(), axis=1)
        padding = paddle.zeros([ends.max() + 1 - sent.shape[0], *sent.shape[1:]], sent.dtype)
        everyone, task = _gathered(group, paddle.concat([sent.detach(), padding]))
        mine = ends[:, group.rank() : group.rank() + 2].tolist()
        paddle.assign(paddle.concat([everyone[rank, start:stop] for rank, (start, stop) in enumerate(mine)]), output)
        return task

    def single(
        out_tensor: paddle.Tensor,
        in_tensor: paddle.Tensor,
        in_split_sizes: list[int] | None = None,
        out_split_sizes: list[int] | None = None,
        group: Any = None,
        sync_op: bool = True,
    ) -> Any:
        return exchange((group or dist.get_group()).process_group, out_tensor, in_tensor, in_split_sizes)

    patches.set(GLOO, "alltoall", exchange)
    patches.set(dist, "alltoall_single", single)
    experts.supply(patches)
