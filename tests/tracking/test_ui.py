"""`suite ui`, in a real browser."""

import os
import re
import shutil
import socket

import pytest

from suite.tracking.location import UI_PORT
from tests.support import SUITE, wait_for
from tests.tracking.servers import answers, require, serving
from tests.tracking.support import free_port

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.mark.slow
def test_the_reports_link_shows_each_ranks_curve_in_both_runs(project):
    """SUITE_SCREENSHOT=docs/images/mlflow.png also saves the page."""
    from playwright.sync_api import expect, sync_playwright

    chromium, port = require("Chromium", shutil.which("chromium") or shutil.which("chromium-browser")), free_port()
    case = "device=cpu", "steps=20", "timing.enabled=false"
    baseline = project.suite("run", *case, "baseline.missing=record").case
    done = project.suite("run", *case, "fault=bypassed")
    (link,) = re.findall(r"\]\((http.*?)\)", (done.out / "report.md").read_text())
    names = [project.client().get_run(each["run_id"]).info.run_name for each in (done.case, baseline)]
    assert len(set(names)) == 2

    command = [SUITE, "ui", "--port", str(port)]
    with (
        serving(command, lambda: answers(port), cwd=project.path, env=project.environment),
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1400, "height": 860})
        page.goto(link.replace(f":{UI_PORT}/", f":{port}/"), timeout=120_000)
        for label in (f"{name} (rank{rank}/loss)" for name in names for rank in (0, 1)):
            expect(page.get_by_text(label)).to_be_visible(timeout=120_000)

        def curves():
            return {line.get_attribute("d") for line in page.locator(".scatterlayer .js-line").all()}

        wait_for(lambda: len(curves()) == 4)
        if path := os.environ.get("SUITE_SCREENSHOT"):
            for close in page.get_by_role("button", name="Close", exact=True).all():  # MLflow's side panel
                close.click()
            page.wait_for_timeout(2000)
            page.screenshot(path=path)


def test_a_port_in_use_is_refused(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = project.suite("ui", "--port", taken.getsockname()[1])
    assert done.status == 2, done
    assert "Choose another with --port" in done.stderr


def test_a_server_has_its_own_pages(project):
    address = f"127.0.0.1:{free_port()}"
    done = project.suite("ui", MLFLOW_TRACKING_URI=f"http://lin:hunter2@{address}/")
    assert (done.status, done.stdout) == (0, f"The store has its own pages, at http://{address}\n")
