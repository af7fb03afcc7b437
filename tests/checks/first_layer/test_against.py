"""One change after another to a script and to a model, each traced to its layer and its line, in one sweep."""

import json

import pytest

from tests.support import explained

pytestmark = pytest.mark.long

NETWORK = """
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute


class Gate(nn.Layer):
    def forward(self, x):
        return x * x.tanh()


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8, epsilon=1e-5)
        self.up, self.gate = nn.Linear(8, 8), Gate()

    def forward(self, x):
        hidden = self.up(self.norm(x)).sigmoid()
        return x + recompute(self.gate, hidden, preserve_rng_state=False)


def network():
    head = nn.Linear(8, 4, bias_attr=nn.initializer.Constant(0.0))
    return nn.Sequential(("stem", nn.Linear(8, 8)), ("blocks", nn.Sequential(Block(), Block())), ("head", head))
"""
SCRIPT = f"""{NETWORK}

paddle.seed(1)
net = network()
optimizer = paddle.optimizer.Adam(0.001, parameters=net.parameters())
print("started", file=open(__file__ + ".log", "a"))
for step in range(9):
    inputs = paddle.randn([16, 8])
    loss = (net(inputs) - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
"""
MODEL = f"""{NETWORK}

from suite import Workload


class Model(Workload):
    def network(self):
        return network()

    def sample(self, rng):
        return rng.normal(size=8), rng.normal(size=4)

    def loss(self, output, label):
        return (output - label).square().mean()
"""
EPSILON = "epsilon=1e-5", "epsilon=9e-4"
LATE = "    inputs =", "    net.blocks[1].norm._epsilon = 1e-5 if step < 2 else 9e-4\n    inputs ="
ALLERGIC = "net = network()", "net = network()\nassert '_suite_constructed' not in vars(net)"
CHANGES = {
    "epsilon": ([EPSILON], "blocks.0.norm", "forward"),
    "between": ([(".sigmoid()", ".tanh()")], "blocks.0", "forward"),
    "recomputed": ([("x * x.tanh()", "x * x.tanh().detach()")], "blocks.1.gate", "backward"),
    "late": ([LATE], "blocks.1.norm", "forward"),
    "initialiser": ([("Constant(0.0)", "Constant(0.1)")], "head", "weights"),
    "data": ([("[16, 8])", "[16, 8]) * 2")], None, "data"),
    "loss": ([(".mean()", ".mean() / 2")], None, "loss"),
    "rate": ([("Adam(0.001", "Adam(0.002")], None, "exchange or update"),
}


@pytest.fixture(scope="module")
def project(new_project):
    return new_project()


@pytest.fixture(scope="module")
def cases(project):
    edits = {name: each[0] for name, each in CHANGES.items()} | {"unwatchable": [EPSILON, ALLERGIC], "same": []}
    rows = {name: f"model=script model.file={name}.py strategy=single" for name in edits}
    for name in edits:
        project.write(f"{name}.py", SCRIPT)
    project.write("staged.py", MODEL)
    plan = {"stages": ["stem", "blocks.*", "head"]}
    project.write("suite_conf/model/staged.yaml", json.dumps({"_target_": "staged.Model", "plan": plan}))
    rows["staged"], edits["staged"] = "model=staged strategy=pipeline", [("Block(), Block()", "Block(), late()")]
    edits["staged"].append(
        ("def network():", "def late():\n    (b := Block()).norm._epsilon = 9e-4\n    return b\n\n\ndef network():")
    )
    project.write("suite_conf/matrix/rows.yaml", json.dumps({"cases": list(rows.values())}))
    project.commit("Begin")
    for name, own in edits.items():
        for edit in own:
            project.edit(f"{name}.py", *edit)
    return project.matrix(rows, "against=HEAD", "device=cpu", "steps=3", "timing.enabled=false")


@pytest.mark.parametrize("name", CHANGES)
def test_the_layer_is_named(cases, name):
    first = cases[name]["findings"][0]
    assert (first["check"], first["layer"], first["site"]["phase"]) == ("drift", *CHANGES[name][1:]), first


@pytest.mark.parametrize(
    ("name", "operator", "line"),
    [
        ("epsilon", "layer_norm", "self.norm(x)"),
        ("between", "tanh", "self.norm(x)"),
        ("recomputed", "multiply", "x * x.tanh()"),
        ("data", "scale", "inputs ="),
        ("loss", "div_scale", "loss ="),
        ("rate", None, None),
    ],
)
def test_the_operator_is_named(cases, name, operator, line):
    site = cases[name]["findings"][0]["site"]
    assert (site["operator"], site["operator_called"]) == (operator, f"{name}.py:{line_of(line)}" if line else ""), site


def line_of(text):
    return next(number for number, line in enumerate(SCRIPT.splitlines(), 1) if text in line)


def test_its_lines_are_the_users_and_the_change_is_shown(cases):
    site = cases["epsilon"]["findings"][0]["site"]
    assert site["layer_class"] == "LayerNorm"
    assert site["defined"] == f"epsilon.py:{line_of('nn.LayerNorm')}"
    assert site["called"] == f"epsilon.py:{line_of('self.norm(x)')}"
    assert "\n-        self.norm = nn.LayerNorm(8, epsilon=1e-5)\n+" in site["changes"]


def test_a_model_in_stages_goes_by_the_names_that_it_has_alone(cases):
    first = cases["staged"]["findings"][0]
    assert first["layer"] == "blocks.1.norm", explained(cases["staged"])
    assert "+def late():" in first["site"]["changes"]


def test_a_repeat_that_crashes_leaves_the_verdict_alone(cases):
    first = cases["unwatchable"]["findings"][0]
    assert (cases["unwatchable"]["status"], first["check"], first["site"]) == ("fail", "drift", None)
    assert first["message"] == cases["epsilon"]["findings"][0]["message"]


def test_the_repeats_writes_do_not_reach_the_tree(project, cases):
    assert cases["same"]["status"] == "pass"
    assert not list(project.path.glob("*.log"))


def test_the_stored_run_keeps_it(project, cases):
    done = project.suite("check", cases["epsilon"]["run_id"])
    assert done.status == 1, done
    assert "First layer that differs: blocks.0.norm (LayerNorm)" in done.stdout
