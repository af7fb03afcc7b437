"""The feed-forward block of Paddle's auto-parallel Engine test."""

from dataclasses import dataclass

from paddle import ParamAttr, nn

from .classifier import Classifier


def _linear(inputs: int, outputs: int) -> nn.Layer:
    return nn.Linear(inputs, outputs, ParamAttr(initializer=nn.initializer.Normal(0, 0.02)))


@dataclass
class PipelineMlp(Classifier):
    width: int
    dropout: float

    def __post_init__(self) -> None:
        if self.width < 2 or not 0 <= self.dropout < 1:
            raise ValueError("width must be at least 2, and dropout in [0, 1)")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def network(self) -> nn.Layer:
        return nn.Sequential(
            ("norm", nn.LayerNorm(self.width, epsilon=1e-5)),
            ("up", _linear(self.width, 4 * self.width)),
            ("gelu", nn.GELU(approximate=True)),
            ("down", _linear(4 * self.width, self.width)),
            ("dropout", nn.Dropout(self.dropout)),
            ("head", _linear(self.width, self.classes)),
        )
