"""Each test fails once Paddle no longer needs the shim. Then remove the shim."""

import pytest

from tests.records import composed

NEEDED_BY = {
    "gloo_fp16_sum": "strategy=fp16_allreduce",
    "gloo_groups": "model=tiny_gpt strategy=hybrid strategy.dp=2 strategy.mp=2 world_size=4",
    "gloo_p2p": "strategy=pipeline",
    "static_gloo": "strategy=static_fleet",
    "engine_gloo": "strategy=auto_pipeline",
    "engine_p2p": "strategy=auto_pipeline",
    "engine_iterable": "strategy=auto_pipeline",
    "old_ir_operators": "model=pipeline_mlp strategy=static_fleet",
    "sync_batch_norm": "model=conv_bn strategy=sync_batch_norm",
    "tensor_parallel": "strategy=tensor_parallel",
    "embedding_fp64": "model=tiny_gpt strategy=tensor_parallel precision=fp64 optimizer.clip=null",
    "mark_tied": "model=tiny_gpt strategy=pipeline",
}


@pytest.fixture(scope="module")
def without(new_project):
    rows = [f"{row} compat.{shim}=false" for shim, row in NEEDED_BY.items()]
    cases = new_project().matrix(rows, "steps=2", "timeout=10", "device=cpu")
    return dict(zip(NEEDED_BY, cases.values(), strict=True))


def test_every_shim_is_tested():
    assert set(composed().compat) == set(NEEDED_BY)


@pytest.mark.long
@pytest.mark.parametrize("shim", NEEDED_BY)
def test_paddle_still_needs_it(without, shim):
    assert without[shim]["status"] == ("unsupported" if shim == "old_ir_operators" else "fail")
    assert shim not in without[shim]["shims"]
