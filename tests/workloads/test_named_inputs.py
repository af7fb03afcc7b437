"""Models whose inputs are dicts or tuples, and vary in length."""

import shutil

import pytest

from tests.support import REPOSITORY, explained, finding

pytestmark = pytest.mark.long

IN_ORDER = """
import reviews

class InOrder(reviews.Reviews):
    def collate(self, samples):
        inputs, labels = super().collate(samples)
        return (inputs["tokens"], inputs["mask"]), labels
"""
HEALTHY = {
    "keywords": "strategy=data_parallel accumulate=2",
    "stages": "strategy=pipeline",
    "slices": "strategy=tensor_parallel",
    "static": "strategy=static_fleet model.pad_to=12",
    "engine": "strategy=auto_pipeline model.pad_to=12",
    "in order": "strategy=pipeline model._target_=in_order.InOrder",
}


@pytest.fixture(scope="module")
def cases(new_project):
    project = new_project()
    shutil.copytree(REPOSITORY / "examples/named_inputs", project.path, dirs_exist_ok=True)
    project.write("in_order.py", IN_ORDER)
    rows = HEALTHY | {"varying": "strategy=static_fleet", "wrong": "strategy=pipeline fault=wrong_layer"}
    return project.matrix(rows, "model=reviews", "steps=3")


@pytest.mark.parametrize("name", HEALTHY)
def test_gradients_are_verified(cases, name):
    assert cases[name]["status"] == finding(cases[name], "gradients")["status"] == "pass", explained(cases[name])


def test_a_static_program_needs_fixed_shapes(cases):
    assert cases["varying"]["status"] == "unsupported"
    assert "pad to a fixed length" in cases["varying"]["reason"]


def test_a_wrong_layer_is_caught_through_them(cases):
    assert finding(cases["wrong"], "loss")["status"] == "fail"
