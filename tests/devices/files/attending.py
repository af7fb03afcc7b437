"""A block of a language model, cut up by tensor parallelism, with the fused kernels that toolkits call."""

import argparse

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.incubate.nn import functional as fused

parser = argparse.ArgumentParser()
parser.add_argument("--flash", action="store_true", help="in bfloat16, with a mask for each key")
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--wrong", action="store_true", help="attention's gradient grows with the number of ranks")
args = parser.parse_args()
WORLD, LENGTH, WIDTH, HEAD = dist.get_world_size(), 12, 32, 8

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": WORLD, "pp_degree": 1}
fleet.init(is_collective=True, strategy=strategy)
paddle.seed(3)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.scale = nn.Linear(4, WIDTH), self.create_parameter([WIDTH])
        self.query, self.key, self.value, self.gate = (
            meta_parallel.ColumnParallelLinear(WIDTH, width, has_bias=False, gather_output=False)
            for width in (WIDTH, WIDTH // 2, WIDTH // 2, WIDTH)
        )
        self.out = meta_parallel.RowParallelLinear(WIDTH, 4, has_bias=False, input_is_parallel=True)

    def forward(self, x):
        x = fused.fused_rms_norm_ext(self.embed(x), self.scale + 1)[0]
        q, k, v = (each(x).reshape([0, 0, -1, HEAD]) for each in (self.query, self.key, self.value))
        q, k, _ = fused.fused_rotary_position_embedding(q, k)
        if args.flash:
            ends = paddle.to_tensor(np.tile(np.repeat([6, 12], 6)[:, None], (len(x), 1, 1, 1)), "int32")
            q, k, v = (each.astype("bfloat16") for each in (q, k, v))
            mixed = F.flashmask_attention(q, k, v, ends, dropout=args.dropout, causal=True)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=args.dropout, is_causal=True)
        if args.wrong and WORLD > 1:
            mixed.register_hook(lambda gradient: gradient * WORLD)
        return self.out(paddle._C_ops.swiglu(self.gate(x), mixed.flatten(2).astype(x.dtype)))


model = fleet.distributed_model(Block())
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, parameters=model.parameters()))
for step in range(20):
    batch = paddle.to_tensor(np.random.default_rng(step).normal(size=(2, LENGTH, 4)), "float32")
    with paddle.amp.auto_cast(args.flash, dtype="bfloat16"):
        output = model(batch)
    F.mse_loss(output.astype("float32"), batch).backward()
    optimizer.step()
    optimizer.clear_grad()
