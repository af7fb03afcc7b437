"""How many of a token's two experts its gradient comes from. Should print 2.

In Paddle 3.3.1, `incubate/distributed/models/moe/moe_layer.py:56` overwrites where it should add.
"""

import paddle
from paddle.incubate.distributed.models.moe.moe_layer import MoEScatter

token = paddle.ones([1, 1])
token.stop_gradient = False
# As MoELayer calls it under top-2 routing: token 0 goes to expert 0, and again to expert 1.
rows, counts = paddle.to_tensor([0, 0]), paddle.to_tensor([1, 1])
MoEScatter.apply(token, rows, counts, counts, 2, 1).sum().backward()
print("result:", int(token.grad.item()))
