"""Where Paddle's executor is tapped. `Executor.run`, the Engine and `dist.to_static` all come through here."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle.base import executor

from suite.capture import scopes
from suite.capture.static.graph import UPDATED, Graph, kept
from suite.capture.static.old_ir import OldGraph
from suite.capture.static.pir import PirGraph
from suite.patches import Function, Patches
from suite.trace.arrays import Array, Named, Tensors
from suite.trace.kinds import Key, Kind


@dataclass
class Run:
    """One run of a program. Its feed and its learning rate are in the scope."""

    graph: Graph
    scope: Any
    place: Any
    feed: dict[str, Any]
    feed_again: Callable[[dict[str, Any]], None]
    fetched: Any = None

    def read(self, variable: str) -> Array:
        return scopes.read(variable, self.scope)

    def write(self, variable: str, array: Array) -> None:
        scopes.write(variable, array, self.place, self.scope)

    @property
    def updated(self) -> bool:
        return not self.graph.conditional or bool(self.read(UPDATED))

    def loss(self) -> float | None:
        losses = [float(self.read(kept(name)).sum(dtype=np.float64)) for name in self.graph.losses]
        return sum(losses) if losses else None

    def gradients(self) -> Named:
        return {name: self.read(kept(name)) for name in self.graph.updates}

    def rates(self) -> Named:
        return {name: self.read(name).reshape(()) for name in self.graph.rates}

    def held(self) -> Tensors:
        """Weights, buffers and the optimizers' state."""
        graph = self.graph
        variables = {Key(Kind.WEIGHT if name in graph.updates else Kind.BUFFER, name): name for name in graph.tensors}
        for weight in graph.updates:
            variables |= {Key(Kind.STATE, weight, slot): name for slot, name in graph.state(weight).items()}
        return {key: self.read(name) for key, name in variables.items()}


RunListener = Callable[[Run], contextlib.AbstractContextManager[None]]


def install(
    patches: Patches, listener: RunListener, refuse: Callable[[str], NoReturn], verifying: bool, steered: bool = False
) -> None:
    """The executor has pruned the program, applied its passes and cloned it, so the script's own stays as it is."""
    process, compiling, feeding = os.getpid(), list[Graph](), list[tuple[Any, ...]]()

    def instrumented(read: Callable[[Any], Graph], program: Any) -> Graph:
        try:
            if (graph := read(program)).updates:
                graph.instrument(verifying, steered)
        except Exception as error:  # it is no fault of the script's
            traceback.print_exc()
            refuse(f"the script's static program cannot be read on Paddle {paddle.__version__}: {error!r:.200}")
        return graph

    @patches.around(executor, "_add_feed_fetch_ops")
    def _(add: Function, /, *arguments: Any, **options: Any) -> Any:
        program = add(*arguments, **options)
        compiling[:] = [instrumented(OldGraph, program)]
        return program

    @patches.around(executor._StandaloneExecutor, "__init__")
    def _(construct: Function, /, compiled: Any, place: Any, plan: Any, scope: Any) -> None:
        graph = compiling.pop() if compiling else instrumented(PirGraph, plan)
        for name, dtype in graph.added.items():
            if scope.find_var(name) is None:
                scopes.write(name, np.zeros(1, dtype), place, scope)
        construct(compiled, place, plan, scope)
        compiled.graph, graph.micro_batches = graph, plan.micro_batch_num()

    @patches.around(paddle.static.Executor, "_feed_data")
    @patches.around(paddle.static.Executor, "_pir_feed_data")
    def _(give: Function, /, own: Any, program: Any, feed: dict[str, Any], *rest: Any) -> None:
        give(own, program, feed, *rest)
        feeding[:] = [(own.place, feed, lambda other: give(own, program, other, *rest))]

    @patches.around(executor._StandaloneExecutor, "run")
    def _(execute: Function, /, compiled: Any, *arguments: Any, **options: Any) -> Any:
        if os.getpid() != process or not feeding:
            return execute(compiled, *arguments, **options)
        run = Run(compiled.graph, compiled._scope, *feeding.pop())
        if run.graph.conditional:
            run.write(UPDATED, np.zeros(1, np.float32))
        with listener(run):
            run.fetched = execute(compiled, *arguments, **options)
        return run.fetched
