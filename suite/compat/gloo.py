"""Eager Gloo beyond one group of all ranks."""

from __future__ import annotations

import os
import socket
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed import collective, fleet

from suite.patches import Patches

core = paddle.base.core
STORE_SECONDS = 900
_stores: list[Any] = []  # a group does not keep its store alive


def _private_store(name: str, hosts: bool) -> Any:
    """A store for one group. Its address is published only once it listens, which spares the others a 3 s retry."""
    shared, key = core.create_or_get_global_tcp_store(), f"suite/store/{name}"
    if hosts:
        host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
        with socket.socket() as holder:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((host, 0))
            port = holder.getsockname()[1]
            _stores.append(core.TCPStore(host, port, True, 1, STORE_SECONDS))
        shared.set(key, f"{host}:{port}")
    else:
        host, _, published = shared.get(key).decode().rpartition(":")
        _stores.append(core.TCPStore(host, int(published), False, 1, STORE_SECONDS))
    return _stores[-1]


def groups(patches: Patches) -> None:
    """Every Gloo group publishes its members under the same store keys, so give each subgroup a store of its own."""
    create = collective._new_process_group_impl

    def isolated(backend: str, store: Any, rank: int, size: int, name: str, *rest: Any, **options: Any) -> Any:
        own = store if name == collective._default_group_name else _private_store(name, hosts=rank == 0)
        return create(backend, own, rank, size, name, *rest, **options)

    patches.set(collective, "_new_process_group_impl", isolated)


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
    """Send and receive as a pipeline calls them.

    A Gloo group stalls once two members have made different numbers of calls on it, so each pair gets its own.
    """
    gloo = core.ProcessGroupGloo
    pairs: dict[str, Any] = {}

    def over_pair(transfer: Any) -> Any:
        def call(process_group: Any, tensor: paddle.Tensor, peer: int, *rest: Any, **options: Any) -> Any:
            group = next(each for each in collective._group_map.values() if each.process_group is process_group)
            low, high = sorted([group.rank, peer])
            name, side = f"{group.id}/{low}/{high}", int(group.rank == high)
            if name not in pairs:
                number = 1_000_000 + (group.id * group.nranks + low) * group.nranks + high
                pairs[name] = gloo.create(_private_store(name, hosts=side == 0), side, 2, number)
            return transfer(pairs[name], tensor, 1 - side, True)

        return call

    for name in "send", "recv":
        paired = over_pair(getattr(gloo, name))
        patches.set(gloo, name, paired)
        patches.set(gloo, f"{name}_on_calc_stream", paired)
        for form in "partial", "partial_on_calc_stream":
            patches.set(gloo, f"{name}_{form}", _of_a_part(paired))
    for form in "partial", "partial_on_calc_stream":
        patches.set(gloo, f"all_gather_{form}", _gather_parts)
    patches.set(dist.ParallelEnv, "_device_id", 0)  # a pipeline asks which GPU it is on
    patches.set(fleet.base.topology, "check_nccl_version_for_p2p", lambda: None)
    patches.set(fleet.meta_parallel.pp_utils.p2p_communication, "_sync_send", True)  # 2.6 hangs on batched sends
