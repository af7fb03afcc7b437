"""Plants the fault that the first argument names, in PaddleNLP or in Paddle, then runs the example."""

import runpy
import sys

import paddle.distributed as dist
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.meta_parallel import PipelineParallel
from paddlenlp.trainer import Trainer


def divided_twice():
    """The exchange takes the mean over the ranks already."""
    compute = Trainer.compute_loss
    Trainer.compute_loss = lambda *given, **options: compute(*given, **options) / dist.get_world_size()


def shards_not_reduced():
    DygraphShardingOptimizer.reduce_gradients = lambda *given: None


def columns_not_reduced():
    """The gradient of a column-parallel layer's input is a sum over the slices."""
    mp_ops._c_identity = lambda tensor, *given, **options: tensor


def halved_between_stages():
    backward = PipelineParallel._backward_step

    def halved(*given, **options):
        sent = backward(*given, **options)
        if isinstance(sent, tuple):
            return tuple(each / 2 for each in sent)
        return None if sent is None else sent / 2

    PipelineParallel._backward_step = halved


globals()[sys.argv.pop(1)]()
runpy.run_path("train.py", run_name="__main__")
