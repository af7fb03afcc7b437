from pathlib import Path

import pytest
from sqlalchemy import make_url

from suite.store import location


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://lin:hunter2@db/runs", "postgresql://db/runs"),
        ("at http://lin:hun/t@er:2@127.0.0.1:9/api failed", "at http://127.0.0.1:9/api failed"),
        ("https://hunter2@server", "https://server"),
        ("postgresql://db/runs?user=lin&sslpassword=hunter2", "postgresql://db/runs?user=lin"),
        ("http://127.0.0.1:5000/#/runs", "http://127.0.0.1:5000/#/runs"),
        ("Write key=value.", "Write key=value."),
    ],
)
def test_secrets_are_removed_and_nothing_else(text, shown):
    assert location.redacted(text) == shown


@pytest.mark.parametrize("folder", ["/plain", "/a b/%20 #1? 中文"])
def test_the_default_store_is_under_the_working_directory(folder, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    uri = location.uri(Path(folder))
    assert location.database(uri) == Path(make_url(uri).database) == Path(folder, "mlruns/mlflow.db")
