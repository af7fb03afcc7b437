"""Scripts that use the layouts of large models are their own reference too."""

from pathlib import Path

import pytest

from tests.support import explained, finding

SCRIPT = Path(__file__).with_name("files") / "large_layouts.py"
RANKS = {"sequence": 2, "chunks": 3, "tensors": 2, "sharded": 4, "experts": 2}


@pytest.mark.long
@pytest.mark.parametrize(("flag", "status"), [("", "pass"), (",--wrong", "fail")])
def test_gradients_are_checked(project, flag, status):
    rows = [f"model.args=[{layout}{flag}] world_size={ranks}" for layout, ranks in RANKS.items()]
    common = "model=script", f"model.file={SCRIPT}", "device=cpu", "steps=2", "timing.enabled=false"
    for row, case in project.matrix(rows, *common).items():
        assert (case["status"], finding(case, "gradients")["status"]) == (status, status), (row, explained(case))
