"""Real servers on loopback, started and ended by the tests."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.store.support import free_port
from tests.support import wait_for


def require(program, found):
    """CI installs what these tests need, so there a missing program is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} is not installed")
    return found


@contextlib.contextmanager
def serving(command, ready, stop=signal.SIGKILL, **options):
    """A server in a process group of its own, so that its workers end with it."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options) as process:
        try:
            wait_for(lambda: process.poll() is not None or ready(), patience=240)
            assert process.poll() is None, f"{command} ended"
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, stop)


def answers(port):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


@contextlib.contextmanager
def postgresql(password):
    """Yields its URI."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    programs, port = Path(require("PostgreSQL", initdb)).resolve().parent, free_port()
    with tempfile.TemporaryDirectory(prefix="postgresql-") as folder:  # pytest's own are closed to other users
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses root
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        Path(folder, "password").write_text(password)
        Path(folder, "password").chmod(0o644)
        setup = ["--username=suite", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"]
        subprocess.run([programs / "initdb", *setup, "data"], check=True, **options)
        address = ["-h", "127.0.0.1", "-p", str(port)]

        def ready():
            return subprocess.run([programs / "pg_isready", "--quiet", *address]).returncode == 0

        with serving([programs / "postgres", "-D", "data", "-F", "-k", "", *address], ready, signal.SIGINT, **options):
            yield f"postgresql+psycopg2://suite:{password}@127.0.0.1:{port}/postgres"


def mlflow_server(database, port, folder):
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    settings = {"MLFLOW_BACKEND_STORE_URI": database, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    quiet = {"stdout": subprocess.DEVNULL}
    return serving(command, lambda: answers(port), cwd=folder, env=os.environ | settings, **quiet)


@contextlib.contextmanager
def chromium(**viewport):
    """Yields a page."""
    from playwright.sync_api import sync_playwright

    program = require("Chromium", shutil.which("chromium") or shutil.which("chromium-browser"))
    offline = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=offline).new_page(viewport=viewport)
        page.set_default_timeout(120_000)
        yield page
