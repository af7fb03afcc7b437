"""The three-layer perceptron of Paddle's graph-pass tests."""

from dataclasses import dataclass

from paddle import nn

from .classifier import Classifier


@dataclass
class SimpleNet(Classifier):
    width: int

    def __post_init__(self) -> None:
        if self.width < self.classes:
            raise ValueError(f"width must be at least {self.classes}, the number of classes")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def network(self) -> nn.Layer:
        layers = []
        for number in 1, 2, 3:
            layers += [(f"fc{number}", nn.Linear(self.width, self.width)), (f"relu{number}", nn.ReLU())]
        return nn.Sequential(*layers)
