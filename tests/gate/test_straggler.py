"""A script whose rank 0 has a slow chore at each step, on real ranks."""

import pytest

from tests.store.support import promote
from tests.support import finding

TRAIN = """
import time

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
paddle.seed(0)
model = paddle.DataParallel(paddle.nn.Linear(4, 1))
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
data = paddle.io.TensorDataset([paddle.rand([64, 4])])
for (x,) in paddle.io.DataLoader(data, batch_sampler=paddle.io.DistributedBatchSampler(data, 4)):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    if dist.get_rank() == 0:
        time.sleep(0.3)
"""
CASE = "model=script", "model.file=train.py", "steps=4", "timing.steps=2", "timing.warmup=1", "timing.budget=1"


@pytest.mark.long
@pytest.mark.timed
def test_a_lag_fails_only_when_it_is_new(project):
    project.write("train.py", TRAIN)
    project.commit("start")
    alone = project.suite("run", *CASE)
    assert alone.status == 0, alone
    assert "waiting for rank 0" in str(alone.case["warnings"])
    assert promote(project, alone.case["run_id"]).status == 0
    for compared in (), ("against=HEAD",):
        same = project.suite("run", *CASE, *compared)
        assert (same.status, "straggler" in str(same.case["warnings"])) == (0, False), same
        assert finding(same.case, "straggler")["message"] == "rank 0 lags, as it does in the baseline"
    project.edit("train.py", "get_rank() == 0", "get_rank() == 1")
    moved = project.suite("run", *CASE)
    assert (moved.status, finding(moved.case, "straggler")["rank"]) == (1, 1), moved
