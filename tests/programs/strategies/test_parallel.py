"""Sharding, tensor and pipeline parallelism, and their hybrids."""

import itertools

import pytest

from tests.support import explained, finding

EVERYTHING = "accumulate=2 recompute=true verify.resume=true batch_size=16"
SLICES_CROSS = "model=pipeline_mlp strategy=hybrid strategy.mp=2 strategy.pp=2 world_size=4"
SLICES_MIXED = f"{SLICES_CROSS} strategy.fleet.enable_partial_send_recv=true"
QUICK = [
    "model=tiny_gpt strategy=data_parallel world_size=4",
    f"model=tiny_gpt strategy=data_parallel {EVERYTHING}",
    f"model=tiny_gpt strategy=sharding {EVERYTHING}",
    f"model=tiny_gpt strategy=tensor_parallel {EVERYTHING}",
    f"model=tiny_gpt strategy=pipeline {EVERYTHING}",
    "model=tiny_gpt strategy=hybrid strategy.mp=2 strategy.pp=2 world_size=4",
    SLICES_CROSS,
    "model=simple_net strategy=tensor_parallel",
    # Their state is not shaped as Adam's is.
    *(f"strategy=tensor_parallel model=pipeline_mlp optimizer=sgd optimizer.name={name}" for name in ("NAdam", "ASGD")),
    # Weight decay cancels one clipped gradient here, where Adam magnifies the order in which the norm was summed.
    "model=tiny_gpt optimizer=adam strategy=static_fleet world_size=4 seed=52",
    "model=pipeline_mlp strategy=pipeline precision=fp64",
]
CLIPPED_TWICE = "model=tiny_gpt strategy=pipeline strategy.mark_tied=false"
NOT_CLIPPED = "model=tiny_gpt strategy=sharding precision=fp64"
STAGE_2 = "strategy=sharding strategy.stage=2"
THOROUGH = [
    f"model=tiny_gpt strategy=pipeline world_size=4 {EVERYTHING}",
    f"model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.mp=2 world_size=4 {EVERYTHING}",
    f"model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.pp=2 world_size=4 {EVERYTHING}",
    f"model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.mp=2 strategy.pp=2 world_size=8 {EVERYTHING}",
    *(
        f"model={model} strategy={name}"
        for model in ("simple_net", "pipeline_mlp")
        for name in ("sharding", "pipeline")
    ),
    *(
        f"model={model} strategy=hybrid strategy.{first}=2 strategy.{second}=2 world_size=4"
        for model in ("simple_net", "pipeline_mlp")
        for first, second in itertools.combinations(("dp", "sharding", "mp", "pp"), 2)
    ),
    "model=pipeline_mlp strategy=hybrid strategy.mp=2 strategy.pp=4 world_size=8",
    *(
        f"model=tiny_gpt precision=fp64 optimizer.clip=null strategy={name}"
        for name in ("data_parallel", "static_fleet", "sharding", "tensor_parallel", "pipeline")
    ),
    "precision=fp64 strategy=static_fleet world_size=3",
    "model=pipeline_mlp precision=fp64 strategy=auto_pipeline",
    "model=conv_bn precision=fp64 strategy=sync_batch_norm",
]
COMMON = "steps=3", "device=cpu", "timing.enabled=false"


@pytest.fixture(scope="module")
def cases(new_project):
    return new_project().matrix([*QUICK, SLICES_MIXED, CLIPPED_TWICE, NOT_CLIPPED, STAGE_2], *COMMON)


def assert_verified(row, case):
    assert case["status"] == "pass", (row, explained(case))
    checks = ["gradients", "update", *(["resume"] if "resume" in row else [])]
    assert {finding(case, check)["status"] for check in checks} == {"pass"}


@pytest.mark.parametrize("row", QUICK)
def test_it_passes(cases, row):
    assert_verified(row, cases[row])


@pytest.mark.parametrize("row", [CLIPPED_TWICE, NOT_CLIPPED])
def test_paddles_clipping_faults_are_red(cases, row):
    """These fail once Paddle is mended: then take them out of docs/known-faults.md."""
    first = cases[row]["findings"][0]
    assert (first["check"], first["status"], first["step"]) == ("update", "fail", 0)


def test_slices_that_are_sent_as_parts_of_one_tensor_are_red(cases):
    first = cases[SLICES_MIXED]["findings"][0]
    assert (first["check"], first["status"], first["step"]) == ("loss", "fail", 0)
    assert "between the stages" in first["site"]["evidence"]


def test_a_finding_gives_the_place_in_the_mesh(cases):
    assert "on rank 0 (pp 0)" in cases[CLIPPED_TWICE]["findings"][0]["message"]


def test_a_stage_that_needs_a_gpu_is_unsupported(cases):
    assert cases[STAGE_2]["status"] == "unsupported"


@pytest.mark.long
def test_larger_meshes_other_models_and_float64(project):
    for row, case in project.matrix(THOROUGH, *COMMON).items():
        assert_verified(row, case)
