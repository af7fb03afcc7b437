"""Data parallelism with every batch norm converted to `SyncBatchNorm`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from paddle import nn

from suite.capture import layers
from suite.errors import UnsupportedError
from suite.programs.data_parallel import DataParallel
from suite.record import Setup, Traits


@dataclass
class SyncBatchNorm(DataParallel):
    def setup(self) -> Setup:
        network = self.workload_problem().network()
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
        return network, self.problem.optimizer_for(network)

    def named(self, network: nn.Layer) -> layers.Parameters:
        """A norm without scale and shift gains frozen ones, which are not the model's."""
        return {name: value for name, value in layers.parameters(network).items() if name in self._initial}


def synchronised(setup: Setup) -> Setup:
    """Statistics are those of the global batch, and so the same on every rank."""
    reference = replace(setup.reference, mode="global_batch")
    return replace(
        setup, reference=reference, traits=Traits(shared_buffers=True), shims=(*setup.shims, "sync_batch_norm")
    )
