"""A script that keeps its two newest checkpoints, run by the real command over real ones."""

import pytest

from tests.sandboxes import contents
from tests.support import explained

SCRIPT = """
import glob, os, shutil, sys

import paddle
import paddle.distributed as dist

out = sys.argv[1]
dist.init_parallel_env()
paddle.seed(0)
net = paddle.DataParallel(paddle.nn.Linear(4, 1))
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
assert sorted(os.listdir(out)) == ["step_100", "step_200"], "another launch's files"
dist.barrier()
samples = list(paddle.randn([64, 4]).numpy())
sampler = paddle.io.DistributedBatchSampler(samples, 2)
for step, batch in enumerate(paddle.io.DataLoader(samples, batch_sampler=sampler, num_workers=1), 300):
    if dist.get_rank() == 0:
        paddle.save(net.state_dict(), f"{out}/step_{step}/model.pdparams")
        for old in sorted(glob.glob(f"{out}/step_*"))[:-2]:
            shutil.rmtree(old)
    dist.barrier()
    assert "weight" in paddle.load(f"{out}/step_{step}/model.pdparams")
    (net(batch) ** 2).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
"""


@pytest.fixture
def team(project, tmp_path_factory):
    """In no git repository."""
    project.write("train.py", SCRIPT)
    folders = project.path / "output", tmp_path_factory.mktemp("output")
    for folder in folders:
        for step in 100, 200:
            project.write(folder / f"step_{step}/model.pdparams", "trained for days")
    return project, folders


@pytest.mark.parametrize("mounted", [True, pytest.param(False, marks=pytest.mark.long)])
def test_real_checkpoints_outlast_a_plain_run(team, mounted):
    project, folders = team
    if not mounted:  # a sandbox cannot be mounted over the folder that it lies in
        project.environment["TMPDIR"] = str(project.write("tmp/.keep", "").parent)
    before = list(map(contents, folders))
    rows = "model.args=output", f"model.args={folders[1]}"
    cases = project.matrix(rows, "model=script", "model.file=train.py", "device=cpu", "steps=2", "timing.enabled=false")
    assert list(map(contents, folders)) == before
    for case, name in zip(cases.values(), ("output", folders[1]), strict=True):
        assert case["status"] == "pass", explained(case)
        assert case["deleted"] == [f"{name}/step_{step}/model.pdparams" for step in (100, 200)]
        assert f"{name}/step_301/model.pdparams" in case["written"]
    said = (project.path / "outputs/1/report.md").read_text()
    assert "its deletion of" in said and "Wrote" not in said
