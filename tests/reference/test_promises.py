"""The reference follows what a case promises."""

import pytest

from tests.support import explained, finding

pytestmark = pytest.mark.slow

MODELS = """
import os
import numpy as np
import paddle
from paddle import nn
from suite import Workload


class Detector(Workload):
    \"\"\"Divides by the mean number of positives over the ranks, as detection losses do.\"\"\"

    def network(self):
        return nn.Linear(4, 3)

    def sample(self, rng):
        return rng.normal(size=4), (rng.random(3) < 0.5).astype(np.float32)

    def loss(self, output, label):
        positives = label.sum() + len(label)
        paddle.distributed.all_reduce(positives)
        return (output - label).square().sum() / (positives / paddle.distributed.get_world_size())


class BiasBeforeNorm(Detector):
    def network(self):
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1D(3), nn.Dropout(0.5))

    def loss(self, output, label):
        return (output - label).square().mean()


class Layers(Workload):
    \"\"\"Functions that Paddle 3 has lost in static programs, and labels that have no axis of their own.\"\"\"

    def network(self):
        encoder = nn.TransformerEncoderLayer(4, 2, 8)
        return nn.Sequential(encoder, nn.Flatten(), nn.Sigmoid(), nn.Linear(12, 3))

    def sample(self, rng):
        return rng.normal(size=(3, 4)), rng.integers(3)

    def loss(self, output, label):
        return nn.functional.cross_entropy(output, label) + output.abs().sum(1).log1p().mean()


class Idle(Workload):
    \"\"\"One frozen weight, and one that nothing uses.\"\"\"

    sample, loss = Layers.sample, Layers.loss

    def network(self):
        net = nn.Sequential(nn.Flatten(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 3))
        net[1].weight.trainable = False
        net[2].unused = nn.Linear(2, 2)
        return net


class OnlyOnRanks(Layers):
    def loss(self, output, label):
        assert "PADDLE_TRAINER_ID" in os.environ
        return super().loss(output, label)


class Noisy(Layers):
    def loss(self, output, label):
        return super().loss(output + paddle.randn(output.shape), label)


class NumpyNoise(Layers):
    def loss(self, output, label):
        return super().loss(output + paddle.to_tensor(np.random.normal(size=output.shape), "float32"), label)
"""
ROWS = {
    "per shard": "model=detector",
    "global": "model=detector verify.reference=global_batch",
    "none": "model=detector verify.reference=none",
    "none, wrong": "model=detector verify.reference=none fault=bypassed",
    "noise": "model=bias_before_norm strategy=sync_batch_norm",
    "dropout": "model=bias_before_norm world_size=3",
    "late": "model=bias_before_norm verify.steps=1 fault=flipped_bit",
    "static": "model=layers strategy=static_fleet",
    "stages": "model=layers strategy=pipeline",
    "idle, static": "model=idle strategy=static_fleet",
    "idle, engine": "model=idle strategy=auto_pipeline",
    "broken reference": "model=onlyonranks",
    "random": "model=noisy",
    "random, stages": "model=noisy strategy=pipeline",
    "numpy, stages": "model=numpynoise strategy=pipeline",
}


@pytest.fixture(scope="module")
def cases(new_project):
    project = new_project()
    project.write("mine.py", MODELS)
    project.write("suite_conf/model/detector.yaml", "_target_: mine.Detector")
    project.write("suite_conf/model/bias_before_norm.yaml", "_target_: mine.BiasBeforeNorm")
    for name in "Layers", "Idle", "OnlyOnRanks", "Noisy", "NumpyNoise":
        plan = "plan: {stages: ['0', '1', '2', '3']}"
        project.write(f"suite_conf/model/{name.lower()}.yaml", f"_target_: mine.{name}\n{plan}")
    return project.matrix(ROWS, "steps=4", "device=cpu", "timing.enabled=false")


def test_a_collective_in_the_loss_is_named_until_the_reference_takes_the_global_batch(cases):
    assert cases["per shard"]["status"] == "error"
    assert "all_reduce at mine.py:" in finding(cases["per shard"], "gradients")["message"]
    assert finding(cases["global"], "gradients")["status"] == "pass", explained(cases["global"])


def test_with_no_reference_digests_still_catch_ranks_that_drift_apart(cases):
    assert (cases["none"]["status"], finding(cases["none"], "gradients")["status"]) == ("pass", "skipped")
    assert finding(cases["none, wrong"], "replicas")["step"] == 1


def test_a_bias_before_a_norm_holds_only_noise_and_passes(cases):
    assert cases["noise"]["status"] == "pass", explained(cases["noise"])


def test_dropout_stays_on_where_the_reference_can_draw_the_same_masks(cases):
    assert (cases["dropout"]["status"], cases["dropout"]["notes"]) == ("pass", []), explained(cases["dropout"])
    assert cases["noise"]["notes"] == []
    assert "dropout off" in cases["static"]["notes"][0]


@pytest.mark.parametrize("name", ["static", "stages", "idle, static", "idle, engine", "random", "random, stages"])
def test_ordinary_layers_labels_and_noise_are_verified(cases, name):
    assert cases[name]["status"] == finding(cases[name], "gradients")["status"] == "pass", explained(cases[name])


def test_noise_that_the_reference_cannot_repeat_is_no_failure_and_no_pass(cases):
    assert cases["numpy, stages"]["status"] == "error"
    assert "draws random numbers" in cases["numpy, stages"]["reason"]


def test_a_reference_that_fails_holds_up_no_rank_and_blames_none(cases):
    assert cases["broken reference"]["status"] == "error"
    assert "raised AssertionError" in cases["broken reference"]["reason"]


def test_steps_beyond_verify_steps_are_still_checked_by_digest(cases):
    assert (cases["late"]["findings"][0]["check"], cases["late"]["findings"][0]["step"]) == ("replicas", 2)
