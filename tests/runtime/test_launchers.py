import pickle
import queue
import socket
import threading
from dataclasses import replace
from multiprocessing import AuthenticationError

import pytest

from suite.gate.devices import settled
from suite.runtime.launch.claims import Claims
from suite.schema.record import Build
from suite.trace.channel import Channel, Listener
from tests.records import composed
from tests.support import explained, finding


def losses(project, case):
    return [point.value for point in project.client().get_metric_history(case["run_id"], "rank1/loss")]


@pytest.mark.long
def test_paddles_launcher_gives_the_same_bits_on_one_node_and_on_two(project):
    # `env` stands for ssh: a second server, with a temporary folder of its own.
    rows = ["launcher=auto", "launcher=launch", "launcher.nodes=[env]", "launcher.nodes=[env] fault=crash"]
    forked, launched, two_nodes, crashed = project.matrix(
        rows, "steps=3", "device=cpu", "timing.enabled=false"
    ).values()
    assert {launched["status"], two_nodes["status"]} == {"pass"}, (explained(launched), explained(two_nodes))
    assert losses(project, forked) == losses(project, launched) == losses(project, two_nodes)
    assert (crashed["findings"][0]["step"], crashed["findings"][0]["rank"]) == (2, 1)
    project.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [pytest.param("joblib", marks=pytest.mark.long), "submitit_local"])
def test_hydras_launchers_give_one_parent_run_and_one_verdict(project, launcher):
    done = project.suite("run", "-m", f"hydra/launcher={launcher}", "fault=none,summed", "steps=2", "device=cpu")
    assert done.status == 1, done
    assert [case["status"] for case in done.cases] == ["pass", "fail"]
    parents = {project.client().get_run(case["run_id"]).data.tags["mlflow.parentRunId"] for case in done.cases}
    assert parents == {done.verdict["run_id"]}
    project.assert_nothing_left()


CALLBACK = """
import glob
from hydra.experimental.callback import Callback

class Diary(Callback):
    def on_job_start(self, config, **more):
        print("start", config.seed, len(glob.glob("out/sweeps/*/*/result.json")), file=open("diary", "a"))

    def on_job_end(self, config, job_return, **more):
        print("end", config.seed, len(glob.glob("out/sweeps/*/*/result.json")), file=open("diary", "a"))
"""


@pytest.mark.slow
def test_a_callback_is_called_before_and_after_each_whole_job(project):
    project.write("diary.py", CALLBACK)
    small = "model=simple_net", "model.width=16", "steps=2", "device=cpu", "timing.enabled=false", "out=out"
    done = project.suite("run", "-m", "seed=1,2", "+hydra.callbacks.diary._target_=diary.Diary", *small, PYTHONPATH=".")
    assert done.status == 0, done
    assert (project.path / "diary").read_text().splitlines() == ["start 1 0", "end 1 1", "start 2 1", "end 2 2"]


@pytest.mark.long
def test_a_case_gives_the_same_bits_alone_and_after_others(project):
    common = "model=tiny_gpt", "steps=3", "device=cpu", "timing.enabled=false"
    assert project.suite("run", *common, "baseline.missing=record").status == 0
    *_, last = project.matrix(["seed=1 precision=fp64", "fault=summed", "seed=0"], *common).values()
    assert finding(last, "drift")["message"].startswith("identical")


def test_a_port_admits_only_those_with_the_token_and_a_silent_one_blocks_nobody():
    received = queue.Queue()
    listener = Listener("127.0.0.1", lambda channel: received.put(channel.receive()))
    where = listener.address.host, listener.address.port
    with socket.create_connection(where), socket.create_connection(where) as stranger:
        stranger.sendall(b"0" * 32 + pickle.dumps("stranger"))
        with pytest.raises(AuthenticationError):
            Channel.connect(replace(listener.address, token="another launch's"))
        Channel.connect(listener.address).send("rank")
        assert received.get(timeout=30) == "rank"
    listener.close()
    assert received.empty()


@pytest.mark.parametrize(("asked", "gpus", "chosen"), [("auto", 2, "gpu"), ("auto", 1, "cpu"), ("cpu", 2, "cpu")])
def test_auto_takes_gpus_when_there_are_enough(asked, gpus, chosen):
    case = settled(
        replace(composed(), device=asked),
        Build("3.3.1", "3.11", "a processor", 8, ("a GPU",) * gpus, tuple("0123")[:gpus]),
    )
    assert (case.device, case.forks) == (chosen, chosen == "cpu")
    assert case.environment == ({"CUDA_VISIBLE_DEVICES": ""} if chosen == "cpu" else {})


def waits_for(holding, wanted):
    """Whether `wanted` is had only once `holding` has been let go."""
    had = threading.Event()

    def take():
        with wanted():
            had.set()

    with holding:
        threading.Thread(target=take, daemon=True).start()
        early = had.wait(0.3)
    return had.wait(30) and not early


def test_jobs_share_no_gpu_and_no_timed_core(tmp_path):
    claims, visible = Claims(tmp_path), ["4", "5", "6", "7"]
    with claims.devices("gpu", visible, 2) as first, claims.devices("gpu", visible, 2) as second:
        assert (first, second) == (["4", "5"], ["6", "7"])
    assert waits_for(claims.devices("gpu", visible, 3), lambda: claims.devices("gpu", visible, 2))
    assert waits_for(claims.cores(alone=False), lambda: claims.cores(alone=True))
    assert waits_for(claims.cores(alone=True), lambda: claims.cores(alone=False))
    with claims.cores(alone=False), claims.cores(alone=False):
        assert len(list(tmp_path.glob("locks/*/inside-*"))) >= 2
