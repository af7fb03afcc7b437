"""A fault in Paddle's own code must show. No strategy and no shim stands in for that code."""

import pytest

from tests.support import explained, finding

pytestmark = pytest.mark.slow

FAULTS = """
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication
from paddle.distributed.fleet.utils import hybrid_parallel_util

def keep_gradients(self):
    self.optimizer.step()
    if self.lr_scheduler:
        self.lr_scheduler.step()

def local_statistics(self, x):
    return paddle.nn.functional.batch_norm(x, self._mean, self._variance, self.weight, self.bias, self.training)

def always_fused(self):
    self.fuse_grad_size_in_num, self.calc_comm_same_stream, self.sync_before_allreduce = 8, False, None
    self._allreduce_fusion_program()

fleet.meta_parallel.PipelineParallel._optimizer_step = keep_gradients
paddle.nn.SyncBatchNorm.forward = local_statistics
hybrid_parallel_util._broadcast_data_help = lambda *arguments: None
p2p_communication.allgather_partial = lambda tensor, *arguments, **options: tensor
paddle.static.io.is_belong_to_optimizer = lambda variable: False
fleet.meta_optimizers.RawProgramOptimizer._insert_allreduce_ops = always_fused
"""
CAUGHT = {
    "model=pipeline_mlp strategy=pipeline": ("gradients", 1),
    "model=conv_bn strategy=sync_batch_norm": ("gradients", 0),
    "model=pipeline_mlp strategy=tensor_parallel": ("gradients", 0),
    "model=tiny_gpt strategy=hybrid strategy.mp=2 strategy.pp=2 world_size=4": ("gradients", 0),
    "model=mnist_relu_cnn strategy=static_fleet verify.resume=true": ("resume", 1),
    "model=simple_net strategy=static_fleet strategy.fuse_all_reduce=true": ("rewrite", None),
}
FIXED = "steps=2", "device=cpu", "timing.enabled=false"


@pytest.fixture(scope="module")
def cases(new_project):
    project = new_project()
    project.patch_paddle(FAULTS)
    return project.matrix(list(CAUGHT), *FIXED)


@pytest.mark.parametrize("row", CAUGHT)
def test_the_fault_is_caught(cases, row):
    check, step = CAUGHT[row]
    found = finding(cases[row], check)
    assert (found["status"], found["step"]) == ("fail", step), explained(cases[row])
