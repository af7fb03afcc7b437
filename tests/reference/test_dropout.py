"""Dropout stays on however the model is cut up, since the reference is given the ranks' masks."""

import pytest

from tests.support import explained, finding

pytestmark = pytest.mark.long

MODELS = """
import paddle
from paddle import nn
from suite import Workload


class Sliced(Workload):
    def network(self):
        return nn.Sequential(
            nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 4), nn.Dropout(0.2, axis=0),
            nn.BatchNorm1D(4), nn.Dropout(0.4, mode="downscale_in_infer"), nn.Linear(4, 2),
        )

    def sample(self, rng):
        return rng.normal(size=4), rng.normal(size=2)

    def loss(self, output, label):
        return (output - label).square().mean()
"""
PLAN = "plan: {column: ['0'], row: ['3'], stages: ['0', '1', '2', '3', '4', '5', '6', '7']}"
FAULTS = """
import sys

seed, restore = paddle.seed, paddle.set_rng_state

def seed_by_rank(number):
    by_fleet = sys._getframe(1).f_code.co_name == "model_parallel_random_seed"
    return seed(number + paddle.distributed.get_rank() * by_fleet)

def not_restored(state, *rest):
    if sys._getframe(1).f_code.co_name != "switch_rng_state_tracker":
        restore(state, *rest)

paddle.seed, paddle.set_rng_state = seed_by_rank, not_restored
"""
HEALTHY = {
    "slices": "model=sliced strategy=tensor_parallel accumulate=2",
    "global batch": "model=sliced strategy=sync_batch_norm accumulate=2 verify.steps=1",
    "recompute": "model=tiny_gpt recompute=true",
    "all": "model=tiny_gpt strategy=hybrid strategy.mp=2 strategy.pp=2 world_size=4 recompute=true verify.resume=true",
    "half": "model=tiny_gpt strategy=pipeline device=virtual precision=bf16",
}
FIXED = "steps=3", "timing.enabled=false"


@pytest.fixture(scope="module")
def project(new_project):
    project = new_project()
    project.write("mine.py", MODELS)
    project.write("suite_conf/model/sliced.yaml", f"_target_: mine.Sliced\n{PLAN}")
    return project


@pytest.fixture(scope="module")
def healthy(project):
    rows = {name: row if "device=" in row else f"{row} device=cpu" for name, row in HEALTHY.items()}
    return project.matrix(rows, *FIXED, "baseline.missing=record")


@pytest.mark.parametrize("name", HEALTHY)
def test_it_is_verified_with_dropout_on(healthy, name):
    case = healthy[name]
    assert case["status"] == finding(case, "gradients")["status"] == "pass", explained(case)
    assert not any("dropout" in note for note in case["notes"])
    assert case["loss_gap"] < (1e-2 if name == "half" else 1e-4), "the perturbed runs have the run's masks too"


def test_a_changed_rate_and_faults_in_paddle_are_caught(project, healthy):
    project.edit("mine.py", "Dropout(0.3)", "Dropout(0.9)")
    changed = project.suite("run", *HEALTHY["slices"].split(), *FIXED, "device=cpu").case
    assert (finding(changed, "gradients")["status"], finding(changed, "drift")["status"]) == ("pass", "fail")

    project.patch_paddle(FAULTS)
    cases = project.matrix({name: HEALTHY[name] for name in ("slices", "recompute")}, *FIXED, "device=cpu")
    assert "each holds whole" in finding(cases["slices"], "gradients")["message"]
    assert "recomputed pass drew other" in finding(cases["recompute"], "gradients")["message"]
    assert {finding(case, "gradients")["status"] for case in cases.values()} == {"fail"}
