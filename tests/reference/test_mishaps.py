"""A check that could not run says why, and blocks. It is neither a pass nor a regression, and erases nothing."""

import os
import subprocess

import pytest

from tests.support import explained, finding


def script(arguments):
    return f'model=script model.file=mishaps.py model.args="{arguments}"'


UNVERIFIED = {
    script("") + " model.reference_args=--typo": ("unrecognized arguments: --typo", "model.reference_args"),
    script("--copy memory"): ("from step 2 on, the copy raised MemoryError: Unable to allocate", "more memory"),
    script("--copy kill"): ("from step 2 on, the copy was killed by SIGKILL", "more memory"),
    script("--copy hang") + " timeout=8": ("from step 2 on, the copy hung", "raise timeout"),
    script("--copy disk --divisor 2 --summed"): ("from step 2 on, the copy raised OSError: [Errno 28]", "TMPDIR"),
    script("--rank disk"): ("repeated 2 of 3 steps: rank", "TMPDIR"),
    script("--probe memory --divisor 1.01") + " verify.reference=per_shard": ("rounding could not be", "more memory"),
    script("--whole memory"): ("on the global batch, the copy raised MemoryError", "more memory"),
    "model=unlucky model.mishap=memory": ("2 of 3 steps: the reference raised MemoryError", "more memory"),
    "model=unlucky model.mishap=kill": ("2 of 3 steps: the reference was killed by SIGKILL", "more memory"),
}
WRONG_BEFORE = [script(f"--{process} disk --divisor 2") for process in ("copy", "rank")]
MIXED = script("--mixup --divisor 2")
QUICK = "steps=3", "timing.enabled=false", "device=cpu"


@pytest.fixture(scope="module")
def project(with_example):
    project = with_example("script")
    project.write("suite_conf/model/unlucky.yaml", "_target_: mishaps.Unlucky\nmishap: null\n")
    return project


@pytest.fixture(scope="module")
def cases(project):
    return project.matrix([*UNVERIFIED, *WRONG_BEFORE, MIXED], *QUICK)


@pytest.mark.parametrize("row", UNVERIFIED)
def test_the_cause_and_the_remedy_are_the_true_ones(cases, row):
    case, (cause, remedy) = cases[row], UNVERIFIED[row]
    found = finding(case, "gradients")
    assert (case["status"], found["status"]) == ("error", "inconclusive"), explained(case)
    assert cause in found["message"]
    assert remedy in found["message"] and remedy in case["reason"]
    assert ("reference_args" in found["message"]) == ("--typo" in row)


def test_a_copy_that_hangs_shows_where(cases):
    (row,) = (each for each in UNVERIFIED if "hang" in each)
    assert "in suffer" in finding(cases[row], "gradients")["log"]


def test_only_what_was_not_checked_is_to_be_accepted(cases):
    assert cases[script("--copy memory")]["remedy"][-1] == "accept: [loss, gradients]"
    assert finding(cases[script("--copy memory")], "update")["status"] == "pass"


@pytest.mark.parametrize("row", WRONG_BEFORE)
def test_the_steps_before_a_mishap_are_judged(cases, row):
    found = finding(cases[row], "gradients")
    assert (cases[row]["status"], found["status"], found["step"]) == ("fail", "fail", 0), explained(cases[row])


def test_no_note_erases_a_difference(cases):
    assert cases[MIXED]["status"] in ("fail", "error")
    assert finding(cases[MIXED], "gradients")["observed"] > 0.1


FILLING = """
import os, runpy, tempfile, paddle

def step(self, steps=[], step=paddle.optimizer.SGD.step):
    steps.append(step(self))
    if len(steps) == 2:
        with open(os.path.join(tempfile.gettempdir(), "large"), "ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

paddle.optimizer.SGD.step = step
runpy.run_path("mishaps.py", run_name="__main__")
"""


@pytest.mark.slow
def test_a_tmpdir_that_really_fills_is_no_regression(project):
    if subprocess.run(["unshare", "--mount", "--map-root-user", "true"], check=False).returncode:
        assert not os.environ.get("CI"), "CI must be able to mount a small disk"
        pytest.skip("cannot mount a small disk")
    project.write("filling.py", FILLING)
    mounted = 'mount -t tmpfs -o size=16m tmpfs "$TMPDIR" && exec "$@"'
    project.prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", mounted, "sh"]
    try:
        done = project.suite("run", "model=script", "model.file=filling.py", *QUICK)
    finally:
        project.prefix = []
    assert done.status == 3, done
    assert "No space left on device" in done.case["reason"] and "TMPDIR" in done.case["reason"]
