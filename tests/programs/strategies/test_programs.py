"""Paddle's five reference programs, through Paddle's own machinery."""

import os

import pytest

from tests.support import explained, finding

PAIRS = [
    "model=simple_net strategy=static_fleet",
    "model=mnist_relu_cnn strategy=fp16_allreduce",
    "model=pipeline_mlp strategy=auto_pipeline",
    "model=conv_bn strategy=sync_batch_norm batch_size=5",
    "model=mnist_cnn strategy=data_parallel",
]
FLEET = "model=simple_net model.width=32 strategy=static_fleet"
REWRITES = {
    f"{FLEET} strategy.fuse_all_reduce=true": "fuse_all_reduce",
    f"{FLEET} strategy.gradient_merge=true optimizer.clip=0.1 optimizer.decay=0.9 verify.resume=true": "gradient_merge",
    f"{FLEET} strategy.recompute=true": "recompute",
    f"{FLEET} strategy.passes=[fuse_elewise_add_act]": "fuse_elewise_add_act",
}
UNSUPPORTED = {
    f"{FLEET} strategy.passes=[build_cinn]": "build_cinn",
    "strategy=fp16_allreduce precision=fp64": "float32",
    "strategy=sync_batch_norm": "no batch norm",
    "strategy=auto_pipeline world_size=4": "two ranks",
    "strategy=auto_pipeline optimizer.weight_decay=0.1": "weight decay",
}
FP16_SUM = "model=mnist_relu_cnn strategy=fp16_allreduce compat.gloo_fp16_sum=false"
FP16_FLAG = f"{FLEET} strategy.fp16_allreduce=true"
ORIGINAL_LOSS = "model=conv_bn strategy=sync_batch_norm model.original_loss=true"


@pytest.fixture(scope="module")
def cases(new_project):
    broken = [f"{pair} fault=wrong_layer" for pair in PAIRS]
    rows = [*PAIRS, *broken, *REWRITES, *UNSUPPORTED, FP16_SUM, FP16_FLAG, ORIGINAL_LOSS]
    return new_project().matrix(rows, "steps=3", "device=cpu", "timing.enabled=false")


@pytest.mark.parametrize("pair", PAIRS)
def test_it_passes_with_gradients_and_update_verified(cases, pair):
    assert cases[pair]["status"] == "pass", explained(cases[pair])
    assert {finding(cases[pair], check)["status"] for check in ("loss", "gradients", "update")} == {"pass"}
    assert 0 <= cases[pair]["loss_gap"] < 1e-2


@pytest.mark.parametrize("pair", PAIRS)
def test_it_goes_red_when_a_layer_computes_something_else(cases, pair):
    found = finding(cases[f"{pair} fault=wrong_layer"], "gradients")
    assert (found["status"], found["step"]) == ("fail", 0)


@pytest.mark.parametrize("pair", PAIRS[:3])
def test_inference_is_compared(cases, pair):
    assert finding(cases[pair], "inference")["status"] == "pass"
    assert finding(cases[f"{pair} fault=wrong_layer"], "inference")["status"] == "fail"


def test_the_engines_saved_model_is_reloaded_and_compared(cases):
    findings = cases[f"{PAIRS[2]} fault=wrong_layer"]["findings"]
    assert {"prediction", "reloaded prediction"} <= {
        each["tensor"] for each in findings if each["check"] == "inference"
    }


def test_running_statistics_are_compared(cases):
    assert finding(cases[PAIRS[3]], "buffers")["status"] == "pass"
    assert finding(cases[f"{PAIRS[3]} fault=wrong_layer"], "buffers")["status"] == "fail"


@pytest.mark.parametrize("row", REWRITES)
def test_an_option_really_changes_the_program(cases, row):
    assert cases[row]["status"] == "pass", explained(cases[row])
    assert finding(cases[row], "rewrite")["message"].startswith(REWRITES[row])


@pytest.mark.parametrize("row", UNSUPPORTED)
def test_what_cannot_work_says_why(cases, row):
    assert cases[row]["status"] == "unsupported"
    assert UNSUPPORTED[row] in cases[row]["reason"]


@pytest.mark.parametrize("row", [FP16_SUM, FP16_FLAG])
def test_paddles_float16_faults_are_red_at_step_0(cases, row):
    assert finding(cases[row], "completion")["status"] == "pass"
    assert finding(cases[row], "gradients")["status"] == "fail"
    assert (cases[row]["status"], cases[row]["findings"][0]["step"]) == ("fail", 0)


def test_upstreams_batch_norm_loss_is_inconclusive(cases):
    assert (cases[ORIGINAL_LOSS]["status"], finding(cases[ORIGINAL_LOSS], "gradients")["status"]) == (
        "error",
        "inconclusive",
    )


@pytest.mark.long
def test_resnet50_passes_and_can_fail(project):
    rows = [f"strategy={name}" for name in ("static_fleet", "data_parallel", "static_fleet fault=wrong_layer")]
    found = project.matrix(rows, "model=resnet50", "steps=2", "device=cpu", "timing.enabled=false")
    assert [finding(case, "gradients")["status"] for case in found.values()] == ["pass", "pass", "fail"]


@pytest.mark.long
@pytest.mark.parametrize("matrix", ["smoke", "parallel"])
def test_paddle_2_6_passes_under_an_interpreter_that_has_nothing_else(project, matrix):
    if not (python := os.environ.get("SUITE_TEST_OLD_PYTHON")):
        pytest.skip("SUITE_TEST_OLD_PYTHON is not set")
    deep = project.temporary / ("too long for a socket " * 5)
    deep.mkdir()
    done = project.suite("run", f"matrix={matrix}", f"python={python}", "steps=3", "device=cpu", TMPDIR=deep)
    assert done.status == 0, done
    assert "Paddle 2.6.2" in done.stdout
    run = [case for case in done.cases if case["status"] != "unsupported"]
    assert len(done.cases) - len(run) == {"smoke": 0, "parallel": 5}[matrix]
    assert {finding(case, "gradients")["status"] for case in run} == {"pass"}
