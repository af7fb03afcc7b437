"""The MNIST network of Paddle's float16 all-reduce test."""

from paddle import nn

from .classifier import Classifier


class MnistReluCnn(Classifier):
    def network(self) -> nn.Layer:
        return nn.Sequential(
            ("conv1", nn.Conv2D(1, 20, 5)),
            ("relu1", nn.ReLU()),
            ("pool1", nn.MaxPool2D(2)),
            ("conv2", nn.Conv2D(20, 50, 5)),
            ("relu2", nn.ReLU()),
            ("pool2", nn.MaxPool2D(2)),
            ("flatten", nn.Flatten()),
            ("head", nn.Linear(800, 10)),
        )
