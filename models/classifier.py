"""What the classifying models share."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from suite import Workload


class Classifier(Workload):
    """Uniform inputs, one class each, and softmax cross-entropy on the network's output."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, 28, 28)

    classes = 10

    def sample(self, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
        return rng.uniform(-1, 1, self.shape), rng.integers(self.classes, size=1)

    def from_data(self, item: NDArray[Any], label: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        return item, label % self.classes

    def loss(self, output: paddle.Tensor, label: paddle.Tensor) -> paddle.Tensor:
        return paddle.nn.functional.cross_entropy(output, label)
