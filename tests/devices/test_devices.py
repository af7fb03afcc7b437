"""Choosing a device, building the virtual one, and the verdicts that a device can lead to."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from suite.devices.virtual import errors
from suite.errors import UsageError
from suite.gate.devices import fallback, settled
from suite.runtime.launch.servers import inherited
from suite.schema.record import Build
from tests.records import composed
from tests.support import REPOSITORY, explained, finding

BUILD = Build("3.3.1", "3.11", "a processor", 8, accelerators={"virtual": ("0", "1"), "npu": ("4", "5")})
QUICK = "device=virtual", "steps=3", "timing.enabled=false"
MODEL = """
import os
import paddle
import paddle.distributed as dist
from suite.models.simple_net import SimpleNet

class Odd(SimpleNet):
    calls = 0

    def __init__(self, how):
        super().__init__(**{SIMPLE})
        self.how = how

    def loss(self, output, label):
        Odd.calls += 1
        rank = os.environ.get("PADDLE_TRAINER_ID") if dist.get_world_size() > 1 else None
        when = {("1", 2): "on_a_rank", (None, 4): "in_the_reference"}.get((rank, Odd.calls))
        if self.how in ("at_once", when):
            paddle.matmul(*[paddle.ones([2, 2], "int8")] * 2)
        if self.how == "disagreeing" and rank and Odd.calls == 2:
            dist.all_reduce(paddle.ones([3 + int(rank)]))
        return super().loss(output, label)
"""


def test_any_device_that_paddle_has_can_be_named_and_auto_takes_none_but_a_gpu():
    chosen = [settled(replace(composed(), device=name), BUILD) for name in ("npu", "virtual", "auto")]
    assert [(case.device, case.forks) for case in chosen] == [("npu", False), ("virtual", True), ("cpu", True)]
    assert len({BUILD.hardware(case.device) for case in chosen}) == 3


def test_auto_says_when_it_passes_over_gpus():
    one, auto = replace(BUILD, gpus=("A100",)), composed("device=auto")
    assert "ran on the CPU, since the case needs 2 GPUs and Paddle sees 1" in fallback(auto, one)
    assert not any(
        [fallback(auto, BUILD), fallback(composed("device=cpu"), one), fallback(replace(auto, world_size=1), one)]
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["device=virtaul"], "Did you mean virtual?"),
        (["device=xpu"], "needs 2 devices, and Paddle 3.3.1 sees 0"),
        (["device=npu", "world_size=4"], "needs 4 devices, and Paddle 3.3.1 sees 2"),
        (["device=virtual", "launcher.nodes=[env]"], "ranks of one machine"),
        (["device=npu", "verify.device=own"], "needs a device beyond the ranks' 2"),
        (["device=npu", "verify.device=cpu", "precision=bf16"], "the CPU has no autocast"),
    ],
)
def test_a_device_that_is_not_there_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        settled(composed(*overrides), BUILD)


@pytest.mark.parametrize(
    ("error", "lack"),
    [
        ("(NotFound) The kernel `flash_attn` is not registered.", "The virtual device lacks the kernel flash_attn."),
        ("(InvalidArgument) The kernel size must be positive.", ""),
        ("(NotFound) The kernel with key (CPU, Undefined(AnyLayout), int8) of kernel `matmul` is not registered.", ""),
    ],
)
def test_only_a_kernel_that_the_device_lacks_counts_as_one(error, lack):
    assert errors.lack(error) == lack


@pytest.fixture(scope="module")
def cases(new_project):
    project = new_project()
    project.write(
        "odd.py", MODEL.replace("{SIMPLE}", repr(composed("model=simple_net", "model.width=16").model.options))
    )
    project.write("suite_conf/model/odd.yaml", "_target_: odd.Odd\nhow: fine\n")
    rows = {how: f"model=odd model.how={how}" for how in ("at_once", "on_a_rank", "in_the_reference", "disagreeing")}
    found = project.matrix(rows | {"healthy": "model=tiny_gpt strategy=tensor_parallel"}, *QUICK)
    project.assert_nothing_left()
    return found


@pytest.mark.long
def test_a_case_passes_with_no_shim_of_the_cpu(cases):
    case = cases["healthy"]
    assert (case["status"], case["device"]) == ("pass", "virtual"), explained(case)
    assert finding(case, "gradients")["status"] == "pass"
    assert "tensor_parallel" not in case["shims"]


@pytest.mark.parametrize("when", ["at_once", "on_a_rank", "in_the_reference"])
def test_a_kernel_that_the_device_lacks_is_no_regression(cases, when):
    reason = "The virtual device lacks the kernel matmul for int8."
    assert (cases[when]["status"], cases[when]["reason"]) == ("unsupported", f"{reason} It is called at odd.py:19.")


def test_ranks_that_disagree_fail_with_both_sides(cases):
    found = finding(cases["disagreeing"], "completion")
    assert (found["status"], found["step"]) == ("fail", 1)
    assert (
        "rank 0 calls all_reduce (sum) of 3 float32, and rank 1 calls all_reduce (sum) of 4 float32" in found["message"]
    )


@pytest.mark.slow
def test_paddles_launcher_gives_each_rank_a_device_of_its_own(project):
    check = 'assert paddle.get_device() == f"virtual:{paddle.distributed.get_rank()}"'
    project.write("train.py", f"import paddle\n{check}\n{(REPOSITORY / 'examples/script/train.py').read_text()}")
    shutil.copy(REPOSITORY / "examples/script/network.py", project.path)
    done = project.suite("run", "model=script", "model.file=train.py", "launcher=launch", *QUICK)
    assert done.status == 0, done
    project.assert_nothing_left()


PLACED = """
import paddle
from suite.models.tiny_gpt import TinyGpt

class Placed(TinyGpt):
    def loss(self, output, label):
        print("on", paddle.get_device())
        return super().loss(output, label)
"""


@pytest.mark.long
def test_the_reference_can_have_a_device_of_its_own_or_the_cpu(project):
    project.write("placed.py", PLACED)
    wheres = {"shared": "virtual:0", "own": "virtual:2", "cpu": "cpu"}
    rows = [f"verify.device={where}" for where in wheres] + ["verify.device=cpu fault=scaled_gradient"]
    model = "model=tiny_gpt", "model._target_=placed.Placed"
    one_at_a_time = "discard_writes=false"  # or a case would find the first devices still claimed
    *healthy, faulty = project.matrix(rows, *model, *QUICK, one_at_a_time, "out=out").values()
    assert [case["status"] for case in healthy] == ["pass"] * 3, list(map(explained, healthy))
    assert finding(faulty, "gradients")["status"] == "fail"
    logs = sorted(project.path.glob("out/sweeps/*/*/logs/reference.log"))
    for log, device in zip(logs, wheres.values(), strict=False):
        assert {line for line in log.read_text().splitlines() if line.startswith("on ")} == {f"on {device}"}


@pytest.mark.slow
def test_a_broken_installation_is_no_regression(project):
    project.patch_paddle(
        "def conv2d(*arguments):\n"
        "    raise RuntimeError('(PreconditionNotMet) Cannot load cudnn shared library.')\n"
        "paddle._C_ops.conv2d = conv2d"
    )
    done = project.suite("run", *QUICK)
    assert done.status == 3, done
    assert "Cannot load cudnn" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_doctor_shows_the_conformance_test_and_tries_the_assumptions(project):
    done = project.suite("doctor", "device=virtual")
    rows = {line.split()[0]: line.split()[1:] for line in reversed(done.stdout.splitlines()) if line.strip()}
    assert done.status == 0, done
    assert rows["sync_batch_norm"] == ["right"]
    assert rows["reduce_scatter"] == ["right"] * 5
    assert "holds" in rows and "BROKEN" not in rows


@pytest.mark.long
def test_doctor_reports_each_broken_assumption_and_goes_on(project):
    project.patch_paddle(
        "import time\n"
        "empty, layers = paddle.empty, paddle.nn.TransformerEncoder\n"
        "paddle.empty = lambda shape, *rest, **more: os.abort() if 2**20 in shape else empty(shape, *rest, **more)\n"
        "paddle.nn.TransformerEncoder = lambda *given: time.sleep(1000)"
    )
    machine = {"VIRTUAL_COMPUTE_MODE": "EXCLUSIVE_PROCESS", "VIRTUAL_VISIBLE_DEVICES": 0, "MY_TOKEN": "hunter2hunter2"}
    done = project.suite("doctor", "device=virtual", "timeout=20", **machine)
    assert done.status == 3 and "(full, shared, offloading)" in done.stderr, done
    for said in "killed by SIGABRT", "its compute mode is EXCLUSIVE_PROCESS", "rank 0 hung", "it takes 2 devices":
        assert said in done.stdout, done
    assert "hunter2" not in done.stdout


@pytest.mark.long
def test_doctor_says_when_there_is_no_gpu(project):
    done = project.suite("doctor", "device=gpu", CUDA_VISIBLE_DEVICES="")
    assert (done.status, "sees no GPU" in done.stderr, "Paddle:" in done.stdout) == (2, True, True), done


def test_with_no_compiler_the_remedy_is_given(project, tmp_path):
    done = project.suite("run", *QUICK, XDG_CACHE_HOME=tmp_path, CXX=tmp_path / "c++")
    assert done.status == 2, done
    assert "apt-get install g++" in done.stderr


def build(cache, python=sys.executable, **variables):
    source = "from suite.devices.virtual import plugin; print(plugin.environment()['CUSTOM_DEVICE_ROOT'])"
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([python, "-c", source], cwd=REPOSITORY, env=environment, **pipes)


def compiler(folder, body):
    (folder / "cxx").write_text(f"#!/bin/sh\n{body}\n")
    return f"sh '{folder}/cxx'"


def test_concurrent_first_uses_compile_once_and_never_see_half_a_file(tmp_path):
    slow = f'echo >> {tmp_path}/calls; until [ "$1" = -o ]; do shift; done; echo a > "$2"; sleep 1; echo b >> "$2"'
    cache, cxx = tmp_path / "my 缓存", compiler(tmp_path, slow)
    (folder,) = {process.communicate()[0].strip() for process in [build(cache, CXX=cxx) for _ in range(3)]}
    assert (cache / folder / "libvirtual.so").read_text() == "a\nb\n"
    assert (tmp_path / "calls").read_text() == "\n"


def test_a_failed_build_keeps_the_compilers_words_and_is_tried_again(tmp_path):
    for words in "first", "second":
        assert (
            "does not compile" in build(tmp_path, CXX=compiler(tmp_path, f"echo {words} >&2; false")).communicate()[0]
        )
        assert [log.read_text() for log in tmp_path.rglob("compiler.log")] == [f"{words}\n"]


def test_a_build_for_an_accelerator_is_refused(tmp_path):
    (tmp_path / "paddle/version").mkdir(parents=True)
    (tmp_path / "paddle/__init__.py").touch()
    (tmp_path / "paddle/version/__init__.py").write_text("full_version = '2.6.2'\ncuda_version = '11.8'")
    said = build(tmp_path, PYTHONPATH=str(tmp_path)).communicate()[0]
    assert "cannot serve this build for an accelerator, Paddle 2.6.2" in said and "python=" in said


@pytest.mark.long
def test_a_machine_may_have_one_device(project):
    rows = ["model=mnist_cnn strategy=single", "model=script model.file=train.py strategy=single"]
    shutil.copytree(REPOSITORY / "examples/script", project.path, dirs_exist_ok=True)
    for case in project.matrix(rows, *QUICK, "world_size=1", VIRTUAL_VISIBLE_DEVICES=0).values():
        assert case["status"] == "pass", explained(case)


def test_no_variable_of_a_clusters_beats_the_launchers_flags(monkeypatch):
    from paddle.distributed.launch.context.args_envs import env_args_mapping

    names = {*env_args_mapping, "DISTRIBUTED_TRAINER_ENDPOINTS"}
    for name in names:
        monkeypatch.setenv(name, "1")
    assert names & inherited().keys() == {"PADDLE_JOB_ID", "PADDLE_LOG_LEVEL", "PADDLE_LOG_OVERWRITE"}
