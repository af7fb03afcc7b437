"""Plain Paddle on the virtual device, with no part of the suite between them."""

import re

import numpy as np
import pytest

from suite.devices.virtual import errors
from tests.devices.support import run_scenarios

pytestmark = pytest.mark.slow
EXACT = {"sharding_2": 2, "sharding_3": 2, "split_parameters": 2, "sequence_parallel": 2, "moe_layer": 2}
EXACT |= {"sliced_stages": 4, "interleaved": 4, "interleaved_with_overlap": 4}
BFLOAT16 = {"main_grad": 2, "bfloat16_slices": 2}
OTHERS = {"proofs": 4, "recomputed_dropout": 2, "disagreements": 2, "footprint": 2, "sabotage": 2}
OTHERS |= dict.fromkeys(["memory", "half_precision_problems", "lone_sync_batch_norm", "static_program"], 1)
OTHERS |= dict.fromkeys(["switched", "forked", "searching_flags"], 1)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_scenarios(tmp_path_factory, EXACT | BFLOAT16 | OTHERS)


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
        "random state is not restored": ["random state", "fused attention"],
        "a sum is a maximum": ["collectives in five types", "max, min, product and average", "sync_batch_norm"],
        "a rotation goes the other way": ["fused rotary embedding"],
        "a norm forgets its epsilon": ["fused RMS norms"],
        "SwiGLU gates with the wrong half": ["fused SwiGLU"],
        "attention scales by the width": ["fused attention"],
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
        ("sent size", "recv of 4 float32", "send of 5 float32"),
    ],
)
def test_ranks_that_disagree_are_told_both_sides(results, what, first, second):
    told = [errors.disagreement(found[what]) for found in results["disagreements"]]
    assert told == [f"rank 0 calls {first}, and rank 1 calls {second}"] * 2


@pytest.mark.parametrize(
    ("what", "first", "second"),
    [("both receive", "recv", "recv"), ("one receives", "recv", "all_reduce"), ("one batch", "batched recv", "send")],
)
def test_ranks_that_wait_for_each_other_are_told_both_sides(results, what, first, second):
    for found in results["disagreements"]:
        assert re.search(f"rank 0 waits in {first} .*, and rank 1 waits in {second} ", errors.hazard(found[what]))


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


def test_each_switch_gives_what_a_gpu_does_and_none_is_on_unasked(results):
    (found,) = results["switched"]
    assert found[""] == {"variance": 1, "decay": "subtracted", "sums": 1, "seeded": False, "attention": "math"}
    assert found["all"].pop("sums") > 1
    assert found["all"] == {"variance": 1.25, "decay": "multiplied", "seeded": True, "attention": "fused"}
    assert "'atomic', which is not one of" in found["atomic"]


def test_a_forked_child_has_only_the_cpu_and_data_sets_are_still_told_apart(results):
    (found,) = results["forked"]
    assert found["child fails"] == {"on the device": True, "on the CPU": False}
    assert all(found["fingerprints"]) and len(set(found["fingerprints"])) == 3
    assert found["generator stays"]


def test_an_exact_launch_convolves_whatever_flags_a_script_sets(results):
    (found,) = results["searching_flags"]
    assert found["exact"] == [True, False]
    assert "cannot both be on" in found["otherwise"]
