"""How many broadcasts of new weights have been waited for when a layer uses its own. Should print at least 1.

In Paddle 3.3.1, `group_sharded_optimizer_stage2.py:694` makes only the layers with no sublayer wait, and so does
`dygraph_sharding_optimizer.py` in stage 1. This counts Paddle's own waits, so it needs no race to show that.
"""

import paddle
import paddle.distributed as dist
from paddle import nn

dist.init_parallel_env()
broadcast, waits = dist.broadcast, []


class Counted:
    def __init__(self, *arguments, **options):
        self.task = broadcast(*arguments, **options)

    def wait(self):
        waits.append(self.task.wait())


class Shifted(nn.Layer):
    """It has a weight and a sublayer, as a vision transformer has its position embedding."""

    def __init__(self):
        super().__init__()
        self.shift, self.linear = self.create_parameter([4]), nn.Linear(4, 4)

    def forward(self, x):
        if dist.broadcast is Counted:
            print("result:", len(waits))
            paddle.device.synchronize()  # without this, the next line races with the broadcast
        return self.linear(x + self.shift)


model = Shifted()
optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
model, optimizer, _ = dist.sharding.group_sharded_parallel(model, optimizer, "os_g")
optimizer._set_broadcast_overlap(True, model)
model(paddle.ones([1, 4])).sum().backward()
dist.broadcast = Counted
optimizer.step()
model(paddle.ones([1, 4]))
