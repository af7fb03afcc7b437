"""A file may open a communicator as it builds its model. The inspector and the reference have nobody to talk to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import paddle.distributed as dist
from paddle.distributed import collective, parallel
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet import meta_optimizers

from suite.patches import Patches

opened: set[str] = set()
"""The functions that the file called, and that did nothing."""


def is_rank() -> bool:
    return "PADDLE_MASTER" in os.environ


def _stand_in(name: str) -> Any:
    def call(*arguments: Any, **options: Any) -> Group:
        opened.add(name)
        return Group(0, 0, [0])

    return call


def settle() -> None:
    """Make this process a world of one, in which opening a communicator does nothing."""
    patches = Patches("a world of one")
    for name in "init_parallel_env", "gloo_init_parallel_env", "new_group":
        patches.set(dist, name, _stand_in(name))
    patches.set(collective, "_init_parallel_env", _stand_in("_init_parallel_env"))
    patches.set(meta_optimizers.common.CollectiveHelper, "_init_communicator", _stand_in("_init_communicator"))
    os.environ.update(_variables(1))


@contextlib.contextmanager
def as_first_of(size: int) -> Iterator[None]:
    """In here, a program is built as rank 0 would build it. It cannot be run."""
    os.environ.update(_variables(size))
    try:
        with Patches("a rank's environment") as patches:
            patches.set(parallel, "_global_parallel_env", None)
            yield
    finally:
        os.environ.update(_variables(1))


def _variables(size: int) -> dict[str, str]:
    endpoints = [f"127.0.0.{1 + rank % 254}:0" for rank in range(size)]  # nothing listens on port 0
    return {
        "PADDLE_TRAINER_ID": "0",
        "PADDLE_TRAINERS_NUM": str(size),
        "PADDLE_CURRENT_ENDPOINT": endpoints[0],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }
