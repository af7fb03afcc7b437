"""What submitit is told of a job where there is no `sacct`, with a stand-in for `squeue`."""

import pytest

from suite.config.slurm import FORGOTTEN, QueueWatcher


@pytest.mark.parametrize(
    ("answer", "state"),
    [
        ("echo 7_0 NODE_FAIL; echo 7_1 COMPLETED", "NODE_FAIL"),
        ("echo 7_0 NODE_FAIL; echo 7_1 RUNNING", None),
        ("echo 7_0 SUSPENDED", None),
        ("echo 7_1 COMPLETED", FORGOTTEN),
        ("echo slurm_load_jobs error: Invalid job id specified >&2; exit 1", FORGOTTEN),
        ("echo slurm_load_jobs error: Unable to contact slurm controller >&2; exit 1", None),
    ],
)
def test_a_job_has_ended_once_the_queue_says_so_of_its_whole_array(tmp_path, monkeypatch, answer, state):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    watcher = QueueWatcher()
    assert (watcher.get_state("7_0") if watcher.is_done("7_0") else None) == state
