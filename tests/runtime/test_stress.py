"""What must not happen to the suite, with real processes and signals."""

import json
import os
import signal
import subprocess

import pytest

from tests.support import SUITE, explained, finding, wait_for

ENDINGS = {
    "fault=crash": "rank 1 raised RuntimeError: an injected crash",
    "fault=crash fault.how=kill": "rank 1 was killed by SIGKILL, as when the system runs out of memory",
    "fault=crash fault.how=segfault": "rank 1 was killed by SIGSEGV",
    "fault=early_exit": "rank 1 left early with status 0",
    "fault=hang timeout=6": "rank 1 hung",
}
ENDLESS = "run", "steps=50000", "verify.steps=1", "model=simple_net", "model.width=16", "device=cpu"
MARK_STEPS = """
def step(self, original=paddle.optimizer.Adam.step, taken=[]):
    original(self)
    taken.append(None)
    if len(taken) == 5 and os.environ.get("PADDLE_TRAINER_ID") == "1":
        open("training", "w").close()

paddle.optimizer.Adam.step = step
"""


@pytest.fixture(scope="module")
def ended(new_project):
    project = new_project()
    return project, project.matrix([*ENDINGS, "fault=chatter"], "steps=4", "device=cpu", "timing.enabled=false")


@pytest.mark.parametrize("row", ENDINGS)
def test_a_rank_that_ends_early_is_named_with_its_step(ended, row):
    first = ended[1][row]["findings"][0]
    assert (first["check"], first["status"], first["step"], first["rank"]) == ("completion", "fail", 2, 1)
    assert first["message"].startswith(ENDINGS[row])


def test_a_crash_shows_its_last_lines_and_a_hang_every_ranks_stack(ended):
    assert "an injected crash" in finding(ended[1]["fault=crash"], "completion")["log"]
    stacks = finding(ended[1]["fault=hang timeout=6"], "completion")["log"]
    assert stacks.index("rank 1:") < stacks.index("in wait") < stacks.index("rank 0:") < stacks.index("in backward")


def test_a_gigabyte_of_output_is_cut_to_its_start_and_end(ended):
    project, cases = ended
    assert cases["fault=chatter"]["status"] == "pass", explained(cases["fault=chatter"])
    (log,) = project.path.glob("outputs/*/sweeps/*/005/logs/rank1.log")
    assert log.stat().st_size < 1.1 * 2**20
    assert "bytes left out" in log.read_text()


def test_nothing_is_left_after_them(ended):
    ended[0].assert_nothing_left()


def training(project, *overrides):
    project.patch_paddle(MARK_STEPS)
    process = project.start(*ENDLESS, *overrides)
    if not wait_for((project.path / "training").exists, required=False):
        process.kill()
        pytest.fail(f"it never trained: {project.finish(process)}")
    return process


def runs(project):
    client = project.client()
    return client.search_runs([each.experiment_id for each in client.search_experiments()])


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_marks_the_run_killed_and_keeps_its_steps(project, number):
    process = training(project)
    process.send_signal(number)
    done = project.finish(process)
    assert (done.status, done.case["status"]) == (3, "error"), done
    assert [run.info.status for run in runs(project)] == ["KILLED", "KILLED"]
    assert len(project.client().get_metric_history(done.case["run_id"], "rank1/loss")) >= 3
    project.assert_nothing_left()


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        pytest.param(["launcher=launch"], marks=pytest.mark.slow),
        pytest.param(["hydra/launcher=submitit_local"], marks=pytest.mark.long),
    ],
)
def test_nothing_outlives_a_killed_controller_and_no_result_is_left(project, overrides):
    project.write("out/verdict.json", json.dumps({"status": "pass"}))
    process = training(project, "out=out", *overrides)
    process.kill()
    project.finish(process)
    project.assert_nothing_left()
    assert not (project.path / "out/verdict.json").exists()
    assert not [run for run in runs(project) if "suite.verdict" in run.data.tags]


TAKE_THE_PORT = """
import socket

def init(original=paddle.distributed.init_parallel_env):
    if os.environ["PADDLE_TRAINER_ID"] == "0" and not os.path.exists("taken"):
        open("taken", "w").close()
        init.holder = socket.create_server(("127.0.0.1", int(os.environ["PADDLE_MASTER"].split(":")[1])))
    return original()

paddle.distributed.init_parallel_env = init
"""


@pytest.mark.slow
def test_a_port_that_is_taken_is_retried_and_no_verdict(project):
    project.patch_paddle(TAKE_THE_PORT)
    done = project.suite("run", "steps=2", "device=cpu", "timeout=20")
    assert (project.path / "taken").exists()
    assert done.status == 0, done


@pytest.mark.long
def test_a_full_disk_exits_3_and_leaves_earlier_runs_whole(project):
    if subprocess.run(["unshare", "--mount", "--map-root-user", "true"], check=False).returncode:
        assert not os.environ.get("CI"), "CI must be able to mount a small disk"
        pytest.skip("cannot mount a small disk")
    earlier = project.suite("run", "steps=2", "device=cpu").case["run_id"]
    (project.path / "small").mkdir()
    script = 'mount -t tmpfs -o size=16k tmpfs small && exec "$0" run steps=2 device=cpu out=small/out'
    command = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, SUITE]
    done = subprocess.run(
        command, cwd=project.path, env=project.environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 3, done
    assert "No space left on device" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert project.suite("check", earlier).status == 0
    project.assert_nothing_left()
