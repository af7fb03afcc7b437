"""A sentiment model with named inputs, whose sentences vary in length."""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import nn

from suite import Workload

WORDS = 50


class Pool(nn.Layer):
    """The mean over a sentence's real words."""

    def forward(self, states, mask):
        weights = mask.astype(states.dtype).unsqueeze(-1)
        return (states * weights).sum(1) / weights.sum(1)


class Reader(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(WORDS, width)
        self.up, self.act, self.down = nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width)
        self.pool, self.head = Pool(), nn.Linear(width, 3)

    def forward(self, tokens, mask):
        states = self.down(self.act(self.up(self.embed(tokens))))
        return self.head(self.pool(states, mask))


@dataclass
class Reviews(Workload):
    width: int
    pad_to: int  # 0 pads each batch to its longest sentence. Static strategies need a fixed length.

    def network(self):
        return Reader(self.width)

    def sample(self, rng):
        tokens = rng.integers(1, WORDS, rng.integers(2, 12))
        return {"tokens": tokens}, {"stars": rng.integers(3, size=1), "votes": rng.uniform(1, 2, 1)}

    def collate(self, samples):
        sentences = [inputs["tokens"] for inputs, _ in samples]
        length = self.pad_to or max(map(len, sentences))
        tokens = np.stack([np.pad(sentence, (0, length - len(sentence))) for sentence in sentences])
        labels = {key: np.stack([label[key] for _, label in samples]) for key in ("stars", "votes")}
        return {"tokens": tokens, "mask": tokens > 0}, labels

    def loss(self, output, label):
        return paddle.mean(nn.functional.cross_entropy(output, label["stars"], reduction="none") * label["votes"])
