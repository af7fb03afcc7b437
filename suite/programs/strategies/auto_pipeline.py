"""`auto.Engine` in semi-automatic mode, with one mesh for each stage."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.fleet import auto
from paddle.static import InputSpec

from suite.capture import scopes
from suite.capture.reporter import Reporter, StepResult
from suite.devices.survey import PADDLE_2
from suite.errors import UnsupportedError
from suite.programs.program import scored
from suite.programs.strategies import stages
from suite.programs.strategies.static import STATIC, Static, feed
from suite.schema.record import Setup
from suite.trace import nests
from suite.trace.arrays import Array, Named
from suite.trace.kinds import LEARNING_RATE, Key, Kind
from suite.trace.mesh import Position
from suite.workloads import optimizer, plan
from suite.workloads.base import Batch, fed
from suite.workloads.model import are_classes

NOT_READY_BATCHED = "Paddle 2 cannot fit a ready-batched data set, so an indexed one served."


class AutoPipeline(Static):
    def setup(self) -> Setup:
        case = self.case
        if case.device == "cpu" and case.world_size > 2:
            raise UnsupportedError("On CPU, the Engine's stages can talk only between two ranks.")
        if case.accumulate > 1 or case.recompute or case.loss_factor != 1:
            raise UnsupportedError("This strategy drives the Engine without accumulate, recompute or loss_factor.")
        if case.optimizer.clip is not None:
            raise UnsupportedError("The Engine clips gradients before they can be read. Set optimizer.clip=null.")
        if case.optimizer.weight_decay and case.optimizer.name not in ("AdamW", "Momentum"):
            raise UnsupportedError("The Engine cannot place the operators that weight decay adds. AdamW needs none.")
        self._first_layers(self.model_workload().network())
        notes = (NOT_READY_BATCHED,) if PADDLE_2 else ()
        shims = ("engine_gloo", "engine_p2p", "engine_iterable", *self.examine())
        return replace(STATIC, shims=shims, notes=notes)

    def _first_layers(self, network: paddle.nn.Layer) -> list[paddle.nn.Layer]:
        """The layer that is put on each mesh. The Engine places the rest."""
        count = self.case.mesh["pp"]
        if len(self.case.plan.meshes) == count:
            return list(plan.select(network, self.case.plan.meshes, "meshes").values())
        groups = stages.split(network, self.case)
        if stages.tied_weight(groups)[1]:
            raise UnsupportedError("The Engine saves a weight that two stages share so that it cannot be reloaded.")
        return [next(layer for layer in group if layer.parameters()) for group in groups]

    def run(self, reporter: Reporter) -> None:
        self._build(reporter)
        self.attach(reporter, Position(0, {"pp": dist.get_rank()}))
        self._train(reporter)
        if reporter.task.mode == "verified":
            reporter.evaluated(self._evaluate(reporter))

    def _build(self, reporter: Reporter) -> None:
        network, initial = self.static_network()
        for rank, layer in enumerate(self._first_layers(network)):
            layer.forward = auto.shard_op(layer.forward, auto.ProcessMesh([rank]))
        definition, batch = self.model_workload().definition, self.workload.batch(self.workload.ids(0))
        strategy = auto.Strategy()
        strategy.auto_mode, strategy.split_data = "semi", True
        self._classifies = are_classes(batch.labels)
        metrics = [paddle.metric.Accuracy()] if self._classifies else None

        def loss(output: Any, *labels: Any) -> Any:
            return definition.loss(output, nests.refilled(batch.labels, labels))

        model = Positional(network, batch)
        self._engine = auto.Engine(model, loss, self.inner, metrics, strategy=strategy)
        self._inputs = len(list(nests.leaves(batch.inputs)))
        specs = [InputSpec.from_numpy(array, name) for name, array in feed(batch).items()]
        with scopes.before_updates(lambda copy, pairs: setattr(self, "inner", copy)):  # the Engine works on a copy
            self._engine.prepare(specs[: self._inputs], specs[self._inputs :], mode="train")
        self.main = self._engine.main_program
        block = self.main.global_block()
        self.named = {name: parameter for name, parameter in self.named.items() if block.has_var(parameter.name)}
        for name, parameter in self.named.items():
            scopes.write(parameter.name, initial[name], self.device)
            if reporter.verifying and block.has_var(f"{parameter.name}@GRAD"):
                auto.fetch(f"{parameter.name}@GRAD", name)

    def _train(self, reporter: Reporter) -> None:
        """The first half of the steps come from an iterable data set, and the rest from a ready-batched one."""
        size, middle = self.case.batch_size, (len(reporter.steps) + 1) // 2
        first, second = reporter.steps[:middle], reporter.steps[middle:]
        iterable = self.case.device == "cpu"  # it takes a shim, and none applies on GPU

        def batch_at(step: int) -> Batch:
            return self.workload.shard(step, 0)[0]

        self._fit(reporter, first, Stream(batch_at, first) if iterable else Indexed(batch_at, first, size), size)
        if second:
            unbatched = size if PADDLE_2 else None
            self._fit(reporter, second, Indexed(batch_at, second, unbatched), unbatched)

    def _fit(self, reporter: Reporter, steps: range, data: paddle.io.Dataset, batch_size: int | None) -> None:
        program = self

        class Steps(paddle.callbacks.Callback):
            def on_train_batch_begin(self, number: int, logs: Any = None) -> None:
                self.batches = program.workload.shard(steps[number], 0)
                self.rate = optimizer.learning_rate(program.inner)
                self.inputs = fed(self.batches)
                program.begin(reporter, steps[number])

            def on_train_batch_end(self, number: int, logs: Any = None) -> None:
                losses = [np.asarray(logs["loss"]).item()] if program._is_last else []
                result = scored(StepResult(), self.batches, losses, self.inputs)
                result.tensors.add(LEARNING_RATE, np.array(self.rate))
                for name, gradient in logs.get("fetches", {}).items():
                    result.tensors.add(Key(Kind.GRADIENT, name), np.array(gradient))
                reporter.end(result)

        self._engine.fit(data, self._inputs, batch_size=batch_size, verbose=0, callbacks=[Steps()])

    @property
    def _is_last(self) -> bool:
        return dist.get_rank() == self.case.mesh["pp"] - 1

    def _evaluate(self, reporter: Reporter) -> Named:
        size, batch = self.case.batch_size, self.workload.batch(self.workload.ids(0), test=True)
        data = Indexed(lambda step: batch, range(1), size)
        evaluated = self._engine.evaluate(data, self._inputs, batch_size=size, verbose=0)
        predicted = self._engine.predict(data, self._inputs, batch_size=size, verbose=0)
        self._engine.save(str(reporter.scratch / "saved"), training=False)
        reloaded = self._reload(str(reporter.scratch / f"saved_dist{reporter.rank}"), batch)
        if not self._is_last:
            return {}
        results = {"loss": evaluated["loss"], "prediction": predicted[0][0], "reloaded prediction": reloaded[0]}
        return results | ({"accuracy": evaluated["acc"]} if self._classifies else {})

    def _reload(self, saved: str, batch: Batch) -> list[Array]:
        """Each stage is saved as a model of its own, to be fed what the one before it gives."""
        given, stage = feed(batch), dist.get_rank()
        store = paddle.base.core.create_or_get_global_tcp_store() if self.case.mesh["pp"] > 1 else None
        if store and stage:
            given |= _unpacked(store.get(f"suite/reloaded/{stage - 1}"))
        with paddle.static.scope_guard(paddle.static.Scope()):
            executor = paddle.static.Executor(self.device)
            program, feeds, fetches = paddle.static.load_inference_model(saved, executor)
            outputs = executor.run(program, {name: given[name.partition("@")[0]] for name in feeds}, fetches)
        # Paddle 2 saves each output behind a copy of another name.
        copied = {op.output("Out")[0]: op.input("X")[0] for op in scopes.operators(program) if op.type == "scale"}
        names = [copied[each.name] if each.name.startswith("save_infer") else each.name for each in fetches]
        if store:
            store.set(f"suite/reloaded/{stage}", _packed(given | dict(zip(names, outputs, strict=True))))
        return outputs


def _packed(arrays: Named) -> str:
    """Not a pickle: Paddle's store admits anyone."""
    packed = io.BytesIO()
    np.savez(packed, **arrays)  # type: ignore[arg-type]
    return packed.getvalue().hex()


def _unpacked(packed: bytes) -> Named:
    return dict(np.load(io.BytesIO(bytes.fromhex(packed.decode()))))


BatchAt = Callable[[int], Batch]


class Stream(paddle.io.IterableDataset):
    """Samples as the Engine takes them: flat tuples of arrays, the inputs before the labels."""

    def __init__(self, batch_at: BatchAt, steps: range) -> None:
        self._batch_at, self._steps = batch_at, steps

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for batch in map(self._batch_at, self._steps):
            yield from zip(*feed(batch).values(), strict=True)


class Indexed(paddle.io.Dataset):
    """Whole batches, or with `size` their samples one by one."""

    def __init__(self, batch_at: BatchAt, steps: range, size: int | None = None) -> None:
        self._batch_at, self._steps, self._size = batch_at, steps, size

    def __len__(self) -> int:
        return len(self._steps) * (self._size or 1)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        number, row = divmod(index, self._size or 1)
        return tuple(
            array[row] if self._size else array for array in feed(self._batch_at(self._steps[number])).values()
        )


class Positional(paddle.nn.Layer):
    """A network that takes the leaves of its inputs in order."""

    def __init__(self, network: paddle.nn.Layer, example: Batch) -> None:
        super().__init__()
        self.network, self._example = network, example

    def forward(self, *leaves: Any) -> Any:
        return nests.call(self.network, nests.refilled(self._example.inputs, leaves))
