"""Paddle's own ResNet-50, untrained."""

from dataclasses import dataclass

import paddle
from paddle import nn

from .classifier import Classifier


@dataclass
class ResNet50(Classifier):
    size: int
    classes: int = 1000

    def __post_init__(self) -> None:
        if self.size < 32 or self.classes < 2:
            raise ValueError("size must be at least 32, and classes at least 2")

    @property
    def shape(self) -> tuple[int, ...]:
        return (3, self.size, self.size)

    def network(self) -> nn.Layer:
        # The same layers as one sequence, which a pipeline can cut: Paddle's forward flattens outside any layer.
        *body, head = paddle.vision.models.resnet50(num_classes=self.classes).named_children()
        return nn.Sequential(*body, ("flatten", nn.Flatten()), head)
