"""From a case to its program."""

from __future__ import annotations

from suite.errors import UsageError
from suite.programs.program import Program
from suite.schema.case import Case
from suite.schema.messages import Pool
from suite.workload import Workload
from suite.workloads import components
from suite.workloads.model import ModelWorkload


def load(case: Case, pool: Pool | None = None) -> Program:
    """A workload is trained by the case's strategy. A user's file brings a program of its own."""
    model = components.build("model", case.model)
    if isinstance(model, Workload):
        return components.build("strategy", case.strategy, ModelWorkload(case, model, pool))
    if hasattr(model, "program"):
        return model.program(case)
    raise UsageError(f"model._target_ is {case.model.target}, which is not a subclass of suite.Workload.")
