"""Sends that do not wait for their receiver. In an interleaved pipeline the ranks form a ring, and all send at once."""

from __future__ import annotations

from collections import Counter
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.distributed import collective
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication

from suite.patches import Patches

DONE = SimpleNamespace(wait=lambda: True)


def supply(patches: Patches) -> None:
    """A tensor waits in the ranks' store, under its number among those from one rank to another."""
    core, counts = paddle.base.core, Counter[str]()

    def slot(process_group: Any, sender: int, receiver: int) -> str:
        group = next(each for each in collective._group_map.values() if each.process_group is process_group)
        counts[route := f"suite/sent/{group.id}/{group.ranks[sender]}/{group.ranks[receiver]}"] += 1
        return f"{route}/{counts[route]}"

    def send(group: Any, tensor: paddle.Tensor, peer: int, *rest: Any, **options: Any) -> Any:
        core.create_or_get_global_tcp_store().set(slot(group, group.rank(), peer), tensor.numpy().tobytes())
        return DONE

    def recv(group: Any, tensor: paddle.Tensor, peer: int, *rest: Any, **options: Any) -> Any:
        store, key, blank = core.create_or_get_global_tcp_store(), slot(group, peer, group.rank()), tensor.numpy()
        values = np.frombuffer(store.get(key), blank.dtype).reshape(blank.shape)
        store.set(key, "-")  # the store cannot delete
        with paddle.no_grad():
            tensor.set_value(values.copy())
        return DONE

    @patches.around(p2p_communication, "batch_send_recv_on_calc_stream")
    def _(run: Any, batch: list[Any]) -> Any:
        return run(sorted(batch, key=lambda each: "send" not in each.op.__name__))  # a receive does wait

    for name, transfer in ("send", send), ("recv", recv):
        patches.set(core.ProcessGroupGloo, name, transfer)
        patches.set(core.ProcessGroupGloo, f"{name}_on_calc_stream", transfer)
