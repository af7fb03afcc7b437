"""Calling a static file's `get_model`, and seeing what it does with its optimizer."""

from __future__ import annotations

import inspect
import types
from dataclasses import dataclass
from typing import Any, Literal

import paddle
from paddle.distributed import fleet
from paddle.incubate.optimizer import GradientMergeOptimizer

from suite.patches import Function, Patches
from suite.programs.runner import harness

Variant = Literal["rank", "single device", "plain"]
"""The plain one is the reference's: it is the single-device program with an update at every run."""


@dataclass(frozen=True)
class Merge:
    """How many runs of the program make one update, and whether their gradients are averaged or summed."""

    runs: int = 1
    averages: bool = False


@dataclass(frozen=True)
class Built:
    results: tuple[Any, ...]
    merge: Merge
    by_harness: bool
    """The file left it to the harness to distribute its program."""


def build(runner: Any, batch_size: int, variant: Variant) -> Built:
    """Into the default programs."""
    accepted = inspect.signature(runner.get_model).parameters
    given = {"batch_size": batch_size, "single_device": variant != "rank"}
    merge, distributed, inserter = Merge(), False, fleet.meta_optimizers.RawProgramOptimizer
    with Patches("capture") as patches:

        @patches.around(GradientMergeOptimizer, "apply_gradients")
        def _(apply: Function, /, merger: Any, params_grads: Any) -> Any:
            nonlocal merge
            merge = Merge(merger.k_steps, merger.avg and merger.k_steps > 1)
            if variant == "plain":
                return merger.inner_optimizer.apply_gradients(params_grads)
            return apply(merger, params_grads)

        def through_fleet(minimize: Function, /, optimizer: Any, *arguments: Any, **options: Any) -> Any:
            nonlocal distributed
            distributed = True
            if variant == "plain" and isinstance(optimizer, inserter):  # even on one rank, it applies graph passes
                return optimizer.inner_opt.minimize(*arguments, **options)
            return minimize(optimizer, *arguments, **options)

        patches.around(fleet.Fleet, "minimize")(through_fleet)
        patches.around(inserter, "minimize_impl")(through_fleet)
        results = runner.get_model(**{name: value for name, value in given.items() if name in accepted})
    return Built(tuple(results), merge, variant == "rank" and not distributed and "single_device" not in accepted)


def distribute(optimizer: Any, loss: Any) -> None:
    """Have fleet insert its broadcasts and all-reduces into a program that is already minimised."""
    done = types.SimpleNamespace(minimize=lambda *arguments: ([], []))
    inserter = harness.inserter(optimizer, loss)
    inserter.inner_opt = done
    inserter.minimize(loss, paddle.static.default_startup_program())
