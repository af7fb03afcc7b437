"""How far one step of SGD moves a float16 weight whose gradient is 1, after a float32 layer. Should print 1.0.

In Paddle 3.3.1, `group_sharded_stage2.py:406` turns on a second division of all gradients at the first float32 one,
after line 404 has divided the float16 ones before it.
"""

import paddle
from paddle import nn

paddle.distributed.init_parallel_env()
norm = nn.LayerNorm(1, bias_attr=nn.initializer.Constant(1))  # it gives its bias, and O2 leaves it in float32
layer = nn.Linear(1, 1, nn.initializer.Constant(0), bias_attr=False)
model = nn.Sequential(norm, layer)
model, optimizer = paddle.amp.decorate(model, paddle.optimizer.SGD(1.0, parameters=model.parameters()), "O2")
model, optimizer, _ = paddle.distributed.sharding.group_sharded_parallel(model, optimizer, "os_g")
with paddle.amp.auto_cast(level="O2"):
    model(paddle.ones([1, 1])).sum().backward()
optimizer.step()
print("result:", -layer.weight.item())
