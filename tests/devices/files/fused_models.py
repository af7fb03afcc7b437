"""Models whose kernels a GPU runs otherwise than the CPU does."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.incubate.nn.functional import fused_rms_norm_ext
from paddle.nn.functional.flash_attention import flash_attention

from suite import Workload


class Mixer(nn.Layer):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.recurrent = nn.GRU(16, 16, 2, dropout=0.5) if how == "recurrent" else None
        self.up, self.down = nn.Linear(16, 16, bias_attr=False), nn.Linear(16, 16)

    def forward(self, x):
        x = self.up(fused_rms_norm_ext(x, paddle.ones([16], x.dtype))[0] if self.how == "norm" else x)
        if self.how in ("flash", "norm"):
            heads = x.reshape([0, 0, -1, 8])
            x = flash_attention(heads, heads, heads, dropout=0.25, causal=True, training=self.training)[0].flatten(2)
        if self.how == "recurrent":
            x = self.recurrent(F.gumbel_softmax(x) if self.training else x)[0]
        if self.how == "gathering":
            x = paddle.index_select(x, paddle.arange(60) % 3, 1).tanh().reshape([0, 6, 10, 16]).mean(2)
        return self.down(x)


class Fused(Workload):
    def __init__(self, how):
        self.how = how

    def network(self):
        last = Centred() if self.how in ("flash", "norm") else nn.Identity()
        return nn.Sequential(("first", nn.Linear(4, 16)), ("mixer", Mixer(self.how)), ("last", last))

    def sample(self, rng):
        return rng.normal(size=(6, 4)).astype(np.float32), rng.normal(size=(6, 16)).astype(np.float32)

    def loss(self, output, label):
        return F.mse_loss(output.astype(label.dtype), label)


class Centred(nn.Layer):
    """It undoes the bias before it, whose gradient is then so small that the reference asks float64 about it."""

    def forward(self, x):
        return x - x.mean(1, keepdim=True)
