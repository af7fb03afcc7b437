"""Only a collective that the model itself calls stands in the way of a per-shard reference."""

import paddle
import paddle.distributed as dist

from suite.capture import collectives
from suite.patches import Patches
from suite.shims import tensor_parallel


def all_reduce(tensor, group=None):
    """In a world of one."""


def test_a_shims_collective_is_not_the_models():
    reported = []
    with Patches("a test") as patches:
        patches.set(dist, "all_reduce", all_reduce)
        collectives.watch(patches, reported.append)
        tensor_parallel._SumOfSlices.apply(paddle.ones([2]), None)
        assert reported == []
        dist.all_reduce(paddle.ones([2]))
    assert [each.partition(":")[0] for each in reported] == ["all_reduce at test_collectives.py"]
