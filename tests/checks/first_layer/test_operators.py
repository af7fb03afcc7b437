"""From the layer to the operator: between builds, against a stored baseline, in an evaluation, and for a NaN."""

import subprocess
import sys

import pytest

from tests.support import explained

pytestmark = pytest.mark.slow

SCRIPT = """
import numpy as np
import paddle
from paddle import nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x, size):
        hidden = nn.functional.gelu(self.up(x)) + paddle.full([8], -np.inf).exp()
        output = self.down(hidden.tanh())
        return output if self.training else output / size


paddle.seed(1)
net, size = Net(), paddle.full([1], 2.0)
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
data = np.random.default_rng(0).normal(size=[8, 4]).astype("float32")
for batch in paddle.io.DataLoader(data, batch_size=4):
    net(batch, size).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
net.eval()
scores = net(paddle.to_tensor(data), size)
paddle.metric.accuracy(paddle.concat([scores, -scores], 1), paddle.zeros([8, 1], "int64"))
"""
ROW = "model=script strategy=single steps=2 device=cpu timing.enabled=false model.file="
EDITS = {
    "rescaled": ("output / size", "output * size"),
    "size": ("[1], 2.0", "[1], 3.0"),
    "scored": ("[scores, -scores]", "[scores - 9, -scores]"),
    "nan": ("hidden.tanh()", "hidden.sqrt().tanh()"),
    "nan_backward": ("hidden.tanh()", "(hidden * 0).sqrt().tanh()"),
}
FORWARD = "paddle._C_ops.gelu = lambda x, *rest, gelu=paddle._C_ops.gelu, **options: gelu(x, True)"
BACKWARD = """
def tanh(x, *rest, tanh=paddle._C_ops.tanh, **options):
    if not x.stop_gradient:
        (x := x.clone()).register_hook(lambda gradient: paddle.to_tensor(gradient.numpy() * 1.01))
    return tanh(x)
paddle._C_ops.tanh = tanh
"""


def line_of(text):
    return next(number for number, line in enumerate(SCRIPT.splitlines(), 1) if text in line)


@pytest.fixture(scope="module")
def sites(new_project):
    project, rows = new_project(), {name: f"{ROW}{name}.py" for name in EDITS}
    for name in EDITS:
        project.write(f"{name}.py", SCRIPT)
    project.commit("Begin")
    project.matrix({name: rows[name] for name in ("rescaled", "size", "scored")}, "baseline.missing=record")
    for name, edit in EDITS.items():
        project.edit(f"{name}.py", *edit)
    cases = project.matrix(rows)
    assert all(case["findings"][0]["site"] for case in cases.values()), list(map(explained, cases.values()))
    return {name: case["findings"][0]["site"] for name, case in cases.items()}


def test_a_stored_baselines_commit_shows_the_operator_and_the_change(sites):
    site = sites["rescaled"]
    assert (site["operator"], site["operator_shapes"], site["evaluation"]) == ("multiply", [[8, 1], [1]], True)
    assert "the other version calls divide" in site["operator_evidence"] and "+        return output" in site["changes"]


@pytest.mark.parametrize(("name", "phase"), [("size", "data"), ("scored", "loss")])
def test_an_evaluation_that_alone_differs_is_blamed_at_its_own_call(sites, name, phase):
    assert (sites[name]["phase"], sites[name]["called"]) == (phase, f"{name}.py:{line_of('scores =')}")


@pytest.mark.parametrize(("name", "phase"), [("nan", "forward"), ("nan_backward", "backward")])
def test_the_first_nan_is_traced_past_a_mask(sites, name, phase):
    site = sites[name]
    assert (site["operator"], site["phase"]) == ("sqrt", phase)
    assert site["operator_called"] == f"{name}.py:{line_of('self.down(hidden')}"


@pytest.mark.long
@pytest.mark.parametrize(("operator", "fault"), [("gelu", FORWARD), ("tanh", BACKWARD)], ids=["forward", "backward"])
def test_between_builds_a_script_shows_the_difference_with_paddle_alone(project, operator, fault):
    project.write("train.py", SCRIPT)
    project.write("new/sitecustomize.py", f"import paddle\n{fault}")
    new = project.write("new/python", f'#!/bin/sh\nPYTHONPATH="{project.path}/new" exec "{sys.executable}" "$@"\n')
    new.chmod(0o755)
    done = project.suite("run", *f"{ROW}train.py".split(), f"python={new}", f"against_python={sys.executable}")
    site = done.case["findings"][0]["site"]
    assert (done.status, site["operator"], site["script"] in done.stdout) == (1, operator, True), done
    assert site["script"], site
    shown = [subprocess.run([each, site["script"]], capture_output=True, text=True) for each in (new, sys.executable)]
    assert [each.returncode for each in shown] == [1, 0], shown
    assert "relative error" in shown[0].stdout
