"""Jobs of one sweep run side by side, and still give what they would one after another."""

import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import finding

pytestmark = pytest.mark.slow

MODEL = """
import os, socket, time
import numpy as np
from paddle import nn
from suite import Workload

class Teller(Workload):
    def __init__(self, port, number):
        self.port, self.number = port, number

    def network(self):
        return nn.Linear(4, 2)

    def sample(self, rng):
        return rng.standard_normal(4), np.array([0])

    def loss(self, output, label):
        rank, began = os.environ.get("PADDLE_TRAINER_ID", "alone"), time.monotonic()
        time.sleep(1 if (self.number, rank) == (0, os.environ.get("SLOW")) else 0.005)
        with socket.socket(type=socket.SOCK_DGRAM) as line:
            said = f"{self.number} {rank} {os.getpid()} {began} {time.monotonic()}"
            line.sendto(said.encode(), ("127.0.0.1", self.port))
        return nn.functional.cross_entropy(output, label)
"""
CASES, WARM_UP = 3, 3


@pytest.fixture(scope="module")
def later_sweep(new_project):
    """Its cases; and by case and rank, each process's forward passes as their start and end."""
    project, passes = new_project(), defaultdict(lambda: defaultdict(list))
    with socket.socket(type=socket.SOCK_DGRAM) as line, ThreadPoolExecutor() as threads:
        line.bind(("127.0.0.1", 0))
        port = line.getsockname()[1]
        project.write("teller.py", MODEL)
        project.write("suite_conf/model/teller.yaml", f"_target_: teller.Teller\nport: {port}\nnumber: 0\n")
        sweep = "run", "-m", "model=teller", f"model.number=range({CASES})", "steps=3", "device=cpu"
        heard = threads.submit(list, iter(lambda: line.recv(200).decode(), "end"))
        try:
            first = project.suite(*sweep, "baseline.missing=record")
            line.sendto(b"later", line.getsockname())
            done = project.suite(*sweep, SLOW="alone")
        finally:
            line.sendto(b"end", line.getsockname())
    assert first.status == done.status == 0, (first, done)
    for number, rank, pid, *span in map(str.split, heard.result()[heard.result().index("later") + 1 :]):
        passes[int(number), rank][pid].append(tuple(map(float, span)))
    return done, {who: list(by_process.values()) for who, by_process in passes.items()}


def test_a_job_trains_beside_the_reference_of_the_one_before_and_never_beside_its_ranks(later_sweep):
    _, passes = later_sweep
    verified = [passes[number, "0"][0] for number in range(CASES)]
    assert all(verified[number - 1][-1][1] < verified[number][0][0] for number in range(1, CASES))
    reference = passes[0, "alone"][-1]
    assert verified[1][0][0] < reference[-1][1]


def test_nothing_else_runs_during_a_timed_step(later_sweep):
    _, passes = later_sweep
    for number in range(CASES):
        timed = passes[number, "0"][1][WARM_UP:]
        others = [span for who in passes if who[0] != number for process in passes[who] for span in process]
        assert timed and not [span for span in others if span[0] < timed[-1][1] and timed[0][0] < span[1]]


def test_jobs_end_in_their_order(later_sweep):
    done, _ = later_sweep
    ended = [path.stat().st_mtime_ns for path in sorted(done.out.glob("sweeps/*/*/result.json"))]
    assert len(ended) == CASES and ended == sorted(ended)


def test_a_case_that_comes_twice_meets_the_baseline_that_its_first_run_became(project):
    rows = "verify.resume=false", "timeout=100"
    small = "model=simple_net", "model.width=16", "steps=2", "device=cpu", "timing.enabled=false"
    _, second = project.matrix(rows, *small, "baseline.missing=record").values()
    assert finding(second, "drift")["message"].startswith("identical")
