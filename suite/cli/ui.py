"""`suite ui`."""

from __future__ import annotations

import os
import sys

from suite.cli.main import Parser
from suite.tracking import location
from suite.tracking.tracker import Tracker


def main(arguments: list[str]) -> int:
    parser = Parser("ui")
    parser.add_argument("--port", type=int, default=location.UI_PORT, help="reports link to the default, %(default)s")
    port, tracker = parser.parse_args(arguments).port, Tracker.here()
    if tracker.uri.startswith("http"):
        print(f"The store has its own pages, at {location.ui(tracker.uri)}")
        return 0
    experiment = tracker.do(lambda store: store.experiment)  # opening it mends a store that was moved
    print(f"Serving http://127.0.0.1:{port}/#/experiments/{experiment}/runs until Ctrl-C.", flush=True)
    # In the environment, since a URI on the command line would show its password to every user.
    os.environ.update(MLFLOW_BACKEND_STORE_URI=tracker.uri, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    flags = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *flags])
