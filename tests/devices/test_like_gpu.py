"""Verdicts on the virtual device with all of its switches on, where it has the ways of a GPU."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import explained, finding

QUICK = "steps=2", "timing.enabled=false"
SCRIPT, VISION = ("model=script verify.epochs=0 model.file=" + name for name in ("attending.py", "vision.py"))
FUSED, BF16 = "model=fused model.how=", "precision=bf16 strategy=tensor_parallel"
ON_CPU = "model=conv_bn optimizer=adamw optimizer.weight_decay=0.1 verify.device=cpu"
RIGHT = {
    "attention": SCRIPT,
    "attention with dropout": f"{SCRIPT} 'model.args=\"--dropout 0.25\"'",
    "flashmask with dropout": f"{SCRIPT} 'model.args=\"--flash --dropout 0.25\"'",
    "a vision script": VISION,
    "synchronised norms": "model=conv_bn strategy=sync_batch_norm",
    "a reference on the CPU": ON_CPU,
    "flash attention, which has no float64": f"{FUSED}flash {BF16}",
    "a norm that has no float64": f"{FUSED}norm {BF16}",
    "draws inside kernels": f"{FUSED}recurrent recompute=true",
}
WRONG = {
    "wrong attention": (f"{SCRIPT} 'model.args=\"--wrong\"'", "gradients"),
    "wrong flashmask": (f"{SCRIPT} 'model.args=\"--wrong --flash --dropout 0.25\"'", "gradients"),
    "the same samples": (f"{VISION} 'model.args=\"--unshared\"'", "data"),
    "local statistics": ("model=conv_bn strategy=sync_batch_norm fault=local_batch_norm", "buffers"),
    "a skipped update": (f"{ON_CPU} fault=skipped_update fault.step=1", "update"),
}
OTHERS = {
    "another device's draws": f"{FUSED}recurrent verify.device=cpu",
    "resumed with atomics": f"{FUSED}gathering verify.resume=true",
}


def prepared(project):
    shutil.copytree(Path(__file__).with_name("files"), project.path, dirs_exist_ok=True)
    plan = "{stages: [first, mixer, last], column: [mixer.up], row: [mixer.down]}"
    project.write("suite_conf/model/fused.yaml", f"_target_: fused_models.Fused\nhow: flash\nplan: {plan}\n")
    project.environment["VIRTUAL_LIKE_GPU"] = "all"
    return project


@pytest.fixture(scope="module")
def cases(new_project):
    rows = RIGHT | {name: row for name, (row, _) in WRONG.items()} | OTHERS
    return prepared(new_project()).matrix(rows, "device=virtual", *QUICK)


def assert_verified(case):
    assert case["status"] == "pass", explained(case)
    assert [finding(case, check)["status"] for check in ("gradients", "update")] == ["pass", "pass"]


@pytest.mark.slow
def test_fused_attention_excuses_no_wrong_gradient_and_synchronised_norms_pass(project):
    rows = [WRONG["wrong attention"][0], RIGHT["synchronised norms"]]
    wrong, right = prepared(project).matrix(rows, "device=virtual", *QUICK).values()
    assert (wrong["status"], finding(wrong, "gradients")["status"]) == ("fail", "fail"), explained(wrong)
    assert_verified(right)


@pytest.mark.long
@pytest.mark.parametrize("name", RIGHT)
def test_what_is_right_passes(cases, name):
    assert_verified(cases[name])


@pytest.mark.long
@pytest.mark.parametrize("name", WRONG)
def test_what_is_wrong_fails(cases, name):
    assert finding(cases[name], WRONG[name][1])["status"] == "fail", explained(cases[name])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "check", "why"),
    [("another device's draws", "gradients", "verify.device=shared"), ("resumed with atomics", "resume", "last bits")],
)
def test_what_a_gpu_cannot_repeat_is_no_regression(cases, name, check, why):
    found = finding(cases[name], check)
    assert (cases[name]["status"], found["status"]) == ("error", "inconclusive"), explained(cases[name])
    assert why in found["message"]


@pytest.mark.long
def test_sums_in_another_order_are_no_change(project):
    """With weights that cannot move, nothing that is measured shows the gradients' last bits."""
    given = "run", "device=virtual", "model=fused", "model.how=gathering", "verify.reference=none", *QUICK
    assert prepared(project).suite(*given, "optimizer.lr=1e-12", "baseline.missing=record").status == 0
    found = finding(project.suite(*given, "optimizer.lr=1e-12").case, "drift")
    assert (found["status"], "last bits" in found["message"]) == ("pass", True), found


@pytest.mark.long
def test_a_gpu_build_on_the_cpu_runs_a_script_that_asks_whether_it_has_cuda(project):
    python = os.environ.get("SUITE_TEST_OLD_PYTHON") or pytest.skip("SUITE_TEST_OLD_PYTHON is not set")
    done = prepared(project).suite("run", f"python={python}", "device=auto", *VISION.split(), *QUICK)
    assert_verified(done.case)
