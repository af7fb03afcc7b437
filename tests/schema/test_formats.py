"""Files of every format so far still open, and anything else is refused by name.

The files in the numbered folders were written by the suite. Never regenerate them: they stand for users' stores.
"""

import copy
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from suite import checks
from suite.checks import baselines, drift, memory, outcome
from suite.errors import UsageError
from suite.report import junit, markdown
from suite.schema import storage
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.results import CaseFolder, Result
from suite.schema.verdict import Origin, Verdict
from suite.store import baseline_files
from tests.records import with_steps

FOLDER = Path(__file__).with_name("1")
RECORD, BASELINE = CaseFolder(FOLDER).record(), baseline_files.read(FOLDER / "baseline.json")
REMOVED = object()
ODD = [REMOVED, None, True, 0, -1, 7, 10**400, 1e308, 5e-324, math.inf, math.nan, "", "\udc80", [], [0], {}]


def places(value, path=()):
    """The path to every value. Of a long list, its ends stand for the rest."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else sorted({0, len(value) - 1}) if value else ():
            yield (*path, key)
            yield from places(value[key], (*path, key))


def mutations(name):
    original = json.loads((FOLDER / name).read_text())

    def mutated(changes):
        content = copy.deepcopy(original)
        for (*parents, last), value in sorted(changes.items(), key=lambda change: -len(change[0])):
            holder = content
            for key in parents:
                holder = holder[key]
            if value is not REMOVED:
                holder[last] = copy.deepcopy(value)
            elif isinstance(holder, dict) or last:  # a list's first item stays, so that the other paths hold
                del holder[last]
        return json.dumps(content).encode()

    chosen = st.dictionaries(st.sampled_from(list(places(original))), st.sampled_from(ODD), min_size=1, max_size=2)
    return chosen.map(mutated)


def judge_and_report(record, baseline):
    verdict = Verdict.of([outcome.decide(record, baseline)], [])
    json.dumps(storage.plain(verdict), allow_nan=False)
    assert verdict.status.upper() in markdown.render(verdict)
    assert "<testcase" in junit.render(verdict)


def within(old, new):
    """Whether all of `old` is in `new`, which may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new


def in_format_3(content):
    """A record's or a baseline's values under the names that format 3 had for them."""
    trace = content["trace"]
    added = {"all_kinds": trace["masks"] != "off", "folded": trace["hashing"].startswith("folded"), "unfolded": []}
    content = content | {"trace": trace | added, "inputs": trace["inputs"], "without_dropout": None}
    if setup := content.get("setup"):
        reference = setup["reference"] | {"twins": setup["reference"]["perturbs"]}
        traits = setup["traits"] | {"exchanges_unaided": setup["traits"]["script"]}
        content["setup"] = setup | {"reference": reference, "traits": traits}
        content["in_float64"] = content["wider"]["comparisons"]
    return content


def in_format_1(record):
    """A record's values under the names that format 1 had for them."""
    case, setup, axes = record["case"], record["setup"], ("dp", "mp", "pp")
    promise = {"reference": setup["reference"]["mode"], "same_arithmetic": setup["arithmetic"]["same"]}
    mesh = case["mesh"]["axes"] | {"micro_batches": case["micro_batches"]}
    places = [{axis: rank["position"]["coordinates"].get(axis, 0) for axis in axes} for rank in record["ranks"]]
    return record | {
        "case": case | {"mesh": mesh},
        "promise": setup | setup["reference"] | setup["arithmetic"] | setup["traits"] | promise,
        "ranks": [rank | {"place": place} for rank, place in zip(record["ranks"], places, strict=True)],
        "comparisons": [each | {"twin": each["rounding"]} for each in record["comparisons"]],
        "remarks": {check: note["text"] for note in record["notes"] for check in note["checks"]},
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


@pytest.mark.parametrize("kind", [Baseline, Record, Result, Verdict])
def test_format_1_opens_whole(kind):
    path = FOLDER / f"{kind.__name__.lower()}.json"
    loaded = storage.plain(storage.load(path, kind))
    assert within(json.loads(path.read_text()), in_format_1(loaded) if kind is Record else loaded)


@pytest.mark.parametrize("number", [2, 3, 4])
@pytest.mark.parametrize("kind", [Baseline, Record])
def test_later_formats_open_whole(number, kind):
    path = FOLDER.with_name(str(number)) / f"{kind.__name__.lower()}.json"
    written = json.loads(path.read_text())
    written.pop("digest", None)  # checked as the file is read
    assert written["format"] == number
    loaded = storage.plain(storage.load(path, kind))
    assert within(written, loaded if number == 4 else in_format_3(loaded))


@pytest.mark.parametrize("number", "34")
def test_a_later_baseline_fits_its_record(number):
    folder = FOLDER.with_name(number)
    record, baseline = CaseFolder(folder).record(), baseline_files.read(folder / "baseline.json")
    assert baseline.trace.hashing == "folded"
    assert drift.check(record, baseline)[0].brief == "identical"


def test_format_1_is_still_judged():
    findings = {finding.check: finding for finding in checks.judge(RECORD, BASELINE)}
    assert {findings[name].status for name in ("completion", "gradients", "update", "replicas")} == {"pass"}
    assert findings["drift"].message == "identical to baseline.json"
    assert baselines.baseline(RECORD, BASELINE.origin).trace == BASELINE.trace


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ('"format": 1', '"format": 5', "has format 5, newer than this suite's 4"),
        ('"format": 1', '"format": "1"', "no format number"),
        ('"steps": 4', '"steps": 5', "does not cover its steps"),
        ('"slowdown": null', '"slowdown": {"ratio": Infinity, "against": null}', "out of range"),
        ('"loss_envelope": [', '"loss_envelope": [Infinity, ', "out of range"),
        ('"trace": {', '"trace": {"losses": ', "not JSON"),
    ],
)
def test_one_bad_file_is_named_and_never_skipped(tmp_path, old, new, why):
    text = (FOLDER / "baseline.json").read_text()
    assert old in text
    (tmp_path / "good.json").write_text(text)
    (tmp_path / "other.json").write_text(text.replace(old, new))
    with pytest.raises(UsageError, match=rf"other\.json .*{why}"):
        baseline_files.index(tmp_path)


@settings(max_examples=600)
@given(st.binary() | mutations("baseline.json"))
@example(b"[" * 100_000)
@example(b'{"format": ' + b"1" * 5000 + b"}")
def test_any_baseline_file_gives_a_result_or_a_refusal(folder, content):
    path = folder / "baseline.json"
    path.write_bytes(content)
    try:
        baseline = baseline_files.read(path)
    except UsageError as refusal:
        assert str(refusal).startswith(str(path))
        return
    judge_and_report(RECORD, baseline)
    baselines.absence(RECORD.settings, [("it", baseline.settings)])
    CaseFolder(folder).save(baseline)


@settings(max_examples=600)
@given(st.binary() | mutations("record.json"))
@example((FOLDER / "record.json").read_bytes().replace(b'"batch_size": 8', b'"batch_size": 8000000000000'))
@example((FOLDER / "record.json").read_bytes().replace(b'"ratios": [', b'"ratios": [NaN, '))
def test_any_record_gives_a_result_or_a_refusal(folder, content):
    (folder / "record.json").write_bytes(content)
    stored = CaseFolder(folder, "0123")
    try:
        with stored.judging():
            record = stored.record()
            judge_and_report(record, BASELINE)
            if outcome.objection(record) is None:
                baselines.baseline(record, Origin("run", "it"))
    except UsageError as refusal:
        assert str(refusal).startswith("record.json of run 0123 ")


@pytest.mark.parametrize(("rise", "status"), [(38, "pass"), (75, "fail")])
def test_the_suites_own_growth_since_format_3_is_no_regression(rise, status):
    folder = FOLDER.with_name("3")
    then, baseline = CaseFolder(folder).record(), baseline_files.read(folder / "baseline.json")
    grown = with_steps(then, 0, lambda step: {"peak": baseline.peak_memory + rise * 2**20})
    assert memory.check(replace(grown, lighter_by=0), baseline)[0].status == status
    assert memory.check(grown, baseline)[0].status == "fail"
