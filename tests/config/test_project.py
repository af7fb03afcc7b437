"""`project.yaml` sets any key for every case, beneath what is typed."""

import subprocess

import pytest

from suite.config import tree
from suite.config.composer import Composer
from suite.errors import UsageError
from suite.gate import against

NESTED = """
steps: 3
timing: {enabled: false}
optimizer:
  lr: 5e-2
  options: {beta1: 0.5}
data: {name: text, root: /data/语料 1.txt}
launcher: {name: launch}
model:
  args: --lr 0.1 --name "a, b" --path 'c:\\d'
  environment: {MODE: fast}
"""
DOTTED = """
steps: 3
timing.enabled: false
optimizer.lr: 5e-2
optimizer.options.beta1: 0.5
data.name: text
data.root: /data/语料 1.txt
launcher.name: launch
model.args: --lr 0.1 --name "a, b" --path 'c:\\d'
model.environment.MODE: fast
"""
SCRIPT = "model=script", "model.file=train.py"


@pytest.mark.parametrize("text", [NESTED, DOTTED], ids=["nested", "dotted"])
def test_it_sets_the_keys_of_every_group(compose, text):
    (case,) = compose({"project.yaml": text}, *SCRIPT)
    assert (case.steps, case.timing.enabled, case.launcher.name) == (3, False, "launch")
    assert (case.optimizer.lr, case.optimizer.options["beta1"], case.optimizer.options["beta2"]) == (0.05, 0.5, 0.999)
    assert (case.data.name, case.data.root) == ("text", "/data/语料 1.txt")
    assert case.model.options["args"] == """--lr 0.1 --name "a, b" --path 'c:\\d'"""
    assert case.environment == {"MODE": "fast"}


def test_rows_and_typed_overrides_outrank_it(compose):
    files = {"project.yaml": NESTED, "matrix/mine.yaml": "cases: [steps=4 optimizer.lr=0.2]"}
    (case,) = compose(files, "matrix=mine", "steps=5", "data=mnist", "launcher=auto")
    assert (case.steps, case.optimizer.lr, case.data.name, case.launcher.name) == (5, 0.2, "mnist", "auto")


def test_a_typed_command_or_script_takes_the_place_of_its_own(compose):
    (case,) = compose({"project.yaml": "model: {file: a.py, args: -x}"}, "model=script", "model.command=sh b.sh")
    assert [case.model.options[key] for key in ("command", "file", "args")] == ["sh b.sh", None, None]
    (case,) = compose({"project.yaml": "model.command: sh b.sh"}, *SCRIPT)
    assert [case.model.options[key] for key in ("command", "file")] == [None, "train.py"]


def test_a_case_goes_without_the_keys_that_only_other_options_have(compose):
    (case,) = compose({"project.yaml": NESTED}, "optimizer=sgd")
    assert (case.optimizer.lr, case.optimizer.options) == (0.05, {})
    assert "args" not in case.model.options


@pytest.mark.parametrize(
    "text",
    [
        "optimizer: sgd\nmodel: script\nmodel.file: train.py",
        "defaults: [{override /optimizer: sgd}, {model: script}, _self_]\nmodel: {file: train.py}",
    ],
)
def test_it_chooses_options(compose, text):
    (case,) = compose({"project.yaml": text})
    assert (case.optimizer.name, case.model.options["file"]) == ("SGD", "train.py")
    (case,) = compose({}, "optimizer=adam", "model=simple_net")
    assert (case.optimizer.name, case.model.name) == ("Adam", "simple_net")


@pytest.mark.parametrize("text", ["", "# steps: 20", "timing:\n  # enabled: false\noptimizer:\n  # lr: 1"])
def test_one_that_sets_nothing_changes_nothing(compose, text):
    assert compose({}) == compose({"project.yaml": text})


@pytest.mark.parametrize("name", ["project.yml", "Project.YAML", "project.yaml.txt", "../Suite-Conf/project.yaml"])
def test_it_is_read_as_people_save_it(compose, name):
    (case,) = compose({"README": "", name: "# 项目\r\noptimizer:\r\n  lr: 0.5\r\n".encode("utf-8-sig")})
    assert case.optimizer.lr == 0.5


def test_it_holds_under_config_dir_whose_own_comes_first(compose):
    compose({"project.yaml": "steps: 3\nseed: 4"})
    (case,) = compose({"model/mine.yaml": "_target_: mine.Mine"}, "model=mine", config_dir="other")
    assert (case.steps, case.seed) == (3, 4)
    (case,) = compose({"project.yml": "seed: 5"}, config_dir="other")
    assert (case.steps, case.seed) == (3, 5)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"project.yaml": "optimizer.lrr: 1"}, "optimizer.lrr is not a config key. Did you mean optimizer.lr?"),
        ({"project.yaml": "step: 1"}, "step is not a config key. Did you mean steps?"),
        ({"project.yaml": "model: {arg: x}"}, "model.arg is not a config key"),
        ({"project.yaml": "steps=3"}, "steps=3 is not a config key"),
        ({"project.yaml": "steps: many"}, "steps=many is neither a whole number nor all"),
        ({"project.yaml": "optimizer: lamb"}, "optimizer=lamb does not exist"),
        ({"project.yaml": "matrix: gate"}, "matrix is not a key of a case"),
        ({"project.yaml": "- steps: 3"}, "not a list"),
        ({"project.yaml": "steps: 3\nsteps: 4"}, "duplicate key steps"),
        ({"project.yaml": "timing.steps: 3\ntiming: {steps: 4}"}, "timing.steps is set twice"),
        ({"project.yaml": "steps: 3", "project.yml": "steps: 4"}, "steps is set in both"),
        ({"projects.yaml": "steps: 3"}, "is never read"),
        ({"config.yaml": "steps: 3"}, "is never read"),
    ],
)
def test_a_mistake_is_refused_with_the_files_name(compose, files, said):
    with pytest.raises(UsageError) as refusal:
        compose(files)
    assert said in str(refusal.value)
    assert all(name in str(refusal.value) for name in files)


@pytest.mark.parametrize(("then", "rate"), [("optimizer.lr: 0.5", 0.5), ("optimizer: [", None)])
def test_each_version_reads_its_own(compose, tmp_path, tmp_path_factory, then, rate):
    (tmp_path / "suite_conf").mkdir()
    (tmp_path / "suite_conf/project.yaml").write_text(then)
    for command in "init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm base":
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    (ours,) = compose({"project.yaml": "optimizer.lr: 0.25"}, "against=HEAD")
    scratch = tmp_path_factory.mktemp("checkouts")
    (theirs,) = against.find([ours], ["against=HEAD"], Composer(ours.tree), None, scratch).paired.values()
    assert (ours.optimizer.lr, theirs.case and theirs.case.optimizer.lr) == (0.25, rate)
    assert rate or "project.yaml cannot be read" in theirs.absence.why


def test_the_self_test_keeps_its_own_models(compose, tmp_path):
    compose({"project.yaml": "model: script\nmodel.file: train.py\ntimeout: 7"})
    case, _ = Composer(tree.working(tmp_path)).for_built_in_cases().case([])
    assert (case.model.name, case.timeout) == ("mnist_cnn", 7)
