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
TRAIN = """
import sys, unittest

def train(steps=99):
    for _ in range(steps):
        backward(); optimizer.step(); optimizer.clear_grad()
"""
UNITTEST = (
    TRAIN
    + """
class Job(unittest.TestCase):
    def test_a(self):
        {}
    def test_b(self):
        {}
    def test_c(self):
        train()
unittest.main()
"""
)
PYTEST = (
    TRAIN
    + """
def test_a(): assert {} == 1
def test_b(): train()
if __name__ == "__main__":
    import pytest
    sys.exit(pytest.main([__file__, "-c", "/dev/null", "-p", "no:cacheprovider"]))
"""
)
COUNTING = (
    TRAIN
    + """
failed = []
for test in lambda: 1 / {}, train:
    try:
        test()
    except Exception as error:
        failed.append(error)
if failed:
    sys.exit(1)
"""
)
FAILED = {
    "assertion": (UNITTEST.format("self.assertEqual(1, 2)", "train()"), "test_a failed: AssertionError: 1 != 2"),
    "subtest": (UNITTEST.format("with self.subTest(): {}[0]\n        train()", "pass"), "KeyError: 0"),
    "pytest": (PYTEST.format(2), "test_a failed: assert 2 == 1"),
    "own count": (COUNTING.format(0), "failed was [ZeroDivisionError"),
    "after the last step": (TRAIN + "train(3); assert False, 'too inaccurate'", "too inaccurate"),
}
SOUND = {
    "sound unittest": UNITTEST.format("train()", "self.trained"),
    "sound pytest": PYTEST.format(1),
    "sound count": COUNTING.format(1),
    "failed until done": TRAIN + "status = 1\ntry:\n  train(); status = 0\nfinally:\n  sys.exit(status)",
}
ENDINGS |= SOUND | {name: text for name, (text, _) in FAILED.items()}
ENDINGS["fails later"] = UNITTEST.format("train()", "self.assertEqual(1, 2)")


@pytest.fixture(scope="module")
def cases(new_project):
    project = new_project()
    rows = {
        name: f"model.file={project.write(name.replace(' ', '_') + '_script.py', START + text).name}"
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
    [("by hand", "by other means"), ("elsewhere", "without a backward pass"), ("static", "no program that trains")],
)
def test_steps_that_cannot_be_seen_are_no_regression(cases, name, why):
    assert cases[name]["status"] == "error", explained(cases[name])
    assert why in cases[name]["reason"]


@pytest.mark.parametrize("name", FAILED)
def test_stopping_a_script_does_not_hide_that_it_failed(cases, name):
    assert cases[name]["status"] == "fail", explained(cases[name])
    assert FAILED[name][1] in finding(cases[name], "completion")["message"]


@pytest.mark.parametrize("name", SOUND)
def test_what_a_script_makes_of_being_stopped_is_no_failure(cases, name):
    assert finding(cases[name], "completion")["status"] == "pass", explained(cases[name])


def test_an_assertion_that_the_stop_may_have_broken_is_neither_a_pass_nor_a_regression(cases):
    assert cases["fails later"]["status"] == "error"
    assert "test_b failed" in cases["fails later"]["reason"]
