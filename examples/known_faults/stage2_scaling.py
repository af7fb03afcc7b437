"""How far one step of SGD moves a float16 weight whose gradient is 1, after a float32 layer. Should print 1.0."""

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
