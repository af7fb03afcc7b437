"""Fleet's tensor and pipeline parallelism, alone or with each other and with data parallelism."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel

from suite.errors import UnsupportedError
from suite.record import Place, Promise
from suite.strategies import splitting, stages
from suite.strategies.fleet_eager import FleetEager
from suite.training import layers, precision
from suite.training.loop import Loop
from suite.training.problem import Batch, mean_loss
from suite.training.strategy import Outcome


@dataclass
class Hybrid(FleetEager):
    mark_tied: bool = True

    def promise(self) -> Promise:
        mesh, network = self.case.mesh, self.workload_problem().network()
        if self.case.world_size == 1:
            raise UnsupportedError("There is nothing to split over one rank. strategy=single runs the model whole.")
        shims = ["gloo_groups"]
        if mesh.mp > 1:
            splitting.chosen(network, self.case)
            shims.append("tensor_parallel")
        if mesh.pp > 1:
            stages.tied_weight(stages.split(network, self.case))
            shims.append("gloo_p2p")
        promise = super().promise()
        # A slice or a stage draws other dropout masks than the whole model does.
        dropout = promise.dropout and mesh.mp * mesh.pp == 1
        return replace(promise, same_arithmetic=mesh.mp == 1, dropout=dropout, shims=tuple(shims))

    def distribute(self, loop: Loop) -> None:
        groups = self.join(self._fleet_strategy())
        self.place = Place(groups.get_data_parallel_rank(), groups.get_model_parallel_rank(), groups.get_stage_id())
        if self.case.mesh.mp > 1:
            self.axes = splitting.apply(self.network, self.case)
            self.named = layers.parameters(self.network)
        self.start_apart(self.place.dp)
        self.start_apart(self.place.mp, [name for name in self.named if name not in self.axes])
        network = self._pipeline(groups, loop) if self.case.mesh.pp > 1 else self.network
        held = {id(parameter) for parameter in layers.parameters(network).values()}
        self.named = {name: parameter for name, parameter in self.named.items() if id(parameter) in held}
        self.inner = self.problem.optimizer_for(network)
        self.hand_over(network)

    def _fleet_strategy(self) -> Any:
        case, strategy = self.case, fleet.DistributedStrategy()
        degrees = {"dp_degree": case.mesh.dp, "mp_degree": case.mesh.mp, "pp_degree": case.mesh.pp}
        # Every rank of a group reads its shard itself, and `data` checks that they agree.
        strategy.hybrid_configs = degrees | {"mp_configs": {"need_broadcast_data": False}}
        strategy.pipeline_configs = {
            "accumulate_steps": case.pieces,
            "micro_batch_size": case.batch_size // case.mesh.dp // case.pieces,
            "enable_partial_send_recv": case.device == "gpu",
        }
        return strategy

    def _pipeline(self, groups: Any, loop: Loop) -> Any:
        sequences = stages.split(self.network, self.case)
        tied, users = stages.tied_weight(sequences)
        if self.place.pp in users:
            self.start_apart(users.index(self.place.pp), [name for name, p in self.named.items() if p is tied])
        built, described = stages.describe(sequences)
        own: Any = built[self.place.pp]
        own.forward = functools.partial(_timed, loop, own.forward)
        # With num_stages in place of topology, a hybrid puts layers on the wrong ranks.
        pipeline = meta_parallel.PipelineLayer(described, topology=groups.topology(), loss_fn=self.micro_loss)
        # The global norm leaves out what is not "firstly shared". Paddle 2 marks a later user's whole stage so, and
        # Paddle 3.3 marks nothing, which counts the tied weight twice.
        for parameter in own.parameters():
            if parameter is not tied or self.mark_tied:
                parameter.is_firstly_shared = parameter is not tied or self.place.pp == users[0]
        return pipeline

    def micro_loss(self, output: paddle.Tensor, label: paddle.Tensor) -> paddle.Tensor:
        batch = self._batches[len(self._losses)]
        loss = self.workload_problem().workload.loss(output, label.reshape(batch.labels.shape))
        self._losses.append(loss.detach())
        # Paddle divides by the number of micro-batches, in float32, and sends any other dtype as float16.
        share = float(np.float32(1 / self.case.pieces))
        return (loss * (batch.scale / share)).astype("float32")

    def step(self, batches: list[Batch], loop: Loop) -> Outcome:
        if self.case.mesh.pp == 1:
            return super().step(batches, loop)
        self._batches: list[Batch] = batches
        self._losses: list[paddle.Tensor] = []
        outcomes: list[Outcome] = []
        self.model._optimizer_step = lambda: outcomes.append(self.update(loop))
        inputs, labels = np.concatenate([b.inputs for b in batches]), np.concatenate([b.labels for b in batches])
        # Paddle cuts micro-batches only from tensors that have a second axis.
        data = [paddle.to_tensor(inputs), paddle.to_tensor(labels if labels.ndim > 1 else labels[:, None])]
        phases = loop.clock.phases
        with loop.clock.phase("backward"), precision.autocast(self.case):
            self.model.train_batch(data, self.optimizer, scaler=self.scaler)
        phases["backward"] -= phases["forward"] + phases["update"]  # 1F1B interleaves them
        if self._losses:
            outcomes[0].loss = mean_loss([loss.item() for loss in self._losses], batches[: len(self._losses)])
        return outcomes[0]


def _timed(loop: Loop, forward: Any, x: paddle.Tensor) -> paddle.Tensor:
    with loop.clock.phase("forward"):
        return forward(x)
