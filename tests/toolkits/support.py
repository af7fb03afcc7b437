"""Each toolkit is in an interpreter of its own, which `make test-long` builds and names in a variable."""

import json
import os
import shlex
from pathlib import Path

import pytest

from tests.support import explained, finding

FILES = Path(__file__).with_name("files")


def interpreter(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def row(*overrides, **model):
    """A matrix's row, in which `model` has the script's file and arguments."""
    return shlex.join([*overrides, *(f"model.{key}={json.dumps(value)}" for key, value in model.items())])


def sweep(project, python, rows, *overrides):
    return project.matrix(rows, f"python={python}", "model=script", "steps=2", "timing.enabled=false", *overrides)


def assert_verified(case, *checks):
    assert case["status"] == "pass", explained(case)
    for check in "loss", "gradients", "update", *checks:
        assert finding(case, check)["status"] == "pass", finding(case, check)


def assert_caught(case, check):
    assert case["status"] == "fail", explained(case)
    assert finding(case, "completion")["status"] == "pass", explained(case)
    assert finding(case, check)["status"] == "fail", explained(case)
