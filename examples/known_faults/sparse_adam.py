"""Whether Adam ever moves a row of a sparse embedding that was not looked up. Should print False.

In Paddle 3.3.1, `adam_functors.h:587` reads beyond the gradient's list of rows, unless that holds the table's last.
"""

import numpy as np
import paddle

rng, strays = np.random.default_rng(0), 0
for _ in range(2000):  # it depends on what lies in memory beyond the list of rows
    table = paddle.nn.Embedding(50, 8, sparse=True)
    before, rows = table.weight.numpy(), rng.integers(30, size=rng.integers(1, 24))
    table(paddle.to_tensor(rows)).sum().backward()
    paddle.optimizer.Adam(parameters=table.parameters()).step()
    strays += (table.weight.numpy() != before)[30:].any()
print("result:", bool(strays))
