"""The short scripts of docs/known-faults.md. A test that fails here means that Paddle has mended the fault."""

import socket
import subprocess
import sys

import pytest

from tests.support import REPOSITORY, SUITE


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "wrong"),
    [("fp16_sum", "inf"), ("fp64_embedding", "5"), ("fp64_clip", "100"), ("tied_clip", "2"), ("sparse_adam", "True")],
)
def test_the_script_shows_the_fault_without_the_suite(project, script, wrong):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--master", master]
    command = [*launcher, "--nproc_per_node", "2", REPOSITORY / f"examples/known_faults/{script}.py"]
    cpu = project.environment | {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
    cpu.pop("CUDA_VISIBLE_DEVICES", None)
    subprocess.run(command, cwd=project.path, env=cpu, capture_output=True, timeout=300, check=False)
    assert f"result: {wrong}\n" in (project.path / "log/workerlog.0").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "ranks", "wrong"),
    [
        ("stage2_scaling", 2, "0.5"),
        ("broadcast_overlap", 2, "0"),
        ("moe_scatter", 2, "1"),
        ("split_param", 2, "1"),
        ("lamb_slices", 2, "21"),
        ("fused_sequence_hook", 2, "TypeError"),
        ("delayed_scale", 4, "1"),
        ("split_param_overlap", 2, "0"),
        ("split_param_release", 2, "1"),
        ("tied_overlap", 4, "[2.5, 3.0]"),
        ("tied_slices", 4, "2"),
    ],
)
def test_the_script_shows_the_fault_on_the_virtual_device(project, script, ranks, wrong):
    folder = REPOSITORY / "examples/known_faults"
    command = [SUITE, "virtual", "--ranks", str(ranks), folder / f"{script}.py"]
    subprocess.run(command, cwd=project.path, env=project.environment, capture_output=True, timeout=300, check=False)
    assert any(f"\nresult: {wrong}\n" in log.read_text() for log in project.path.glob("log/workerlog.*"))
