"""A real `mlflow server` on PostgreSQL."""

import pytest
from mlflow import MlflowClient

from tests.store.servers import mlflow_server, postgresql
from tests.store.support import TINY, check, free_port, holds, in_process, promote
from tests.support import finding, wait_for

pytestmark = pytest.mark.slow
PASSWORD = "hunter2-sesame"
WAITS = '''
import time
from pathlib import Path

from suite.models.simple_net import SimpleNet


class Waits(SimpleNet):
    """Holds its case back until the test lets it go."""

    def loss(self, *arguments):
        while not Path({release!r}).exists():
            time.sleep(0.05)
        return super().loss(*arguments)
'''


@pytest.fixture(scope="module")
def database():
    with postgresql(PASSWORD) as uri:
        yield uri


@pytest.mark.long
def test_no_result_is_lost_when_the_server_goes_away(database, project, tmp_path):
    port, release = free_port(), tmp_path / "release"
    store = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}
    project.write("waits.py", WAITS.format(release=str(release)))
    project.write("suite_conf/matrix/three.yaml", "cases: [seed=0, seed=1 model._target_=waits.Waits, seed=2]")

    with mlflow_server(database, port, tmp_path):
        process = project.start("run", "matrix=three", *TINY, "timeout=600", **store)
        try:
            wait_for(lambda: holds(process.out, '"uploaded": true') or process.poll() is not None)
        except BaseException:
            process.kill()
            raise
    release.touch()
    done = project.finish(process)

    assert done.status == 3, done
    assert [(case["status"], bool(case["run_id"])) for case in done.cases] == [("pass", True), *[("pass", False)] * 2]
    assert in_process(project, "upload", done.out, **store).status == 3

    with mlflow_server(database, port, tmp_path):
        uploaded = in_process(project, "upload", done.out, **store)
        assert uploaded.status == 0, uploaded
        client, sweep = MlflowClient(store["MLFLOW_TRACKING_URI"]), done.verdict["run_id"]
        runs = client.search_runs([client.get_run(sweep).info.experiment_id])
        assert {run.info.run_id for run in runs} == {sweep, *(case["run_id"] for case in done.cases)}
        assert {run.info.status for run in runs} == {"FINISHED"}
        assert len(client.get_metric_history(done.cases[2]["run_id"], "rank1/loss")) == 4
        assert check(project, sweep, **store).status == 0

        assert promote(project, sweep, **store).status == 0
        again = project.suite("run", *TINY, "seed=2", "baseline.missing=error", **store)
        assert again.status == 0, again
        assert finding(again.case, "drift")["message"] == f"identical to run {done.cases[2]['run_id'][:8]}"
        assert again.case["link"].startswith(f"http://127.0.0.1:{port}/#/metric?")
        assert in_process(project, "baseline", "revoke", sweep, **store).stdout.count("Revoked") == 3


def test_the_database_serves_directly_and_its_password_is_never_written(database, project):
    store = {"MLFLOW_TRACKING_URI": database, "MLFLOW_EXPERIMENT_NAME": "direct"}
    done = project.suite("run", *TINY, "seed=7", "baseline.missing=record", "hydra.job.chdir=true", **store)
    assert done.status == 0, done
    assert check(project, done.case["run_id"], **store).case["baseline"]["run_id"] == done.case["run_id"]
    unknown = check(project, "0" * 32, **store)
    refused = check(project, "0" * 32, MLFLOW_TRACKING_URI=database.replace(PASSWORD, f"{PASSWORD}-wrong"))
    assert (unknown.status, refused.status) == (2, 3)
    assert PASSWORD not in f"{done}{unknown}{refused}"
    assert holds(project.path, PASSWORD) == []
    assert (project.path / "mlruns/artifacts" / done.case["run_id"] / "artifacts/record.json").exists()
