import pytest
import yaml

from tests.support import Project, finding

WRITTEN = {
    "my_model.py",
    "suite_conf/model/my_model.yaml",
    "suite_conf/matrix/gate.yaml",
    "suite_conf/project.yaml",
    ".github/workflows/paddle-gate.yml",
}


def files_in(folder):
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    return {name for name in names if not name.startswith(".git/")}


@pytest.fixture
def bare(tmp_path):
    return Project(tmp_path / "新 project")


def test_it_writes_at_the_top_of_the_repository(bare):
    bare.commit("Begin")
    done = Project(bare.path / "deep").suite("init")
    assert done.status == 0
    assert files_in(bare.path) == WRITTEN
    workflow = yaml.safe_load((bare.path / ".github/workflows/paddle-gate.yml").read_text())
    assert any("suite gate matrix=gate" in step.get("run", "") for step in workflow["jobs"]["gate"]["steps"])


def test_it_overwrites_nothing(bare):
    bare.write("my_model.py", "mine")
    (bare.path / "suite_conf/matrix").mkdir(parents=True)
    (bare.path / "suite_conf/matrix/gate.yaml").symlink_to("elsewhere.yaml")
    done = bare.suite("init")
    assert done.status == 0
    assert "kept  my_model.py" in done.stdout
    assert (bare.path / "my_model.py").read_text() == "mine"
    assert files_in(bare.path) == WRITTEN - {"suite_conf/matrix/gate.yaml"}


def test_a_file_in_a_folders_place_is_named(bare):
    bare.write("suite_conf", "")
    done = bare.suite("init")
    assert done.status == 2
    assert "suite_conf" in done.stderr


@pytest.mark.long
def test_the_starter_passes_and_then_catches_a_change(project):
    project.suite("init")
    gate = "gate", "matrix=gate", "timing.enabled=false"
    recorded = project.suite(*gate, "baseline.missing=record")
    assert recorded.status == 0, recorded

    project.edit("my_model.py", "nn.Tanh()", "nn.ReLU()")
    changed = project.suite(*gate)
    assert changed.status == 1
    assert [finding(case, "drift")["status"] for case in changed.cases] == ["fail", "fail"]
