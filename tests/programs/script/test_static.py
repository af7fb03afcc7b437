"""A static script is verified, whether `Executor.run`, `Engine.fit` or `dist.to_static` drives it."""

import os

import numpy as np
import pytest

from tests.support import explained, finding

FLEET, AUTO = "static_fleet.py", "static_auto.py"
QUICK = {
    FLEET: ["clip dropout schedule loader evaluates", "halved"],
    AUTO: ["engine pp dropout stream", "dropout clip schedule"],
}
VERIFIED = {
    FLEET: [
        *("clip dropout schedule loader evaluates", "cnn fp16", "merge clip", "compiled two", "fixed dropout"),
        *("pruned", "cnn merge", "pir clip dropout schedule", "cnn | world_size=3", "cnn | world_size=1"),
    ],
    AUTO: [
        *("engine pp dropout stream", "engine pp random", "engine clip schedule", "engine dynamic dropout"),
        *("dropout clip schedule", "mp dropout clip", "merge", "mp merge evaluates"),
    ],
}
HALVED = {
    FLEET: ["halved", "halved fp16", "halved merge clip", "halved fixed dropout", "halved pir clip", "number"],
    AUTO: ["halved engine pp dropout", "halved engine clip", "halved dropout clip", "halved mp"],
}
MISTAKES = {"unwrapped": ("replicas", "differs from rank"), "same-data": ("data", "read the same samples")}
UNFOLLOWED = {"sparse | world_size=1": "is sparse", "by-hand": "by other means"}
OTHERS = {FLEET: [*MISTAKES, *UNFOLLOWED], AUTO: []}


def each_of(variants):
    pairs = [(file, words) for file in variants for words in variants[file]]
    return [
        pytest.param(*pair, marks=pytest.mark.slow if pair[1] in QUICK[pair[0]] else pytest.mark.long) for pair in pairs
    ]


@pytest.fixture(scope="module")
def case_of(swept):
    """The quick variants of a file make one sweep, and the rest another."""
    sweeps = {}

    def find(file, words):
        quick = words in QUICK[file]
        if (file, quick) not in sweeps:
            everything = [*VERIFIED[file], *HALVED[file], *OTHERS[file]]
            sweeps[file, quick] = swept(file, [each for each in everything if (each in QUICK[file]) == quick])
        return sweeps[file, quick][words]

    return find


def assert_verified(case):
    assert case["status"] == "pass", explained(case)
    assert {finding(case, check)["status"] for check in ("loss", "gradients", "update")} == {"pass"}


def assert_halved(case):
    found = finding(case, "gradients")
    assert (case["status"], found["status"], found["step"]) == ("fail", "fail", 0), explained(case)
    assert "0.50 times the reference" in found["message"]
    assert found["rank"] is not None
    assert found["tensor"].startswith(("linear_", "layer_norm_"))
    assert finding(case, "update")["status"] == "pass"


@pytest.mark.parametrize(("file", "words"), each_of(VERIFIED))
def test_a_right_script_is_verified(case_of, file, words):
    assert_verified(case_of(file, words))


@pytest.mark.parametrize(("file", "words"), each_of(HALVED))
def test_a_loss_that_is_divided_twice_fails(case_of, file, words):
    assert_halved(case_of(file, words))


@pytest.mark.long
def test_stages_that_read_other_samples_get_a_remark(case_of):
    assert "fed different values of label" in str(case_of(AUTO, "engine pp random"))
    assert "fed different values" not in str(case_of(AUTO, "halved engine pp dropout"))


@pytest.mark.long
@pytest.mark.parametrize("words", MISTAKES)
def test_other_mistakes_fail_at_the_first_step(case_of, words):
    (check, said), case = MISTAKES[words], case_of(FLEET, words)
    assert (finding(case, check)["status"], finding(case, check)["step"]) == ("fail", 0), explained(case)
    assert said in finding(case, check)["message"]


@pytest.mark.long
@pytest.mark.parametrize("words", UNFOLLOWED)
def test_what_cannot_be_followed_is_unverified_with_its_cause(case_of, words):
    case = case_of(FLEET, words)
    assert case["status"] == "error", explained(case)
    assert UNFOLLOWED[words] in case["reason"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        (FLEET, ["clip dropout schedule", "cnn fp16"], "halved"),
        (AUTO, ["engine pp dropout", "engine merge"], "halved engine"),
    ],
)
def test_on_paddle_2(swept, file, right, wrong):
    if not (python := os.environ.get("SUITE_TEST_OLD_PYTHON")):
        pytest.skip("SUITE_TEST_OLD_PYTHON is not set")
    cases = swept(file, [*right, wrong], f"python={python}")
    for words in right:
        assert_verified(cases[words])
    assert_halved(cases[wrong])


@pytest.mark.long
@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="an older NumPy only warns")
def test_shard_dataloader_still_needs_its_shim(swept):
    (case,) = swept(AUTO, ["dp | compat.mesh_coordinates=false"]).values()
    assert "only 0-dimensional arrays" in finding(case, "completion")["message"]


@pytest.mark.long
def test_a_resumed_script_must_restore_its_optimizer(swept):
    resumes = "saves | verify.resume=true model.resume_args="
    cases = swept(FLEET, [f"{resumes}loads", f"{resumes}loads-weights"])
    assert finding(cases[f"{resumes}loads"], "resume")["status"] == "pass", explained(cases[f"{resumes}loads"])
    assert "state lost" in finding(cases[f"{resumes}loads-weights"], "resume")["message"]


@pytest.mark.long
@pytest.mark.timed
def test_against_sees_another_rate_and_a_slower_step(with_scripts):
    project, script = with_scripts(), ("run", "model=script", f"model.file={FLEET}", "steps=4", "against=HEAD")
    project.git("init")
    project.commit("Train")
    project.edit(FLEET, "schedule or 0.01,", "schedule or 0.0101,")
    changed = project.suite(*script, "timing.enabled=false")
    assert {each["check"] for each in changed.case["findings"] if each["status"] == "fail"} == {"drift"}, changed

    project.git("checkout", FLEET)
    project.edit(FLEET, "    if schedule:", "    __import__('time').sleep(0.03)\n    if schedule:")
    slower = project.suite(*script, "timing.steps=8")
    assert "identical" in finding(slower.case, "drift")["message"]
    assert finding(slower.case, "step_time")["status"] == "fail"
