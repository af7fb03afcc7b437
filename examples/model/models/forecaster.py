"""A model of one's own, in a `models` folder of one's own.

suite run -m model=forecaster strategy=data_parallel,static_fleet,tensor_parallel,pipeline
"""

from paddle import nn

from suite import Workload


class Forecaster(Workload):
    """Predicts the next value of a random walk."""

    def __init__(self, window: int, width: int):
        self.window, self.width = window, width

    def network(self):
        return nn.Sequential(
            ("up", nn.Linear(self.window, self.width)),
            ("relu", nn.ReLU()),
            ("down", nn.Linear(self.width, self.window)),
            ("head", nn.Linear(self.window, 1)),
        )

    def sample(self, rng):
        walk = rng.standard_normal(self.window + 1).cumsum() / self.window
        return walk[:-1], walk[-1:]

    def loss(self, output, label):
        return nn.functional.mse_loss(output, label)
