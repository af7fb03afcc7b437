"""Data parallelism with every batch norm converted to `SyncBatchNorm`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from paddle import nn

from suite.errors import UnsupportedError
from suite.record import Promise
from suite.strategies.data_parallel import DataParallel
from suite.training import layers
from suite.training.loop import Loop


@dataclass
class SyncBatchNorm(DataParallel):
    def promise(self) -> Promise:
        network = self.workload_problem().network()
        if not any(isinstance(layer, nn.layer.norm._BatchNormBase) for layer in network.sublayers()):
            raise UnsupportedError("The model has no batch norm to synchronise.")
        return replace(super().promise(), reference="global_batch", shared_buffers=True, shims=("sync_batch_norm",))

    def distribute(self, loop: Loop) -> None:
        initial = {key.name: array for key, array in layers.values(self.named).items()}
        self.network = nn.SyncBatchNorm.convert_sync_batchnorm(self.network)
        # A norm without scale and shift gains frozen ones, which are not the model's.
        self.named = {name: value for name, value in layers.parameters(self.network).items() if name in initial}
        layers.assign(self.named, initial)
        self.inner = self.optimizer = self.problem.optimizer_for(self.network)
        super().distribute(loop)
