"""The links and the registry's marks on a real `mlflow server`, from cases that are built by hand."""

import json
import os
from dataclasses import replace
from urllib.parse import parse_qs

import pytest

from suite.schema.verdict import Origin, Verdict
from suite.store import promotions, upload
from suite.store.client import Store
from tests import records
from tests.store.servers import chromium, mlflow_server
from tests.store.support import check, free_port, in_process, promote, uploaded

pytestmark = pytest.mark.slow
REASON = "__init__, 2*3*4, List<Tensor>"


@pytest.fixture(scope="module")
def server(new_project):
    port, home = free_port(), new_project().path
    with mlflow_server(f"sqlite:///{home}/mlruns/mlflow.db", port, home):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def store(server, project):
    project.environment["MLFLOW_TRACKING_URI"] = server
    project.commit(f"start of {project.path}")
    return Store(server, project.path)


def chosen(store):
    record = records.healthy()
    return promotions.choose(store, record.settings, record.hardware, store.repository())


def other_version():
    record = records.healthy()
    losses = {rank: [loss * (1.1 + rank / 10) for loss in each] for rank, each in record.trace.losses.items()}
    return records.baseline_of(record, origin=Origin("version", "HEAD~1"), trace=replace(record.trace, losses=losses))


def test_the_marks_follow_the_gate_through_a_branch_a_merge_and_a_deletion(store, project, tmp_path):
    def promoted(number):
        run_id = uploaded(store, tmp_path, number).run_id
        assert promote(project, run_id, REASON).status == 0
        return run_id

    def marked(*runs):
        (version,) = store.client.search_model_versions(f"run_id = '{runs[0]}'")
        serving = store.client.get_model_version_by_alias(version.name, "serving").run_id
        return serving, [store.run(each).info.run_name[5:].partition(" mnist_cnn")[0] for each in runs]

    def listed():
        lines = (line.split() for line in in_process(project, "baseline", "list").stdout.splitlines()[1::2])
        return {run_id: role for role, run_id, *_ in lines}

    main = promoted(0)
    project.git("switch", "--quiet", "--create", "branch")
    project.commit("not merged")
    branch = promoted(1)
    assert chosen(store).origin.run_id == main
    assert marked(main, branch) == (main, ["baseline", "unmerged baseline"])
    assert listed() == {main: "current", branch: "unmerged"}

    project.git("switch", "--quiet", "main")
    project.git("merge", "--quiet", "branch")
    assert branch in uploaded(store, tmp_path, 2, chosen(store)).link
    assert marked(main, branch) == (branch, ["earlier baseline", "baseline"])

    store.client.delete_run(branch)
    after = uploaded(store, tmp_path, 3, chosen(store))
    assert marked(main) == (main, ["baseline"])
    deleted = f"run {branch[:8]} would have served, but it was deleted"
    assert deleted in store.run(after.run_id).data.tags["mlflow.note.content"]
    assert listed() == {main: "current", branch: "deleted"}
    store.client.delete_run(main)
    assert promotions.why_none(store, records.healthy().settings, store.repository()).endswith("was deleted")


def test_another_versions_curves_are_a_run_of_their_own(store, server, project, tmp_path):
    case = uploaded(store, tmp_path, 0, other_version())
    page, _, query = case.link.partition("?")
    theirs, ours = json.loads(parse_qs(query)["runs"][0])
    assert (page, ours, store.run(theirs).info.run_name[5:]) == (f"{server}/#/metric", case.run_id, "baseline HEAD~1")
    assert json.loads(parse_qs(query)["plot_metric_keys"][0]) == ["rank0/loss", "rank1/loss"]
    for run_id, name in (theirs, "rank1/loss"), (ours, "baseline/rank1/loss"):
        history = store.client.get_metric_history(run_id, name)
        assert [point.value for point in history] == other_version().trace.losses[1]
    assert [run.info.run_id for run in store.cases(upload.open_sweep(store, tmp_path))] == [ours]
    assert check(project, ours).case["link"] == case.link


@pytest.mark.long
def test_in_a_browser(store, server, project, tmp_path):
    """SUITE_SCREENSHOTS=FOLDER also saves what it saw."""
    command = f"suite run 'model.args={'--flag value ' * 30}' data.root={'/folder' * 30}"
    cases = [uploaded(store, tmp_path, number, other_version(), command=command) for number in range(2)]
    cases = [replace(case, variant=f"optimizer.lr=0.00{number + 1}") for number, case in enumerate(cases)]
    upload.close_sweep(store, tmp_path, Verdict.of(cases, []), [], killed=False)
    (version,) = promotions.promote(store, cases[0].run_id, REASON)

    with chromium(width=1400, height=860) as page:

        def visit(address, text, name):
            page.goto(address if "#" in address else f"{server}/#/{address}?workflowType=machine_learning")
            found = page.get_by_text(text).first
            found.wait_for()
            if folder := os.environ.get("SUITE_SCREENSHOTS"):
                page.wait_for_timeout(3000)
                page.screenshot(path=f"{folder}/{name}.png")
            return found

        visit(cases[1].link, "baseline HEAD~1 (rank1/loss)", "curves")
        visit(f"models/{version.model}/versions/{version.version}", REASON, "registry")
        visit(f"experiments/{store.experiment}/runs/{cases[0].run_id}", f"UTC: {REASON}", "baseline")
        page.get_by_text("Show more").click()
        details = visit(page.url, "About this run", "command").bounding_box()
        assert details["x"] + details["width"] < 1400
        visit(f"experiments/{store.experiment}/runs", "sweep: 2 failed", "sweeps")
        page.get_by_role("row").filter(has_text="sweep: 2 failed").get_by_role("button").last.click(timeout=20_000)
        visit(page.url, "0.001 · baseline mnist_cnn", "table")
