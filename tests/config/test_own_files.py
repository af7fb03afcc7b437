"""The user's own YAML files, as people name and save them."""

import pytest

from suite.errors import UsageError
from suite.workloads import components

MODEL = "# 模型\n_target_: mine.Mine\nwidth: 3\n"


@pytest.mark.parametrize("config_dir", [None, "my conf"])
def test_the_users_file_wins_over_the_built_in_of_its_name(compose, config_dir):
    files = {
        "model/simple_net.yaml": MODEL,
        "matrix/smoke.yaml": "cases: [model=simple_net]",
        "config.yaml": "of: another application",
    }
    (case,) = compose(files, "matrix=smoke", config_dir=config_dir)
    assert case.model.target == "mine.Mine"


@pytest.mark.parametrize("ending", [".yml", ".YAML", ".Yml", ".yaml.txt"])
def test_a_file_is_read_under_any_usual_ending(compose, ending):
    files = {
        f"matrix/smoke{ending}": "cases: ['model=glob(mi*)']",
        f"model/mine{ending}": MODEL,
        f"optimizer/adam{ending}": "defaults: [sgd, _self_]\nlr: 0.25",
    }
    (case,) = compose(files, "matrix=smoke")
    assert (case.model.target, case.optimizer.lr) == ("mine.Mine", 0.25)


def test_two_files_of_one_name_must_agree(compose):
    assert compose({"model/mine.yaml": MODEL, "model/mine.yml": MODEL}, "model=mine")
    with pytest.raises(UsageError, match=r"Both .*mine\.yaml and .*mine\.yml exist"):
        compose({"model/mine.yml": MODEL.replace("3", "4")}, "model=mine")


@pytest.mark.parametrize("typed", ["model=模型", "model=模型,mnist_cnn", "model='模型'", "matrix=矩阵"])
def test_names_may_be_in_any_script(compose, typed):
    files = {"model/模型.yaml": MODEL, "matrix/矩阵.yaml": "cases: [model=模型 model.width=宽]"}
    assert compose(files, typed)[0].model.name == "模型"


def test_a_byte_order_mark_crlf_and_a_heading_change_nothing(compose):
    text = "---\r\n# 模型\r\n# @package _global_\r\nmodel:\r\n  _target_: mine.Mine\r\nsteps: 3\r\n"
    assert compose({"model/mine.yaml": text.encode("utf-8-sig")}, "model=mine")[0].steps == 3


def test_a_matrix_may_have_keys_of_its_own(compose, monkeypatch):
    monkeypatch.setenv("SEED", "7")
    matrix = "common: steps=3\ncases:\n  - ${matrix.common} seed=${oc.env:SEED}"
    (case,) = compose({"matrix/mine.yaml": matrix}, "matrix=mine")
    assert (case.steps, case.seed) == (3, 7)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("matrix/mine.yaml", "steps: 3\ncases: [seed=1]", "`steps` beside `cases`"),
        ("matrix/mine.yaml", "step: 3\ncases: [seed=1]", "`step` beside `cases`"),
        ("matrix/mine.yaml", "optimizer.lr: 3\ncases: [seed=1]", "`optimizer.lr` beside `cases`"),
        ("matrix/mine.yaml", "cases:\n  - data.root=${HOME}/data", "write ${oc.env:HOME}"),
        ("matrix/mine.yaml", "cases:\n  - seed=${nowhere}", "nowhere"),
        ("matrix/mine.yaml", "cases:\n  - seed=${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"),
        ("matrix/mine.yaml", "cases:\n  - seed=${", "mine.yaml"),
        ("matrix/mine.yaml", "- seed=1", "matrix"),
        ("matrix/mine.yaml", "", "needs `cases`"),
        ("model/mine.yaml", MODEL.encode("gbk"), "mine.yaml is not UTF-8"),
        ("model/mine.yaml", MODEL.encode("utf-16"), "mine.yaml is not UTF-8"),
        ("model/mine.yaml", "width: 3".encode("utf-16-le"), "mine.yaml cannot be read as UTF-8"),
        ("model/mine.yaml", "a: [1\nb: 2", "mine.yaml cannot be read"),
    ],
)
def test_a_mistake_in_a_file_is_named_in_one_line(compose, name, content, said):
    with pytest.raises(UsageError) as refusal:
        compose({name: content}, name.partition(".")[0].replace("/", "="))
    assert said in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_copied_option_whose_class_has_moved_is_told_a_remedy_that_works(compose):
    (old,) = compose({"strategy/mine.yaml": "_target_: suite.strategies.eager.Gone\ndp: 2"}, "strategy=mine")
    with pytest.raises(UsageError, match=r"defaults: \[THAT_OPTION, _self_\]"):
        components.build("strategy", old.strategy)
    (new,) = compose({"strategy/mine.yaml": "defaults: [data_parallel, _self_]\ndp: 2"}, "strategy=mine")
    assert new.strategy.target == compose({})[0].strategy.target
