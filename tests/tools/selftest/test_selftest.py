import re
from dataclasses import replace

import pytest

from suite.schema.verdict import CaseVerdict, Finding
from suite.tools.selftest.trials import Trial, score
from tests.records import composed
from tests.support import finding

PASSED = CaseVerdict("mnist_cnn", "data_parallel", 2, "cpu", "pass", "suite run")


def failed(check, step):
    return replace(PASSED, status="fail", findings=[Finding(check, "fail", "wrong", step)])


@pytest.mark.parametrize(
    ("check", "faulty", "control", "answer"),
    [
        (None, failed("gradients", 1), PASSED, "caught"),
        (None, failed("gradients", 2), PASSED, "LATE"),
        (None, PASSED, PASSED, "MISSED"),
        (None, failed("memory", None), PASSED, "MISSED"),
        (None, failed("gradients", 1), failed("loss", 0), "FALSE ALARM"),
        (None, replace(PASSED, status="unsupported"), PASSED, "not run"),
        ("step_time", replace(PASSED, findings=[Finding("step_time", "inconclusive", "noisy")]), PASSED, "undecided"),
    ],
)
def test_scoring(check, faulty, control, answer):
    trial = Trial("a fault", check, (composed("fault=bypassed"), ""), (composed(), ""))
    assert score(trial, faulty, control).answer == answer


@pytest.mark.parametrize(
    ("check", "gap", "by_loss"),
    [("gradients", 2e-5, True), ("gradients", 0.0, False), ("gradients", None, None), ("completion", None, True)],
)
def test_comparing_losses_has_missed_only_what_it_was_tried_on(check, gap, by_loss):
    trial = Trial("a fault", None, (composed("fault=bypassed"), ""), (composed(), ""))
    assert score(trial, replace(failed(check, 1), loss_gap=gap), PASSED).by_loss is by_loss


INTO_PADDLE = """
def step(self, original=paddle.optimizer.Adam.step):
    if os.environ.get("PADDLE_TRAINER_ID") and self._accumulators:
        for moment in self._accumulators["moment2"].values():
            moment.scale_(1.01)
    original(self)

paddle.optimizer.Adam.step = step
"""


def test_a_fault_injected_into_paddle_itself_is_caught_where_it_begins(project):
    project.patch_paddle(INTO_PADDLE)
    done = project.suite("run", "steps=3", "device=cpu")
    assert done.status == 1, done
    assert (done.case["findings"][0]["check"], done.case["findings"][0]["step"]) == ("update", 1)
    assert finding(done.case, "gradients")["status"] == "pass"


@pytest.mark.long
@pytest.mark.timed
def test_every_fault_is_caught_with_no_false_alarm(project):
    done = project.suite("selftest")
    assert done.status == 0, done
    assert int(re.search(r"(\d+) caught[,.]", done.stdout)[1]) >= 28  # the two faults of timing may be undecided
    assert "not run" not in done.stdout


@pytest.mark.slow
def test_a_miss_exits_1(project):
    done = project.suite("selftest", "fault=scaled_gradient", "fault.factor=1.0", "steps=2", "device=cpu")
    assert done.status == 1, done
    assert "MISSED" in done.stdout


@pytest.mark.slow
def test_no_fault_is_no_trial(project):
    done = project.suite("selftest", "fault=none")
    assert (done.status, "fault=none is not in the self-test" in done.stderr) == (2, True), done
