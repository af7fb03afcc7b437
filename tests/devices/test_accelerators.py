"""The same tests on the virtual device and, where there are two, on GPUs."""

import functools
import shutil
import subprocess

import pytest

from tests.support import explained, finding


@functools.cache
def gpus():
    return len(subprocess.getoutput("nvidia-smi --list-gpus").split("UUID")) - 1 if shutil.which("nvidia-smi") else 0


needs_gpus = pytest.mark.skipif(gpus() < 2, reason="needs two GPUs")
on_each = pytest.mark.parametrize(
    "device",
    [pytest.param("virtual", marks=pytest.mark.long), pytest.param("gpu", marks=[pytest.mark.gpu, needs_gpus])],
)
STATIC = [
    "model=simple_net strategy=static_fleet",
    "model=mnist_relu_cnn strategy=fp16_allreduce",
    "model=mnist_cnn strategy=auto_pipeline",
]
EAGER = [
    "model=conv_bn strategy=sync_batch_norm",
    *(f"model=tiny_gpt precision={precision}" for precision in ("fp32", "fp16", "bf16")),
    *(f"model=pipeline_mlp strategy=sharding strategy.stage={stage}" for stage in (1, 2, 3)),
    *(f"model=tiny_gpt strategy={name}" for name in ("tensor_parallel", "pipeline")),
]


@on_each
def test_every_strategy_passes_with_none_of_the_cpus_shims(project, device):
    for row, case in project.matrix(STATIC + EAGER, f"device={device}", "steps=3", "timing.enabled=false").items():
        if device == "virtual" and row in STATIC:
            assert (case["status"], "custom device" in case["reason"]) == ("unsupported", True), (row, explained(case))
            continue
        assert (case["status"], case["device"]) == ("pass", device), (row, explained(case))
        assert set(case["shims"]) <= {"scaler_overflow", "stage3_decay", "mark_tied"}
        assert finding(case, "gradients")["status"] == "pass"


@pytest.mark.gpu
@needs_gpus
def test_auto_takes_gpus_only_when_enough_are_visible(project):
    assert project.suite("run", "steps=2").case["device"] == "gpu"
    assert project.suite("run", "steps=2", CUDA_VISIBLE_DEVICES="0").case["device"] == "cpu"


@on_each
def test_faults_are_caught(project, device):
    done = project.suite("selftest", f"device={device}", "fault=summed,lone_overflow,leak")
    assert done.status == 0, done
    assert "3 caught" in done.stdout
