import re
from pathlib import Path

import pytest

from tests.support import finding

STRATEGIES = ["data_parallel", "sharding", "static_fleet", "tensor_parallel", "pipeline"]
VARIANTS = """
import paddle
from models.forecaster import Forecaster


class RankDependent(Forecaster):
    def loss(self, output, label):
        return super().loss(output, label) * (1 + paddle.distributed.get_rank())


class Broken(Forecaster):
    def network(self):
        return self.no_such_layer
"""


@pytest.fixture(scope="module")
def cases(with_example):
    project = with_example("model")
    project.write("variants.py", VARIANTS)
    project.write("conf/config.yaml", "steps: [of their own Hydra application\n")
    project.write("conf/model/forecaster.yaml", "_target_: not.for.the.suite\n")
    rows = {name: f"model=forecaster strategy={name}" for name in STRATEGIES} | {"built in": "model=mnist_cnn"}
    rows |= {name: f"model=forecaster model._target_=variants.{name}" for name in ("RankDependent", "Broken")}
    return project.matrix(rows, "steps=3")


@pytest.mark.parametrize("name", [*STRATEGIES, "built in"])
def test_own_and_built_in_models_run_beside_own_models_and_conf_folders(cases, name):
    assert cases[name]["status"] == finding(cases[name], "gradients")["status"] == "pass", cases[name]


def test_a_planted_bug_is_placed(cases):
    first = cases["RankDependent"]["findings"][0]
    assert (first["check"], first["status"], first["step"], first["rank"]) == ("loss", "fail", 0, 1)


def test_an_error_shows_the_models_traceback_alone(cases):
    failure = finding(cases["Broken"], "completion")
    assert "no_such_layer" in failure["message"]
    assert {Path(file).name for file in re.findall(r'File "(.*?)"', failure["log"])} == {"variants.py"}
