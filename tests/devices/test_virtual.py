"""Plain Paddle on the virtual device, with no part of the suite between them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from suite.devices.virtual import errors

pytestmark = pytest.mark.slow
EXACT = {"sharding_2": 2, "sharding_3": 2, "split_parameters": 2, "sequence_parallel": 2, "moe_layer": 2}
EXACT |= {"sliced_stages": 4, "interleaved": 4, "interleaved_with_overlap": 4}
BFLOAT16 = {"main_grad": 2, "bfloat16_slices": 2}
OTHERS = {"proofs": 4, "recomputed_dropout": 2, "disagreements": 2, "footprint": 2, "sabotage": 2}
OTHERS |= dict.fromkeys(["memory", "half_precision_problems", "lone_sync_batch_norm", "static_program"], 1)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By scenario, a list by rank."""
    folder, sizes = tmp_path_factory.mktemp("ranks"), EXACT | BFLOAT16 | OTHERS
    command = [sys.executable, Path(__file__).with_name("ranks.py"), folder, *(f"{k}:{n}" for k, n in sizes.items())]
    subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("temporary"))}, check=True)
    return {name: [json.loads((folder / f"{name}.{n}.json").read_text()) for n in range(sizes[name])] for name in sizes}


@pytest.mark.parametrize("name", EXACT)
def test_parallel_training_matches_one_process_on_the_cpu(results, name):
    assert results[name] == pytest.approx([0] * EXACT[name], abs=2e-6)


@pytest.mark.parametrize("name", BFLOAT16)
def test_bfloat16_weights_train_and_are_really_rounded(results, name):
    assert results[name] == pytest.approx([0, 0], abs=8 * 2**-8)
    assert min(results[name]) > 1e-4


def test_collectives_hold_on_four_ranks_and_in_a_subgroup(results):
    assert results["proofs"] == [0, 4, 2, 4]


def test_the_conformance_test_fails_for_what_is_broken_and_for_nothing_else(results):
    assert results["sabotage"][0] == {
        "a gradient is 5% too large": ["kernels in float32 and float64", "kernels in float16 and bfloat16"],
        "an update leaves its buffer": ["updates in place, through views"],
        "master weights are ignored": ["optimizers and master weights"],
        "random state is not restored": ["random state"],
        "a sum is a maximum": ["collectives in five types", "max, min, product and average", "sync_batch_norm"],
        "statistics stay local": ["sync_batch_norm"],
    }


def test_tracked_dropout_differs_between_ranks_and_is_recomputed_alike(results):
    first, second = results["recomputed_dropout"]
    assert (first["recomputed"], second["recomputed"]) == (first["own"], second["own"])
    assert first["own"] != second["own"]
    assert first["shared"] == second["shared"]


@pytest.mark.parametrize(
    ("what", "first", "second"),
    [
        ("operation", "all_reduce (sum) of 4 float32", "broadcast of 4 float32 from member 0 of the group"),
        ("reduction", "all_reduce (sum) of 4 float32", "all_reduce (avg) of 4 float32"),
        ("size", "all_reduce (sum) of 4 float32", "all_reduce (sum) of 5 float32"),
        ("type", "all_reduce (sum) of 4 float32", "all_reduce (sum) of 4 int32"),
        ("root", *(f"broadcast of 4 float32 from member {root} of the group" for root in (0, 1))),
        ("both receive", "recv of 4 float32", "recv of 4 float32"),
        ("one receives", "recv of 4 float32", "all_reduce (sum) of 4 float32"),
        ("sent size", "recv of 4 float32", "send of 5 float32"),
    ],
)
def test_ranks_that_disagree_are_told_both_sides(results, what, first, second):
    told = [errors.disagreement(found[what]) for found in results["disagreements"] if what in found]
    assert told == [f"rank 0 calls {first}, and rank 1 calls {second}"] * (1 if what == "sent size" else 2)


def test_a_collective_opens_no_port_and_no_file(results):
    assert results["footprint"] == [[], []]


def test_memory_is_that_of_the_device(results):
    assert results["memory"] == [{"place": "Place(virtual:0)", "held": 1 << 20, "peak": 3 << 20}]


def test_a_device_that_would_compute_in_float32_says_so(results):
    (found,) = results["half_precision_problems"]
    assert found["virtual"] == [None, None, None]
    assert [bool(problem) for problem in found["cpu"]] == [False, True, True]
    assert found["older"][:2] == [None, None]
    assert "cannot do precision=bf16" in found["older"][2]


def test_sync_batch_norm_alone_is_batch_norm(results):
    (gaps,) = results["lone_sync_batch_norm"]
    assert gaps["float32"] < 1e-5 < gaps["float16"] < 4 * 2**-11 < gaps["bfloat16"] < 4 * 2**-8


def test_a_static_program_gives_the_bits_of_the_cpu(results):
    ((device, cpu),) = results["static_program"]
    assert device == cpu
    assert np.ptp(cpu) > 0
