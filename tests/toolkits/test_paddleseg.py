"""PaddleSeg's stock loop, with augmentation, dropout, batch norm, a weight average and checkpoints."""

import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import finding
from tests.toolkits.support import FILES, assert_caught, assert_verified, interpreter, row, sweep

pytestmark = pytest.mark.long


@pytest.fixture
def python(project):
    random, lines = np.random.default_rng(0), []
    for number in range(16):
        pixels = random.integers(256, size=(20, 20, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(project.path / f"image{number}.png")
        Image.fromarray((pixels[..., 0] > 127).astype(np.uint8)).save(project.path / f"label{number}.png")
        lines.append(f"image{number}.png label{number}.png\n")
    project.write("train.txt", "".join(lines))
    shutil.copy(FILES / "segment.py", project.path)
    return interpreter("SUITE_TEST_PADDLESEG_PYTHON")


def segment(project, python, faults, *overrides):
    rows = {fault: row(args=f"--fault {fault}" if fault != "none" else "") for fault in faults}
    return sweep(project, python, rows, "model.file=segment.py", "discard_writes=true", *overrides)


def test_it_passes_until_the_loss_is_divided_twice_or_the_data_is_not_sharded(project, python):
    cases = segment(project, python, ["none", "divided_twice", "unsharded"], "device=cpu")
    assert_verified(cases["none"], "buffers", "data", "replicas")
    assert_caught(cases["divided_twice"], "gradients")
    assert_caught(cases["unsharded"], "data")


def test_on_an_accelerator_its_synchronised_batch_norm_is_verified(project, python):
    cases = segment(project, python, ["none", "divided_twice"], "device=virtual")
    assert_verified(cases["none"], "buffers")
    assert_caught(cases["divided_twice"], "gradients")


def test_resuming_passes_unless_the_optimizers_state_or_the_weight_average_is_lost(project, python):
    """PaddleSeg itself saves its weight average, and never loads it."""
    given = {"plain": "--no-average", "faulty": "--no-average --fault empty_checkpoint", "averaged": ""}
    rows = {name: row(args=args, resume_args="--resume checkpoints/iter_1") for name, args in given.items()}
    options = "model.file=segment.py", "device=cpu", "verify.resume=true", "discard_writes=true"
    cases = sweep(project, python, rows, *options)
    assert_verified(cases["plain"], "resume")
    for name, lost in ("faulty", "the velocity of"), ("averaged", "ema_model.pdparams"):
        assert_caught(cases[name], "resume")
        assert lost in finding(cases[name], "resume")["message"]


def test_a_weight_average_that_is_no_longer_updated_is_a_change(project, python):
    options = "device=cpu", "baseline.dir=baselines", "baseline.missing=record"
    assert_verified(segment(project, python, ["none"], *options)["none"])
    project.edit("segment.py", 'args.fault == "stale_average"', "True")
    case = segment(project, python, ["none"], *options)["none"]
    assert_caught(case, "drift")
    assert finding(case, "gradients")["status"] == "pass"
