"""Data parallelism in which each rank holds only some of the experts. Paddle's `MoELayer` takes the tokens to them."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.incubate.distributed.models import moe

from suite.capture import layers
from suite.devices.survey import PADDLE_2
from suite.errors import UnsupportedError, UsageError
from suite.programs.strategies.eager import Eager, kept_in, start_apart
from suite.programs.strategies.splitting import replace_layer
from suite.schema.record import Arithmetic, Setup
from suite.workloads import plan, precision
from suite.workloads.base import Batch
from suite.workloads.optimizer import create


class ExpertParallel(Eager):
    def setup(self) -> Setup:
        planned, parts = self._planned(self.model_workload().network()), self.case.mesh["ep"]
        if not planned:
            raise UnsupportedError("The model has no plan.experts to spread.")
        if parts == 1:
            raise UnsupportedError("There is nothing to spread over one rank. strategy=single runs the model whole.")
        if PADDLE_2:
            raise UnsupportedError("Paddle 2's DataParallel cannot leave the experts out of its exchange.")
        if self.case.precision == "fp64":
            raise UnsupportedError("Paddle's MoELayer rounds its tokens to float32.")
        for name, experts in planned.items():
            if not isinstance(experts, nn.LayerList):
                raise UsageError(f"model.plan.experts names {name}, which is not a LayerList.")
            if len(experts) % parts:
                raise UsageError(f"strategy.ep={parts} does not divide the {len(experts)} experts of {name}.")
        setup, shims = super().setup(), ("gloo_groups", "gloo_all_to_all", "moe_routing", "moe_scatter")
        # With what the ranks draw, the reference is told which experts they chose.
        return Setup(self.unseeded(setup.reference), Arithmetic(same=False), shims=(*setup.shims, *shims))

    def _planned(self, network: nn.Layer) -> dict[str, nn.Layer]:
        return plan.select(network, self.case.plan.experts, "experts")

    def train(self) -> None:
        # Fleet is told that no rank holds the whole model, or its scaler would not share an overflow among them.
        dist.init_parallel_env()
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": self.case.mesh["dp"], "sharding_degree": self.case.mesh["ep"]}
        fleet.init(is_collective=True, strategy=strategy)
        peers = fleet.get_hybrid_communicate_group().get_sharding_parallel_group()
        network = self.build()[0]
        whole = layers.parameters(network)
        for name, experts in self._planned(network).items():
            replace_layer(network, name, SpreadExperts(experts, peers))
        named = kept_in(network, whole)
        start_apart({name: each for name, each in named.items() if not is_expert(each)}, dist.get_rank())

        optimizer = create(
            self.case.optimizer, network.parameters(), lambda norm: moe.ClipGradByGlobalNorm(norm, is_expert, peers)
        )
        precision.decorate(self.case, network, optimizer)
        self.fit(named, paddle.DataParallel(network), optimizer, fleet.distributed_scaler(self.scaler()))

    def accumulate(self, model: nn.Layer, optimizer: Any, scaler: Any, batches: list[Batch]) -> None:
        super().accumulate(model, optimizer, scaler, batches)
        copies = fleet.get_hybrid_communicate_group().get_data_parallel_group()
        with paddle.no_grad():
            self.average_experts(model, copies, self.case.world_size)

    def average_experts(self, network: nn.Layer, copies: Any, shards: int) -> None:
        """Between them, the copies of an expert hold the sum of the gradients of every shard's loss."""
        for parameter in filter(layers.is_trained, filter(is_expert, network.parameters())):
            if parameter.grad is None:  # no token came, but one may have reached another copy
                parameter.grad = paddle.zeros_like(parameter)
            parameter.grad.scale_(1 / shards)
            if copies.nranks > 1:
                dist.all_reduce(parameter.grad, group=copies)


def is_expert(parameter: paddle.Tensor) -> bool:
    return getattr(parameter, "expert", False)


class ChosenGate(moe.NaiveGate):
    """The model has a router of its own, so this gate only hands on what that chose."""

    def __init__(self) -> None:
        moe.BaseGate.__init__(self, 0, 0)
        self.top_k = 0
        self.chosen: tuple[paddle.Tensor, ...] = ()

    def forward(self, tokens: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        chosen, self.chosen = self.chosen, ()
        return chosen


class SpreadExperts(nn.Layer):
    """Stands in for a list of experts, and keeps this rank's share of them."""

    def __init__(self, experts: nn.LayerList, peers: Any) -> None:
        super().__init__()
        share = len(experts) // peers.nranks
        own = nn.LayerList(list(experts)[peers.rank * share : (peers.rank + 1) * share])
        for parameter in own.parameters():
            parameter.expert = parameter.no_sync = True  # DataParallel leaves these alone
        self.moe = moe.MoELayer(0, own, ChosenGate(), peers)

    def forward(self, tokens: paddle.Tensor, choices: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        self.moe.d_model, self.moe.top_k, self.moe.gate.chosen = tokens.shape[1], choices.shape[1], (weights, choices)
        return self.moe(tokens.unsqueeze(0).clone()).squeeze(0)  # it reshapes its input in place
