"""The MNIST network of Paddle's eager data-parallel test: two convolutions with no activation."""

from paddle import ParamAttr, nn

from .classifier import Classifier


class MnistCnn(Classifier):
    def network(self) -> nn.Layer:
        tiny = ParamAttr(initializer=nn.initializer.Normal(0, (2 / (800**2 * 10)) ** 0.5))
        return nn.Sequential(
            ("conv1", nn.Conv2D(1, 20, 5)),
            ("pool1", nn.MaxPool2D(2)),
            ("conv2", nn.Conv2D(20, 50, 5)),
            ("pool2", nn.MaxPool2D(2)),
            ("flatten", nn.Flatten()),
            ("head", nn.Linear(800, 10, tiny)),
        )
