"""The search itself, through real git, with answers that need no training."""

import subprocess
import sys

import pytest

from suite.errors import UsageError
from suite.schema.verdict import CaseVerdict, Finding, Origin
from suite.tools.bisect import commits
from suite.tools.bisect.probe import Symptom, symptoms
from suite.tools.bisect.search import Interpreters
from tests.support import Project, wait_for

SEARCHES = [
    (1, set(), [1]),
    (7, set(), [7]),
    (5, {2, 3}, [5]),
    (5, {3, 4, 5}, [3, 4, 5, 6]),
    (4, {1, 2, 3, 4, 5, 6}, [1, 2, 3, 4, 5, 6, 7]),
]


def marker(names, culprit, skipped):
    return lambda name: "skip" if names.index(name) in skipped else "bad" if names.index(name) >= culprit else "good"


@pytest.fixture
def repository(tmp_path):
    project = Project(tmp_path / "work")
    return project, [project.commit(str(number)) for number in range(8)]


@pytest.mark.parametrize(("culprit", "skipped", "expected"), SEARCHES)
def test_commits(repository, tmp_path, culprit, skipped, expected):
    project, made = repository
    with commits.between(made[0], made[-1], [], project.path, tmp_path) as candidates:
        assert candidates.search(marker(made, culprit, skipped)) == [made[number] for number in expected]
    assert not (project.path / ".git/worktrees").exists() and not (tmp_path / "bisect").exists()


@pytest.mark.parametrize(("culprit", "skipped", "expected"), SEARCHES)
def test_interpreters(tmp_path, culprit, skipped, expected):
    pythons = [str(tmp_path / f"python{number}") for number in range(8)]
    for python in pythons:
        (tmp_path / python).symlink_to(sys.executable)
    found = Interpreters(pythons, [], tmp_path).search(marker(pythons, culprit, skipped))
    assert found == [pythons[number] for number in expected]


def test_neighbours_need_no_probe(repository, tmp_path):
    project, made = repository
    with commits.between("HEAD~1", "HEAD", [], project.path, tmp_path) as candidates:
        assert candidates.search(pytest.fail) == [made[-1]]


def test_a_culprit_on_a_merged_branch(repository, tmp_path):
    project, made = repository
    project.git("switch", "--quiet", "--create", "side", made[2])
    project.write("fault", "")
    culprit = project.commit("fault")
    project.commit("after it")
    project.git("switch", "--quiet", "main")
    project.git("merge", "--quiet", "--no-edit", "side")
    with commits.between(made[0], "HEAD", [], project.path, tmp_path) as candidates:
        found = candidates.search(
            lambda each: "bad" if (candidates.prepare(each).workdir / "fault").exists() else "good"
        )
    assert found == [culprit]


def test_gits_own_variables_do_not_turn_it_on_the_users_tree(repository, tmp_path, monkeypatch):
    project, made = repository
    project.write("notes", "unsaved")
    monkeypatch.setenv("GIT_DIR", str(project.path / ".git"))
    monkeypatch.setenv("GIT_WORK_TREE", str(project.path))
    with commits.between(made[0], "HEAD", [], project.path, tmp_path) as candidates:
        candidates.prepare(made[3])
    assert project.git("rev-parse", "HEAD") == made[-1] and (project.path / "notes").exists()


def test_each_probe_gets_its_commits_submodule_and_absolute_paths(repository, tmp_path):
    project, lib, made = repository[0], Project(tmp_path / "lib"), []
    lib.commit("empty")
    project.git("-c", "protocol.file.allow=always", "submodule", "add", "--quiet", str(lib.path), "lib")
    for name in "old", "new":
        project.write(f"lib/{name}.txt", name)
        project.git("-C", "lib", "add", "--all")
        project.git("-C", "lib", "commit", "--quiet", "--message", name)
        made.append(project.commit(name))
    typed = f"model.args=--config={project.path}/lib/old.txt {project.path}/untracked"
    with commits.between(*made, [typed], project.path, tmp_path) as candidates:
        for commit, names in (made[1], ["new.txt", "old.txt"]), (made[0], ["old.txt"]):
            probe = candidates.prepare(commit)
            assert sorted(path.name for path in (probe.workdir / "lib").iterdir()) == names
        assert probe.arguments[0] == f"model.args=--config={probe.workdir}/lib/old.txt {project.path}/untracked"


def test_a_killed_search_leaves_no_worktree(repository, tmp_path):
    project, made = repository
    code = f"""
import os, pathlib
from suite.tools.bisect import commits
with commits.added(pathlib.Path.cwd(), "{made[1]}", pathlib.Path("{tmp_path}/bisect")):
    print(os.listdir(".git/worktrees"), flush=True)
    os.kill(os.getpid(), 9)
"""
    assert (
        "bisect" in subprocess.run([sys.executable, "-c", code], cwd=project.path, capture_output=True).stdout.decode()
    )
    wait_for(lambda: not (project.path / ".git/worktrees").exists(), 15)


@pytest.mark.parametrize(
    ("refs", "message"),
    [(("HEAD", "HEAD~2"), "GOOD comes first"), (("HEAD", "main"), "same commit"), (("v9", "HEAD"), "not a commit")],
)
def test_ends_that_make_no_range_are_refused(repository, tmp_path, refs, message):
    with pytest.raises(UsageError, match=message), commits.between(*refs, [], repository[0].path, tmp_path):
        pass


def test_code_comes_from_the_worktree_and_data_stays_put(tmp_path):
    inside = tmp_path / "sub"
    typed = [f"model.file={tmp_path}/train.py", "data.root=../photos", "python=venv/python", "python=python3", "seed=1"]
    assert [commits.moved(each, inside, tmp_path) for each in typed] == [
        *("model.file=../train.py", f"data.root={tmp_path}/photos", f"python={inside}/venv/python"),
        *("python=python3", "seed=1"),
    ]


def case(source="version", crash="", **statuses):
    findings = [Finding("completion", "fail", crash)] if crash else []
    statuses = {"gradients": "pass", "drift": "pass", "step_time": "pass"} | statuses
    findings += [Finding(check, status, "") for check, status in statuses.items()]
    return CaseVerdict("net", "single", 1, "cpu", "fail", "", findings=findings, baseline=Origin(source, "good"))


@pytest.mark.parametrize(
    ("symptom", "seen", "mark"),
    [
        (Symptom("wrong"), case(gradients="fail"), "bad"),
        (Symptom("wrong"), case(drift="fail"), "good"),
        (Symptom("wrong"), case(gradients="inconclusive", drift="fail"), "skip"),
        (Symptom("wrong"), case(crash="rank 0: KeyError: 1"), "skip"),
        (Symptom("broken", "KeyError"), case(crash="rank 1: KeyError: 1"), "bad"),
        (Symptom("broken", "KeyError"), case(crash="rank 0: SyntaxError: x"), "skip"),
        (Symptom("changed"), case(drift="fail"), "bad"),
        (Symptom("changed"), case(step_time="fail"), "good"),
        (Symptom("changed"), case(drift="fail", gradients="fail"), "skip"),
        (Symptom("changed"), case("run", drift="fail"), "skip"),
        (Symptom("slower"), case(step_time="fail", drift="fail"), "bad"),
        (Symptom("slower"), case(step_time="inconclusive"), "skip"),
    ],
)
def test_only_the_symptom_counts(symptom, seen, mark):
    assert symptom.answer(seen).mark == mark


def test_the_gravest_symptom_comes_first():
    assert symptoms(case(step_time="fail", drift="fail")) == [Symptom("changed"), Symptom("slower")]
    assert symptoms(case(gradients="fail", drift="fail")) == [Symptom("wrong")]
