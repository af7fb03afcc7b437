"""Every report, from verdicts that are built by hand."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from suite.report import junit, markdown, terminal, wording, writing
from suite.schema.baseline import MOVED
from suite.schema.results import CaseFolder
from suite.schema.verdict import Finding, Origin, Site, Verdict
from tests.report.support import ONE_CAUSE, PASSED, case, from_descriptions, from_html, from_markdown

HOSTILE = [
    "<script>alert(1)</script><img src=x>",
    "a|b **c** _d_ `e` ~~f~~ [g](http://127.0.0.1/) &lt; \\",
    "``` ]]> </pre></details> $x^{2$ {{ 7 * 7 }}",
    "[bold red]x[/] :smile: [/nothing]",
    "- item",
    "1. item",
    "# 权重",
]


def hostile(text):
    failure = Finding("gradients", "fail", f"message {text}", 0, 1, text, 1.0, 1e-5, log=f"log\n{text}")
    failure = replace(failure, layer=text, site=Site("forward", text, text, text, f"+{text}"))
    origin = Origin("file", "a.json", reason=f"reason {text}", by="Lin", note=MOVED)
    cases = [
        case("fail", [failure], baseline=origin, variant=text, warnings=[text], written=[text] * 6),
        case("error", [], reason=text),
    ]
    return replace(Verdict.of(cases, [text]), lost=[text])


@pytest.mark.parametrize("text", HOSTILE)
@pytest.mark.parametrize("page", [from_markdown, from_html, from_descriptions])
def test_text_stays_text_on_a_page(page, text):
    shown, plain = page(hostile(text)), page(hostile("plain"))
    assert shown.tags == plain.tags
    assert shown.text == plain.text.replace("plain", text)


@pytest.mark.parametrize("text", HOSTILE)
def test_text_stays_text_in_junit_and_on_a_terminal(text, capsys):
    failure = ElementTree.fromstring(junit.render(hostile(text))).find(".//failure")
    assert failure.get("message") == f"gradients, step 0, rank 1, tensor {text}: message {text}"
    assert f"log\n{text}" in failure.text
    terminal.show(hostile(text), None)
    shown = capsys.readouterr().out
    assert all(part in shown for part in (f"tensor {text}: message {text}", f"reason {text}", f"| {text}"))


def test_control_characters_reach_no_report(tmp_path, capsys):
    verdict = hostile("a\x00\x1b[2J\x1b]0;b\x07\r\u202e\udc80\nPASS: all")
    written = writing.write(tmp_path, verdict, [CaseFolder(tmp_path)] * 2)
    terminal.show(verdict, None)
    shown = capsys.readouterr().out
    for text in shown, *(path.read_text() for path in written):
        assert not set(text) & set("\x00\x1b\x07\r\u202e")
    assert not any(line.lstrip().startswith("PASS") for line in shown.splitlines())
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == "1"
    assert json.loads((tmp_path / "verdict.json").read_text())["status"] == "fail"


def test_markdown_notifies_nobody():
    assert "@lin" not in markdown.render(Verdict.of([case("error", [], reason="ask @lin")], []))


@pytest.mark.parametrize("cases", [8, 200])
def test_green_markdown_is_short(cases):
    text = markdown.render(Verdict.of([case(model=f"model{n}", shims=["gloo_p2p"]) for n in range(cases)], []))
    assert text.startswith(f"## PASS: {cases} passed\n")
    assert len(text.partition("<details>")[0].splitlines()) <= 13
    assert text.count("gloo_p2p") == 1


def test_a_moved_baseline_is_never_folded_away():
    origin = Origin("file", "a.json", reason="a wider head", by="Lin", note=MOVED)
    text = markdown.render(Verdict.of([case(baseline=origin), case(model="other")], []))
    assert "promoted by Lin: a wider head" in text.partition("<details>")[0]


def test_one_cause_gives_one_headline():
    assert wording.explanation(case("fail", ONE_CAUSE)) == [
        "gradients, step 0, rank 1, tensor conv1.bias: twice the reference's",
        "relative error 1, limit 1e-05",
        "Also failing: 1 more tensor at that step; drift; replicas.",
    ]


def test_a_slowdown_is_a_cause_of_its_own():
    slow = Finding("step_time", "fail", "2.00 times the other", observed=2.0, limit=1.05)
    assert wording.headlines(case("fail", [*ONE_CAUSE, slow])) == [ONE_CAUSE[0], slow]


def test_junit_is_red_wherever_the_verdict_is():
    def counts(*cases, problems=()):
        root = ElementTree.fromstring(junit.render(Verdict.of(list(cases), list(problems))))
        return [int(root.get(name)) for name in ("tests", "failures", "errors", "skipped")]

    assert counts(case()) == [4, 0, 0, 1]
    assert counts(case("fail", ONE_CAUSE)) == [3, 3, 0, 0]
    assert counts(case("error", reason="A baseline is required")) == [5, 0, 1, 1]
    assert counts(case(), problems=["The store cannot be used"]) == [5, 0, 1, 1]
    assert counts(case("unsupported", [], reason="needs a GPU")) == [2, 0, 1, 1]


def test_the_table_splits_no_word_at_80_columns(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "80")
    rounding = [replace(each, brief="rounding only") if each.check == "drift" else each for each in PASSED]
    cases = [
        case(findings=rounding),
        replace(case("fail", ONE_CAUSE, "mnist_relu_cnn"), strategy="sync_batch_norm"),
        case("unsupported", [], variant="strategy.micro_batches=4"),
    ]
    terminal.table(wording.COLUMNS, map(wording.row, cases))
    shown = wording.clean(capsys.readouterr().out)
    assert max(map(len, shown.splitlines())) <= 80
    assert {word for each in cases for cell in wording.row(each) for word in cell.split()} <= set(shown.split()), shown
