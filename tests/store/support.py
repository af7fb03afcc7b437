"""For tests of the store: a small case, and commands that train nothing run without MLflow's import time."""

import contextlib
import io
import os
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlparse

from suite.checks import outcome
from suite.cli.main import main
from suite.config import tree
from suite.schema.results import CaseFolder, Result
from suite.store import upload
from tests import records
from tests.support import Done

TINY = "model=simple_net", "model.width=16", "steps=4", "device=cpu", "timing.enabled=false"


def in_process(project, *arguments, **environment):
    """The command's real entry point, in this process."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        contextlib.chdir(project.path),
        mock.patch.dict(os.environ, project.environment | environment, clear=True),
        mock.patch.object(sys, "argv", ["suite", *map(str, arguments)]),
        mock.patch("suite.cli.main.gc"),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as ended:
            return Done(ended.code, stdout.getvalue(), stderr.getvalue(), project.path / "outputs/check")


def check(project, *arguments, **environment):
    return in_process(project, "check", *arguments, "out=outputs/check", **environment)


def promote(project, run_id, reason="as intended", **environment):
    return in_process(project, "baseline", "promote", run_id, "--reason", reason, **environment)


def uploaded(
    store, sweep, number, baseline=None, record=None, command="suite run", config="data: {name: synthetic}", **times
):
    """A hand-built case, as if it had run where the store was opened."""
    folder, record = CaseFolder.of(sweep, number), record or records.healthy()
    record = replace(record, case=replace(record.case, tree=tree.working(store.repository().root)))
    folder.path.mkdir(parents=True)
    folder.config.write_text(config)
    verdict = replace(outcome.decide(record, baseline), command=command)
    for value in filter(None, [record, baseline, Result(verdict, **times)]):
        folder.save(value)
    upload.upload_case(store, upload.open_sweep(store, sweep), folder)
    return folder.result().verdict


def copy_store(source, target):
    """As a CI cache does. The first command mends the artifacts' locations."""
    shutil.copytree(source.path / "mlruns", target.path / "mlruns", dirs_exist_ok=True)
    assert in_process(target, "baseline", "list").status == 0
    return target


def artifacts(project, run_id):
    return Path(unquote(urlparse(project.client().get_run(run_id).info.artifact_uri).path))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def holds(folder, text):
    """The files under a folder that hold a text."""
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
