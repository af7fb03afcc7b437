"""A causal transformer over bytes, with tied embeddings and a padded, masked loss."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import nn
from paddle.nn import functional

from suite import Workload

VOCABULARY = 256
PADDING = 0


def normal() -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(0, 0.05))


class Embed(nn.Layer):
    def __init__(self, config: TinyGpt) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, config.width, weight_attr=normal())
        self.positions = self.create_parameter([config.context, config.width], normal(), paddle.get_default_dtype())
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: paddle.Tensor) -> paddle.Tensor:
        return self.dropout(self.tokens(tokens) + self.positions)


class Attention(nn.Layer):
    def __init__(self, config: TinyGpt) -> None:
        super().__init__()
        self.context, self.head_width = config.context, config.width // config.heads
        self.query, self.key, self.value, self.out = (nn.Linear(config.width, config.width, normal()) for _ in range(4))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        query, key, value = (self._heads(project(x)) for project in (self.query, self.key, self.value))
        future = paddle.assign(np.triu(np.full([self.context, self.context], -1e4, np.float32), 1)).astype(query.dtype)
        scores = paddle.matmul(query, key, transpose_y=True) * self.head_width**-0.5 + future
        mixed = paddle.matmul(functional.softmax(scores), value)
        return self.out(paddle.flatten(paddle.transpose(mixed, [0, 2, 1, 3]), 2))

    def _heads(self, x: paddle.Tensor) -> paddle.Tensor:
        heads = x.shape[-1] // self.head_width
        return paddle.transpose(paddle.reshape(x, [-1, self.context, heads, self.head_width]), [0, 2, 1, 3])


class Block(nn.Layer):
    def __init__(self, config: TinyGpt) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(config.width), Attention(config)
        self.norm2 = nn.LayerNorm(config.width)
        self.up = nn.Linear(config.width, 4 * config.width, normal())
        self.down = nn.Linear(4 * config.width, config.width, normal())
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        x = x + self.dropout(self.attention(self.norm1(x)))
        return x + self.dropout(self.down(functional.gelu(self.up(self.norm2(x)))))


class TiedHead(nn.Layer):
    def __init__(self, weight: paddle.Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return paddle.matmul(x, self.weight, transpose_y=True)


@dataclass
class TinyGpt(Workload):
    width: int
    heads: int
    layers: int
    context: int
    dropout: float
    tied: bool = field(default=True, kw_only=True)
    """Whether the output layer shares the embedding's weight."""

    def __post_init__(self) -> None:
        if min(self.width, self.heads, self.layers) < 1 or self.width % self.heads:
            raise ValueError("width, heads and layers must be positive, and heads must divide width")
        if self.context < 2 or not 0 <= self.dropout < 1:
            raise ValueError("context must be at least 2, and dropout in [0, 1)")

    def network(self) -> nn.Layer:
        embed = Embed(self)
        return nn.Sequential(
            ("embed", embed),
            ("blocks", nn.Sequential(*[Block(self) for _ in range(self.layers)])),
            ("norm", nn.LayerNorm(self.width)),
            ("head", self.head(embed)),
        )

    def head(self, embed: Embed) -> nn.Layer:
        if self.tied:
            return TiedHead(embed.tokens.weight)
        return nn.Linear(self.width, VOCABULARY, normal(), bias_attr=False)

    def sample(self, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
        length = rng.integers(2, self.context + 2)
        return self._padded(rng.zipf(1.3, length) % (VOCABULARY - 1) + 1)

    def from_data(self, item: NDArray[Any], label: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        return self._padded(item)

    def _padded(self, tokens: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        row = np.pad(tokens, (0, self.context + 1 - len(tokens)), constant_values=PADDING)
        return row[:-1], row[1:]

    def terms(self, labels: NDArray[Any]) -> int:
        return int(np.count_nonzero(labels != PADDING))

    def loss(self, output: paddle.Tensor, label: paddle.Tensor) -> paddle.Tensor:
        logits, targets = paddle.reshape(output, [-1, VOCABULARY]), paddle.reshape(label, [-1, 1])
        return functional.cross_entropy(logits, targets, ignore_index=PADDING)
