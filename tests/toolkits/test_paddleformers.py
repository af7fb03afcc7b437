"""PaddleFormers' own command, which starts Paddle's launcher on a sharded fine-tuning of a tiny Llama."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import finding
from tests.toolkits.support import FILES, assert_caught, assert_verified, interpreter

pytestmark = pytest.mark.long
COMMAND = "paddleformers-cli train sft.yaml"
FAULT = """
import paddle
from paddleformers.cli import launcher
from paddleformers.trainer import Trainer

loss = Trainer.compute_loss
Trainer.compute_loss = lambda *given, **named: loss(*given, **named) / paddle.distributed.get_world_size()
launcher.launch()
"""


@pytest.fixture
def tune(project):
    python = interpreter("SUITE_TEST_PADDLEFORMERS_PYTHON")
    project.environment |= {"PATH": f"{Path(python).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    subprocess.run([python, FILES / "prepare_formers.py"], cwd=project.path, check=True)
    project.write("faulty.py", FAULT)

    def run(command, *overrides):
        return project.suite("run", "steps=2", "timing.enabled=false", *overrides, "--", *shlex.split(command)).case

    return run


@pytest.mark.parametrize(("device", "more"), [("cpu", ""), ("virtual", "bf16=true fp16_opt_level=O2")])
def test_its_command_is_verified(tune, device, more):
    assert_verified(tune(f"{COMMAND} {more}", f"device={device}"), "data")


def test_a_loss_that_is_divided_twice_is_caught(tune):
    assert_caught(tune("python -m paddle.distributed.launch --gpus 0,1 faulty.py train sft.yaml"), "gradients")


def test_paddle_still_needs_the_shim_for_its_buffers(tune):
    case = tune(COMMAND, "device=cpu", "compat.fused_buffers=false")
    assert "tensor fusion helper" in finding(case, "completion")["message"]
