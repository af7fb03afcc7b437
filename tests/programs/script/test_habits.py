import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import finding

HEALTHY = ["workers", "fleet", "fit", "several", "accumulate", "by_hand", "adversarial", "sparse", "traced", "spawn"]
MISTAKES = {
    "unwrapped": ("reduction", "never wraps its model"),
    "bypass": ("reduction", "bypasses the wrapper"),
    "no_sync": ("reduction", "under no_sync"),
    "summed": ("reduction", "summed, not averaged"),
    "no_sampler": ("data", "no distributed sampler"),
    "wrong_update": ("update", "1.50 times"),
    "idle": ("completion", "without taking a step"),
    "short": ("completion", "ended after 2 of 3 steps"),
    "raises": ("completion", "no such column"),
}
SCRIPT = "model=script", "model.file=train.py", "timeout=60"


def habit(name):
    return f"model.file=habits.py model.args={name}"


def shared_memory():
    """Batches left behind by processes that have ended."""
    return {path for path in Path("/dev/shm").glob("paddle_*") if not Path("/proc", path.name.split("_")[1]).exists()}


@pytest.fixture(scope="module")
def swept(with_example):
    project, before = with_example("script"), shared_memory()
    folder = project.path / "训练 scripts"
    folder.mkdir()
    for name in "train.py", "network.py":
        text = (project.path / name).read_text().replace("\n", "\r\n")
        (project.path / name).unlink()
        (folder / name).write_bytes(text.encode("utf-8-sig"))
    rows = {name: habit(name) for name in [*HEALTHY, *MISTAKES, "own_optimizer"]} | {
        "example": 'model.file="训练 scripts/train.py" model.args="--width 8"',
        "resumed": habit("plain") + " verify.resume=true",
        "synchronised": habit("synchronised") + " strategy=sync_batch_norm",
        "single": habit("plain") + " strategy=single",
        "pipeline": habit("plain") + " strategy=pipeline",
    }
    return project, project.matrix(rows, "model=script", "steps=3"), shared_memory() - before


@pytest.fixture(scope="module")
def cases(swept):
    return swept[1]


@pytest.mark.parametrize("name", [*HEALTHY, "example", "synchronised"])
def test_a_healthy_script_passes_every_check_that_applies(cases, name):
    assert cases[name]["status"] == "pass", cases[name]
    for check in "completion", "finite", "data", "replicas", "reduction", "update":
        assert finding(cases[name], check)["status"] == "pass"


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_fails_and_is_explained(cases, name):
    check, words = MISTAKES[name]
    assert cases[name]["status"] == finding(cases[name], check)["status"] == "fail"
    assert words in finding(cases[name], check)["message"]


@pytest.mark.parametrize(("name", "check"), [("summed", "update"), ("wrong_update", "reduction")])
def test_the_exchange_and_the_update_are_not_blamed_for_each_other(cases, name, check):
    assert finding(cases[name], check)["status"] == "pass"


@pytest.mark.parametrize(("name", "check"), [("example", "gradients"), ("own_optimizer", "update")])
def test_the_script_alone_is_the_reference(cases, name, check):
    assert cases[name]["status"] == finding(cases[name], check)["status"] == "pass"


def test_a_check_that_cannot_apply_is_skipped_with_the_reason(cases):
    assert cases["single"]["status"] == "pass"
    assert finding(cases["single"], "reduction")["status"] == "skipped"
    assert "one rank" in finding(cases["single"], "reduction")["message"]


def test_a_resume_that_cannot_be_honoured_is_an_error(cases):
    assert cases["resumed"]["status"] == "error"
    assert "model.resume_args" in cases["resumed"]["reason"]


def test_a_strategy_that_would_be_ignored_is_unsupported(cases):
    assert cases["pipeline"]["status"] == "unsupported"


def test_an_error_shows_the_scripts_traceback_alone(cases):
    failure = finding(cases["raises"], "completion")
    assert failure["rank"] == 1
    assert {Path(file).name for file in re.findall(r'File "(.*?)"', failure["log"])} == {"habits.py"}


def test_loader_workers_leave_nothing_behind(swept):
    project, _, left = swept
    project.assert_nothing_left()
    assert left == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "words"), [("model.file=trian.py", "Did you mean train.py?"), ('model.args=--name "a', "quotation")]
)
def test_bad_input_is_refused(with_example, override, words):
    done = with_example("script").suite("run", *SCRIPT, override)
    assert done.status == 2
    assert words in done.stderr


@pytest.mark.slow
def test_observing_changes_no_loss(with_example):
    project = with_example("script")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--master", master]
    variables = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*launcher, "--nproc_per_node", "2", "--log_dir", "plain", "train.py", "--epochs", "1"]
    subprocess.run(command, cwd=project.path, env=os.environ | variables, check=True, capture_output=True, timeout=300)

    done = project.suite("run", *SCRIPT, "device=cpu", "steps=16", "model.args=--epochs 1")
    assert done.status == 0, done
    for rank in range(2):
        plain = re.findall(r"^loss (\S+)", (project.path / f"plain/workerlog.{rank}").read_text(), re.MULTILINE)
        observed = project.client().get_metric_history(done.case["run_id"], f"rank{rank}/loss")
        assert [point.value for point in sorted(observed, key=lambda point: point.step)] == list(map(float, plain))


@pytest.mark.long
@pytest.mark.timed
def test_against_runs_that_commits_script_and_its_imports(with_example):
    project = with_example("script")
    project.commit("Train")
    project.edit("network.py", "nn.ReLU()", "nn.Tanh()")
    project.edit(
        "train.py",
        "            loss.backward()",
        "            __import__('time').sleep(0.03)\n            loss.backward()",
    )
    project.commit("Change the activation, and dawdle")
    project.write("network.py", (project.path / "network.py").read_text() + "# uncommitted\n")

    changed = project.suite("run", *SCRIPT, "against=HEAD~1", "timing.enabled=false")
    assert changed.status == 1
    assert {each["check"] for each in changed.case["findings"] if each["status"] == "fail"} == {"drift"}

    project.git("checkout", "HEAD~1", "--", "network.py")
    slower = project.suite("run", *SCRIPT, "against=HEAD~1", "timing.steps=8")
    assert "identical" in finding(slower.case, "drift")["message"]
    assert finding(slower.case, "step_time")["status"] == "fail"


@pytest.mark.long
def test_a_baseline_matches_on_path_and_arguments_not_content(with_example):
    project, fixed = with_example("script"), ("model=script", "steps=3", "timing.enabled=false")
    rows = {"edited": "model.file=train.py", "unrepeatable": habit("unrepeatable")}
    project.matrix(rows, *fixed, "baseline.missing=record")
    project.edit("train.py", "Adam(1e-2", "Adam(2e-2")
    cases = project.matrix(rows | {"other": "model.file=train.py model.args=--epochs=2"}, *fixed)

    drift = {name: finding(case, "drift") for name, case in cases.items()}
    assert drift["edited"]["status"] == "fail"
    assert drift["other"]["status"] == "skipped"
    assert drift["unrepeatable"]["brief"] == "within spread"
    assert "differs from itself" in drift["unrepeatable"]["message"]
