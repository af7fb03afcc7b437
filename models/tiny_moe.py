"""`tiny_gpt` with a mixture of experts in each block: top-2 routing, and a loss that keeps their loads even."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from .tiny_gpt import Attention, Embed, TinyGpt, normal


class Expert(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, normal()), nn.Linear(2 * width, width, normal())

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.down(functional.gelu(self.up(x)))


class Experts(nn.LayerList):
    def forward(self, tokens: paddle.Tensor, choices: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        """Each token's row of `choices` numbers its experts, and that of `weights` mixes their outputs."""
        wanted = choices.numpy().ravel()
        places = [np.flatnonzero(wanted == number) for number in range(len(self))]
        outputs = [
            expert(paddle.index_select(tokens, paddle.to_tensor(own // choices.shape[1])))
            for expert, own in zip(self, places, strict=True)
            if own.size
        ]
        by_token = paddle.index_select(paddle.concat(outputs), paddle.to_tensor(np.argsort(np.concatenate(places))))
        return paddle.bmm(weights.unsqueeze(1), by_token.reshape([*choices.shape, -1])).squeeze(1)


class Block(nn.Layer):
    def __init__(self, config: TinyMoe) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.norm1, self.attention = nn.LayerNorm(config.width), Attention(config)
        self.norm2 = nn.LayerNorm(config.width)
        self.router = nn.Linear(config.width, config.experts, normal(), bias_attr=False)
        self.experts = Experts([Expert(config.width) for _ in range(config.experts)])
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Also gives the imbalance of the experts' loads, which is 1 where they are even."""
        x = x + self.dropout(self.attention(self.norm1(x)))
        tokens = paddle.flatten(self.norm2(x), 0, 1)
        scores = functional.softmax(self.router(tokens))
        weights, choices = paddle.topk(scores, self.top_k)
        mixed = self.experts(tokens, choices, weights)
        loads = functional.one_hot(choices, scores.shape[1]).astype(scores.dtype).mean([0, 1])
        imbalance = scores.shape[1] * paddle.sum(loads * scores.mean(0))
        return x + self.dropout(mixed.reshape(x.shape)), imbalance


class Network(nn.Layer):
    def __init__(self, config: TinyMoe) -> None:
        super().__init__()
        self.embed = Embed(config)
        self.blocks = nn.LayerList([Block(config) for _ in range(config.layers)])
        self.norm, self.head = nn.LayerNorm(config.width), config.head(self.embed)

    def forward(self, tokens: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        x, imbalances = self.embed(tokens), []
        for block in self.blocks:
            x, imbalance = block(x)
            imbalances.append(imbalance)
        return self.head(self.norm(x)), paddle.stack(imbalances).mean()


@dataclass
class TinyMoe(TinyGpt):
    experts: int
    top_k: int
    balance: float
    """The weight of the auxiliary loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.top_k <= self.experts or self.balance < 0:
            raise ValueError("top_k must be from 1 to the number of experts, and balance must not be negative")

    def network(self) -> nn.Layer:
        return Network(self)

    def loss(self, output: Any, label: paddle.Tensor) -> paddle.Tensor:
        logits, imbalance = output
        return super().loss(logits, label) + self.balance * imbalance
