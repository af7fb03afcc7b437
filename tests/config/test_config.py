import re
import shlex

import pytest

from suite.config import tree
from suite.config.composer import Composer
from suite.errors import UsageError
from tests.support import REPOSITORY


@pytest.fixture
def composer(tmp_path):
    return Composer(tree.working(tmp_path))


def cases(composer, typed, multirun=True):
    return [composer.case(each)[0] for each in composer.sweep(shlex.split(typed), multirun)]


def test_only_hydras_public_names_are_used():
    for file in (REPOSITORY / "suite").rglob("*.py"):
        assert not re.search(r"(hydra|omegaconf)[\w.]*(\.| import )_", file.read_text()), file


def test_two_versions_each_keep_their_search_path(tmp_path):
    for name in "ab":
        (tmp_path / name / "suite_conf/model").mkdir(parents=True)
        (tmp_path / name / "suite_conf/model/mine.yaml").write_text(f"_target_: {name}.Model")
    composers = [Composer(tree.working(tmp_path / name)) for name in "ab"]
    assert [each.case(["model=mine"])[0].model.target for each in composers] == ["a.Model", "b.Model"]
    assert "a.Model" in composers[0].shown(["--cfg", "job"], ["model=mine"])
    assert str(tmp_path / "b") in composers[1].shown(["--info", "searchpath"], [])


@pytest.mark.parametrize(
    ("typed", "named"),
    [
        ("model=mnist_cn", "Did you mean mnist_cnn?"),
        ("strategy=Data_Parallel", "Did you mean data_parallel?"),
        ("worldsize=2", "Did you mean world_size?"),
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("model=conv_bn model.sise=8", "Did you mean model.size?"),
        ("compat.gloo_fp16=false", "Did you mean compat.gloo_fp16_sum?"),
        ("+stepz=1", "stepz"),
        ("matrix=smok", "Did you mean smoke?"),
        ("world_size=0", "world_size=0"),
        ("world_size=100 batch_size=100", "limit of 64"),
        ("steps=-1", "steps=-1"),
        ("steps=1000000", "100000"),
        ("steps=many", "steps"),
        ("steps=all", "needs a script"),
        ("verify.every=0", "verify.every"),
        ("steps=1.5", "steps"),
        ("steps=null", "steps"),
        ("timeout=nan", "timeout"),
        ("device=CPU", "Did you mean cpu?"),
        ("precision=fp8", "precision=fp8"),
        ("world_size=4 batch_size=3", "batch_size=3"),
        ("strategy=pipeline batch_size=3", "batch_size=3"),
        ("strategy=hybrid strategy.dp=2 strategy.mp=2 world_size=8", "makes 4 ranks, but world_size=8"),
        ("strategy=hybrid strategy.dp=two", "strategy.dp"),
        ("python=/no/such/python", "python=/no/such/python"),
        ("steps", "steps"),
        ("~steps", "steps is required"),
        ("~model", "model is required"),
        ("optimizer={lrr:1}", "optimizer"),
        ("strategy={dpp:1}", "strategy"),
        ("device=${steps}", "device=10"),
        ("model=tiny_gpt model.plan.divisible.heads=many", "model.plan.divisible.heads"),
        ("+model.plan.rows=[head]", "Did you mean row?"),
        ("launcher.interface=nowhere0", "launcher.interface=nowhere0"),
        ("seed=range(0,1000000000)", "more than 1000 cases"),
        ("seed=range(0,40) steps=range(1,40)", "more than 1000 cases"),
    ],
)
def test_bad_input_is_refused_in_one_line_that_names_it(composer, typed, named):
    with pytest.raises(UsageError) as refusal:
        cases(composer, typed)
    assert named in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_sweep_needs_the_flag(composer):
    with pytest.raises(UsageError, match="-m"):
        cases(composer, "seed=1,2", multirun=False)


@pytest.mark.parametrize("ref", ["HEAD~1", "HEAD^", "1234e56", "0012345", "origin/main@{1}", "true"])
def test_refs_work_as_typed(composer, ref):
    assert cases(composer, shlex.quote(f"against={ref}"))[0].against == ref


@pytest.mark.parametrize("path", ["数据 集", "a,b=c", "it's (new)", "back\\slash", "100%"])
def test_paths_work_as_typed(composer, tmp_path, path):
    assert cases(composer, shlex.quote(f"out={path}"))[0].out == str(tmp_path / path)


def test_overrides_are_laid_over_each_row_of_a_matrix(composer):
    found = cases(composer, "matrix=smoke steps=2", multirun=False)
    assert {case.steps for case in found} == {2}
    assert {"static_fleet", "fp16_allreduce", "auto_pipeline", "sync_batch_norm", "data_parallel", "single"} == {
        case.strategy.name for case in found
    }


def test_a_plan_may_name_layers_by_number(composer):
    assert cases(composer, "model.plan.stages=[0,1]")[0].plan.stages == ["0", "1"]


def test_single_implies_one_rank(composer):
    assert [case.world_size for case in cases(composer, "strategy=single,data_parallel world_size=4")] == [1, 4]


def test_a_baseline_matches_on_numerics_alone(composer):
    def numerics(typed):
        return cases(composer, typed)[0].numerics()

    assert numerics("fault=summed compat.gloo_fp16_sum=false timeout=5 out=x python=python3") == numerics("")
    for typed in "seed=1", "steps=3", "optimizer.lr=0.1", "batch_size=4", "precision=fp64", "accumulate=2":
        assert numerics(typed) != numerics("")


@pytest.mark.long
def test_every_shipped_option_composes(composer):
    for group in "optimizer", "launcher", "fault":
        for option in composer.options(group):
            assert cases(composer, f"{group}={option}")
    for matrix in composer.options("matrix"):
        assert cases(composer, f"matrix={matrix}")
