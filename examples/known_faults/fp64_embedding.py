"""The float64 gradient of a slice of an embedding, of which one row was looked up. Should print 1."""

import paddle

paddle.set_flags({"FLAGS_init_allocated_mem": True})  # or new memory may be zero by chance
table = paddle.ones([8, 2], "float64")
table.stop_gradient = False
paddle._C_ops.c_embedding(table, paddle.to_tensor([0]), 0, 8).sum().backward()
print("result:", int(table.grad.numpy().any(axis=1).sum()))
