"""A file's own training loop, in place of the harness's."""

from __future__ import annotations

import argparse
import inspect

import paddle.distributed as dist

from suite.errors import UsageError, suggestion
from suite.programs.paddle_tests import harness
from suite.schema.case import Case

SWITCHES = (
    *("find_unused_parameters", "accumulate_gradient", "diff_batch", "use_dgc", "use_reduce", "use_local_sgd"),
    *("use_fleet_api", "use_fleet_api_20", "use_pipeline", "sync_batch_norm", "save_model"),
)
"""The harness's command-line switches that loops read. All are off by default."""


def own(entry: type) -> list[str]:
    """Its methods that upstream would call to train, each with the parsed command line."""
    return [
        name
        for name, _ in inspect.getmembers(entry, inspect.isfunction)
        if name.startswith("run_") and "trainer" in name
    ]


def check(entry: type, loop: str) -> None:
    if loop not in own(entry):
        raise UsageError(f"model.loop={loop} is no training loop of {entry.__name__}.{suggestion(loop, own(entry))}")
    if issubclass(entry, harness.TestDistRunnerBase):
        raise UsageError("model.loop needs an eager file: a static loop cannot be watched.")


def left_out(entry: type) -> tuple[str, ...]:
    """Warnings about what the harness's loop does not call."""
    found = []
    if names := own(entry):
        remedy = "" if issubclass(entry, harness.TestDistRunnerBase) else f" To run it, add model.loop={names[0]}."
        found.append(f"The file's own loop was not run: {', '.join(names)}. The harness's served.{remedy}")
    if getattr(entry, "_get_data", None) not in (None, harness.TestParallelDyGraphRunnerBase._get_data):
        found.append("The file's _get_data was not called: rank r of n took every n-th sample from r.")
    return tuple(found)


def run(case: Case, loop: str, entry: type) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    environment = dist.ParallelEnv()
    arguments = argparse.Namespace(
        **dict.fromkeys(SWITCHES, False),
        role="trainer",
        update_method="local" if size == 1 else "gloo" if case.device == "cpu" else "nccl2",
        trainer_id=rank,
        trainers=size,
        endpoints=",".join(environment.trainer_endpoints),
        current_endpoint=environment.current_endpoint,
        batch_size=case.batch_size,
        lr=harness.TestDistRunnerBase.lr,
        use_cuda=case.device == "gpu",
        use_reader_alloc=True,
    )
    getattr(entry(), loop)(arguments)
