"""Skipped without two GPUs."""

import functools
import shutil
import subprocess

import pytest

from tests.support import explained, finding


@functools.cache
def gpus():
    return len(subprocess.getoutput("nvidia-smi --list-gpus").split("UUID")) - 1 if shutil.which("nvidia-smi") else 0


pytestmark = [pytest.mark.gpu, pytest.mark.skipif(gpus() < 2, reason="needs two GPUs")]
ROWS = [
    "model=simple_net strategy=static_fleet",
    "model=mnist_relu_cnn strategy=fp16_allreduce",
    "model=conv_bn strategy=sync_batch_norm",
    "model=mnist_cnn strategy=auto_pipeline",
    *(f"model=tiny_gpt precision={precision}" for precision in ("fp32", "fp16", "bf16")),
    *(f"model=pipeline_mlp strategy=sharding strategy.stage={stage}" for stage in (1, 2, 3)),
    *(f"model=tiny_gpt strategy={name}" for name in ("tensor_parallel", "pipeline")),
]


def test_every_strategy_passes_with_no_shim(project):
    for row, case in project.matrix(ROWS, "device=gpu", "steps=6").items():
        assert (case["status"], case["device"], case["shims"]) == ("pass", "gpu", []), (row, explained(case))
        assert finding(case, "gradients")["status"] == "pass"


def test_auto_takes_gpus_only_when_enough_are_visible(project):
    assert project.suite("run", "steps=2").case["device"] == "gpu"
    assert project.suite("run", "steps=2", CUDA_VISIBLE_DEVICES="0").case["device"] == "cpu"


def test_faults_are_caught(project):
    done = project.suite("selftest", "device=gpu", "fault=summed,lone_overflow,leak")
    assert done.status == 0, done
    assert "3 caught" in done.stdout
