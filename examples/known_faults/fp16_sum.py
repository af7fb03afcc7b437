"""Gloo's float16 sum of 1 and 2. Should print 3."""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
total = paddle.to_tensor([dist.get_rank() + 1.0]).astype("float16")
dist.all_reduce(total)
print("result:", total.item())
