"""Every report, from verdicts that are built by hand."""

import json
import math
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from suite import storage
from suite.baseline import MOVED
from suite.record import Record
from suite.report import files, html, junit, markdown, terminal, wording
from suite.results import CaseFolder
from suite.verdict import CaseVerdict, Finding, Origin, Verdict
from tests.support import REPOSITORY

HOSTILE = [
    "<script>alert(1)</script><img src=x>",
    "a|b **c** _d_ `e` ~~f~~ [g](http://127.0.0.1/) &lt; \\",
    "``` ]]> </pre></details> $x^{2$ {{ 7 * 7 }}",
    "[bold red]x[/] :smile: [/nothing]",
    "- item",
    "1. item",
    "# 权重",
]
UNDECIDED = Finding("step_time", "inconclusive", "1.02 times", observed=1.02, limit=1.05, brief="1.02x undecided")
PASSED = [
    Finding("gradients", "pass", "worst error 1e-7", observed=1e-7, limit=1e-5),
    Finding("drift", "pass", "identical to main", observed=0.0, brief="identical"),
    replace(UNDECIDED, interval=(0.9, 1.2)),
    Finding("memory", "pass", "peak 180 MiB, and no growth", brief="180 MiB"),
]
ONE_CAUSE = [
    Finding("gradients", "fail", "twice the reference's", 0, 1, "conv1.bias", 1.0, 1e-5),
    Finding("gradients", "fail", "twice the reference's", 0, 1, "conv2.bias", 1.0, 1e-5),
    Finding("drift", "fail", "changed from main", 0, None, "conv1.bias", 0.5, 1e-5),
    Finding("replicas", "fail", "differs", 1, 1, "conv1.bias"),
    Finding("gradients", "fail", "twice the reference's", 1, 1, "conv1.bias", 1.0, 1e-5),
]


def case(status="pass", findings=PASSED, model="mnist_cnn", **fields):
    return CaseVerdict(model, "data_parallel", 2, "cpu", status, "suite run", findings=findings, **fields)


def hostile(text):
    failure = Finding("gradients", "fail", f"message {text}", 0, 1, text, 1.0, 1e-5, log=f"log\n{text}")
    origin = Origin("file", "a.json", reason=f"reason {text}", by="Lin", note=MOVED)
    cases = [case("fail", [failure], baseline=origin, variant=text), case("error", [], reason=text)]
    return Verdict.of(cases, [text])


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.addresses = [], "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data


def from_markdown(verdict):
    return Page(MarkdownIt().enable(["table", "strikethrough"]).render(markdown.render(verdict)))


def from_html(verdict):
    return Page(html.render(verdict, [CaseFolder(REPOSITORY / "absent")] * len(verdict.cases)))


@pytest.mark.parametrize("text", HOSTILE)
@pytest.mark.parametrize("page", [from_markdown, from_html])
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
    written = files.write(tmp_path, verdict, [CaseFolder(tmp_path)] * 2)
    terminal.show(verdict, None)
    shown = capsys.readouterr().out
    for text in shown, *(path.read_text() for path in written):
        assert not set(text) & set("\x00\x1b\x07\r\u202e")
    assert not any(line.lstrip().startswith("PASS") for line in shown.splitlines())
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == "1"
    assert json.loads((tmp_path / "verdict.json").read_text())["status"] == "fail"


def test_markdown_notifies_nobody():
    assert "@lin" not in markdown.render(Verdict.of([case("error", [], reason="ask @lin")], []))


def test_a_tensors_name_stays_text_in_a_plot(tmp_path):
    record = storage.load(REPOSITORY / "tests/formats/1/record.json", Record)
    name = "_</text><script>$x^{2$"
    CaseFolder(tmp_path).save(replace(record, comparisons=[replace(each, tensor=name) for each in record.comparisons]))
    page = Page(html.render(Verdict.of([case()], []), [CaseFolder(tmp_path)]))
    assert (page.tags.count("svg"), page.tags.count("script")) == (1, 0)
    assert all(title in page.text for title in (name, "Loss", "Gradient error", "Step time"))
    assert all(address.startswith("#") for address in page.addresses)


@pytest.mark.parametrize("extreme", [math.nan, math.inf, 1.7e308])
def test_an_extreme_loss_still_gives_a_page(tmp_path, extreme):
    record = storage.load(REPOSITORY / "tests/formats/1/record.json", Record)
    CaseFolder(tmp_path).save(replace(record, trace=replace(record.trace, losses={0: [1, -extreme, extreme, 1]})))
    page = Page(html.render(Verdict.of([case("fail", ONE_CAUSE)], []), [CaseFolder(tmp_path)]))
    assert "svg" in page.tags or "The plots could not be drawn" in page.text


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
        "observed 1, limit 1e-05",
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
