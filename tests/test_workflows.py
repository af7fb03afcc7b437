"""The CI files that the suite ships."""

import os
import re
import shutil
import subprocess

import pytest
import yaml

from tests.support import REPOSITORY

STARTER = "suite/cli/starter/workflow.yml"
GITHUB = [STARTER, ".github/workflows/gate.yml", "examples/ci/gpu.yml"]
FOR_USERS = [STARTER, "examples/ci/gpu.yml", "examples/ci/gitlab-ci.yml"]


@pytest.mark.parametrize("name", GITHUB)
def test_actionlint_accepts_it(name):
    if not shutil.which("actionlint") and os.environ.get("CI") != "true":
        pytest.skip("actionlint is not on PATH")
    done = subprocess.run(["actionlint", name], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", FOR_USERS)
def test_nothing_is_installed_until_the_source_is_set(name):
    text = (REPOSITORY / name).read_text()
    workflow = yaml.safe_load(text)
    variables = workflow.get("env") or workflow["variables"]
    (install,) = re.findall(r"python -m pip install .*", text)

    def arguments(**environment):
        command = ["bash", "-c", install.replace("python -m pip install", "echo")]
        return subprocess.run(command, env=os.environ | variables | environment, capture_output=True, text=True)

    unset = arguments()
    assert (unset.returncode != 0, unset.stdout) == (True, "")
    assert "SUITE_SOURCE" in unset.stderr
    assert arguments(SUITE_SOURCE="file:///suite.whl").stdout.endswith("] @ file:///suite.whl\n")
