"""A model that is nearly all weights, so that its memory is what copies of them take."""

from paddle import nn

from suite import Workload

WIDTH = 2048


class Deep(Workload):
    def __init__(self, millions: int):
        self.layers = round(millions * 1e6 / WIDTH**2)

    def network(self):
        return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(self.layers)))

    def sample(self, rng):
        return rng.standard_normal(WIDTH), rng.integers(WIDTH, size=1)

    def loss(self, output, label):
        return nn.functional.cross_entropy(output, label)
