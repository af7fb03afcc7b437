"""Where the store is, and how to speak of it without giving away a password."""

from __future__ import annotations

import importlib.metadata
import os
from pathlib import Path
from urllib.parse import unquote

from suite.errors import UsageError
from suite.redaction import redacted as redacted
from suite.redaction import without_credentials

UI_PORT = 5000
DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own patience is minutes.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "9",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
}
_SQLITE = "sqlite:///"
_DEFAULT = "mlruns/mlflow.db"


def default(workdir: Path) -> Path:
    return workdir / _DEFAULT


def uri(workdir: Path) -> str:
    """Absolute, so that it holds wherever Hydra takes a job."""
    given = os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{_DEFAULT}"
    if given.startswith(_SQLITE) and not given.startswith(f"{_SQLITE}/"):
        return f"{sqlite(workdir)}/{given.removeprefix(_SQLITE)}"
    return given


def sqlite(path: Path) -> str:
    escaped = str(path).replace("%", "%25").replace("?", "%3F")
    if escaped == str(path) or _reads_escapes():
        return f"{_SQLITE}{escaped}"
    if "?" in str(path):
        raise UsageError(
            f"The store cannot be kept in {path}: under Python 3.10 its path cannot hold a question mark. "
            "Set MLFLOW_TRACKING_URI to sqlite:////ANOTHER/FOLDER/mlflow.db."
        )
    return f"{_SQLITE}{path}"


def database(uri: str) -> Path | None:
    path = uri.removeprefix(_SQLITE).partition("?")[0]
    return Path(unquote(path) if "%" in path and _reads_escapes() else path) if uri.startswith(_SQLITE) else None


def _reads_escapes() -> bool:
    """SQLAlchemy 2.0, the last for Python 3.10, takes a SQLite path as it stands."""
    return not importlib.metadata.version("sqlalchemy").startswith("2.0.")


def ui(uri: str) -> str:
    """The address of the store's pages: its own server, or that of `suite ui`."""
    server = without_credentials(uri).partition("?")[0].rstrip("/")
    return server if uri.startswith("http") else f"http://127.0.0.1:{UI_PORT}"
