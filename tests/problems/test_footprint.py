"""A case that cannot fit in memory is refused before it trains."""

import re

import pytest

from suite.devices import room
from suite.errors import UsageError
from suite.problems import footprint
from suite.problems.footprint import GIB, Size
from tests.records import composed
from tests.support import REPOSITORY

MACHINE = room.Room(16 * GIB, "this machine has")
HALF_BILLION = Size(500_000_000, 500_000_000)


def test_every_setting_that_a_refusal_suggests_is_accepted():
    with pytest.raises(UsageError, match=r"500 million weights need at least 37\.8 GiB.* has 16\.0 GiB") as refusal:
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
