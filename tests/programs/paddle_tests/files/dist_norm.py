"""Synchronised batch norm on MNIST."""

import numpy as np
import paddle
from paddle import nn
from test_dist_base import TestParallelDyGraphRunnerBase, runtime_main


class TestNorm(TestParallelDyGraphRunnerBase):
    def get_model(self):
        model = nn.Sequential(nn.Conv2D(1, 4, 7, 7), nn.SyncBatchNorm(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 10))
        reader = paddle.batch(paddle.dataset.mnist.test(), batch_size=6, drop_last=True)
        return model, reader, paddle.optimizer.Momentum(0.01, parameters=model.parameters())

    def run_one_loop(self, model, optimizer, batch):
        pixels = np.array([image.reshape(1, 28, 28) for image, _ in batch]).astype("float32")
        labels = [label for _, label in batch]
        print("labels", labels, "pixels", pixels.min(), "to", pixels.max())
        return nn.functional.cross_entropy(model(paddle.to_tensor(pixels)), paddle.to_tensor(labels))


if __name__ == "__main__":
    runtime_main(TestNorm)
