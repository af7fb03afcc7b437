"""PaddleNLP's stock Trainer, as examples/paddlenlp runs it, is its own reference in every layout."""

import shutil

import pytest

from tests.support import REPOSITORY
from tests.toolkits.support import FILES, assert_caught, assert_verified, interpreter, row, sweep

pytestmark = pytest.mark.long

TENSOR, PIPELINE = "--tensor_parallel_degree 2", "--pipeline_parallel_degree 2"
BF16 = "--bf16 --fp16_opt_level O2 --amp_master_grad --sharding stage1"
SWEEPS = {
    "replicated": (["device=cpu"], {"": "divided_twice", "--sharding stage1": "shards_not_reduced"}),
    "split": (["device=cpu"], {TENSOR: "columns_not_reduced", PIPELINE: "halved_between_stages"}),
    "hybrid": (["device=cpu", "world_size=4"], {f"{TENSOR} {PIPELINE}": "columns_not_reduced"}),
    "accelerator": (["device=virtual"], {BF16: "shards_not_reduced", "--sharding stage2": "divided_twice"}),
}
"""Each sweep's overrides, and its layouts with the fault to plant in each. All of them accumulate two batches."""


@pytest.fixture
def python(project):
    for file in REPOSITORY / "examples/paddlenlp/train.py", FILES / "faulty_trainer.py":
        shutil.copy(file, project.path)
    return interpreter("SUITE_TEST_PADDLENLP_PYTHON")


@pytest.mark.parametrize(("overrides", "faults"), SWEEPS.values(), ids=SWEEPS)
def test_a_layout_passes_until_a_fault_is_planted(project, python, overrides, faults):
    rows = {}
    for layout, fault in faults.items():
        args = f"--output_dir checkpoints {layout}"
        rows[layout, "stock"] = row(file="train.py", args=args)
        rows[layout, "faulty"] = row(file="faulty_trainer.py", args=f"{fault} {args}")
    cases = sweep(project, python, rows, *overrides)
    for layout in faults:
        assert_verified(cases[layout, "stock"])
        assert_caught(cases[layout, "faulty"], "gradients")


def test_resuming_passes_unless_the_optimizer_is_left_behind(project, python):
    args = "--output_dir checkpoints --save_steps 1"
    resuming = f"{args} --resume_from_checkpoint checkpoints/checkpoint-1"
    rows = {
        "stock": row(file="train.py", args=args, resume_args=resuming),
        "faulty": row(file="train.py", args=args, resume_args=f"{resuming} --ignore_load_lr_and_optim"),
    }
    cases = sweep(project, python, rows, "device=cpu", "verify.resume=true", "discard_writes=true")
    assert_verified(cases["stock"], "resume")
    assert_caught(cases["faulty"], "resume")
