"""Eager Gloo beyond one group of all ranks."""

from __future__ import annotations

import os
import socket
from typing import Any

import paddle
from paddle.distributed import collective

from suite.channel import send_at_once
from suite.patches import Patches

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
