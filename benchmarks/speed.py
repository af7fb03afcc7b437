"""The suite's speed beside Paddle's method, as ratios measured in one run. Name parts to run only those."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import socket
import sqlite3
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks import common, harness
from benchmarks.common import seconds
from suite.gate import timing
from suite.store import location, promotions
from suite.store.tracker import Tracker
from suite.tools.selftest.trials import SCRIPTS
from tests.support import REPOSITORY, SUITE, Project

ROUNDS = 5
MIB = 2**20
RELEASE, GATE_ROUNDS = "a5ea790", 3


def _passing(project: Project, *arguments: str, status: int = 0) -> float:
    started, done = time.perf_counter(), project.suite(*arguments)
    assert done.status == status, done
    return time.perf_counter() - started


def commands(project: Project) -> None:
    works = {
        "one case": lambda: _passing(project, "run"),
        "12 cases": lambda: _passing(project, "run", "-m", "seed=range(12)"),
        "help": lambda: _passing(project, "--help"),
        "refused config": lambda: _passing(project, "run", "stepz=1", status=2),
    }
    print(f"one case, creating the store: {_passing(project, 'run'):.2f} s")
    # A shared machine's pace drifts, so each round is set against the baselines on either side of it.
    baselines, rounds = [seconds(harness.one_case)], []
    for _ in range(ROUNDS):
        rounds.append({name: work() for name, work in works.items()})
        baselines.append(seconds(harness.one_case))
    print(f"baseline: {statistics.median(baselines):.2f} s ({min(baselines):.2f} to {max(baselines):.2f})")
    paces = [statistics.fmean(pair) for pair in itertools.pairwise(baselines)]
    for name in works:
        taken, cases = [each[name] for each in rounds], 12 if name == "12 cases" else 1
        ratios = [ours / (pace * cases) for ours, pace in zip(taken, paces, strict=True)]
        spread = f"{statistics.median(ratios):.3f} of the baseline ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"{name}: {statistics.median(taken):.2f} s, {spread}")


def script(project: Project) -> None:
    """An unmodified script's verified run, beside its plain launch: one epoch, which is 16 steps on two ranks."""
    shutil.copytree(REPOSITORY / "examples/script", project.path, dirs_exist_ok=True)
    verified = "run", "model=script", "model.file=train.py", "model.args=--epochs 1", "steps=16", "device=cpu"
    project.miniature = True

    def plain() -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            master = f"127.0.0.1:{probe.getsockname()[1]}"
        launcher = sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--master", master
        variables = os.environ | {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
        command = *launcher, "--nproc_per_node", "2", "train.py", "--epochs", "1"
        subprocess.run(command, cwd=project.path, env=variables, check=True, capture_output=True)

    _passing(project, *verified)  # creates the store
    rounds = [(_passing(project, *verified), seconds(plain)) for _ in range(ROUNDS)]
    ratios = [ours / theirs for ours, theirs in rounds]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    spread = f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"a script: verified {ours:.1f} s, plain launch {theirs:.1f} s, {spread}")


def miniature(project: Project) -> None:
    """A script's run under the defaults, beside the same without its miniature. It may take twice as long."""
    shutil.copytree(REPOSITORY / "examples/script", project.path, dirs_exist_ok=True)
    shutil.copy(SCRIPTS / "grader.py", project.path)

    def cost(file: str, epochs: int) -> tuple[float, float]:
        """Of a command of its own, so that the CPU time of all its processes is counted."""
        command = SUITE, "run", "model=script", f"model.file={file}", "device=cpu", f"verify.epochs={epochs}"
        before = os.times()
        subprocess.run(command, cwd=project.path, env=project.environment, check=True, capture_output=True)
        _, _, user, system, elapsed = (now - then for now, then in zip(os.times(), before, strict=True))
        return elapsed, user + system

    cost("grader.py", 0)  # creates the store
    for file in "train.py", "grader.py":
        rounds = [(cost(file, 3), cost(file, 0)) for _ in range(GATE_ROUNDS)]
        for number, unit in enumerate(["s", "CPU s"]):
            ours, bare = (statistics.median(each[side][number] for each in rounds) for side in (0, 1))
            print(f"{file}: with its miniature {ours:.1f} {unit}, without {bare:.1f}, {ours / bare:.2f} times")


def gate(project: Project) -> None:
    """What `make gate` runs, beside the release's: once to record the baselines, then to compare and time."""
    old = Project(project.path.with_name("release"))
    installed = old.environment["PYTHONPATH"] = str(project.path.with_name("release-package"))
    source = f"git+{REPOSITORY.as_uri()}@{RELEASE}"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", installed, source], check=True
    )
    ours = Project(project.path.with_name("gate"))

    def both() -> list[float]:
        return [_passing(each, "gate", "baseline.missing=record") for each in (ours, old)]

    for each in ours, old:
        each.commit("Start")
    print("the first gate: {:.0f} s; the release's {:.0f} s".format(*both()))
    rounds = [both() for _ in range(GATE_ROUNDS)]
    ratios = [now / then for now, then in rounds]
    now, then = map(statistics.median, zip(*rounds, strict=True))
    spread = f"{statistics.median(ratios):.2f} of it ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"a later gate: {now:.0f} s; the release's {then:.0f} s, {spread}")


def timed_step(project: Project) -> None:
    """Bursts of timed steps alternate with a bare loop's: running freely, and starting each step on cue."""
    ratios: dict[str, list[float]] = {"free-running": [], "cued": []}
    with common.machine() as machine:
        version = common.version(machine, "timing.steps=1000")
        for _ in range(4):
            with harness.ranks("mnist_cnn", 2) as bare, timing.started([version], machine) as (stepper,):
                for _ in range(15):
                    free, cued = harness.take(bare, 10)[1], [harness.take(bare, 1)[1][0] for _ in range(10)]
                    ours = statistics.median(stepper.step().seconds for _ in range(10))
                    ratios["free-running"].append(ours / statistics.median(free))
                    ratios["cued"].append(ours / statistics.median(cued))
    for loop, found in ratios.items():
        print(f"timed step: {statistics.median(found):.3f} times a {loop} bare one")


def _footprint(project: Project, *arguments: str) -> str:
    started, process = time.perf_counter(), project.start("run", "-m", *arguments)
    memory = disk = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            memory = max(memory, sum(each.memory_full_info().pss for each in family))
            disk = max(disk, sum(path.stat().st_size for path in project.temporary.rglob("*") if path.is_file()))
        time.sleep(0.2)
    assert project.finish(process).status == 0
    return f"{time.perf_counter() - started:.1f} s, memory {memory / MIB:.0f} MiB, temporary disk {disk / MIB:.1f} MiB"


def scaling(project: Project) -> None:
    for override in "steps=30", "steps=300", "seed=range(3)", "seed=range(30)":
        print(f"{override}: {_footprint(project, override)}")


def _grow(database: Path, run_id: str, numbers: range) -> None:
    """Copy a promoted run in SQL, since MLflow would take an hour. Every tenth copy is promoted too."""
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:

        def copy(table: str, where: str, changes: list[dict[str, object]]) -> None:
            cursor = connection.execute(f"SELECT * FROM {table} WHERE {where}")
            names = [column[0] for column in cursor.description]
            rows = [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
            statement = f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})"
            connection.executemany(statement, (list((row | change).values()) for change in changes for row in rows))

        for table in "runs", "tags", "params", "latest_metrics":
            copy(table, f"run_uuid = '{run_id}'", [{"run_uuid": f"{number:032x}"} for number in numbers])
        copy("model_version_tags", "version = 1", [{"version": 2 + number} for number in numbers[::10]])
        copy("model_versions", "version = 1", [{"version": 2 + n, "run_id": f"{n:032x}"} for n in numbers[::10]])


def choosing(project: Project) -> None:
    project.commit("Start")
    run_id = project.suite("run", "steps=3", "baseline.missing=record").case["run_id"]
    tracker, taken = Tracker(location.uri(project.path)), []
    record = tracker.do(lambda store: promotions.promotable(store, store.run(run_id)))

    def choose() -> None:
        assert tracker.do(
            lambda store: promotions.choose(
                store, record.settings, record.hardware, store.repository(str(project.path))
            )
        )

    for numbers in range(100), range(100, 10_000):
        _grow(location.database(tracker.uri), run_id, numbers)
        taken.append(statistics.median(seconds(choose) for _ in range(21)))
    few, many = taken
    print(f"choosing: {few * 1e3:.0f} ms among 100 runs, {many * 1e3:.0f} ms among 10,000, {many / few:.2f} times")


if __name__ == "__main__":
    every = commands, script, miniature, gate, timed_step, scaling, choosing
    parts = {part.__name__: part for part in every}
    with common.folder() as path:
        for name in sys.argv[1:] or parts:
            parts[name](Project(path / "work"))
