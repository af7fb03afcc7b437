"""Trains as its wrapper tells it to: by arguments, variables and prepared files."""

import argparse
import os
from pathlib import Path

import paddle
import paddle.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--rates", nargs="*", default=[], help="files that hold a factor of the learning rate")
parser.add_argument("--ranks", type=int)
parser.add_argument("--port")
parser.add_argument("--use-gpu", action="store_true")
args = parser.parse_args()


def check_gpu():
    if not paddle.is_compiled_with_cuda():
        raise SystemExit("There is no GPU.")


if args.use_gpu:
    check_gpu()
    assert not paddle.is_compiled_with_cuda() or paddle.version.cuda() != "False"
    paddle.set_device(f"gpu:{dist.ParallelEnv().dev_id}")
if dist.get_rank() == 0:
    Path("claimed").mkdir()  # fails if any other launch's is seen
assert not Path("stale").exists() or not args.rates
dist.init_parallel_env()
assert dist.get_world_size() in (1, args.ranks or 2)
rate = 0.1
for name in args.rates:
    rate *= float(Path(name).read_text())
paddle.seed(0)
model = paddle.DataParallel(paddle.nn.Linear(3, 1))
optimizer = paddle.optimizer.SGD(rate, parameters=model.parameters())
data = paddle.io.TensorDataset([paddle.rand([48, 3])])
for (x,) in paddle.io.DataLoader(data, batch_sampler=paddle.io.DistributedBatchSampler(data, 2)):
    loss = model(x).square().mean()
    (loss / dist.get_world_size() if os.environ.get("MISTAKE") else loss).backward()
    optimizer.step()
    optimizer.clear_grad()
