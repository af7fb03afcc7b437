"""The verdict as JUnit XML: a suite for each case, and a test for each check."""

from __future__ import annotations

from junitparser import Error, Failure, JUnitXml, Skipped, SystemOut, TestCase, TestSuite

from suite.report import remarks, wording
from suite.schema.verdict import CaseVerdict, Finding, Verdict


def _test(name: str, classname: str, kind: type | None = None, message: str = "", details: str = "") -> TestCase:
    test = TestCase(name, wording.clean(classname))
    if kind:
        result = kind(wording.clean(message))
        result.text = wording.clean(details)
        test.result = [result]
    else:
        test.system_out = wording.clean(message)
    return test


def _check(case: CaseVerdict, finding: Finding) -> TestCase:
    undecided = Error if finding.correctness and finding.check not in case.accepted else Skipped
    kind = {"pass": None, "fail": Failure, "skipped": Skipped, "inconclusive": undecided}[finding.status]
    message = f"{wording.where(finding)}: {finding.message}" if kind is Failure else finding.message
    site = [*wording.site(case), wording.changes(case)] if finding.site or finding.layer is not None else []
    details = [wording.figures(finding), *site, wording.trimmed_log(finding.log or ""), case.command]
    return _test(finding.check, case.title, kind, message, "\n".join(filter(None, details)))


def _suite(name: str, tests: list[TestCase], notes: list[str]) -> TestSuite:
    suite = TestSuite(wording.clean(name))
    suite.add_testcases(tests)
    if notes:
        suite.append(SystemOut("\n".join(notes)))
    return suite


def render(verdict: Verdict) -> str:
    xml = JUnitXml("paddle-regression-suite")
    for number, case in enumerate(verdict.cases, 1):
        firsts = {finding.check: finding for finding in reversed(case.findings)}
        tests = [_check(case, finding) for finding in reversed(firsts.values())]
        if case.reason:
            tests.append(_test("case", case.title, Skipped if case.status == "unsupported" else Error, case.reason))
        xml.add_testsuite(_suite(f"{number}. {case.title}", tests, remarks.of(case)))
    sweep = [_test("sweep", "sweep", Error, " ".join(verdict.problems))] if verdict.problems else []
    sweep += [_test("warning", "sweep", Skipped, warning) for warning in remarks.warnings(verdict)]
    if sweep:
        xml.add_testsuite(_suite("sweep", sweep, []))
    xml.update_statistics()
    return '<?xml version="1.0" encoding="utf-8"?>\n' + xml.tostring().decode()
