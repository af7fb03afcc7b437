"""A missing wait fails every time on the virtual device, and a program that has its waits never does."""

import re
from pathlib import Path

import pytest

from tests.devices.support import run_scenarios
from tests.support import explained, finding

pytestmark = pytest.mark.slow
SOURCE = Path(__file__).with_name("hazards.py").read_text().splitlines()
RANKS = {"missing_waits": 2, "ways_to_wait": 2, "right_programs": 2, "side_streams": 1, "ring": 3, "pair": 2}
SUMS = {"all_reduce": [0, 0], "all_gather": [8, 8], "all_gather into one": [6, 6], "reduce_scatter": [6, 6]}
SUMS |= {"alltoall": [6, 6], "isend and irecv": [8, 4], "batch_isend_irecv": [8, 4]}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = run_scenarios(tmp_path_factory, {f"hazards.{name}": size for name, size in RANKS.items()})
    return {name.removeprefix("hazards."): ranks for name, ranks in found.items()}


def lines(message):
    """The code that a message points at."""
    return [SOURCE[int(number) - 1] for number in re.findall(r"hazards\.py:(\d+)", message)]


@pytest.mark.parametrize("call", SUMS)
def test_without_a_wait_each_touch_is_a_race_that_names_both_lines(results, call):
    for rank, total in zip(results["missing_waits"], SUMS[call], strict=True):
        assert len(rank[call]) == 6
        for touch, (waited, error) in rank[call].items():
            assert waited == total
            assert error.startswith("met a race: ")
            began, touched = lines(error)
            assert call.split()[0] in began
            assert f'"{touch}"' in touched


def test_only_what_orders_the_streams_counts_as_a_wait(results):
    for rank in results["ways_to_wait"]:
        assert set(rank["ordering"].values()) == {12}, rank
        for way, error in rank["not ordering"].items():
            assert "may still be writing memory that sum reads" in str(error), way


def test_right_programs_overlap_freely(results):
    wanted = {"buckets": [3] * 8, "read_while_sent": [2] * 4, "dropped": [12] * 3, "other_orders": [12] * 2}
    assert results["right_programs"] == [wanted | {"on_computation": [3] * 4}] * 2


@pytest.mark.parametrize("work", ["kernel", "copy", "upload"])
def test_a_side_stream_needs_a_wait_on_either_side(results, work):
    (found,) = results["side_streams"]
    assert found[f"{work}, True, event"] == found[f"{work}, True, host"] == 4
    began, touched = lines(found[f"{work}, True, none"])
    assert (f'"{work}"' in began, "y.sum()" in touched) == (True, True)
    if work != "upload":  # which reads nothing of the device's
        began, touched = lines(found[f"{work}, False, event"])
        assert ("paddle.ones" in began, f'"{work}"' in touched) == (True, True)


@pytest.mark.parametrize(("name", "stuck"), [("pair", {"blocking", "unbatched"}), ("ring", {"blocking"})])
def test_sends_deadlock_where_they_would_on_nccl(results, name, stuck):
    size = RANKS[name]
    for rank, found in enumerate(results[name]):
        assert {way: found[way] for way in found.keys() - stuck} == dict.fromkeys(found.keys() - stuck, rank or size)
        for way in stuck:
            assert re.findall(r"rank (\d) waits in send of 4 float32", found[way]) == list("012"[:size])
            assert ["send(" in line for line in lines(found[way])] == [True] * size


SCRIPT = """\
import sys
import numpy as np
import paddle
import paddle.distributed as dist

dist.init_parallel_env()
rank, world, mistake = dist.get_rank(), dist.get_world_size(), sys.argv[1]
paddle.seed(1)
net = paddle.nn.Linear(4, 4, bias_attr=False)
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
points = np.random.default_rng(0).standard_normal((400, 4)).astype("float32")
sampler = paddle.io.DistributedBatchSampler(range(400), 4)
for step, (x,) in enumerate(paddle.io.DataLoader(paddle.io.TensorDataset([points]), batch_sampler=sampler)):
    (net(x) - x).square().mean().backward()
    if world > 1:
        task = dist.all_reduce(net.weight.grad, dist.ReduceOp.AVG, sync_op=False)
        if (mistake, rank, step) != ("no_wait", 1, 1):
            task.wait()
    if mistake == "sends" and world > 1 and step == 1:
        dist.send(x, 1 - rank)
    try:
        optimizer.step()
    except Exception:
        pass
    optimizer.clear_grad()
"""


def judged(project, mistake):
    project.write("train.py", SCRIPT)
    options = "device=virtual", "steps=3", "timing.enabled=false"
    return project.suite("run", "model=script", "model.file=train.py", f"model.args={mistake}", *options).case


def test_the_suites_own_reads_do_not_hide_one_ranks_missing_wait(project):
    found = finding(judged(project, "no_wait"), "completion")
    assert [found[key] for key in ("status", "step", "rank", "tensor")] == ["fail", 1, 1, "weight"]
    assert re.search(r"the gradient of weight: all_reduce .* at train.py:16 .* at train.py:22", found["message"])


@pytest.mark.long
def test_with_its_wait_the_script_passes(project):
    case = judged(project, "none")
    assert case["status"] == "pass", explained(case)


@pytest.mark.long
def test_a_deadlock_fails_at_once_with_both_lines(project):
    found = finding(judged(project, "sends"), "completion")
    assert found["status"] == "fail"
    assert "rank 0 waits in send of 16 float32 at train.py:20, and rank 1 waits in send" in found["message"]
