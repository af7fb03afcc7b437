"""What works on this machine, found by trying it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from suite.config.composer import Composer
from suite.errors import CannotJudgeError
from suite.gate.version import Machine, Version, inspect
from suite.messages import Remark, Task
from suite.runtime.launch.servers import Servers
from suite.runtime.launch.worker import Worker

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


def collectives(version: Version, servers: Servers) -> dict[str, dict[str, str]]:
    """By collective and dtype. One wrong rank makes it wrong."""
    answers: dict[str, dict[str, str]] = {}

    def listen(worker: Worker, remark: Remark) -> None:
        name, dtype = remark.check.split()
        by_dtype = answers.setdefault(name, {})
        if by_dtype.get(dtype, "right") == "right":
            by_dtype[dtype] = remark.text

    machine = Machine(servers, version.build.visible[:2] if version.case.device == "gpu" else ())
    with machine.launch(Task(version.case, mode="diagnosis"), ["rank"], listen) as launch:
        launch.run()
    if launch.failure:
        remedy = "Check that no firewall blocks loopback ports, and that the Paddle build is one for this machine."
        raise CannotJudgeError(f"Two ranks cannot work together: {launch.failure.message}. {remedy}")
    return answers


def strategies(composer: Composer, typed: list[str], servers: Servers) -> Iterator[Support]:
    for name in composer.options("strategy"):
        case, _ = composer.case([f"strategy={name}", *EXAMPLES.get(name, []), *typed])
        version = inspect(case, servers)
        why = version.failure.message if version.failure else version.inspected.unsupported
        yield Support(name, version.case.device, version.inspected.promise.shims, why)


def advice(version: Version, answers: dict[str, dict[str, str]]) -> Iterator[str]:
    build = version.build
    if not build.gpus:
        yield "No GPU is seen. fp16, bf16 and sharding stages 2 and 3 need one, and a GPU build of Paddle."
    if build.cores < 4:
        yield f"`straggler` needs a core for each rank. Beyond {build.cores} ranks, use a larger machine."
    for name, by_dtype in answers.items():
        for dtype in (dtype for dtype, answer in by_dtype.items() if answer == "wrong"):
            covered = (dtype, version.case.device) == ("float16", "cpu") and name == "all_reduce"
            remedy = "Leave compat.gloo_fp16_sum on; in your own code, sum in float32." if covered else "Use float32."
            yield f"{name} gives wrong answers in {dtype}. {remedy}"
