"""What watching a long run costs beside the bare script, and how its memory and its record grow."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks import common
from tests.support import Done, Project

WATCHED = "run", "model=script", "model.file=train.py", "steps=all", "verify.steps=3", "verify.every=100", "device=cpu"
STEPS = {"cnn": 1100, "linear": 4100}


def _step(log: str) -> tuple[float, float]:
    (seconds, processor), *_ = re.findall(r"a step: (\S+) (\S+)", log)
    return float(seconds), float(processor)


def bare(project: Project, model: str) -> tuple[float, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    launcher = sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--master", master
    variables = os.environ | {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = *launcher, "--nproc_per_node", "2", "train.py", model, str(STEPS[model])
    return _step(
        subprocess.run(command, cwd=project.path, env=variables, check=True, capture_output=True, text=True).stdout
    )


def watched(project: Project, model: str, steps: int) -> tuple[Done, float, float]:
    """With the controller's CPU seconds, and the sum of each process's last resident size, in MiB."""
    process = project.start(*WATCHED, f"model.args={model} {steps}", "verify.epochs=0")
    controller, spent, sizes = psutil.Process(process.pid), 0.0, {}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            spent = sum(controller.cpu_times()[:2])
            sizes |= {each.pid: each.memory_info().rss for each in [controller, *controller.children(recursive=True)]}
        time.sleep(1)
    done = project.finish(process)
    assert done.status == 0, done
    return done, spent, sum(sizes.values()) / 2**20


def _artifact(done: Done, name: str) -> Path:
    return next(done.out.glob(f"sweeps/*/000/{name}"))


def cost(project: Project, model: str, rounds: int) -> None:
    ratios, added, alone = [], [], []
    for _ in range(rounds):
        theirs, ours = (
            bare(project, model),
            _step(_artifact(watched(project, model, STEPS[model])[0], "logs/rank0.log").read_text()),
        )
        ratios.append(ours[0] / theirs[0])
        added.append(ours[1] - theirs[1])
        alone.append(theirs[1])
    print(f"{model}: {statistics.median(ratios):.3f} times the bare steps ({min(ratios):.3f} to {max(ratios):.3f})")
    more, least = (statistics.median(each) * 1e6 for each in (added, alone))
    print(f"  a rank's CPU time: {more:.0f} µs more than {least:.0f}", flush=True)


def growth(project: Project) -> None:
    for steps in 10_000, 100_000:
        done, spent, size = watched(project, "linear", steps)
        peak = re.search(r"peak (\d+ MiB)", (done.out / "verdict.json").read_text())
        record, report = (
            path.stat().st_size >> 10 for path in (_artifact(done, "record.json"), done.out / "report.html")
        )
        print(f"{steps} steps: record {record} KiB, report {report} KiB, a rank's peak {peak and peak[1]}")
        print(f"  all processes {size:.0f} MiB, the controller {spent:.1f} CPU seconds", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*STEPS, "growth"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with common.folder() as path:
        work = Project(path / "work")
        shutil.copy(Path(__file__).with_name("long_script.py"), work.path / "train.py")
        for part in options.parts:
            growth(work) if part == "growth" else cost(work, part, options.rounds)
