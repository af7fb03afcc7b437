"""`suite ui`, in a real browser."""

import os
import re
import socket

import pytest

from tests.store.servers import answers, chromium, mlflow_server, serving
from tests.store.support import free_port
from tests.support import SUITE, wait_for

CASE = "device=cpu", "steps=20", "timing.enabled=false"


@pytest.fixture(params=["default", "shared"])
def served(request, project, tmp_path):
    """The address of the project's store, on a port of its own."""
    port = free_port()
    if request.param == "default":
        command = [SUITE, "ui", "--port", str(port)]
        server = serving(command, lambda: answers(port), cwd=project.path, env=project.environment)
    else:
        server = mlflow_server(f"sqlite:///{tmp_path}/shared.db", port, tmp_path)
        project.environment["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{port}"
    with server:
        yield f"http://127.0.0.1:{port}/"


@pytest.mark.long
def test_from_a_reports_link_and_from_the_front_page(project, served):
    """SUITE_SCREENSHOTS=docs/images also saves the README's pictures."""
    project.commit("start")
    project.git("config", "user.name", "ci")
    baseline = project.suite("run", *CASE, "baseline.missing=record").case["run_id"]
    done = project.suite("run", "-m", "fault=bypassed,crash", *CASE)
    link, _ = re.findall(r"\]\((http.*?)\)", (done.out / "report.md").read_text())
    assert link.startswith(served)
    bypassed, crashed = (case["run_id"][:4] for case in done.cases)

    with chromium(width=1400, height=860) as page:
        page.goto(link)
        for name in f"{baseline[:4]} baseline", f"{bypassed} bypassed ·":
            for rank in 0, 1:
                page.get_by_text(re.compile(rf"{name} mnist_cnn data_parallel x2.* \(rank{rank}.loss\)")).wait_for()
        wait_for(lambda: len({line.get_attribute("d") for line in page.locator(".scatterlayer .js-line").all()}) == 4)
        for close in page.get_by_role("button", name="Close", exact=True).all():  # MLflow's side panel
            close.click()
        save(page, "mlflow.png")

        page.goto(served)
        page.get_by_text("Model training", exact=True).first.click()
        page.get_by_role("link", name="paddle-regression-suite").first.click()
        page.get_by_role("link", name="sweep: 2 failed").click()
        page.get_by_text("Show more").click()
        page.get_by_role("cell", name="no: completion").wait_for()
        page.get_by_role("link", name=f"{crashed} crash").click()
        page.get_by_text("rank 1 raised RuntimeError: an injected crash").first.wait_for()
        assert baseline in page.get_by_role("link", name="The baseline's run").get_attribute("href")

        page.goto(served + page.get_by_role("link", name="The sweep's report").get_attribute("href"))
        report = page.frame_locator("iframe.mlflow-html-iframe")
        report.locator(".address").first.wait_for(state="attached")  # the links work once the page's script has run
        for width in 1400, 390:
            page.set_viewport_size({"width": width, "height": 860})
            report.locator(".cases a").nth(1).dispatch_event("click")
            assert report.locator("#case1").evaluate("each => Math.abs(each.getBoundingClientRect().top)") < 2
        assert report.locator(".address").first.inner_text() == link
        assert report.get_by_text("baseline, rank 0").count() == 2

        page.goto((done.out / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        with page.context.expect_page() as opened:
            page.get_by_role("link", name="Compare with the baseline").first.click()
        opened.value.get_by_text(f"{baseline[:4]} baseline").first.wait_for(state="attached")
        page.set_viewport_size({"width": 1100, "height": 815})
        page.locator("#case0").evaluate("each => each.scrollIntoView()")
        save(page, "report.png")


def save(page, name):
    if folder := os.environ.get("SUITE_SCREENSHOTS"):
        page.wait_for_timeout(2000)
        page.screenshot(path=f"{folder}/{name}")


def test_a_port_in_use_is_refused(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = project.suite("ui", "--port", taken.getsockname()[1])
    assert done.status == 2, done
    assert "Choose another with --port" in done.stderr


def test_a_server_has_its_own_pages(project):
    address = f"127.0.0.1:{free_port()}"
    done = project.suite("ui", MLFLOW_TRACKING_URI=f"http://lin:hunter2@{address}/")
    assert (done.status, done.stdout) == (0, f"The store has its own pages, at http://{address}\n")
