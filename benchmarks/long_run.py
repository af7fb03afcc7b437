"""What watching a long run costs beside the bare script, and how its memory and its record grow."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks import common
from tests.support import Done, Project

WATCHED = "run", "model=script", "model.file=train.py", "steps=all", "verify.steps=3", "verify.every=100", "device=cpu"
STEPS = {"cnn": 2000, "linear": 12_000}
TURN = 0.5
"""Seconds."""


def bare(project: Project, model: str) -> subprocess.Popen[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    launcher = sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--master", master
    variables = os.environ | {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = *launcher, "--nproc_per_node", "2", "train.py", model, str(STEPS[model])
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(command, cwd=project.path, env=variables, **output)


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(psutil.Error):
        for each in psutil.Process(pid), *psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                each.send_signal(number)


def _in_turns(pids: list[int], going: Callable[[], bool]) -> list[list[tuple[float, float]]]:
    """A shared machine's pace drifts by more than is to be measured. So each runs, with all its processes, in turn."""
    turns: list[list[tuple[float, float]]] = [[] for _ in pids]
    try:
        for pid in pids:
            _signal(pid, signal.SIGSTOP)
        while going():
            for pid, own in zip(pids, turns, strict=True):
                _signal(pid, signal.SIGCONT)
                began = time.monotonic()
                time.sleep(TURN)
                own.append((began, time.monotonic()))
                _signal(pid, signal.SIGSTOP)
    finally:
        for pid in pids:
            _signal(pid, signal.SIGCONT)
    return turns


def _taken(log: str, turns: list[tuple[float, float]]) -> dict[int, tuple[float, float]]:
    """Steps and seconds, in each turn that held nothing but late steps."""
    began = np.array(re.findall(r"began: ([\d. ]+)", log)[0].split(), float)
    within = {number: turn for number, turn in enumerate(turns) if began[0] < turn[0] and turn[1] < began[-1]}
    inside = {number: began[(start < began) & (began < end)] for number, (start, end) in within.items()}
    return {number: (len(each) - 1, each[-1] - each[0]) for number, each in inside.items() if len(each) > 1}


def watched(project: Project, model: str, steps: int) -> tuple[Done, float, float]:
    """With the controller's CPU seconds, and the MiB that all processes hold in the second half of the run."""
    process = project.start(*WATCHED, f"model.args={model} {steps}", "verify.epochs=0")
    controller, spent, sizes = psutil.Process(process.pid), 0.0, []
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            spent = sum(controller.cpu_times()[:2])
            sizes.append(sum(each.memory_info().rss for each in [controller, *controller.children(recursive=True)]))
        time.sleep(1)
    done = project.finish(process)
    assert done.status == 0, done
    return done, spent, statistics.median(sizes[len(sizes) // 2 :]) / 2**20


def _artifact(done: Done, name: str) -> Path:
    return next(done.out.glob(f"sweeps/*/000/{name}"))


def _round(project: Project, model: str) -> tuple[float, float]:
    """The seconds of a watched step and of a bare one."""
    ours = project.start(*WATCHED, f"model.args={model} {STEPS[model]}", "verify.epochs=0")
    theirs = bare(project, model)
    with ThreadPoolExecutor() as threads:
        done, output = threads.submit(project.finish, ours), threads.submit(theirs.communicate)
        turns = _in_turns([ours.pid, theirs.pid], lambda: not (done.done() or output.done()))
    assert done.result().status == theirs.returncode == 0, done.result()
    logs = _artifact(done.result(), "logs/rank0.log").read_text(), output.result()[0]
    sides = [_taken(log, own) for log, own in zip(logs, turns, strict=True)]
    totals = [np.sum([side[number] for number in sides[0].keys() & sides[1].keys()], axis=0) for side in sides]
    return totals[0][1] / totals[0][0], totals[1][1] / totals[1][0]


def cost(project: Project, model: str, rounds: int) -> None:
    found = [_round(project, model) for _ in range(rounds)]
    ratios, alone = [ours / theirs for ours, theirs in found], statistics.median(theirs for _, theirs in found)
    print(f"{model}: {statistics.median(ratios):.3f} times the bare steps ({min(ratios):.3f} to {max(ratios):.3f})")
    print(f"  a bare step: {alone * 1e3:.1f} ms", flush=True)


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
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with common.folder() as path:
        work = Project(path / "work")
        shutil.copy(Path(__file__).with_name("long_script.py"), work.path / "train.py")
        for part in options.parts:
            growth(work) if part == "growth" else cost(work, part, options.rounds)
