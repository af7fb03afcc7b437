"""Sequence and expert parallelism, interleaving, distributed tensors, fleet's switches, and resuming on other ranks."""

import pytest

from tests.records import composed
from tests.support import explained, finding

COMMON = "steps=2", "timing.enabled=false"
GPT = "model=tiny_gpt model.layers=1 device=cpu"
MOE = "model=tiny_moe model.layers=1 device=cpu strategy=expert_parallel"
ONE_OF_EACH = [
    f"{GPT} strategy=hybrid strategy.sharding=2 strategy.mp=2 world_size=4",
    "model=tiny_gpt model.layers=3 device=cpu strategy=pipeline strategy.chunks=2 world_size=3 batch_size=6",
    f"{GPT} strategy=sequence_parallel",
    MOE,
    f"{GPT} strategy=semi_auto",
    f"{GPT} strategy=semi_auto strategy.dp=2 strategy.to_static=true",
    f"{GPT} strategy=tensor_parallel verify.resume_world_size=4",
]
COMBINED = [
    f"{GPT} strategy=sequence_parallel accumulate=2 recompute=true verify.resume=true",
    f"{MOE} strategy.dp=2 world_size=4 accumulate=2 verify.resume_world_size=2",
    f"{MOE} device=virtual precision=fp16 amp_level=O2 recompute=true",
    f"{GPT} strategy=semi_auto strategy.dp=2 strategy.stage=1",
    f"{GPT} strategy=tensor_parallel strategy.main_grad=true device=virtual precision=bf16 amp_level=O2",
    f"{GPT} strategy=semi_auto verify.resume_world_size=1",
    f"{GPT} strategy=sharding world_size=4 verify.resume_world_size=2",
]
UNSUPPORTED = {
    f"{GPT} strategy=pipeline strategy.chunks=2": "at least 3 ranks",
    f"{GPT} strategy=expert_parallel": "no plan.experts",
    f"{GPT} strategy=semi_auto strategy.to_static=true accumulate=2": "does not take accumulate",
    f"{GPT} strategy=static_fleet verify.resume_world_size=4": "needs a built-in eager strategy",
    "model=pipeline_mlp device=cpu strategy=sequence_parallel": "",
}


def assert_verified(project, rows):
    for row, case in project.matrix(rows, *COMMON).items():
        assert case["status"] == "pass", (row, explained(case))
        checks = ["loss", "gradients", "update", *(["resume"] if "resume" in row else [])]
        assert {finding(case, check)["status"] for check in checks} == {"pass"}, row


@pytest.mark.long
def test_each_passes_every_anchored_check(project):
    assert_verified(project, ONE_OF_EACH)


@pytest.mark.long
def test_they_combine_with_other_settings(project):
    assert_verified(project, COMBINED)


@pytest.mark.long
def test_each_is_red_when_a_layer_computes_something_else(project):
    for row, case in project.matrix(ONE_OF_EACH, *COMMON, "fault=wrong_layer").items():
        assert (finding(case, "gradients")["status"], finding(case, "gradients")["step"]) == ("fail", 0), row


@pytest.mark.slow
def test_a_pair_that_cannot_work_says_why(project):
    for row, case in project.matrix(list(UNSUPPORTED), *COMMON).items():
        assert case["status"] == "unsupported" and UNSUPPORTED[row] in case["reason"], (row, explained(case))


def test_the_new_keys_leave_baselines_valid_until_they_are_set():
    unset = composed("model=tiny_gpt", "strategy=pipeline").numerics()
    assert {key for key in unset if key.startswith("strategy.")} == {
        f"strategy.{key}" for key in ("name", "pp", "micro_batches", "mark_tied")
    }
    switched = composed("model=tiny_gpt", "strategy=pipeline", "strategy.fleet.delay_scale_loss=true").numerics()
    assert switched == unset | {"strategy.fleet.delay_scale_loss": True}
