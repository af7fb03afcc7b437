"""An eager file that opens a group of its own, and has its own loop."""

import numpy as np
import paddle
import paddle.distributed as dist
from test_dist_base import TestParallelDyGraphRunnerBase, runtime_main


def points():
    yield from np.random.default_rng(0).normal(size=(80, 3)).astype("float32")


class TestOwnLoop(TestParallelDyGraphRunnerBase):
    def get_model(self):
        dist.init_parallel_env()
        self.group = dist.new_group([0, 1])
        model = paddle.nn.Linear(3, 2)
        return model, paddle.batch(points, 4), paddle.optimizer.SGD(0.1, parameters=model.parameters())

    def run_one_loop(self, model, optimizer, batch):
        return model(paddle.to_tensor(np.stack(batch))).square().mean()

    def run_trainer(self, args):
        network, reader, optimizer = self.get_model()
        model = paddle.DataParallel(network, find_unused_parameters=args.find_unused_parameters)
        for batch in reader():
            self.run_one_loop(model, optimizer, self._get_data(batch, args)).backward()
            optimizer.step()
            optimizer.clear_grad()


if __name__ == "__main__":
    runtime_main(TestOwnLoop)
