"""A model for the gate. Put your own network, data and loss here; the strategies do the distributing."""

import numpy as np
from paddle import nn

from suite import Workload

FEATURES, CLASSES = 16, 4


class MyModel(Workload):
    def __init__(self, width: int):
        """The arguments are the keys of suite_conf/model/my_model.yaml."""
        self.width = width

    def network(self):
        return nn.Sequential(
            ("up", nn.Linear(FEATURES, self.width)),
            ("activation", nn.Tanh()),
            ("down", nn.Linear(self.width, FEATURES)),
            ("head", nn.Linear(FEATURES, CLASSES)),
        )

    def sample(self, rng):
        """One input and its label, drawn from `rng` alone."""
        features = rng.standard_normal(FEATURES)
        return features, np.array([features[:CLASSES].argmax()])

    def loss(self, output, label):
        return nn.functional.cross_entropy(output, label)
