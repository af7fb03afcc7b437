"""Cards too small for the suite's own processes, or for the job."""

import shutil
from pathlib import Path

import pytest

from suite.devices import room
from tests.support import explained, finding

QUICK = "device=virtual", "steps=2", "timing.enabled=false"
SCRIPT = "model=script model.file=heavy.py"
CUT = f"{SCRIPT} model.args=--cut"
WIDE = "model=tiny_gpt model.width=128 model.layers=12 model.context=4 batch_size=4 optimizer=sgd"
"""9.1 MiB of weights."""
LEAN = "optimizer.clip=null", "optimizer.weight_decay=0", "verify.epochs=0"
VERIFIED = "loss", "gradients", "update"
LEAK = """
kept, read = [], paddle.Tensor.numpy
def numpy(tensor):
    if tensor.size > 2**17 and not kept:
        kept.append(paddle.zeros([2**22]))
    return read(tensor)
paddle.Tensor.numpy = numpy
"""
"""As if the suite kept 16 MiB on the device from its first look at a weight."""


@pytest.fixture
def project(project):
    shutil.copy(Path(__file__).with_name("files") / "heavy.py", project.path)
    return project


def assert_verified(case, way):
    assert case["status"] == "pass", explained(case)
    assert [finding(case, check)["status"] for check in VERIFIED] == ["pass"] * 3
    assert any(f"set verify.device={way}." in note for note in case["notes"]), case["notes"]


@pytest.mark.parametrize(
    ("said", "lack"),
    [
        ("Out of memory error on GPU 0. Cannot allocate 1.5GB memory on GPU 0, 15.2GB memory has been", "room"),
        ("(External) CUDA error(2), out of memory.", "room"),
        ("(External) CUBLAS error(3). [Hint: 'CUBLAS_STATUS_ALLOC_FAILED'.", "room"),
        ("NCCL WARN Cuda failure 2 'out of memory'", "room"),
        ("(External) CUDA error(46), all CUDA-capable devices are busy or unavailable.", "turn"),
        ("CUDA error(46), CUDA-capable device(s) is/are busy or unavailable.", "turn"),
        ("OSError: (External) CUDA error(700), an illegal memory access was encountered.", ""),
        ("MemoryError: Unable to allocate 9 GiB for an array", ""),
    ],
)
def test_a_gpus_words_for_it_are_known(said, lack):
    assert room.lack(said) == lack


@pytest.mark.slow
def test_a_script_is_verified_on_cards_that_hold_only_a_ranks_part_of_it(project):
    """Its weights and gradients are 16 MiB."""
    case = project.matrix([CUT], *QUICK, "verify.epochs=0", VIRTUAL_MEMORY_MIB=12)[CUT]
    assert_verified(case, "offload")


@pytest.mark.long
@pytest.mark.parametrize("row", [CUT, f"{WIDE} strategy=tensor_parallel", f"{WIDE} strategy=pipeline"])
def test_no_reference_needs_all_the_weights_on_one_card(project, row):
    done = project.suite("run", *row.split(), *QUICK, *LEAN, "world_size=4", VIRTUAL_MEMORY_MIB=7.5)
    assert_verified(done.case, "offload")


@pytest.mark.long
def test_a_reference_on_the_host_catches_a_fault_of_a_ten_thousandth(project):
    row = f"{WIDE} strategy=tensor_parallel fault=scaled_gradient fault.step=1 verify.device=offload"
    done = project.suite("run", *row.split(), *QUICK)
    assert (done.status, finding(done.case, "gradients")["status"]) == (1, "fail"), done


@pytest.mark.long
def test_a_job_that_fills_two_thirds_of_its_cards_is_verified_and_its_faults_are_caught(project):
    """By itself, the script takes 47 MiB."""
    mistakes = "", " --mistake summed", " --mistake lopsided"
    rows = [f"{SCRIPT} 'model.args=\"--ballast 100{mistake}\"'" for mistake in mistakes]
    healthy, *faulty = project.matrix(rows, *QUICK, VIRTUAL_MEMORY_MIB=220).values()
    assert_verified(healthy, "turns")
    for case in faulty:
        assert (case["status"], finding(case, "gradients")["status"]) == ("fail", "fail"), explained(case)


@pytest.mark.long
def test_a_workload_that_fills_its_cards_is_compared_and_timed_beside_its_other_version(project):
    project.commit("first")
    project.write("README", "changed")
    overrides = *WIDE.split(), "optimizer=adamw", "device=virtual", "steps=2", "against=HEAD", "timing.budget=2"
    done = project.suite("run", *overrides, VIRTUAL_MEMORY_MIB=64)
    assert_verified(done.case, "turns")
    assert finding(done.case, "drift")["status"] == "pass"
    assert "failed" not in finding(done.case, "step_time")["message"]


@pytest.mark.long
def test_a_job_that_does_not_fit_by_itself_has_failed(project):
    done = project.suite("run", *SCRIPT.split(), *QUICK, VIRTUAL_MEMORY_MIB=30)
    assert done.status == 1, done
    assert "ran out of memory on its device: Out of memory error on virtual:" in done.case["findings"][0]["message"]


@pytest.mark.long
def test_a_rank_that_runs_out_for_the_suites_tensors_has_not(project):
    project.patch_paddle(LEAK)
    done = project.suite("run", *SCRIPT.split(), *QUICK, VIRTUAL_MEMORY_MIB=56)
    assert (done.status, "because of the suite's own tensors" in done.case["reason"]) == (3, True), done


@pytest.mark.long
def test_cards_that_admit_one_process(project):
    exclusive = {"VIRTUAL_COMPUTE_MODE": "EXCLUSIVE_PROCESS"}
    workload, script = project.matrix(["model=tiny_gpt", SCRIPT], *QUICK, **exclusive).values()
    assert_verified(workload, "turns")
    assert script["status"] == "error" and "nvidia-smi -c DEFAULT" in script["reason"], explained(script)
    remedied = project.suite("run", *SCRIPT.split(), *QUICK, "verify.reference=none", **exclusive)
    assert remedied.status == 0, remedied
