"""Changes that a gate once passed because it never compared them. One sweep, as the starter workflow runs it."""

import json

import pytest

from tests.support import explained, finding

SCRIPT = """
import sys
from pathlib import Path

import numpy as np
import paddle

SCALE = 1.0
{prologue}
paddle.seed(0)
net = paddle.nn.Linear(4, 1)
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
{resume}
while True:
    (net(paddle.ones([2, 4]) * SCALE) ** 2).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    {save}
"""
CACHING = """
cache = Path(__file__).parent / "cache/{name}.npy"
if not cache.exists():
    np.save(cache, SCALE)
SCALE = float(np.load(cache))
"""
RESUMING = {
    "resume": "if Path('cache/{name}.pdparams').exists(): net.set_state_dict(paddle.load('cache/{name}.pdparams'))",
    "save": "paddle.save(net.state_dict(), 'cache/{name}.pdparams')",
}
ROWS = {
    "cached": "model.file=cached.py discard_writes=false",
    "discarded": "model.file=discarded.py",
    "resuming": "model.file=resuming.py discard_writes=false",
    "resuming again": "model.file=resuming.py seed=1 discard_writes=false",
    "absolute": "model.file=absolute.py model.args={home}/scale.txt",
    "renamed": "model.file=before.py",
    "edited row": "model.file=plain.py model.args=1",
    "broken": "model.file=broken.py",
    "model": "model=slow_cache strategy=data_parallel",
}
SLOW_CACHE = """
import time
from pathlib import Path

from suite.models.simple_net import SimpleNet


class Mine(SimpleNet):
    def sample(self, rng):
        cache = Path("cache/slow.txt")
        if not cache.exists():
            with cache.open("x") as file:
                time.sleep(0.3)
                file.write("whole")
        assert cache.read_text() == "whole"
        return super().sample(rng)
"""


def script(name, prologue="", resume="", save=""):
    parts = {"prologue": prologue, "resume": resume, "save": save}
    return SCRIPT.format(**{key: part.format(name=name) for key, part in parts.items()})


def write_matrix(project, rows):
    lines = [f"model=script strategy=single {row.format(home=project.path)}" for row in rows]
    project.write("suite_conf/matrix/gate.yaml", json.dumps({"cases": lines}))


@pytest.fixture(scope="module")
def gated(new_project):
    project = new_project()
    project.write(".gitignore", "cache/\n")
    project.write("cache/data.txt", "shared")
    project.write("scale.txt", "1")
    project.write("slow_cache.py", SLOW_CACHE)
    project.write("suite_conf/model/slow_cache.yaml", "_target_: slow_cache.Mine\nwidth: 16\n")
    project.write("cached.py", script("cached", CACHING))
    project.write("discarded.py", script("discarded", **RESUMING))
    project.write("resuming.py", script("resuming", **RESUMING))
    project.write("absolute.py", script("", "SCALE = float(Path(sys.argv[1]).read_text())"))
    project.write("broken.py", script("", "import no_such_module"))
    for name in "before", "plain":
        project.write(f"{name}.py", script(""))
    write_matrix(project, [*ROWS.values(), "model.file=dropped.py"])
    project.commit("base")

    project.git("mv", "before.py", "after.py")
    for name in "cached.py", "after.py":
        project.edit(name, "SCALE = 1.0", "SCALE = 2.0")
    project.write("scale.txt", "2")
    project.edit("broken.py", "import no_such_module", "")
    write_matrix(project, [row.replace("before", "after").replace("args=1", "args=2") for row in ROWS.values()])
    project.commit("change")
    quick = "steps=2", "timing.enabled=false", "device=cpu"
    done = project.suite("run", "matrix=gate", "against=HEAD~1", *quick, XDG_CACHE_HOME=project.path.parent / "cache")
    assert done.status == 1, done
    return project, done, dict(zip(ROWS, done.cases, strict=True))


@pytest.mark.parametrize("row", ["cached", "absolute", "renamed", "edited row"])
def test_the_change_fails_drift(gated, row):
    drift = finding(gated[2][row], "drift")
    assert drift["status"] == "fail", explained(gated[2][row])
    assert ("settings differ" in drift["message"]) == (row == "edited row")


def test_the_command_that_reproduces_an_edited_row_names_its_matrix(gated):
    assert ["matrix=gate" in gated[2][row]["command"] for row in ("edited row", "cached")] == [True, False]


def test_ranks_do_not_race_to_fill_a_models_cache(gated):
    case = gated[2]["model"]
    assert (case["status"], case["written"]) == ("pass", ["cache/slow.txt"]), explained(case)


def test_only_the_candidates_writes_are_real(gated):
    project, _, cases = gated
    assert {path.name for path in (project.path / "cache").iterdir()} == {"data.txt", "cached.npy", "resuming.pdparams"}
    for row, discarded in ("resuming", False), ("discarded", True):
        case = cases[row]
        assert finding(case, "drift")["brief"] == "identical", explained(case)
        assert (case["written"], case["writes_discarded"]) == ([f"cache/{row}.pdparams"], discarded)
    project.assert_nothing_left()


def test_resuming_from_an_earlier_runs_checkpoint_is_red_with_a_hint(gated):
    first = gated[2]["resuming again"]["findings"][0]
    assert first["status"] == "fail"
    assert "cache/resuming.pdparams, left by an earlier run" in first["message"]


def test_a_case_that_the_other_version_cannot_run_is_not_judged(gated):
    case = gated[2]["broken"]
    assert case["status"] == "error" and "no_such_module" in case["reason"]


def test_a_dropped_row_is_named(gated):
    done = gated[1]
    assert done.verdict["lost"] == ["script single x1 model.file=dropped.py"]
    assert "dropped.py" in done.stdout and "dropped.py" in (done.out / "report.md").read_text()
