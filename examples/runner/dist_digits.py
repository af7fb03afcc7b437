"""A static file in the form of Paddle's own distributed tests, with gradients exchanged as float16.

suite run model=runner model.file=dist_digits.py
"""

import paddle
from paddle.distributed import fleet
from test_dist_base import TestDistRunnerBase, _insert_comm_op, runtime_main

paddle.enable_static()
paddle.dataset.mnist.fetch()


class TestDigits(TestDistRunnerBase):
    def get_model(self, batch_size=2, single_device=False):
        pixels = paddle.static.data("pixels", [-1, 1, 28, 28], "float32")
        digit = paddle.static.data("digit", [-1, 1], "int64")
        hidden = paddle.static.nn.fc(pixels, 32, activation="tanh")
        scores = paddle.static.nn.fc(paddle.nn.functional.dropout(hidden, 0.1), 10)
        loss = paddle.nn.functional.cross_entropy(scores, digit)
        accuracy = paddle.static.accuracy(scores, digit)
        inference = paddle.static.default_main_program().clone(for_test=True)

        optimizer = fleet.meta_optimizers.FP16AllReduceOptimizer(paddle.optimizer.Momentum(0.01, 0.9))
        if single_device:
            optimizer.minimize(loss)
        else:
            fleet.init()
            _insert_comm_op(optimizer, loss)

        train = paddle.batch(paddle.dataset.mnist.train(), batch_size)
        test = paddle.batch(paddle.dataset.mnist.test(), batch_size)
        return inference, loss, train, test, accuracy, scores


if __name__ == "__main__":
    runtime_main(TestDigits)
