"""A workload that breaks its contract is told so in its own terms."""

import pytest

from tests.support import finding

MODEL = """
import numpy as np
from paddle import nn
from suite import Workload


class Mine(Workload):
    def network(self):
        return {network}

    def sample(self, rng):
        return {sample}

    def loss(self, output, label):
        return {loss}
"""
SOUND = {"network": "nn.Linear(4, 1)", "sample": "rng.random(4), rng.random(1)", "loss": "(output - label).mean()"}


def run(project, **changes):
    project.write("mine.py", MODEL.format(**SOUND | changes))
    project.write("suite_conf/model/mine.yaml", "_target_: mine.Mine")
    return project.suite("run", "model=mine", "steps=2", "device=cpu")


@pytest.mark.parametrize(
    ("member", "source", "rule"),
    [
        ("sample", "np.random.random(4), rng.random(1)", "draw from `rng` alone"),
        *(
            pytest.param(*row, marks=pytest.mark.slow)
            for row in [
                ("sample", "rng.random(4), rng.random(2), 1", "return two things"),
                ("sample", "{'text': 'a word'}, 1", "give arrays of numbers"),
                ("sample", "rng.random(rng.integers(1, 9)), 1", "always give the same shapes"),
                ("network", "None", "return a paddle.nn.Layer"),
                ("network", "nn.Tanh()", "have a weight"),
            ]
        ),
    ],
)
def test_a_breach_is_refused_before_training(project, member, source, rule):
    done = run(project, **{member: source})
    assert done.status == 2, done
    assert done.stderr.startswith(f"suite: Mine.{member} must {rule}")


@pytest.mark.slow
def test_a_loss_that_is_not_one_number_is_named(project):
    done = run(project, loss="output - label")
    assert done.status == 1, done
    assert "Mine.loss must return the batch's mean" in finding(done.case, "completion")["message"]
