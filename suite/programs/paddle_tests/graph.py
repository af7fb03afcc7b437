"""The program that a static file's `get_model` builds, in a scope of its own, and what it does with its optimizer."""

from __future__ import annotations

import contextlib
import inspect
import types
from dataclasses import dataclass
from typing import Any, Literal

import paddle
from paddle.distributed import fleet
from paddle.incubate.optimizer import GradientMergeOptimizer

from suite.capture import layers, scopes
from suite.devices import local
from suite.errors import UnsupportedError
from suite.patches import Function, Patches
from suite.programs.paddle_tests import harness
from suite.schema.case import Case
from suite.trace.arrays import Named, Tensors
from suite.trace.kinds import Kind
from suite.workloads import seeding
from suite.workloads.base import Batch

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


KINDS = paddle.base.core.VarDesc.VarType
RESULTS = "prediction", "loss", "accuracy"


class FileProgram:
    def __init__(self, case: Case, runner: Any, variant: Variant, keep_gradients: bool = True) -> None:
        self.main, self.startup = paddle.static.Program(), paddle.static.Program()
        self.place, self.scope = local.place(case), paddle.static.Scope()
        self.optimizer: Any = None
        self.pairs: list[tuple[Any, Any]] = []
        self.update_from = 0
        """The first operator of the update, in a program that nothing was inserted into afterwards."""
        self._inputs: list[str] = []
        self._conditional = False
        seeding.seed_all(case.seed)
        with (
            paddle.utils.unique_name.guard(),
            paddle.static.program_guard(self.main, self.startup),
            scopes.before_updates(self._note_update),
            contextlib.ExitStack() as stack,
        ):
            self._copies = stack.enter_context(scopes.keeping_gradients()) if keep_gradients else {}
            built = build(runner, case.batch_size, variant)
            if len(built.results) != 6:
                raise UnsupportedError(f"get_model gives {len(built.results)} things, and the harness's loop takes 6.")
            self.inference, loss, self.train_reader, self.test_reader, accuracy, prediction = built.results
            if built.by_harness and self.optimizer is not None:
                distribute(self.optimizer, loss)
        self.merge, self.by_harness = built.merge, built.by_harness
        if self._conditional and (variant == "plain" or self.merge.runs == 1):
            raise UnsupportedError("The reference cannot follow an update that depends on a condition.")
        results = {"loss": loss, "accuracy": accuracy, "prediction": prediction}
        self.results = {name: value.name for name, value in results.items() if hasattr(value, "block")}
        self.named = {parameter.name: parameter for parameter in self.main.all_parameters()}
        self._feeder = paddle.base.DataFeeder(self._inputs, self.place, self.main)
        self._executor = paddle.static.Executor(self.place)

    def _note_update(self, optimizer: Any, pairs: list[tuple[Any, Any]]) -> None:
        """The file keeps its optimizer to itself, perhaps inside wrappers. The innermost comes through here."""
        if self.optimizer is not None:
            raise UnsupportedError("The reference follows only a program that has one optimizer.")
        self._conditional = self.main.current_block_idx > 0
        if any(gradient.type == KINDS.SELECTED_ROWS for _, gradient in pairs):
            raise UnsupportedError("Fleet's all-reduce takes no sparse gradient in a static program.")
        self.optimizer, self.pairs, self.update_from = optimizer, pairs, len(self.main.global_block().ops)
        # In the order of a sample's parts, which is lost when fleet rewrites the program.
        self._inputs = [name for name, variable in self.main.global_block().vars.items() if variable.is_data]

    @property
    def evaluates(self) -> bool:
        if self.inference is None or self.test_reader is None:
            return False
        return all(self.inference.global_block().has_var(name) for name in self.results.values())

    @property
    def has_float16(self) -> bool:
        casts = (op for op in scopes.operators(self.main) if op.type == "cast")
        return any(op.attr("out_dtype") == int(KINDS.FP16) for op in casts)

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return paddle.static.scope_guard(self.scope)

    def initialise(self, *seed: int) -> None:
        seeding.seed_all(*seed)
        self.execute(self.startup, {})

    def execute(self, program: Any, feed: Named, *variables: str) -> list[Any]:
        with self.entered():
            return self._executor.run(program, feed, list(variables))

    def run(self, program: Any, batch: Batch, *results: str) -> Named:
        """Those of the results that the file gives."""
        names = [name for name in results if name in self.results]
        values = self.execute(program, self._feeder.feed(batch.inputs), *(self.results[name] for name in names))
        return dict(zip(names, values, strict=True))

    def gradients(self) -> Named:
        with self.entered():
            return {name: scopes.read(copy) for name, copy in self._copies.items()}

    def tensors(self) -> Tensors:
        with self.entered():
            return scopes.values(self.named, self.optimizer)

    def read(self, kind: Kind) -> Named:
        with self.entered():
            return {name: scopes.read(name) for name, each in self.named.items() if layers.kind(each) is kind}

    def operators(self, start: int, stop: int | None = None) -> Any:
        """A copy of the main program with only these."""
        part = self.main.clone()
        block = part.global_block()
        kept = range(len(block.ops))[start:stop]
        for index in reversed(range(len(block.ops))):
            if index not in kept:
                block._remove_op(index, sync=False)
        block._sync_with_cpp()
        return part
