"""`paddle.DataParallel`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import paddle
import paddle.distributed as dist

from suite.capture import layers
from suite.problems.optimizer import advance
from suite.programs.eager import Eager, start_apart


@dataclass
class DataParallel(Eager):
    find_unused_parameters: bool = False

    def train(self) -> None:
        dist.init_parallel_env()
        network, optimizer = self.build()
        named = self.named(network)
        start_apart(named, dist.get_rank())
        model = paddle.DataParallel(network, find_unused_parameters=self.find_unused_parameters)
        scaler = self.scaler()

        for batches in self.loader(named, model, optimizer, scaler):
            for batch in batches:
                with contextlib.nullcontext() if batch is batches[-1] else model.no_sync():
                    scaler.scale(self.loss(model, optimizer, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            advance(optimizer)

    def named(self, network: paddle.nn.Layer) -> layers.Parameters:
        return layers.parameters(network)
