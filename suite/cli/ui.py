"""`suite ui`."""

from __future__ import annotations

import os
import socket
import sys
from typing import NoReturn

from suite.cli.main import Parser
from suite.errors import UsageError
from suite.store import links, location
from suite.store.tracker import Tracker


def main(arguments: list[str]) -> int:
    parser = Parser("ui")
    parser.add_argument(
        "--port", type=int, default=location.UI_PORT, help="later reports link to it; default %(default)s"
    )
    port, tracker = parser.parse_args(arguments).port, Tracker.here()
    if not tracker.uri.startswith("http"):
        _serve(tracker, port)
    print(f"The store has its own pages, at {location.ui(tracker.uri)}")
    return 0


def _serve(tracker: Tracker, port: int) -> NoReturn:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot serve on port {port}: {error}. Choose another with --port.") from None
    experiment = tracker.do(lambda store: store.experiment)  # opening it mends a store that was moved
    tracker.do(lambda store: links.note_port(store, port))
    print(f"Serving http://127.0.0.1:{port}/{links.runs(experiment)} until Ctrl-C.", flush=True)
    # In the environment, since a URI on the command line would show its password to every user.
    os.environ.update(MLFLOW_BACKEND_STORE_URI=tracker.uri, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    flags = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    flags += ["--uvicorn-opts", "--log-level warning"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *flags])
