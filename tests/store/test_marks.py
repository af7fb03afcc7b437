"""What MLflow's pages show of baselines, in a real store, from folders that are built by hand."""

import json
import shutil
from dataclasses import replace
from urllib.parse import parse_qs

import pytest

from suite.schema.results import CaseFolder
from suite.schema.verdict import Origin
from suite.store import links, promotions, registry, upload
from suite.store.client import Store
from tests import records
from tests.store.support import check, uploaded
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


def test_a_baseline_outside_the_store_is_drawn_from_the_runs_own_metrics(store, tmp_path):
    links.note_port(store, 5123)
    case = uploaded(store, tmp_path, 0, records.baseline_of(records.healthy(), origin=Origin("version", "HEAD~1")))
    page, _, query = case.link.partition("?")
    asked = parse_qs(query)
    assert (page, asked["workflowType"]) == ("http://127.0.0.1:5123/#/metric", ["machine_learning"])
    names = json.loads(asked["plot_metric_keys"][0])
    assert names == ["rank0/loss", "rank1/loss", "baseline/rank0/loss", "baseline/rank1/loss"]
    assert all(len(store.client.get_metric_history(case.run_id, name)) == records.STEPS for name in names)
    described = store.run(case.run_id).data.tags["mlflow.note.content"]
    assert all(part in described for part in ("the other version, HEAD&#126;1", f"\n    {case.command}\n"))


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
    assert finding(check(project, run_id).case, "drift")["message"] == f"identical to run {run_id[:8]}"
