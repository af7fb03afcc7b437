"""Which case of the other version each of ours meets. Real repositories and real Hydra, and no training."""

import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.config import tree
from suite.config.composer import Composer
from suite.errors import UsageError
from suite.gate import against
from suite.gate.against import Identity, pair
from suite.store import baseline_files
from suite.vcs import git
from tests.records import baseline_of, healthy
from tests.support import Project

SCRIPT = "".join(f"line_{number} = {number}\n" for number in range(20))
LOCAL = "-c", "protocol.file.allow=always"


@pytest.fixture
def repository(tmp_path):
    return Project(tmp_path / "repository")


def matrix(project, *rows, name="gate"):
    project.write(f"suite_conf/matrix/{name}.yaml", json.dumps({"cases": rows}))


def found(project, *asked):
    asked = [*(asked or ["matrix=gate"]), "against=HEAD"]
    composer = Composer(tree.working(project.path))
    cases = [composer.case(each)[0] for each in composer.sweep(asked, True)]
    return against.find(cases, asked, composer, None, Path(tempfile.mkdtemp(dir=project.temporary)))


def test_the_other_version_runs_its_own_matrix(repository):
    matrix(repository, "optimizer.lr=0.001", "optimizer.lr=0.1", "world_size=4 seed=3")
    repository.commit("base")
    matrix(repository, "optimizer.lr=0.5", "optimizer.lr=1e-3", "strategy=single")
    others = found(repository)
    assert [others.paired[number].case.optimizer.lr for number in (0, 1)] == [0.1, 0.001]
    assert others.paired[2].absence.new
    assert (others.lost, others.problems) == (["mnist_cnn data_parallel x4 seed=3"], [])


def test_a_lost_case_whose_baseline_file_remains_is_a_problem(repository):
    matrix(repository, "seed=0", "seed=1")
    repository.commit("base")
    matrix(repository, "seed=0")
    (repository.path / "kept").mkdir()
    _, (path, _) = (
        baseline_files.write(repository.path / "kept", baseline_of(healthy(f"seed={seed}"))) for seed in (0, 1)
    )
    (problem,) = found(repository, "matrix=gate", "baseline.dir=kept").problems
    assert "seed=1" in problem and str(path) in problem


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize("asked", ["matrix=nightly", "model=script model.file=tools/fit.py"])
def test_renames_are_followed(repository, staged, asked):
    repository.write("train.py", SCRIPT)
    rest = [f"model=script model.file=never_changed_{number}.py" for number in range(2)]
    matrix(repository, "model=script model.file=train.py", *rest)
    repository.commit("base")
    for name in "train.py", "suite_conf/matrix/gate.yaml":
        (repository.path / name).unlink()
    repository.write("tools/fit.py", SCRIPT + "changed = True\n")
    repository.write(
        "suite_conf/matrix/nightly.yaml", json.dumps({"cases": ["model=script model.file=tools/fit.py", *rest]})
    )
    if staged:
        repository.git("add", "--all")
    status = repository.git("status", "--porcelain")
    others = found(repository, *asked.split())
    theirs = others.paired[0]
    assert (theirs.case.model.options["file"], theirs.renamed) == ("train.py", {"model.file": "tools/fit.py"})
    assert (theirs.absence, others.lost, repository.git("status", "--porcelain")) == (None, [], status)


def test_a_renamed_model_is_followed(repository):
    repository.write("suite_conf/model/old.yaml", "_target_: mine.Mine\n")
    repository.commit("base")
    repository.git("mv", "suite_conf/model/old.yaml", "suite_conf/model/new.yaml")
    assert found(repository, "model=new").paired[0].renamed == {"model.name": "new"}


@pytest.mark.parametrize(
    ("asked", "then", "new"),
    [
        ("model=mine", None, True),
        ("model=script model.file=train.py", None, True),
        ("matrix=gate", None, False),
        ("model=mine", "_target_: [", False),
        ("model=mine model.depth=2", "_target_: mine.Mine", False),
    ],
)
def test_a_case_is_new_only_if_the_other_version_lacks_it(repository, asked, then, new):
    matrix(repository, "model=mine")
    if then:
        repository.write("suite_conf/model/mine.yaml", then)
    repository.commit("base")
    repository.write("suite_conf/model/mine.yaml", "_target_: mine.Mine\ndepth: 1\n")
    repository.write("train.py", SCRIPT)
    assert found(repository, *asked.split()).paired[0].absence.new == new


def test_tracked_data_is_the_commits_own(repository):
    repository.write("data/text.txt", "old")
    repository.commit("base")
    repository.write("data/text.txt", "new")
    theirs = found(repository, "data=text", "data.root=data").paired[0].case
    assert Path(theirs.data.root, "text.txt").read_text() == "old"


@pytest.fixture
def nested(repository, tmp_path):
    """A repository whose submodule `lib` has a submodule, both since bumped."""
    inner, lib = Project(tmp_path / "inner"), Project(tmp_path / "lib")
    inner.write("train.py", "old")
    inner.commit("old")
    lib.write(".gitignore", "*.bin")
    lib.commit("empty")
    lib.git(*LOCAL, "submodule", "add", "--quiet", str(inner.path), "inner")
    lib.commit("old")
    repository.commit("empty")
    repository.git(*LOCAL, "submodule", "add", "--quiet", "--name", "by.name", str(lib.path), "lib")
    repository.git(*LOCAL, "submodule", "update", "--quiet", "--init", "--recursive")
    repository.commit("base")
    repository.write("lib/inner/train.py", "new")
    repository.write("lib/weights.bin", "data")
    for folder in "lib/inner", "lib":
        repository.git("-C", folder, "commit", "--quiet", "--all", "--message", "new")
    return repository


def test_submodules_are_checked_out_from_local_objects(nested):
    asked = "model=script", "model.file=lib/inner/train.py"
    root = Path(found(nested, *asked).paired[0].case.tree.root)
    assert [(root / "lib" / name).read_text() for name in ("inner/train.py", "weights.bin")] == ["old", "data"]
    nested.git("rm", "--quiet", "--force", "lib")
    assert Path(found(nested, *asked).paired[0].case.tree.root, "lib/inner/train.py").read_text() == "old"


def test_a_submodule_whose_commit_is_not_here_is_no_new_case(nested):
    nested.git("update-index", "--cacheinfo", f"160000,{'1' * 40},lib")
    nested.git("commit", "--quiet", "--message", "a commit that was never fetched")
    absence = found(nested, "model=script", "model.file=lib/inner/train.py").paired[0].absence
    assert not absence.new and f"lib fetch origin {'1' * 40}" in absence.why


def test_gits_refusal_of_a_strangers_repository_is_passed_on(repository, monkeypatch):
    with pytest.raises(UsageError, match="is not in a git repository"):
        git.require_commit(repository.path, "HEAD")
    repository.commit("base")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with pytest.raises(UsageError, match=r"dubious ownership.*--add safe\.directory"):
        git.require_commit(repository.path, "HEAD")


ROWS = st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xyz")), max_size=6).map(
    lambda drawn: [Identity((model, "single", "1"), lr, frozenset([model, lr])) for model, lr in drawn]
)


@given(ROWS, ROWS)
def test_pairing_leaves_over_only_what_has_no_like(ours, theirs):
    pairs = pair(dict(enumerate(ours)), theirs)
    assert len(set(pairs.values())) == len(pairs)
    assert all(ours[mine].title == theirs[their].title for mine, their in pairs.items())
    new = {row.title for number, row in enumerate(ours) if number not in pairs}
    assert not new & {row.title for number, row in enumerate(theirs) if number not in pairs.values()}
    equal = sum(min(ours.count(row), theirs.count(row)) for row in set(ours))
    assert sum(ours[mine] == theirs[their] for mine, their in pairs.items()) == equal
