"""A new Paddle build that is the same in ranks and reference: only a baseline can show what moved."""

import sys

import pytest

from tests.support import finding

SCALED = """
for layer in paddle.nn.Linear, paddle.nn.Conv2D:
    layer.forward = lambda self, x, original=layer.forward: {}
"""
OTHER_ROUNDING = SCALED.format("original(self, x) * 3 / 3")
WRONG_KERNEL = SCALED.format("original(self, x) * 1.001")
JITTER = """
import random, time

def step(self, original=paddle.optimizer.Adam.step):
    time.sleep(random.SystemRandom().choice([0, 0.002, 0.02]))
    original(self)

paddle.optimizer.Adam.step = step
"""


@pytest.mark.long
def test_rounding_passes_as_rounding_and_a_wrong_kernel_is_a_change(project):
    sweep = "run", "-m", "model=mnist_cnn,tiny_gpt", "device=cpu", "timing.enabled=false"
    assert project.suite(*sweep, "baseline.missing=record").status == 0
    for source, status, answer in (OTHER_ROUNDING, 0, "rounding only"), (WRONG_KERNEL, 1, "changed"):
        project.patch_paddle(source)
        done = project.suite(*sweep)
        assert done.status == status, done
        for case in done.cases:
            assert finding(case, "drift")["message"].startswith(answer)
            assert finding(case, "gradients")["status"] == "pass"


@pytest.mark.long
@pytest.mark.timed
def test_jitter_that_both_versions_meet_is_no_failure(project):
    project.patch_paddle(JITTER)
    done = project.suite("run", f"against_python={sys.executable}", "steps=2", "device=cpu", "timing.budget=15")
    assert done.status == 0, done
    assert finding(done.case, "step_time")["interval"]


@pytest.mark.long
@pytest.mark.timed
def test_alternating_whole_launches_also_finds_a_slowdown(project):
    slow = "fault=slow", "fault.share=5", "timing.concurrent=false"
    done = project.suite("run", f"against_python={sys.executable}", *slow, "steps=2", "device=cpu")
    assert (done.status, done.case["findings"][0]["check"]) == (1, "step_time"), done


@pytest.mark.long
@pytest.mark.timed
def test_a_stored_baseline_finds_a_large_slowdown(project):
    assert project.suite("run", "device=cpu", "baseline.missing=record").status == 0
    done = project.suite("run", "device=cpu", "fault=slow", "fault.share=30", "timing.steps=5")
    assert (done.status, done.case["findings"][0]["check"]) == (1, "step_time"), done
