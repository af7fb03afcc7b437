"""`auto.Engine` in semi-automatic mode, with one mesh for each stage."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.cluster import Cluster
from paddle.distributed.fleet import auto
from paddle.static import InputSpec

from suite.errors import UnsupportedError
from suite.record import Place, Promise
from suite.strategies import stages
from suite.strategies.static import Static
from suite.training import layers, optimizer, programs
from suite.training.loop import Loop
from suite.training.problem import Batch
from suite.training.strategy import Outcome
from suite.training.tensors import LEARNING_RATE, Array, Key, Named
from suite.training.workloads import are_classes

NOT_READY_BATCHED = "Paddle 2 cannot fit a ready-batched data set, so an indexed one served."

BatchAt = Callable[[int], Batch]


class Stream(paddle.io.IterableDataset):
    def __init__(self, batch_at: BatchAt, steps: range, batch_size: int) -> None:
        self._batch_at, self._steps, self.samples = batch_at, steps, len(steps) * batch_size

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for batch in map(self._batch_at, self._steps):
            yield from zip(batch.inputs, batch.labels, strict=True)


class Indexed(paddle.io.Dataset):
    """Whole batches, or with `size` their samples one by one."""

    def __init__(self, batch_at: BatchAt, steps: range, size: int | None = None) -> None:
        self._batch_at, self._steps, self._size = batch_at, steps, size

    def __len__(self) -> int:
        return len(self._steps) * (self._size or 1)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        number, row = divmod(index, self._size or 1)
        batch = self._batch_at(self._steps[number])
        return (batch.inputs[row], batch.labels[row]) if self._size else (batch.inputs, batch.labels)


@dataclass
class AutoPipeline(Static):
    def promise(self) -> Promise:
        case = self.case
        if case.device == "cpu" and case.world_size > 2:
            raise UnsupportedError("On CPU, the Engine's stages can talk only between two ranks.")
        if case.accumulate > 1 or case.recompute or case.loss_factor != 1:
            raise UnsupportedError("This strategy drives the Engine without accumulate, recompute or loss_factor.")
        if case.optimizer.clip is not None:
            raise UnsupportedError("The Engine clips gradients before they can be read. Set optimizer.clip=null.")
        if case.optimizer.weight_decay and case.optimizer.name not in ("AdamW", "Momentum"):
            raise UnsupportedError("The Engine cannot place the operators that weight decay adds. AdamW needs none.")
        self._first_layers(self.workload_problem().network())
        notes = () if self._ready_batched else (NOT_READY_BATCHED,)
        shims = ("engine_gloo", "engine_p2p", "engine_iterable", *self.examine())
        return Promise(float32_scalars=True, dropout=False, evaluates=True, shims=shims, notes=notes)

    @property
    def _ready_batched(self) -> bool:
        return not paddle.__version__.startswith("2.")

    def _first_layers(self, network: paddle.nn.Layer) -> list[paddle.nn.Layer]:
        """The layer that is put on each mesh. The Engine places the rest."""
        count = self.case.mesh.pp
        if len(self.case.plan.meshes) == count:
            return list(layers.select(network, self.case.plan.meshes, "meshes").values())
        groups = stages.split(network, self.case)
        if stages.tied_weight(groups)[1]:
            raise UnsupportedError("The Engine saves a weight that two stages share so that it cannot be reloaded.")
        return [next(layer for layer in group if layer.parameters()) for group in groups]

    def start(self, loop: Loop) -> None:
        self.place = Place(pp=dist.get_rank())
        network, initial = self.static_network()
        for rank, layer in enumerate(self._first_layers(network)):
            layer.forward = auto.shard_op(layer.forward, auto.ProcessMesh([rank]))
        workload, batch = self.workload_problem().workload, self.problem.batch(self.problem.ids(0))
        strategy = auto.Strategy()
        strategy.auto_mode, strategy.split_data = "semi", True
        cluster = Cluster()  # only a description, without which the Engine asks CUDA for one
        cluster.gen_default_config_cluster(node_count=1, device_count=self.case.world_size)
        self._classifies = are_classes(batch.labels)
        metrics = [paddle.metric.Accuracy()] if self._classifies else None
        self._engine = auto.Engine(network, workload.loss, self.inner, metrics, strategy=strategy, cluster=cluster)
        specs = [[InputSpec.from_numpy(batch.inputs, "input0")], [InputSpec.from_numpy(batch.labels, "label0")]]
        with programs.before_updates(lambda copy, pairs: setattr(self, "inner", copy)):  # the Engine works on a copy
            self._engine.prepare(*specs, mode="train")
        self.main = self._engine.main_program
        block = self.main.global_block()
        self.named = {name: parameter for name, parameter in self.named.items() if block.has_var(parameter.name)}
        for name, parameter in self.named.items():
            programs.write(parameter.name, initial[name], self.device)
            if loop.verifying and block.has_var(f"{parameter.name}@GRAD"):
                auto.fetch(f"{parameter.name}@GRAD", name)

    def train(self, loop: Loop) -> None:
        """The first half of the steps come from an iterable data set, and the rest from a ready-batched one."""
        size, middle = self.case.batch_size, (len(loop.steps) + 1) // 2
        first, second = loop.steps[:middle], loop.steps[middle:]
        iterable = self.case.device == "cpu"  # it takes a shim, and none applies on GPU

        def batch_at(step: int) -> Batch:
            return self.shard(step)[0]

        self._fit(loop, first, Stream(batch_at, first, size) if iterable else Indexed(batch_at, first, size), size)
        if second:
            unbatched = None if self._ready_batched else size
            self._fit(loop, second, Indexed(batch_at, second, unbatched), unbatched)

    def _fit(self, loop: Loop, steps: range, data: paddle.io.Dataset, batch_size: int | None) -> None:
        strategy = self

        class Observer(paddle.callbacks.Callback):
            def on_train_batch_begin(self, number: int, logs: Any = None) -> None:
                self.batches, self.rate = strategy.shard(steps[number]), optimizer.learning_rate(strategy.inner)
                loop.begin(steps[number])

            def on_train_batch_end(self, number: int, logs: Any = None) -> None:
                loop.end(strategy.outcome(logs, self.rate), self.batches)

        self._engine.fit(data, batch_size=batch_size, verbose=0, callbacks=[Observer()])

    def outcome(self, logs: dict[str, Any], rate: float) -> Outcome:
        gradients = {Key("gradient", name): np.array(value) for name, value in logs.get("fetches", {}).items()}
        loss = logs.get("loss") if self._is_last else None
        return Outcome(None if loss is None else np.asarray(loss).item(), gradients | {LEARNING_RATE: np.array(rate)})

    @property
    def _is_last(self) -> bool:
        return self.place.pp == self.case.mesh.pp - 1

    def step(self, batches: list[Batch], loop: Loop) -> Outcome:
        raise NotImplementedError("The Engine takes its own steps.")

    def evaluate(self, loop: Loop) -> Named:
        size, batch = self.case.batch_size, self.problem.batch(self.problem.ids(0), test=True)
        data = Indexed(lambda step: batch, range(1), size)
        evaluated = self._engine.evaluate(data, batch_size=size, verbose=0)
        predicted = self._engine.predict(data, batch_size=size, verbose=0)
        self._engine.save(str(loop.scratch / "saved"), training=False)
        reloaded = self._reload(str(loop.scratch / f"saved_dist{loop.rank}"), batch)
        if not self._is_last:
            return {}
        results = {"loss": evaluated["loss"], "prediction": predicted[0][0], "reloaded prediction": reloaded[0]}
        return results | ({"accuracy": evaluated["acc"]} if self._classifies else {})

    def _reload(self, saved: str, batch: Batch) -> list[Array]:
        """Each stage is saved as a model of its own, to be fed what the one before it gives."""
        given, stage = {"input0": batch.inputs}, self.place.pp
        store = paddle.base.core.create_or_get_global_tcp_store() if self.case.mesh.pp > 1 else None
        if store and stage:
            given |= _unpacked(store.get(f"suite/reloaded/{stage - 1}"))
        with paddle.static.scope_guard(paddle.static.Scope()):
            executor = paddle.static.Executor(self.device)
            program, feeds, fetches = paddle.static.load_inference_model(saved, executor)
            outputs = executor.run(program, {name: given[name.partition("@")[0]] for name in feeds}, fetches)
        # Paddle 2 saves each output behind a copy of another name.
        copied = {op.output("Out")[0]: op.input("X")[0] for op in programs.operators(program) if op.type == "scale"}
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
