import itertools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.runtime.launch.worker import KEPT, Log

URI = "https://lin:p%40ss%2Fw%C3%B6rd@mlflow.example/?api_key=k3y-k3y-k3y"


def read(chunks, **environment):
    with mock.patch.dict(os.environ, environment, clear=True):
        log = Log()
    pending = filter(None, chunks)
    log.drain(SimpleNamespace(read1=lambda size: next(pending, b"")))
    return log.text()


@given(st.lists(st.integers(0, 120), max_size=12))
def test_a_password_is_masked_however_the_output_is_cut_up(cuts):
    printed = f"to {URI} as p@ss/wörd, 损失 0.5".encode()
    bounds = [0, *sorted(cuts), None]
    chunks = [printed[start:end] for start, end in itertools.pairwise(bounds)]
    assert read(chunks, MLFLOW_TRACKING_URI=URI) == "to https://lin:***@mlflow.example/?api_key=*** as ***, 损失 0.5"


def test_no_half_of_a_password_is_left_where_a_long_log_is_cut():
    text = read(
        [b"." * (KEPT - 4), b"hunter2-sesame", b"." * KEPT, b"." * KEPT], MLFLOW_TRACKING_TOKEN="hunter2-sesame"
    )
    assert "bytes left out" in text
    assert "hunt" not in text


@pytest.mark.parametrize(
    ("environment", "printed", "shown"),
    [
        ({"MLFLOW_TRACKING_PASSWORD": r"back\slash"}, r"{'password': 'back\\slash'}", "{'password': '***'}"),
        ({"MLFLOW_TRACKING_URI": "http://lin:a@host"}, "Traceback: lin:a@host", "Traceback: lin:***@host"),
        ({"MLFLOW_TRACKING_PASSWORD": ""}, "loss 0.5", "loss 0.5"),
        ({"MLFLOW_TRACKING_USERNAME": "lin", "MLFLOW_TRACKING_URI": "http://host:80"}, "lin at 80", "lin at 80"),
    ],
)
def test_secrets_are_masked_and_nothing_else(environment, printed, shown):
    assert read([printed.encode()], **environment) == shown
