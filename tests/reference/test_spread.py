"""Shards replayed side by side."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.reference.model.helpers import SHARDS_EACH, handed_on
from tests.support import explained, finding

COUNTING = """
import numpy as np
from paddle import nn

from suite import Workload


class Counting(Workload):
    def network(self):
        return nn.Sequential(nn.Linear(16384, 8), nn.BatchNorm1D(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 4))

    def sample(self, rng):
        return rng.standard_normal(16384), rng.integers(4, size=1)

    def loss(self, output, label):
        print("a pass")
        return nn.functional.cross_entropy(output, label)
"""


@given(st.integers(1, 200))
def test_every_shard_is_replayed_once_and_in_order_by_a_tree_of_little_depth(count):
    def walk(shards, depth):
        assert shards.start % SHARDS_EACH == 0 and 2**depth <= count
        return [*shards[:SHARDS_EACH], *(each for part in handed_on(shards) for each in walk(part, depth + 1))]

    assert walk(range(count), 0) == list(range(count))


@pytest.mark.slow
def test_no_process_replays_more_for_eight_ranks_than_for_two(project):
    project.write("counting.py", COUNTING)
    project.write("suite_conf/model/counting.yaml", "_target_: counting.Counting")
    rows = ["world_size=2", "world_size=8", "world_size=5 fault=summed"]
    cases = project.matrix(rows, "model=counting", "batch_size=40", "steps=2", "timing.enabled=false", "out=out")
    for row in rows[:2]:
        assert cases[row]["status"] == "pass" and cases[row]["loss_gap"] < 1e-4, explained(cases[row])
    assert "exactly 5.00 times" in finding(cases[rows[2]], "gradients")["message"]
    two, eight, _ = (
        {log.stem: log.read_text().count("a pass") for log in logs.glob("*.log") if not log.stem.startswith("rank")}
        for logs in sorted((project.path / "out").glob("sweeps/*/*/logs"))
    )
    assert eight["helper0"] == eight["helper1"] == eight["helper2"] == eight["reference"] == two["reference"] > 0
    assert eight["perturbed"] == two["perturbed"] > 0


@pytest.mark.long
def test_a_slow_perturbed_run_takes_a_helper_and_gives_the_same_numbers(project):
    hasty = "import suite.reference.model.perturbed as each\n\neach.SLOW = each.PER_WEIGHT = 0\n"
    project.write("counting.py", COUNTING)
    project.write("hasty.py", COUNTING + hasty)
    project.write("suite_conf/model/counting.yaml", "_target_: counting.Counting")
    rows = ["model._target_=counting.Counting", "model._target_=hasty.Counting"]
    shared = "batch_size=40", "steps=3", "timing.enabled=false", "out=out"
    alone, helped = project.matrix(rows, "model=counting", *shared).values()
    assert helped["status"] == "pass" and helped["loss_gap"] == pytest.approx(alone["loss_gap"], abs=1e-12)
    assert [log.read_text().count("a pass") for log in (project.path / "out").glob("sweeps/*/*/logs/*helper0.log")] == [
        2
    ]
