"""What MLflow's pages show of baselines, in a real store, from folders that are built by hand."""

import shutil
from dataclasses import replace

import pytest

from suite.config import tree
from suite.config.composer import Composer
from suite.schema.results import CaseFolder, Result
from suite.schema.verdict import CaseVerdict
from suite.store import promotions, registry, upload
from suite.store.client import Store
from tests import records
from tests.store.support import check, promote, uploaded
from tests.support import REPOSITORY, finding


@pytest.fixture
def store(project):
    return Store(f"sqlite:///{project.path}/mlruns/mlflow.db", project.path)


def test_the_registry_and_the_names_follow_promotions_and_revocations(store, tmp_path):
    first, second = (uploaded(store, tmp_path, number).run_id for number in range(2))

    def shown():
        (model,) = store.client.search_registered_models()
        (latest,) = model.latest_versions
        serving = model.aliases.get(registry.SERVING)
        assert serving in (None, latest.version)
        roles = [store.run(run).info.run_name[5:].partition(" mnist_cnn")[0] for run in (first, second)]
        return serving and latest.run_id, model.tags, roles

    for run in first, second:
        promotions.promote(store, run, "as intended")
    assert shown() == (second, {}, ["earlier baseline", "baseline"])
    promotions.revoke(store, second, "a mistake")
    assert shown() == (first, {}, ["baseline", "revoked baseline"])
    assert [each.run_id for each in registry.promotions(store)] == [second, first]
    assert len(promotions.revoke(store, first, "so was this")) == 1
    assert shown() == (None, {"all_revoked": "true"}, ["revoked baseline"] * 2)
    promotions.promote(store, second, "right after all")
    assert shown() == (second, {}, ["revoked baseline", "baseline"])


def test_an_unsupported_case_has_no_tick_and_can_be_checked(store, tmp_path, project):
    folder = CaseFolder.of(tmp_path, 0)
    folder.path.mkdir()
    folder.config.write_text("data: {name: synthetic}")
    folder.save(Result(replace(CaseVerdict.of(records.composed()), status="unsupported")))
    upload.upload_case(store, upload.open_sweep(store, tmp_path), folder)
    run = store.run(folder.result().verdict.run_id).info
    assert (run.status, run.run_name[5:]) == ("KILLED", "unsupported mnist_cnn data_parallel x2")
    assert check(project, run.run_id).verdict["problems"] == ["No case is supported here, so nothing was checked."]
    assert "no supported case" in promote(project, run.run_id).stderr


@pytest.mark.parametrize("model", ["script", "runner", "mnist_cnn"])
def test_params_leave_out_what_a_users_file_settles_itself(store, tmp_path, model):
    overrides = [f"model={model}", *["model.file=train.py"] * (model != "mnist_cnn")]
    _, config = Composer(tree.working(REPOSITORY)).case(overrides)
    params = store.run(uploaded(store, tmp_path, 0, config=config).run_id).data.params
    own = {"optimizer.name", "optimizer.lr", "data", "data.name", "batch_size"}
    assert own & params.keys() == (own if model == "mnist_cnn" else set())
    assert ("precision" in params, params["steps"]) == (model != "script", "10")


def test_a_late_upload_keeps_the_times_and_the_order(store, tmp_path):
    record = records.with_steps(records.healthy(), 1, lambda step: {"started": 1e9 + 20 + step.step})
    slow = uploaded(store, tmp_path, 0, record=record, started=1e9 + 10, ended=1e9 + 40)
    quick = uploaded(store, tmp_path, 1, started=1e9, ended=1e9 + 5)
    stamps = [point.timestamp - 10**12 for point in store.client.get_metric_history(slow.run_id, "rank0/loss")]
    assert stamps == pytest.approx([20_010 + 1000 * step for step in range(records.STEPS)], abs=1)
    assert [run.info.run_id for run in store.cases(upload.open_sweep(store, tmp_path))] == [slow.run_id, quick.run_id]


def test_a_folder_of_release_1_gets_its_times_from_its_files(store, tmp_path):
    folder = CaseFolder(shutil.copytree(REPOSITORY / "tests/schema/1", tmp_path / "000"))
    folder.config.write_text("data: {name: synthetic}")
    folder.save(replace(folder.result(), uploaded=False))
    upload.upload_case(store, upload.open_sweep(store, tmp_path), folder)
    run = store.run(folder.result().verdict.run_id).info
    stamps = [point.timestamp for point in store.client.get_metric_history(run.run_id, "loss")]
    assert run.start_time <= min(stamps) <= max(stamps) <= run.end_time


def test_a_compressed_record_can_be_promoted_and_checked(store, tmp_path, project, monkeypatch):
    monkeypatch.setattr("suite.schema.results.LARGEST_PLAIN", 0)
    run_id = uploaded(store, tmp_path, 0).run_id
    assert "record.json.gz" in {artifact.path for artifact in store.client.list_artifacts(run_id)}
    promotions.promote(store, run_id, "as intended")
    done = check(project, run_id)
    assert finding(done.case, "drift")["message"] == f"identical to run {run_id[:8]}"
    assert "working tree" not in (done.out / "report.html").read_text()
