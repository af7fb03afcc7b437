"""What works on this machine, found by trying it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from suite.config.composer import Composer
from suite.gate.version import inspect
from suite.runtime.launch.servers import Servers
from suite.schema.record import Build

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


def strategies(composer: Composer, typed: list[str], servers: Servers) -> Iterator[Support]:
    for name in composer.options("strategy"):
        case, _ = composer.case([f"strategy={name}", *EXAMPLES.get(name, []), *typed])
        version = inspect(case, servers)
        why = version.failure.message if version.failure else version.inspected.unsupported
        yield Support(name, version.case.device, version.inspected.setup.shims, why)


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
