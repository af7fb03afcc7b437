"""Two versions: `against=` and `against_python=`."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from suite.errors import UsageError
from suite.vcs import git
from tests.store.support import TINY
from tests.support import Project, finding

MODEL = """
from suite.models.simple_net import SimpleNet
{imports}


class Mine(SimpleNet):
    def loss(self, output, label):
        return super().loss(output, label) * {factor}
"""
OLD_PYTHON = os.environ.get("SUITE_TEST_OLD_PYTHON")
CASE = [each for each in TINY if not each.startswith("model")]


def add_model(project, name, factor=1, imports=""):
    project.write(f"{name}.py", MODEL.format(factor=factor, imports=imports))
    project.write(f"suite_conf/model/{name}.yaml", f"_target_: {name}.Mine\nwidth: 16\n")


def state(project):
    """All that a checkout could disturb."""
    tracked = {name: (project.path / name).stat().st_mtime_ns for name in project.git("ls-files").split()}
    index = (project.path / ".git/index").read_bytes()
    return tracked, index, [project.git(*shlex.split(asked)) for asked in ("worktree list", "show-ref --head", "diff")]


@pytest.fixture(scope="module")
def gated(new_project):
    project = new_project()
    for name in "same", "edited":
        add_model(project, name)
    add_model(project, "importing", factor="FACTOR", imports="from constants import FACTOR")
    project.write("lib/constants.py", "FACTOR = 1")
    base = project.commit("base")
    project.write("lib/constants.py", "FACTOR = 1.5")
    add_model(project, "added")
    project.commit("add a model")
    add_model(project, "edited", factor=1.5)
    project.write("suite_conf/matrix/mine.yaml", "cases: [model=same, model=edited, model=added, model=importing]")
    project.git("add", "suite_conf")
    before = state(project)
    done = project.suite("gate", "matrix=mine", "against=HEAD~1", *CASE, PYTHONPATH=project.path / "lib")
    return project, done, base, before


def test_unchanged_code_is_identical(gated):
    _, done, base, _ = gated
    assert finding(done.cases[0], "drift")["message"] == "identical to HEAD~1", done
    assert done.cases[0]["baseline"]["commit"] == base


def test_an_uncommitted_edit_is_a_change(gated):
    done = gated[1]
    first = done.cases[1]["findings"][0]
    assert (done.status, first["check"], first["status"], first["step"]) == (1, "drift", "fail", 0), done


def test_the_other_version_imports_its_own_code_from_pythonpath(gated):
    assert finding(gated[1].cases[3], "drift")["status"] == "fail"


def test_a_case_that_the_other_version_lacks_is_new(gated):
    added = gated[1].cases[2]
    assert added["status"] == "pass"
    assert finding(added, "drift")["message"].startswith("the case is new")


def test_the_repository_is_left_as_it_was(gated):
    project, _, _, before = gated
    assert state(project) == before
    project.assert_nothing_left()


def test_an_unknown_ref_is_bad_input(gated):
    done = gated[0].suite("run", "against=1234e56", *TINY)
    assert done.status == 2, done
    assert done.stderr.startswith("suite: 1234e56 is not a commit here.")
    assert "git fetch" in done.stderr


@pytest.mark.parametrize("depth", [["--depth=1"], ["--single-branch"]])
def test_the_advice_brings_a_ref_that_a_clone_lacks(depth, tmp_path):
    origin, clone = Project(tmp_path / "origin"), Project(tmp_path / "clone")
    base = origin.commit("base")
    origin.git("switch", "--quiet", "--create", "feature")
    origin.commit("feature")
    clone.git("clone", "--quiet", *depth, origin.path.as_uri(), ".")

    with pytest.raises(UsageError, match="shallow clone" if "--depth=1" in depth else "not a commit") as refused:
        git.require_commit(clone.path, "origin/main")
    clone.git(*shlex.split(str(refused.value).partition("with: git ")[2]))

    assert git.require_commit(clone.path, "origin/main") == git.require_commit(clone.path, "HEAD~1") == base
    with pytest.raises(UsageError, match="Did you mean origin/main"):
        git.require_commit(clone.path, "main")


@pytest.mark.slow
def test_another_interpreter_runs_the_other_version(project):
    """Its Paddle differs from ours in one function."""
    project.write(
        "build/sitecustomize.py",
        "import paddle\n"
        "real = paddle.nn.functional.cross_entropy\n"
        "paddle.nn.functional.cross_entropy = lambda *given, **named: real(*given, **named) * 1.01\n",
    )
    python = project.write("build/python", f'#!/bin/sh\nPYTHONPATH={project.path}/build exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    done = project.suite("run", "-m", f"against_python={sys.executable},build/python", *TINY)
    same, other = (finding(case, "drift") for case in done.cases)
    assert (done.status, same["status"], other["status"], other["step"]) == (1, "pass", "fail", 0), done
    assert str(python) in other["message"]


@pytest.mark.slow
@pytest.mark.skipif(not OLD_PYTHON, reason="SUITE_TEST_OLD_PYTHON names no interpreter with Paddle 2.6")
def test_an_upgrade_from_paddle_2_moves_only_rounding(project):
    done = project.suite("run", f"against_python={OLD_PYTHON}", *TINY, "baseline.missing=error")
    assert done.status == 0, done
    assert finding(done.case, "drift")["status"] == "pass"
    (baseline,) = done.out.glob("sweeps/*/000/baseline.json")
    assert json.loads(baseline.read_text())["paddle"].startswith("2.6")


@pytest.mark.slow
def test_an_interpreter_without_paddle_is_bad_input(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.path / "bare"], check=True)
    done = project.suite("run", "against_python=bare/bin/python", *TINY)
    assert done.status == 2, done
    assert "bare/bin/python" in done.stderr
