"""report.html, from records that are built by hand."""

import math
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.checks import charted, outcome
from suite.report import charts, grid, html
from suite.report.grid import MOST_COLUMNS, MOST_ROWS, Grid
from suite.schema.record import Failure
from suite.schema.results import CaseFolder, Result
from suite.schema.verdict import Origin, Verdict
from tests import records
from tests.report.support import Page
from tests.store.servers import chromium

LAYERS = ["embed", "blocks.2.attention.query_key_value", "blocks.10.attention.query_key_value", "head"]
ORIGIN = Origin("run", "run 1234abcd", "c0ffee" * 6, "1234abcd" * 4, "a wider head", "Lin", started=1_700_000_000)


def wrong_from_step_3():
    found = [
        records.comparison(
            "gradients", step, tensor=f"{layer}.{name}", distance=float(step >= 3 and layer == LAYERS[2])
        )
        for step in range(records.STEPS)
        for layer in LAYERS
        for name in ("weight", "bias")
    ]
    return records.healthy(comparisons=found)


def crashed():
    record = records.healthy(failure=Failure("crashed", "rank", 1, "rank 1 raised KeyError: 1", "line\n" * 60))
    ranks = [replace(rank, steps=rank.steps[:2], finished=False) for rank in record.ranks]
    losses = {rank: values[:2] for rank, values in record.trace.losses.items()}
    return replace(record, ranks=ranks, trace=replace(record.trace, losses=losses, digests=record.trace.digests[:2]))


def baseline():
    return records.baseline_of(records.healthy(), origin=ORIGIN, paddle="3.2.0", hardware="an older processor")


def judged(record):
    return replace(outcome.decide(record, baseline()), command="suite run")


def page_of(tmp_path, *stored):
    cases = [replace(judged(record), link="http://127.0.0.1:1/#/metric?runs=1") for record in stored]
    folders = [CaseFolder.of(tmp_path, number) for number in range(len(stored))]
    for folder, record, case in zip(folders, stored, cases, strict=True):
        folder.path.mkdir()
        for value in record, baseline(), Result(case, started=1_800_000_000):
            folder.save(value)
    return html.render(Verdict.of(cases, []), folders)


def test_it_says_what_was_compared_with_what(tmp_path):
    text = Page(page_of(tmp_path, records.healthy())).text
    ours = records.healthy().case.tree.commit or "none"
    pairs = [f"{ours[:12]}c0ffeec0ffee", "3.3.13.2.0", "cpu: a processor, 4 corescpu: an older processor"]
    for part in [*pairs, "2027-01-15 08:00 UTC2023-11-14 22:13 UTC", ORIGIN.run_id, "by Lin: a wider head"]:
        assert part in text


def grid_of(record):
    return grid.of([each for each in judged(record).findings if each.status == "fail"], record, [])


def test_errors_are_in_the_models_order_with_the_first_red_cell_marked():
    rows = grid_of(wrong_from_step_3()).rows
    assert [name for name, _ in rows] == LAYERS
    assert [(name, step) for name, cells in rows for step, cell in enumerate(cells) if cell.first_red] == [
        (LAYERS[2], 3)
    ]
    assert [cell.level for cell in rows[2][1]] == [0] * 3 + [4] * 7


def with_gaps():
    """`head` is not measured at step 1 or after 6, is NaN at 2, and at 3 and 7 is NaN in the reference too."""
    steps = {0: 0.0, 2: math.nan, 3: 0.0, 4: 0.0, 5: 0.0, 6: 0.0}
    found = [records.comparison("gradients", step, tensor="head.weight", distance=far) for step, far in steps.items()]
    held = {3: "gradient", 4: "weight", 7: "gradient"}
    return records.with_steps(
        records.healthy(comparisons=found),
        1,
        lambda each: {"non_finite": ((held[each.step], "head.weight"),)} if each.step in held else {},
    )


def test_only_what_is_exact_looks_exact(tmp_path):
    ((_, cells),) = grid_of(with_gaps()).rows
    assert [cell and cell.level for cell in cells] == [0, None, 5, 5, 0, 0, 0, 5, None, None]
    assert page_of(tmp_path, with_gaps()).count('<td class="unmeasured"') == 3


def test_a_large_model_shares_cells_and_hides_no_error():
    found = [charted.Measured(step, "gradient", f"layer{n}.w", 0, 1) for step in range(60) for n in range(500)]
    found[20_321] = found[20_321]._replace(error=math.nan)
    table = Grid.of("", found, 60, None)
    assert (len(table.rows) <= MOST_ROWS, len(table.steps) <= MOST_COLUMNS) == (True, True)
    red = [(name, cell.worst.tensor) for name, cells in table.rows for cell in cells if cell.level > 2]
    assert red == [("layer315 to layer323", "layer321.w")]


def test_a_crashed_case_has_the_baselines_whole_curve():
    (chart,) = charts.of(crashed(), baseline(), [], 2)
    drawn = {curve.label: len(curve.values) for curve in chart.curves}
    assert drawn == {"baseline, rank 0": 10, "baseline, rank 1": 10, "rank 0": 2, "rank 1": 2}
    assert "first red step" in chart.svg


def heights(values, log=False):
    """Of a curve's points in its chart, from the top."""
    svg = charts.by_step("", [charts.Curve("", "#123456", "limit", dict(enumerate(values)))], None, log).svg
    paths = [each.get("d", "") for each in ElementTree.fromstring(svg).iter() if "#123456" in each.get("style", "")]
    return [float(y) for path in paths for y in re.findall(r"[ML] \S+ (\S+)", path)]


@settings(max_examples=20, deadline=None)
@given(st.lists(st.floats(), max_size=30), st.booleans())
def test_any_values_lie_within_the_frame(values, log):
    assert all(0 <= y <= 234 for y in heights([abs(value) for value in values] if log else values, log))


def test_a_long_curve_keeps_its_spike():
    drawn = heights([float(step == 77_777) for step in range(100_000)])
    assert (len(drawn) <= 400, max(drawn) - min(drawn) > 150) == (True, True)


def test_a_tensors_name_stays_text(tmp_path):
    name = '"></td><script>a.<b>'
    page = Page(page_of(tmp_path, records.healthy(comparisons=[records.comparison("gradients", tensor=f"{name}.w")])))
    assert (page.tags.count("script"), page.tags.count("b"), name in page.text) == (1, 0, True)


@pytest.mark.slow
def test_in_a_browser(tmp_path):
    path = tmp_path / "report.html"
    path.write_text(page_of(tmp_path, records.healthy(), crashed(), wrong_from_step_3()))
    with chromium(width=320, height=640) as page:
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert min(text.bounding_box()["height"] for text in page.locator("svg text").all()) >= 12
        cause = page.locator(".cause").first
        assert "step 2, rank 1: rank 1 raised KeyError: 1\n\nTo reproduce it:\n\nsuite run" in cause.inner_text()
        assert cause.bounding_box()["y"] + cause.bounding_box()["height"] < 640
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(13, 17, 23)"
