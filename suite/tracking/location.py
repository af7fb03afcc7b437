"""Where the store is, and how to speak of it without giving away a password."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote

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
_SECRETS = re.compile(
    r"""(?<=://)[^\s/:]*:\S*@                                      # user:password@, whatever the password holds
      | (?<=://)[^\s/]+@                                           # token@
      | [?&;][\w-]*(?:password|pwd|token|secret|key)=[^\s&;'"]+    # in the query""",
    re.VERBOSE | re.IGNORECASE,
)


def uri(workdir: Path) -> str:
    """Absolute, so that it holds wherever Hydra takes a job."""
    given = os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlruns/mlflow.db"
    if given.startswith(_SQLITE) and not given.startswith(f"{_SQLITE}/"):
        return f"{_SQLITE}{str(workdir).replace('%', '%25').replace('?', '%3F')}/{given.removeprefix(_SQLITE)}"
    return given


def database(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])) if uri.startswith(_SQLITE) else None


def redacted(text: str) -> str:
    return _SECRETS.sub("", text)


def ui(uri: str) -> str:
    """The address of the store's pages: its own server, or that of `suite ui`."""
    return redacted(uri).partition("?")[0].rstrip("/") if uri.startswith("http") else f"http://127.0.0.1:{UI_PORT}"
