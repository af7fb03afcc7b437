"""Chooses a branch by counting its forward passes, and takes its data from a sibling, by a careless reader."""

import numpy as np
import paddle
from dist_tagger import TestTagger
from paddle import nn
from test_dist_base import runtime_main

paddle.enable_static()


class Alternating(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 8, sparse=True)
        self.context = nn.GRU(8, 8, num_layers=2, dropout=0.3)
        self.heads = nn.LayerList([nn.Linear(8, 5), nn.Linear(8, 5)])
        self.calls = 0

    def forward(self, words):
        self.calls += 1
        return self.heads[self.calls % 2](self.context(self.words(words))[0])


class TestCounting(TestTagger):
    def get_model(self):
        model, reader = Alternating(), super().get_model()[1]

        def careless():
            np.random.seed = 90  # where a call was meant
            return reader()

        return model, careless, paddle.optimizer.Adam(0.01, parameters=model.parameters(), lazy_mode=True)


if __name__ == "__main__":
    runtime_main(TestCounting)
