"""The method of Paddle's own harness: a fresh single process, then fresh ranks, and mean losses compared."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

STEPS, BATCH = 10, 8


def _address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def ranks(model: str, count: int) -> Iterator[list[subprocess.Popen[str]]]:
    """Bare training loops. Each takes as many steps as a line on its input says."""
    endpoints = [_address() for _ in range(count)]
    shared = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
    shared |= {
        "PADDLE_MASTER": _address(),
        "PADDLE_TRAINERS_NUM": str(count),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }
    with contextlib.ExitStack() as stack:
        started = []
        for rank, endpoint in enumerate(endpoints):
            environment = os.environ | shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
            started.append(
                stack.enter_context(subprocess.Popen([sys.executable, __file__, model], env=environment, **pipes))
            )
        yield started
        for process in started:
            process.stdin.close()


def take(processes: list[subprocess.Popen[str]], steps: int) -> tuple[list[float], list[float]]:
    """Each step's mean loss, and its time on the slowest rank."""
    for process in processes:
        print(steps, file=process.stdin, flush=True)
    reports = [json.loads(next(line for line in process.stdout if line.startswith("[["))) for process in processes]
    by_step = list(zip(*reports, strict=True))
    losses = [statistics.fmean(loss for loss, _ in step) for step in by_step]
    return losses, [max(seconds for _, seconds in step) for step in by_step]


def one_case() -> None:
    losses = []
    for count in 1, 2:
        with ranks("mnist_cnn", count) as processes:
            losses.append(take(processes, STEPS)[0])
    assert max(abs(alone - together) for alone, together in zip(*losses, strict=True)) < 1e-3


def _train(model: str) -> None:
    import numpy as np
    import paddle
    from deep import Deep  # beside this file, which runs as a script

    from suite.models.mnist_cnn import MnistCnn
    from suite.models.resnet50 import ResNet50

    rank, count = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    paddle.distributed.init_parallel_env()
    paddle.seed(0)
    name, *options = model.split()
    workloads = {"mnist_cnn": MnistCnn, "resnet50": ResNet50, "deep": Deep}
    workload, rng = workloads[name](*map(int, options[:1])), np.random.default_rng(0)
    network = paddle.DataParallel(workload.network())
    clip = paddle.nn.ClipGradByGlobalNorm(0.01) if "clip" in options else None
    optimizer = paddle.optimizer.Adam(1e-3, parameters=network.parameters(), grad_clip=clip)
    batch = BATCH * count if name == "deep" else BATCH
    for line in sys.stdin:
        report = []
        for _ in range(int(line)):
            x, y = map(np.stack, zip(*[workload.sample(rng) for _ in range(batch)][rank::count], strict=True))
            x = x.astype("float32")
            started = time.perf_counter()
            loss = workload.loss(network(paddle.to_tensor(x)), paddle.to_tensor(y))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            report.append((loss.item(), time.perf_counter() - started))
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    _train(sys.argv[1])
