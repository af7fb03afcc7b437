"""What works on this machine, found by trying it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from suite.config.composer import Composer
from suite.devices import room
from suite.errors import UsageError
from suite.gate.version import Machine, inspect
from suite.runtime.launch import interrupt
from suite.runtime.launch.servers import Servers
from suite.schema.case import Case
from suite.schema.messages import Assumed, Task, Tried
from suite.schema.record import Build

PATIENCE, MOST_AT_ONCE = 45, 6
T = TypeVar("T")
R = TypeVar("R")
EXAMPLES = {
    "sync_batch_norm": ["model=conv_bn"],
    "auto_pipeline": ["model=pipeline_mlp"],
    "hybrid": ["strategy.mp=2", "strategy.pp=2", "world_size=4"],
}
"""What a strategy needs beyond the default case."""


@dataclass(frozen=True)
class Support:
    strategy: str
    device: str
    shims: tuple[str, ...]
    unsupported: str


@dataclass(frozen=True)
class Attempt:
    assumed: Assumed
    result: Literal["holds", "BROKEN", "not tried"]
    detail: str


def assumptions(case: Case, listed: list[Assumed], servers: Servers) -> list[Attempt]:
    """Each in a launch of its own, so that a crash or a hang is an answer like any other."""
    case = replace(case, launcher=replace(case.launcher, name="auto", nodes=[]), timeout=min(case.timeout, PATIENCE))
    machine = Machine(servers, servers.local(case).build.devices(case.device))

    def answer(assumed: Assumed) -> Attempt:
        if assumed.ranks > len(machine.devices):
            return Attempt(assumed, "not tried", f"it takes {assumed.ranks} devices")
        task = Task(replace(case, world_size=assumed.ranks), mode="trial", assumption=assumed.name)
        found: list[Tried] = []
        launch, _ = machine.run(task, ["rank"], lambda: lambda worker, tried: found.append(tried))
        interrupt.check()
        if launch.failure:
            return Attempt(assumed, "BROKEN", launch.failure.message.rpartition("raised AssertionError: ")[2])
        return Attempt(assumed, "holds", found[0].answer)

    return _side_by_side(answer, listed, lambda found: found.detail)


def strategies(composer: Composer, typed: list[str], servers: Servers) -> list[Support]:
    def support(case: Case) -> Support:
        try:
            version = inspect(case, servers)
        except UsageError as error:  # it takes more devices than there are
            return Support(case.strategy.name, case.device, (), str(error))
        why = version.failure.message if version.failure else version.inspected.unsupported
        return Support(case.strategy.name, version.case.device, version.inspected.setup.shims, why)

    rows = ([f"strategy={name}", *EXAMPLES.get(name, []), *typed] for name in composer.options("strategy"))
    return _side_by_side(support, [composer.case(row)[0] for row in rows], lambda found: found.unsupported)


def _side_by_side(work: Callable[[T], R], items: list[T], said: Callable[[R], str]) -> list[R]:
    """On a GPU, each spends most of its time importing Paddle. One that the others crowded out is done again alone."""
    with ThreadPoolExecutor(min(MOST_AT_ONCE, len(os.sched_getaffinity(0)))) as threads:
        results = list(threads.map(work, items))
    return [work(item) if room.lack(said(found)) else found for item, found in zip(items, results, strict=True)]


def advice(device: str, build: Build, answers: dict[str, dict[str, str]]) -> Iterator[str]:
    if device == "cpu" and not build.gpus:
        yield "No GPU is seen. fp16, bf16 and sharding stages 2 and 3 run with device=virtual."
    if build.cores < 4:
        yield f"`straggler` needs a core for each rank. Beyond {build.cores} ranks, use a larger machine."
    for name, by_dtype in answers.items():
        for dtype in (dtype for dtype, answer in by_dtype.items() if answer == "wrong"):
            covered = (dtype, device) == ("float16", "cpu") and name == "all_reduce"
            remedy = "Leave compat.gloo_fp16_sum on; in your own code, sum in float32." if covered else "Use float32."
            yield f"{name} gives wrong answers in {dtype}. {remedy}"
