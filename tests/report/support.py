"""Verdicts that are built by hand, and the text of each report."""

import contextlib
import io
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from suite.checks import outcome
from suite.report import description, html, junit, markdown, terminal
from suite.schema.results import CaseFolder
from suite.schema.verdict import CaseVerdict, Finding
from tests.support import REPOSITORY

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
    fields = {"unchecked": outcome.unchecked(findings)} | fields
    return CaseVerdict(model, "data_parallel", 2, "cpu", status, "suite run", findings=findings, **fields)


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


def from_descriptions(verdict):
    texts = [description.sweep(verdict, str, {}), *(description.case(each, [], {}) for each in verdict.cases)]
    return Page(MarkdownIt().enable(["table", "strikethrough"]).render("\n\n".join(texts)))


def every_report(verdict):
    """Their text, by name."""
    with contextlib.redirect_stdout(io.StringIO()) as screen:
        terminal.show(verdict, None)
    elements = ElementTree.fromstring(junit.render(verdict)).iter()
    return {
        "terminal": screen.getvalue(),
        "junit": "\n".join(f"{each.get('message', '')}\n{each.text or ''}" for each in elements),
        "markdown": from_markdown(verdict).text,
        "html": from_html(verdict).text,
        "mlflow": from_descriptions(verdict).text,
    }


def missing(verdict, *texts):
    return [(name, text) for name, shown in every_report(verdict).items() for text in texts if text not in shown]
