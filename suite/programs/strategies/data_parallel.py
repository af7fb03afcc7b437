"""`paddle.DataParallel`, with or without `SyncBatchNorm`, and the single process that it is held against."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from suite.capture import layers
from suite.errors import UnsupportedError
from suite.programs.strategies.eager import Eager, start_apart
from suite.schema.record import Setup, Traits


class Single(Eager):
    def train(self) -> None:
        model, optimizer = self.build()
        self.fit(layers.parameters(model), model, optimizer, self.scaler())


@dataclass
class DataParallel(Eager):
    find_unused_parameters: bool = False

    def train(self) -> None:
        dist.init_parallel_env()
        network, optimizer = self.build()
        named = self.named(network)
        start_apart(named, dist.get_rank())
        model = paddle.DataParallel(network, find_unused_parameters=self.find_unused_parameters)
        self.fit(named, model, optimizer, self.scaler())

    def named(self, network: paddle.nn.Layer) -> layers.Parameters:
        return layers.parameters(network)


class SyncBatchNorm(DataParallel):
    def setup(self) -> Setup:
        network = self.model_workload().network()
        if not any(isinstance(layer, nn.layer.norm._BatchNormBase) for layer in network.sublayers()):
            raise UnsupportedError("The model has no batch norm to synchronise.")
        setup = synchronised(super().setup())
        uneven = self.case.batch_size % self.case.mesh.shards
        return replace(setup, shims=(*setup.shims, "uneven_batch_norm")) if uneven else setup

    def build(self) -> tuple[nn.Layer, Any]:
        network, _ = super().build()
        self._initial = {key.name: array for key, array in layers.values(layers.parameters(network)).items()}
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        layers.assign(layers.parameters(network), self._initial)
        return network, self.workload.optimizer_for(network)

    def named(self, network: nn.Layer) -> layers.Parameters:
        """A norm without scale and shift gains frozen ones, which are not the model's."""
        return {name: value for name, value in layers.parameters(network).items() if name in self._initial}


def synchronised(setup: Setup) -> Setup:
    """Statistics are those of the global batch, and so the same on every rank."""
    reference = replace(setup.reference, mode="global_batch")
    return replace(
        setup, reference=reference, traits=Traits(shared_buffers=True), shims=(*setup.shims, "sync_batch_norm")
    )
