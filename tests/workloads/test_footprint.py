"""A case that cannot fit in memory is refused before it trains."""

import re

import pytest

from suite.devices import room
from suite.errors import UsageError
from suite.workloads import footprint
from suite.workloads.footprint import GIB, Size
from tests.records import composed
from tests.support import REPOSITORY

MACHINE = room.Room(16 * GIB, "this machine has")
HALF_BILLION = Size(500_000_000, 500_000_000)


def test_every_setting_that_a_refusal_suggests_is_accepted():
    with pytest.raises(UsageError, match=r"500 million weights need at least 34\.0 GiB.* has 16\.0 GiB") as refusal:
        footprint.require_room(composed("world_size=4"), HALF_BILLION, MACHINE)
    *ways, smaller = str(refusal.value).partition("fit with: ")[2].split("; or ")
    assert len(ways) > 1
    for way in ways:
        keys = way.partition(" (")[0].split()
        case = composed(*([] if "world_size=2" in keys else ["world_size=4"]), *keys)
        assert f"({footprint.least(case, HALF_BILLION) / GIB:.1f} GiB)" in way
        footprint.require_room(case, HALF_BILLION, MACHINE)
    weights = int(re.search(r"at most (\d+) million", smaller)[1]) * 10**6
    footprint.require_room(composed("world_size=4"), Size(weights, weights), MACHINE)


def test_frozen_weights_need_no_gradients_or_state():
    footprint.require_room(composed("world_size=4"), Size(HALF_BILLION.weights, 1000), MACHINE)


def test_a_data_parallel_scripts_reference_needs_no_optimizer_state():
    ranks, copies = 2 * 4, 2 * 2
    needed = footprint.least(composed(), HALF_BILLION._replace(scripted=True))
    assert needed == footprint.IDLE + (ranks + copies) * 4 * HALF_BILLION.weights


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/job/step", {"job/memory.max": 2 * GIB, "job/step/memory.max": "max"}, 2),
        ("0::/", {"memory.max": 3 * GIB}, 3),
        ("4:memory:/docker/abc\n3:cpu:/other", {"memory/memory.limit_in_bytes": 4 * GIB}, 4),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 8),
    ],
)
def test_the_tightest_control_group_counts(tmp_path, groups, files, expected):
    written = {
        "proc/meminfo": f"MemTotal: {8 * 2**20} kB\nSwapTotal: 0 kB\nHugePages_Total: 0",
        "proc/self/cgroup": groups,
    }
    for name, content in (written | {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert room.host(tmp_path).size == expected * GIB


@pytest.mark.slow
def test_a_model_too_large_to_build_is_refused_with_its_estimate(project):
    project.write("deep.py", (REPOSITORY / "benchmarks/deep.py").read_text().replace("2048", "2**20"))
    project.write("suite_conf/model/deep.yaml", "_target_: deep.Deep\nmillions: 2200000\n")
    done = project.suite("run", "model=deep")
    assert done.status == 2, done
    assert "cannot fit in memory: its 2,199,025 million weights need at least" in " ".join(done.stderr.split())


LARGE_SCRIPT = """
import sys
import paddle
from paddle import nn

paddle.distributed.init_parallel_env()
width = int(sys.argv[1])
for _ in range(20):
    nn.Linear(1000, 1000)  # thrown away, and so not counted
network = paddle.DataParallel(nn.Sequential(nn.Linear(4, width), nn.Linear(width, width)))
optimizer = paddle.optimizer.Adam(parameters=network.parameters())
while True:
    network(paddle.randn([2, 4])).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
"""
SMALL_MACHINE = """
import pathlib

def read_text(path, *rest, read=pathlib.Path.read_text, **options):
    return "MemTotal: 700000 kB\\nSwapTotal: 0 kB" if str(path) == "/proc/meminfo" else read(path, *rest, **options)

pathlib.Path.read_text = read_text
"""


@pytest.mark.slow
def test_a_script_is_stopped_as_it_builds_too_much_or_before_its_first_backward_pass(project):
    project.write("train.py", LARGE_SCRIPT)
    project.patch_paddle(SMALL_MACHINE)
    rows = [f"model.args={width}" for width in (2**20, 2000, 1000)] + ["model.args=2000 verify.reference=none"]
    building, training, *fitting = project.matrix(rows, "model=script", "model.file=train.py", "steps=1").values()
    assert building["status"] == training["status"] == "error"
    assert "cannot fit in memory: its first 1,099,517 million weights need at least" in building["reason"]
    assert "its 4 million weights" in training["reason"] and "optimizer=sgd" not in training["reason"]
    assert [case["status"] for case in fitting] == ["pass", "pass"]
