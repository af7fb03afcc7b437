"""Updates checked on the nodes that hold their tensors. `env` stands for ssh."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.reference.model.updates import Share
from suite.trace.kinds import Key, Kind
from suite.trace.mesh import Position
from suite.trace.steps import Held, RankStep
from tests.support import explained, finding

COMMON = "steps=3", "timing.enabled=false"
TWO_NODES = "launcher.nodes=[env]"
OWN = """
import numpy as np
from paddle import nn

from suite import Workload


class Lookup(Workload):
    def network(self):
        return nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Flatten(), nn.Linear(24, 4))

    def sample(self, rng):
        # Unless the last row is looked up, Paddle's Adam reads beyond its list: see docs/known-faults.md.
        return np.append(rng.integers(50, size=2), 49), rng.integers(4, size=1)

    def loss(self, output, label):
        return nn.functional.cross_entropy(output, label)


class OneWeight(Lookup):
    def network(self):
        return nn.Sequential(nn.Embedding(50, 4), nn.Flatten())
"""
HOLDINGS = st.lists(st.dictionaries(st.sampled_from("abcde"), st.booleans(), min_size=1), min_size=2, max_size=8)
"""For each rank, the weights that it holds, and whether it has their optimizer state."""


def account(held):
    keys = [Key(kind, name) for name in held for kind in (Kind.WEIGHT, Kind.GRADIENT)]
    keys += [Key(Kind.STATE, name) for name, has_state in held.items() if has_state]
    return RankStep(0, Position(0, {}), dict.fromkeys(keys, Held("digest")))


@given(HOLDINGS, st.integers(1, 3))
def test_each_update_is_checked_by_one_node_which_holds_its_state(holdings, each):
    ranks = list(map(account, holdings))
    shares = [Share(node, each) for node in range(-(-len(ranks) // each))]
    read = [{key for rank in share.of(ranks) for key in rank.tensors} for share in shares]
    for name in {name for held in holdings for name in held}:
        (owner,) = [node for node, share in enumerate(shares) if share.owns(name)]
        with_state = {rank // each for rank, held in enumerate(holdings) if held.get(name)}
        assert owner in (with_state or {rank // each for rank, held in enumerate(holdings) if name in held})
        assert {node for node, keys in enumerate(read) if Key(Kind.STATE, name) in keys} == with_state & {owner}
        assert Key(Kind.GRADIENT, name) in read[0] & read[owner]


def summary(case):
    steady = (each for each in case["findings"] if each["check"] != "straggler")  # which the machine's load decides
    return [(each["check"], each["status"], each["step"], each["rank"], each["tensor"]) for each in steady]


def on_one_node_and_two(project, rows, *overrides):
    cases = project.matrix([f"{row} {nodes}".strip() for row in rows for nodes in ("", TWO_NODES)], *COMMON, *overrides)
    for row, status in rows.items():
        one, two = cases[row], cases[f"{row} {TWO_NODES}"]
        assert two["status"] == status, (row, explained(two))
        assert summary(one)[0] == summary(two)[0], row
        assert {each[:2] for each in summary(one)} == {each[:2] for each in summary(two)}, row
    project.assert_nothing_left()
    return cases


@pytest.mark.long
def test_a_wrong_update_on_the_second_node_is_named_as_on_one(project):
    sharded = "strategy=sharding optimizer.clip=0.1"
    rows = {sharded: "pass", f"{sharded} fault=local_norm_clip": "fail"}
    cases = on_one_node_and_two(project, rows, "model=tiny_gpt", "device=cpu", "out=out")
    assert finding(cases[f"{sharded} fault=local_norm_clip {TWO_NODES}"], "update")["status"] == "fail"
    assert list((project.path / "out").glob("sweeps/*/*/logs/updater0.log"))


@pytest.mark.long
def test_two_nodes_give_one_nodes_verdict(project):
    project.write("own.py", OWN)
    for name in "Lookup", "OneWeight":
        project.write(f"suite_conf/model/{name.lower()}.yaml", f"_target_: own.{name}")
    rows = {
        "model=lookup": "pass",
        "model=lookup optimizer.clip=0.1": "pass",
        "model=oneweight optimizer.clip=0.1": "pass",
        "model=conv_bn precision=fp64 optimizer.clip=0.1": "pass",
        "model=tiny_gpt strategy=pipeline optimizer.clip=0.1": "pass",
        "model=tiny_gpt strategy=tensor_parallel optimizer.clip=0.1": "pass",
        "model=tiny_gpt strategy=sharding fault=wrong_owner": "fail",
        "model=simple_net fault=skipped_update": "fail",
        "model=simple_net optimizer.decay=0.9 fault=scheduler_per_rank": "fail",
    }
    on_one_node_and_two(project, rows, "device=cpu")


@pytest.mark.long
def test_master_weights_and_their_clipping_are_checked_on_two_nodes(project):
    # The virtual device refuses further nodes, which might be other machines. This one is not.
    unrefused = "from suite.gate import devices; devices.VIRTUAL = ''; from suite.cli.main import main"
    project.prefix = [sys.executable, "-c", f"import sys; del sys.argv[0]; {unrefused}; main()"]
    rows = {f"precision={precision} amp_level=O2 optimizer.clip=0.1": "pass" for precision in ("fp16", "bf16")}
    on_one_node_and_two(project, rows, "model=tiny_gpt", "device=virtual")
