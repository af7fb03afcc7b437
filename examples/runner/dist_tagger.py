"""An eager file in the form of Paddle's own distributed tests.

suite run model=runner model.file=dist_tagger.py
"""

import numpy as np
import paddle
from legacy_test.test_dist_base import TestParallelDyGraphRunnerBase, runtime_main
from paddle import nn

WORDS, TAGS, LENGTH = 30, 5, 6


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 8, sparse=True)
        self.context = nn.LSTM(8, 8)
        self.dropout = nn.Dropout(0.2)
        self.frozen = nn.Linear(8, 8, weight_attr=paddle.ParamAttr(trainable=False))
        self.unused = nn.Linear(8, 8)
        self.tags = nn.Linear(8, TAGS)

    def forward(self, words):
        states, _ = self.context(self.words(words))
        return self.tags(self.frozen(self.dropout(states)))


def sentences():
    for _ in range(24):
        words = np.random.randint(WORDS, size=LENGTH)
        yield words, words % TAGS


class TestTagger(TestParallelDyGraphRunnerBase):
    def get_model(self):
        model = Tagger()
        return model, paddle.batch(sentences, batch_size=4), paddle.optimizer.SGD(0.01, parameters=model.parameters())

    def run_one_loop(self, model, optimizer, batch):
        words, tags = (paddle.to_tensor(np.stack(column)) for column in zip(*batch, strict=True))
        return nn.functional.cross_entropy(model(words), tags)


if __name__ == "__main__":
    runtime_main(TestTagger)
