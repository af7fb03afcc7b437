"""The network of Paddle's synchronised batch norm test: two wide convolutions, each with a norm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import nn

from suite import Workload


@dataclass
class ConvBn(Workload):
    size: int
    channels: int
    original_loss: bool

    def __post_init__(self) -> None:
        if self.size < 2 or self.channels < 1:
            raise ValueError("size must be at least 2, and channels at least 1")

    def network(self) -> nn.Layer:
        # Frozen at 1 and 0, which is no scale or shift: static batch norm cannot be differentiated without them.
        plain = {name: paddle.ParamAttr(trainable=False) for name in ("weight_attr", "bias_attr")}
        return nn.Sequential(
            ("conv1", nn.Conv2D(3, self.channels, 7, padding=3, bias_attr=False)),
            ("norm1", nn.BatchNorm2D(self.channels)),
            ("conv2", nn.Conv2D(self.channels, self.channels, 7, padding=3, bias_attr=False)),
            ("norm2", nn.BatchNorm2D(self.channels, **plain)),
        )

    def sample(self, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
        # Photos differ in brightness and contrast, so a shard's statistics are not the batch's.
        image = rng.uniform(-0.5, 0.5, (3, 1, 1)) + rng.uniform(0.1, 0.5) * rng.uniform(
            -1, 1, (3, self.size, self.size)
        )
        return image, rng.uniform(-1, 1, (1, 1, 1))

    def from_data(self, item: NDArray[Any], label: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        return item, np.cos(label).reshape(1, 1, 1)

    def loss(self, output: paddle.Tensor, label: paddle.Tensor) -> paddle.Tensor:
        if self.original_loss:
            return paddle.mean(output)
        # In two stages: one float32 mean over the original size's 100 million terms is 2% off.
        return paddle.mean(paddle.mean(paddle.square(paddle.tanh(output) - label), axis=[2, 3]))
