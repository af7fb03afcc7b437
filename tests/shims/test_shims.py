"""Each retirement test fails once Paddle no longer shows the very lack that the shim is for. Then remove the shim."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.records import composed
from tests.support import explained, finding

EXPERTS = "model=tiny_moe strategy=expert_parallel"
NEEDED_BY = {
    "gloo_fp16_sum": ("strategy=fp16_allreduce", "finite", "the gradient of .* holds NaN or infinity"),
    "gloo_p2p": ("strategy=pipeline", "completion", "'ParallelEnv' object has no attribute '_device_id'"),
    "static_gloo": ("strategy=static_fleet", "completion", "comm_id must be generated"),
    "engine_gloo": ("strategy=auto_pipeline", "completion", "get_device_properties is not supported in CPU-only"),
    "engine_p2p": ("strategy=auto_pipeline", "completion", "Do not support (send|recv) for cpu kernel"),
    "engine_iterable": ("strategy=auto_pipeline", "completion", "'__len__' should not be called for IterableDataset"),
    "old_ir_operators": ("model=pipeline_mlp strategy=static_fleet", None, r"gelu\(\): .* must be Value"),
    "sync_batch_norm": ("model=conv_bn strategy=sync_batch_norm", "completion", "`sync_batch_norm` is not registered"),
    "tensor_parallel": ("strategy=tensor_parallel", "completion", "Only support xpu, gpu and custom_device"),
    "mark_tied": ("model=tiny_gpt strategy=pipeline", "update", "times the reference: .* another clipping norm"),
    "gloo_all_to_all": (EXPERTS, "completion", "GLOO does not support all_to_all"),
    "moe_routing": (EXPERTS, "completion", "has no attribute 'nccl_version'"),
    "moe_scatter": (EXPERTS, "gradients", r"the gradient of blocks\.\d\.norm2"),
    "reshard_partial": (
        "model=tiny_gpt strategy=semi_auto strategy.dp=2 strategy.stage=1",
        "completion",
        "Unimplemented cpu kernel for CReduceScatterOp",
    ),
    "engine_barrier": (
        "model=pipeline_mlp strategy=semi_auto strategy.to_static=true",
        "completion",
        "NCCLCommContext is nullptr",
    ),
    "checkpoint_place": (
        "model=tiny_gpt strategy=tensor_parallel verify.resume=true verify.resume_world_size=4",
        "resume",
        "No available device found",
    ),
}
"""By shim: a case, the check that fails without the shim, and its words. With no check, the case is unsupported."""
RETIRED_OTHERWISE = {
    "gloo_groups": "test_gloo_groups_still_share_a_key",
    "fused_buffers": "tests/toolkits/test_paddleformers.py",
    **dict.fromkeys(["gpu_names", "fused_rms_norm", "flashmask"], "tests/shims/test_gpu_only.py"),
    "mesh_coordinates": "tests/programs/script/test_static.py",
    "embedding_fp64": "tests/programs/strategies/test_known_faults.py",
    **dict.fromkeys(
        ["scaler_overflow", "stage2_scaling", "stage3_decay", "uneven_batch_norm"],
        "tests/programs/strategies/test_accelerator_faults.py",
    ),
}
SHARED_KEY = """
import sys, paddle
store = paddle.base.core.TCPStore("127.0.0.1", int(sys.argv[1]), True, 1, 60)
store.set("0", "another group's")
group = paddle.base.core.ProcessGroupGloo.create(store, 0, 1, 5)
print("overwritten:", store.get("0") != b"another group's")
"""


@pytest.fixture(scope="module")
def without(new_project):
    rows = {shim: f"{row} compat.{shim}=false" for shim, (row, _, _) in NEEDED_BY.items()}
    return new_project().matrix(rows, "steps=2", "device=cpu", "timing.enabled=false")


def test_every_shim_is_tested():
    assert set(NEEDED_BY) <= set(composed().compat) <= {*NEEDED_BY, *RETIRED_OTHERWISE}


@pytest.mark.long
@pytest.mark.parametrize("shim", NEEDED_BY)
def test_paddle_still_needs_it(without, shim):
    case, (_, check, words) = without[shim], NEEDED_BY[shim]
    assert case["status"] == ("fail" if check else "unsupported"), explained(case)
    assert re.search(words, finding(case, check)["message"] if check else case["reason"]), explained(case)
    assert shim not in case["shims"]


@pytest.mark.long
def test_gloo_groups_still_share_a_key(project):
    """What then happens to a run depends on a race, so the cause itself is looked at."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    alone = project.environment | {"PADDLE_TRAINER_ID": "0", "PADDLE_TRAINERS_NUM": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-c", SHARED_KEY, port], env=alone, capture_output=True, text=True)
    assert "overwritten: True" in done.stdout, done.stderr


@pytest.mark.slow
def test_fleets_parallel_layers_give_the_whole_layers_numbers_on_cpu(project):
    layers = Path(__file__).with_name("fleet_layers.py").read_text()
    project.write("train.py", layers)
    done = project.suite("run", "model=script", "model.file=train.py", "device=cpu", "steps=1", "verify.reference=none")
    assert finding(done.case, "completion")["status"] == "pass", explained(done.case)
