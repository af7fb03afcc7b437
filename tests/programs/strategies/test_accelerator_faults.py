"""Faults of Paddle's on an accelerator. A test that fails here means that one is mended, and its shim can go."""

import re

import numpy as np
import pytest

from tests.support import explained, finding

NEEDED_BY = {
    "scaler_overflow": ("precision=fp16 loss_factor=1000", "completion", "TypeError: only 0-dimensional arrays"),
    "stage2_scaling": (
        "model=conv_bn strategy=sharding strategy.stage=2 precision=fp16 amp_level=O2",
        "gradients",
        "exactly 0.50 times the reference",
    ),
    "stage3_decay": ("model=tiny_gpt strategy=sharding strategy.stage=3", "update", "renames each weight to slice@"),
    "uneven_batch_norm": ("model=conv_bn strategy=sync_batch_norm batch_size=5", "loss", "and the reference's"),
}


@pytest.fixture(scope="module")
def without(new_project):
    rows = {shim: f"{row} compat.{shim}=false device=virtual" for shim, (row, _, _) in NEEDED_BY.items()}
    uneven = "model=conv_bn strategy=sync_batch_norm compat.uneven_batch_norm=false"
    rows |= {"on cpu": f"{uneven} batch_size=5 device=cpu", "even": f"{uneven} batch_size=6 device=virtual"}
    return new_project().matrix(rows, "steps=2", "timing.enabled=false")


@pytest.mark.long
@pytest.mark.parametrize("shim", NEEDED_BY)
def test_paddle_still_needs_it(without, shim):
    if shim == "scaler_overflow" and np.lib.NumpyVersion(np.__version__) < "2.4.0":
        pytest.skip("an older NumPy only warns")
    case, (_, check, words) = without[shim], NEEDED_BY[shim]
    assert (finding(case, check)["status"], shim in case["shims"]) == ("fail", False), explained(case)
    assert re.search(words, finding(case, check)["message"]), explained(case)


@pytest.mark.long
def test_it_is_unequal_shards_that_batch_norm_gets_wrong_and_the_cpu_does_not_hide_it(without):
    assert without["even"]["status"] == "pass", explained(without["even"])
    on_cpu, on_device = (finding(without[name], "loss")["observed"] for name in ("on cpu", "uneven_batch_norm"))
    assert on_cpu == pytest.approx(on_device, rel=1e-2)
