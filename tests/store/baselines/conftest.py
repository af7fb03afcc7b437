from types import SimpleNamespace

import pytest

from tests.store.support import TINY, copy_store

ROWS = {
    "good": "fault=none",
    "again": "timeout=121",
    "other_lr": "optimizer.lr=0.002",
    "summed": "fault=summed",
    "nan": "fault=nan",
    "infinite": "fault=nan fault.infinite=true",
    "crash": "fault=crash",
}


@pytest.fixture(scope="session")
def swept(new_project):
    """One sweep of healthy and faulty runs of a case, none of them promoted."""
    project = new_project()
    project.write("suite_conf/matrix/mixed.yaml", f"cases: {list(ROWS.values())}")
    done = project.suite("run", "matrix=mixed", *TINY)
    assert [case["status"] for case in done.cases] == ["pass"] * 3 + ["fail"] * 4, done
    ids = {name: case["run_id"] for name, case in zip(ROWS, done.cases, strict=True)}
    return project, SimpleNamespace(sweep=done.verdict["run_id"], **ids)


@pytest.fixture
def runs(swept):
    return swept[1]


@pytest.fixture
def stocked(swept, project):
    """A project with its own copy of that sweep's store."""
    return copy_store(swept[0], project)
