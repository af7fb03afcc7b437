"""A script that will not stop, and scripts whose steps cannot be seen."""

import pytest

from tests.support import explained, finding

START = """
import paddle
from paddle import nn

net = nn.Linear(2, 1)
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())

def backward():
    net(paddle.randn([4, 2])).square().mean().backward()
"""
ENDINGS = {
    "stubborn": "while True:\n  try:\n    backward(); optimizer.step(); optimizer.clear_grad()\n  except:\n    pass",
    "by hand": "while True:\n  backward(); net.bias.set_value(net.bias - 0.01 * net.bias.grad); net.clear_gradients()",
    "elsewhere": "import subprocess; subprocess.run(['true'])",
    "static": """
paddle.enable_static()
loss = paddle.static.nn.fc(paddle.static.data("x", [4, 2]), 1).mean()
paddle.optimizer.SGD(0.1).minimize(loss)
""",
}


@pytest.fixture(scope="module")
def cases(new_project):
    project = new_project()
    rows = {
        name: f"model.file={project.write(f'{name[:2]}{len(name)}.py', START + text).name}"
        for name, text in ENDINGS.items()
    }
    return project.matrix(rows, "model=script", "strategy=single", "steps=3", "timing.enabled=false")


def test_ranks_that_take_themselves_to_be_alone_do_not_pass(project):
    project.write(
        "alone.py",
        f"import os\nos.environ.update(PADDLE_TRAINERS_NUM='1', PADDLE_TRAINER_ID='0')\n{START}{ENDINGS['stubborn']}",
    )
    case = project.suite("run", "model=script", "model.file=alone.py", "steps=2").case
    assert case["status"] != "pass"
    assert "2 ranks were started" in finding(case, "completion")["message"]


def test_a_bare_except_does_not_keep_a_script_running(cases):
    assert cases["stubborn"]["status"] == "pass", explained(cases["stubborn"])
    assert finding(cases["stubborn"], "completion")["message"] == "every rank took 3 steps"


@pytest.mark.parametrize(
    ("name", "why"),
    [("by hand", "by other means"), ("elsewhere", "without a backward pass"), ("static", "static program")],
)
def test_steps_that_cannot_be_seen_are_no_regression(cases, name, why):
    assert cases[name]["status"] == "error", explained(cases[name])
    assert why in cases[name]["reason"]
