"""The other forms that Paddle's static test files take. FORM is replaced by the name of one."""

import paddle
from paddle.distributed import fleet
from test_dist_base import TestDistRunnerBase, _insert_comm_op, runtime_main

paddle.enable_static()


class Undistributed(TestDistRunnerBase):
    def get_model(self, batch_size=2, use_dgc=False, dist_strategy=None):
        assert not use_dgc
        assert dist_strategy is None
        return self.built(batch_size, False)

    def built(self, batch_size, single_device):
        pixels = paddle.static.data("pixels", [-1, 784], "float32")
        digit = paddle.static.data("digit", [-1, 1], "int64")
        scores = paddle.static.nn.fc(paddle.static.nn.fc(pixels, 8, activation="tanh"), 10)
        loss = paddle.nn.functional.cross_entropy(scores, digit)
        accuracy = paddle.static.accuracy(scores, digit)
        inference = paddle.static.default_main_program().clone()
        self.minimise(paddle.optimizer.Momentum(self.lr, 0.9), loss, single_device)
        reader = paddle.batch(paddle.dataset.mnist.test(), batch_size)
        return inference, loss, reader, reader, accuracy, scores

    def minimise(self, optimizer, loss, single_device):
        optimizer.minimize(loss)


class Merging(Undistributed):
    def minimise(self, optimizer, loss, single_device):
        paddle.incubate.optimizer.GradientMergeOptimizer(optimizer, 3).minimize(loss)


class MergingThroughFleet(Undistributed):
    def minimise(self, optimizer, loss, single_device):
        strategy = fleet.DistributedStrategy()
        strategy.without_graph_optimization = strategy.gradient_merge = True
        strategy.gradient_merge_configs = {"k_steps": 2, "avg": False}
        fleet.init(is_collective=True, strategy=strategy)
        fleet.distributed_optimizer(optimizer).minimize(loss)


class Connecting(Undistributed):
    def get_model(self, batch_size=2, single_device=False):
        return self.built(batch_size, single_device)

    def minimise(self, optimizer, loss, single_device):
        if single_device:
            optimizer.minimize(loss)
        else:
            assert paddle.distributed.get_world_size() == 2
            paddle.distributed.collective._init_parallel_env("nccl")
            _insert_comm_op(optimizer, loss)


if __name__ == "__main__":
    runtime_main(globals()["FORM"])
