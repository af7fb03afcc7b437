"""What a model of many small tensors leaves behind."""

import pytest

from tests.store.support import artifacts, check
from tests.support import finding

MANY = """
from paddle import nn

from suite.models.simple_net import SimpleNet


class Many(SimpleNet):
    def network(self):
        return Deep(self.width)


class Deep(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.parts = nn.LayerList(nn.Linear(width, width) for _ in range(1000))

    def forward(self, x):
        for part in self.parts:
            x = x + 0.01 * part(x).tanh()
        return x
"""


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


@pytest.mark.long
def test_2000_tensors_over_10_steps_leave_under_2_7_megabytes_and_are_judged_again(project):
    project.write("many.py", MANY)
    model = "model=simple_net", "model._target_=many.Many", "model.width=10", "steps=10", "device=cpu"
    rows = ["fault=none", "fault=scaled_gradient"]
    good, bad = project.matrix(rows, *model, "timing.enabled=false", "baseline.missing=record").values()
    assert (good["status"], finding(bad, "gradients")["status"], finding(bad, "drift")["status"]) == (
        "pass",
        "fail",
        "fail",
    )
    folders = [
        *(artifacts(project, case["run_id"]) for case in (good, bad)),
        *project.path.glob("outputs/*/sweeps/*/0*"),
    ]
    sizes = list(map(megabytes, folders))
    assert (len(sizes), max(sizes) < 2.7) == (4, True), sizes
    assert check(project, bad["run_id"]).case["findings"] == bad["findings"]


@pytest.mark.long
def test_a_run_against_another_version_is_judged_again_on_that_versions_exact_numbers(project):
    project.write("many.py", MANY.replace("1000", "100"))
    project.commit("Add a model of many tensors")
    project.edit("many.py", "0.01 *", "0.0101 *")
    model = "model=simple_net", "model._target_=many.Many", "model.width=10", "steps=10", "device=cpu"
    case = project.suite("run", *model, "against=HEAD", "timing.enabled=false").case
    assert finding(case, "drift")["status"] == "fail"
    assert check(project, case["run_id"]).case["findings"] == case["findings"]
