"""From a case to its program."""

from __future__ import annotations

from suite.case import Case
from suite.errors import UsageError
from suite.messages import Pool
from suite.problems import components
from suite.problems.workloads import WorkloadProblem
from suite.programs.program import Program
from suite.workload import Workload


def load(case: Case, pool: Pool | None = None) -> Program:
    """A workload is trained by the case's strategy. A user's file brings a program of its own."""
    model = components.build("model", case.model)
    if isinstance(model, Workload):
        return components.build("strategy", case.strategy, WorkloadProblem(case, model, pool))
    if hasattr(model, "program"):
        return model.program(case)
    raise UsageError(f"model._target_ is {case.model.target}, which is not a subclass of suite.Workload.")
