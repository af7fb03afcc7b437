"""As vision scripts do, it asks cuDNN to search, synchronises its norms, and makes tensors in its data set."""

import sys

import paddle
import paddle.distributed as dist
from paddle import nn

paddle.set_device("gpu" if paddle.is_compiled_with_cuda() else paddle.get_device())
if paddle.is_compiled_with_cuda():
    paddle.to_tensor([0], place=paddle.CUDAPlace(0))
paddle.set_flags({"FLAGS_cudnn_exhaustive_search": True})
dist.init_parallel_env()
paddle.seed(dist.get_rank())


class Images(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return paddle.sin(paddle.arange(9.0) * index).reshape([1, 3, 3]) + paddle.randn([1, 3, 3])


network = nn.Sequential(nn.Conv2D(1, 2, 2, bias_attr=False), nn.BatchNorm2D(2), nn.Tanh())
if dist.get_world_size() > 1:
    network = paddle.DataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(network))
optimizer = paddle.optimizer.SGD(0.1, parameters=network.parameters())
sampler = paddle.io.BatchSampler if "--unshared" in sys.argv else paddle.io.DistributedBatchSampler
for images in paddle.io.DataLoader(Images(), batch_sampler=sampler(Images(), batch_size=2), use_buffer_reader=False):
    (network(images) - images[:, :, 1:, 1:]).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
