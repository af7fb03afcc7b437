"""Faults of expert parallelism."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from suite.errors import UnsupportedError
from suite.faults.base import Fault, around
from suite.programs.expert_parallel import ExpertParallel
from suite.programs.program import Program


@dataclass
class ExpertsTooLarge(Fault):
    """Their gradients are averaged over their own copies, though they come from every rank's tokens."""

    needs = ExpertParallel

    def inject(self) -> None:
        @around(self.program, "average_experts")
        def _(average: Any, network: Any, copies: Any, shards: int) -> None:
            average(network, copies, copies.nranks if self.begun else shards)


@dataclass
class WrongAuxiliaryLoss(Fault):
    """Its value is reported rightly. Its gradient is multiplied by the expert-parallel degree, or is lost."""

    detached: bool = False
    needs = ExpertParallel

    def admit(self, program: Program) -> None:
        super().admit(program)
        if not program.case.model.options.get("balance"):
            raise UnsupportedError("This fault needs tiny_moe's auxiliary loss.")

    def inject(self) -> None:
        factor = 0 if self.detached else self.reporter.case.mesh["ep"]

        @around(self.program.problem.workload, "loss")
        def _(loss: Any, output: Any, label: Any) -> Any:
            logits, auxiliary = output
            if self.begun:
                auxiliary = auxiliary.detach() + factor * (auxiliary - auxiliary.detach())
            return loss((logits, auxiliary), label)
