"""Changes to a script that `drift` must tell apart, gated as the starter workflow would, in one sweep."""

import pytest

from tests.support import explained, finding

SCRIPT = """
import os

import paddle
from paddle import nn

paddle.distributed.init_parallel_env()
paddle.seed(1 + paddle.distributed.get_rank())
layers = nn.Linear(8, 16), nn.BatchNorm1D(16, momentum=0.9), nn.Tanh(), nn.Linear(16, 4)
net = paddle.DataParallel(nn.Sequential(*layers))
optimizer = paddle.optimizer.Adam(0.001, parameters=net.parameters())
for step in range(20):
    inputs = paddle.randn([32, 8])
    loss = (net(inputs) - inputs[:, :4]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
"""
UNSEEDED = "paddle.seed(1 + paddle.distributed.get_rank())", "paddle.seed(int.from_bytes(os.getrandom(3), 'big'))"
FASTER = "Adam(0.001", "Adam(0.1"
LATE = "    optimizer.step()", "    optimizer.set_lr(0.001 if step < 16 else 0.00085)\n    optimizer.step()"
CHANGES = {
    "seed": ([UNSEEDED], "fail", "was a seed dropped?"),
    "momentum": ([("momentum=0.9", "momentum=0.1")], "fail", "the buffer 1._"),
    "late": ([LATE], "fail", "0.85 times"),
    "halved": ([(".square().mean()", ".square().mean() / 2")], "fail", "every gradient is 0.5 times what it was"),
    "data": ([("[32, 8])", "[32, 8]) + 1")], "fail", "fed other data"),
    "rounding": ([(".square().mean()", ".square().mean() * 3.3 / 3.3 * 1.7 / 1.7")], "pass", "rounding only"),
    "unseeded-faster": ([FASTER], "fail", "by more than repeats differ"),
}


@pytest.fixture(scope="module")
def cases(new_project):
    project = new_project()
    for name in CHANGES:
        project.write(f"{name}.py", SCRIPT.replace(*UNSEEDED) if name.startswith("unseeded") else SCRIPT)
    rows = {
        name: f"model=script model.file={name}.py steps={20 if name in ('late', 'rounding') else 3}" for name in CHANGES
    }
    project.write("suite_conf/matrix/rows.yaml", f"cases: {list(rows.values())}")
    project.commit("Begin")
    for name, (edits, _, _) in CHANGES.items():
        for edit in edits:
            project.edit(f"{name}.py", *edit)
    rows["rounding"] += " memory.threshold=10"
    return project.matrix(rows, "against=HEAD", "device=cpu", "timing.enabled=false")


@pytest.mark.parametrize("name", CHANGES)
def test_the_change_is_named(cases, name):
    _, status, words = CHANGES[name]
    assert cases[name]["status"] == finding(cases[name], "drift")["status"] == status, explained(cases[name])
    assert words in finding(cases[name], "drift")["message"]


def test_a_late_change_fails_at_its_step(cases):
    assert finding(cases["late"], "drift")["step"] == 16


def test_a_pass_says_what_was_loosened_in_vain_and_what_did_not_run(cases):
    assert any("by 1,000%" in each for each in cases["rounding"]["warnings"])
    assert "resume" in cases["rounding"]["unchecked"]
