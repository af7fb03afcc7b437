"""Each release itself, taken from git, records a store and baseline files. Today's code must gate against both."""

import io
import json
import subprocess
import sys
import tarfile
from dataclasses import dataclass

import pytest

from suite.checks.straggler import LIMIT
from tests.support import REPOSITORY, Project, explained, finding

pytestmark = pytest.mark.slow

RELEASES = {1: "c781fe0", 2: "0f2ec86", 3: "a5ea790"}
"""By the format that each wrote."""
FIXED = "device=cpu", "steps=3", "timing.enabled=false"
UNCHANGED = {
    "buffers": "model=conv_bn",
    "init": "model=my_model strategy=sharding",
    "large": "model=simple_net model.width=300",
    "script": "model=script model.file=train.py",
    "slices": "model=my_model strategy=tensor_parallel",
    "stages": "model=pipeline_mlp strategy=pipeline",
    "recomputed": "model=pipeline_mlp recompute=true",
    "static": "model=simple_net strategy=static_fleet",
}
FROM_THE_STORE = ["buffers", "init", "large", "script"]
EDITS = {"rate": ("Adam(1e-2", "Adam(2e-2"), "momentum": ("momentum=0.9", "momentum=0.1")}
SCRIPT = """
import paddle
from paddle import nn

paddle.distributed.init_parallel_env()
net = paddle.DataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1D(8, momentum=0.9), nn.Linear(8, 1)))
optimizer = paddle.optimizer.Adam(1e-2, parameters=net.parameters())
for step in range(10):
    net(paddle.randn([6, 4])).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
"""


@dataclass
class Recorded:
    format: int
    project: Project
    verdict: dict
    files: dict


def installed(commit, folder):
    """Laid out as its wheel is."""
    archive = subprocess.run(["git", "archive", commit, "suite", "conf", "models"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {commit} is not in this clone: run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    for name in "conf", "models":
        (folder / name).rename(folder / "suite" / name)
    return folder


@pytest.fixture(scope="module", params=[1, *(pytest.param(number, marks=pytest.mark.long) for number in (2, 3))])
def recorded(request, new_project, tmp_path_factory):
    project, release = new_project(), installed(RELEASES[request.param], tmp_path_factory.mktemp("release"))
    environment = project.environment | {"PYTHONPATH": str(release)}

    def then(*arguments):
        command = [sys.executable, "-m", "suite", *arguments]
        done = subprocess.run(command, cwd=project.path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    for name in "train", *EDITS:
        project.write(f"{name}.py", SCRIPT)
    rows = [*UNCHANGED.values(), *(f"model=script model.file={name}.py" for name in EDITS)]
    project.write("suite_conf/matrix/old.yaml", json.dumps({"cases": rows}))
    then("init")
    project.commit("Begin")
    then("gate", "matrix=old", *FIXED, "baseline.missing=record", "out=outputs/old")
    then("baseline", "export", "baselines")
    files = {path: path.read_bytes() for path in (project.path / "baselines").iterdir()}
    assert [json.loads(content)["format"] for content in files.values()] == [request.param] * len(rows)
    return Recorded(request.param, project, json.loads((project.path / "outputs/old/verdict.json").read_text()), files)


@pytest.fixture(scope="module")
def gated(recorded):
    for name, edit in EDITS.items():
        recorded.project.edit(f"{name}.py", *edit)
    rows = {("file", name): f"{row} baseline.dir=baselines" for name, row in UNCHANGED.items()}
    rows |= {("run", name): UNCHANGED[name] for name in FROM_THE_STORE}
    rows["run", "rate"] = "model=script model.file=rate.py"
    rows["file", "momentum"] = "model=script model.file=momentum.py baseline.dir=baselines"
    return recorded.project.matrix(rows, *FIXED, "baseline.missing=error")


@pytest.mark.parametrize(
    ("source", "name"), [*(("file", name) for name in UNCHANGED), *(("run", name) for name in FROM_THE_STORE)]
)
def test_unchanged_code_passes(gated, source, name):
    case = gated[source, name]
    assert case["status"] == "pass", explained(case)
    assert case["baseline"]["source"] == source
    identical = finding(case, "drift")["brief"] == "identical"
    assert identical != ("Record the baseline again" in " ".join(case["warnings"]))


def test_a_baseline_made_with_dropout_off_is_to_be_recorded_again(recorded, gated):
    warned = {name for name in UNCHANGED if "dropout off" in " ".join(gated["file", name]["warnings"])}
    assert warned == ({"stages", "recomputed"} if recorded.format == 1 else set())


@pytest.mark.parametrize(("source", "name"), [("run", "rate"), ("file", "momentum")])
def test_changed_code_fails(recorded, gated, source, name):
    case = gated[source, name]
    assert case["baseline"]["source"] == source
    if (recorded.format, name) == (1, "momentum"):  # only its digests covered buffers
        assert "did not compare new buffers" in " ".join(case["warnings"])
        return
    assert (finding(case, "drift")["status"], finding(case, "drift")["step"]) == ("fail", 0)


def test_its_runs_are_judged_again_with_the_same_result(recorded):
    def results(verdict):
        return [{each["check"]: each["status"] for each in case["findings"]} for case in verdict["cases"]]

    done = recorded.project.suite("check", recorded.verdict["run_id"], "out=outputs/again")
    for then, now, case in zip(results(recorded.verdict), results(done.verdict), done.cases, strict=True):
        # Formats 2 and 3 passed a script that they had failed to verify. Format 1 never tried.
        unverified = recorded.format > 1 and then["gradients"] == "skipped"
        assert case["status"] == ("error" if unverified else "pass"), explained(case)
        assert now.pop("drift") == "pass"  # each has since been promoted
        passed = [check for check, status in then.items() if status == "pass"]
        assert {now[check] for check in passed} == {"pass"}


def test_exporting_again_leaves_its_files_alone(recorded):
    done = recorded.project.suite("baseline", "export", "baselines")
    assert done.status == 0, done
    rewritten = [json.loads(now) for path, then in recorded.files.items() if (now := path.read_bytes()) != then]
    # An old file has no lags. It gains them if a rank of its run lagged, as one may on a busy machine.
    assert [each["settings"] for each in rewritten if max(each["lags"], default=0) <= LIMIT * each["step_time"]] == []
