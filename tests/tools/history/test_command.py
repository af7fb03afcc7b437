"""`suite history` over a store that holds one real run, and copies of it with a creep planted in their figures."""

import numpy as np
import pytest
from mlflow.entities import Metric, Param

pytestmark = pytest.mark.long

CASE = "model=simple_net", "model.width=16", "strategy=single", "steps=2", "timeout=60"


@pytest.fixture(scope="module")
def stored(new_project):
    project = new_project()
    commits = [project.commit(f"commit {number}") for number in range(30)]
    project.git("switch", "--quiet", "--create", "side")
    side = project.commit("on another branch")
    project.git("switch", "--quiet", "main")
    done = project.suite("run", *CASE, "against=HEAD~1", "timing.budget=1", "timing.threshold=50")
    assert done.status == 0, done
    client, rng = project.client(), np.random.default_rng(0)
    real = client.get_run(done.case["run_id"])

    def copy(commit, seconds, loss=1.0, **tags):
        tags = {f"suite.{name}": value for name, value in {"commit": commit, "hardware": "Rig", **tags}.items()}
        run_id = client.create_run(real.info.experiment_id, tags=real.data.tags | tags).info.run_id
        metrics = {"timed_step_time": seconds, "peak_memory": 2**28, "loss": loss}
        params = [Param(key, real.data.params[key]) for key in ("model", "strategy", "world_size")]
        client.log_batch(run_id, [Metric(name, value, 0, 0) for name, value in metrics.items()], params)

    for number in rng.permutation(30):
        seconds = 0.02 * 1.02 ** np.clip(number - 9, 0, 10) * rng.normal(1, 0.003)
        copy(commits[number], seconds, 1.0 if number < 25 else 1.5)
    for _ in range(2):  # enough to outvote the last commit's healthy run
        for flaw in (
            {"fault": "slow"},
            {"verdict": "killed"},
            {"verdict": "fail", "failed": "update"},
            {"dirty": "true"},
        ):
            copy(commits[-1], 9, 9, **flaw)
    copy(side, 9, 9)
    return project, [commit[:8] for commit in commits]


@pytest.fixture(scope="module")
def shown(stored):
    done = stored[0].suite("history", "model=simple_net")
    assert done.status == 0, done
    return done.stdout


def test_the_creep_and_the_moved_loss_are_marked_in_the_order_of_git(stored, shown):
    project, commits = stored
    marked = [line for line in shown.splitlines() if "%" in line]
    assert len(marked) == 2, shown
    assert marked[0].startswith("step time, timed: +22%")
    assert marked[0].endswith(f"creeping over 10 commits, from {commits[10]} to {commits[19]}")
    assert marked[1] == f"last loss: +50% (1 to 1.5) at {commits[25]}"
    plot = (project.path / "outputs/history.svg").read_text()
    assert ">+22%<" in plot and ">+50%<" in plot


def test_the_real_run_is_a_series_of_its_own_hardware_with_its_paired_ratio(shown):
    assert shown.count("simple_net single x1") == 2
    assert "Rig; Paddle" in shown and "30 runs" in shown
    assert shown.count("step time, paired") == 1


def test_runs_that_say_nothing_of_their_commit_are_left_out_and_counted(shown):
    for why in "2 with an injected fault", "2 killed", "2 incorrect", "2 with uncommitted", "1 not on this branch":
        assert why in shown


def test_a_mistyped_filter_is_refused(stored):
    done = stored[0].suite("history", "modle=simple_net")
    assert done.status == 2 and "Did you mean model?" in done.stderr


def test_a_filter_that_matches_nothing_says_so(stored):
    done = stored[0].suite("history", "model=resnet50")
    assert (done.status, done.stdout) == (0, "There is no run to show for model=resnet50.\n")
