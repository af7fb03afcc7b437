"""Training with its large tensors on the host gives the same bits, in a fraction of the device's memory."""

import json
from pathlib import Path

import pytest


@pytest.mark.long
def test_every_precision_keeps_its_bits(project):
    done = project.suite("virtual", Path(__file__).with_name("files") / "offloaded.py")
    assert done.status == 0, done
    runs = list(map(json.loads, done.stdout.splitlines()))
    assert len(runs) == 8
    for plain, offloaded in zip(runs[::2], runs[1::2], strict=True):
        assert offloaded["digest"] == plain["digest"]
        assert 2 * offloaded["peak"] < plain["weights"] < plain["peak"]
