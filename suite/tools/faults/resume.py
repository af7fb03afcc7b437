"""Faults of resuming, on the same ranks or on another number of them."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist

from suite.errors import UnsupportedError
from suite.programs.program import Program
from suite.programs.strategies.eager import Eager
from suite.tools.faults.base import Fault, around


@dataclass
class LostOnResume(Fault):
    scheduler: bool = False
    """Lose the schedule's position, and not the moments."""
    needs = Eager

    def inject(self) -> None:
        @around(paddle, "load")
        def _(load: Any, source: io.BytesIO) -> Any:
            saved = load(source)
            state = saved["optimizer"]
            if self.scheduler:
                state["LR_Scheduler"] = self.program.workload.seeded()[1].state_dict()["LR_Scheduler"]
            else:
                state |= {name: paddle.zeros_like(value) for name, value in state.items() if "moment" in name}
            return saved


class Resharding(Fault):
    needs = Eager

    def admit(self, program: Program) -> None:
        super().admit(program)
        if not program.case.verify.resume_world_size:
            raise UnsupportedError("This fault needs verify.resume_world_size.")


class MisplacedShard(Resharding):
    """Each rank loads its slices from where the rank opposite it should."""

    def inject(self) -> None:
        @around(dist, "load_state_dict")
        def _(load: Any, state: dict[str, Any], *arguments: Any, **options: Any) -> None:
            for each in (each for each in state.values() if isinstance(each, dist.ShardedWeight)):
                sizes = zip(each.global_shape, each.local_shape, each.global_offset, strict=True)
                each.global_offset = tuple(whole - own - offset for whole, own, offset in sizes)
            load(state, *arguments, **options)


class WrongPlaceInData(Resharding):
    """Every resumed rank reads on from where the first one was."""

    def inject(self) -> None:
        @around(self.program.workload, "shard")
        def _(shard: Any, step: int, number: int | None) -> Any:
            return shard(step, 0 if number and self.reporter.task.mode == "resumed" else number)
