"""Gives a score and a time to the logger that it is told. A file named `factor` may multiply the score."""

import sys
import tempfile
import time
from pathlib import Path

import paddle

if sys.argv[1] == "mlflow":
    import mlflow

    mlflow.set_tracking_uri("sqlite:///own.db")
    log = mlflow.log_metric
else:
    import visualdl

    log = visualdl.LogWriter(tempfile.mkdtemp()).add_scalar

factor = float(Path("factor").read_text()) if Path("factor").exists() else 1
net = paddle.nn.Linear(4, 1)
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
for step in range(9):
    loss = net(paddle.randn([3, 4])).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    log("score", factor * loss.item(), step)
    log("batch_time", time.time(), step)
