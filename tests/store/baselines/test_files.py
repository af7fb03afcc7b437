"""Baseline files: their digest, and the packed form that a model with very many tensors gets."""

import json
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.checks import drift
from suite.errors import UsageError
from suite.schema.record import Summary
from suite.schema.results import CaseFolder
from suite.store import baseline_files
from tests.records import baseline_of, healthy
from tests.support import REPOSITORY

KINDS, STEPS = ("gradient", "update", "moment1", "moment2"), (0, 1, 2, 4, 8, 9)


def many(tensors, *overrides, perturbed_run=True, envelope=1e-6):
    rng, summaries = random.Random(0), {}
    for label in (f"{kind} blocks.{number}.weight" for kind in KINDS for number in range(tensors)):
        norms = [10 ** rng.uniform(-9, 1) for _ in STEPS]
        rows = [(norm, norm * rng.gauss(0, 1), norm * rng.gauss(0, 1)) for norm in norms]
        summaries[label] = [
            Summary(
                step, *(float(f"{each:.12g}") for each in row), float(f"{rng.random() * envelope * perturbed_run:.2g}")
            )
            for step, row in zip(STEPS, rows, strict=True)
        ]
    summaries["gradient unused"] = [Summary(step, 0.0, 0.0, 0.0, 0.0) for step in STEPS]
    summaries["moment2 tiny"] = [Summary(step, 1e-30, 1e-30, 0.0, 0.0) for step in STEPS]
    record = healthy(*overrides)
    envelopes = record.trace.loss_envelope if perturbed_run else []
    return replace(record, trace=replace(record.trace, summaries=summaries, loss_envelope=envelopes))


def changed(record, change):
    summaries = {label: [change(label, each) for each in rows] for label, rows in record.trace.summaries.items()}
    return replace(record, trace=replace(record.trace, summaries=summaries, digests=["other"] * record.case.steps))


def scaled(each, by):
    return each._replace(norm=each.norm * by, first=each.first * by, second=each.second * by)


def through_a_file(record, folder):
    return baseline_files.read(baseline_files.write(folder, baseline_of(record))[0])


@pytest.fixture(scope="module", params=[("fp32", True, 1e-5), ("fp32", False, 1e-5), ("fp64", True, 1e-10)], ids=str)
def packed(request, tmp_path_factory):
    precision, perturbed_run, floor = request.param
    record = many(90, f"precision={precision}", perturbed_run=perturbed_run, envelope=floor / 10)
    baseline = through_a_file(record, tmp_path_factory.mktemp("packed"))
    assert baseline.packed
    return record, baseline, floor


def test_a_small_file_keeps_every_number(tmp_path):
    assert through_a_file(healthy(), tmp_path).trace == healthy().trace


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1e-06]", "1.0]"),
        ('"peak_memory": 3', '"peak_memory": 9'),
        ('"digest"', '"gone"'),
        ('"format": 4', '"format": 1'),
    ],
)
def test_a_file_whose_numbers_were_edited_is_refused_by_name(tmp_path, old, new):
    path, _ = baseline_files.write(tmp_path, baseline_of(healthy()))
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UsageError, match=rf"{path.name} is damaged: its numbers no longer fit its digest"):
        baseline_files.index(tmp_path)


def test_a_file_may_be_reformatted_and_its_reason_reworded(tmp_path):
    path, _ = baseline_files.write(tmp_path, baseline_of(healthy()))
    content = json.loads(path.read_text().replace("1.0,", "1,"))
    content["origin"]["reason"] = "更好"
    path.write_text(json.dumps(content, sort_keys=True, indent=4), encoding="utf-8-sig", newline="\r\n")
    assert drift.check(healthy(), baseline_files.read(path))[0].brief == "identical"


def test_a_file_is_rewritten_for_new_limits_and_not_for_a_new_run(tmp_path):
    written = [
        baseline_files.write(tmp_path, baseline_of(healthy(*each)))[1] for each in [(), (), ("memory.threshold=1",)]
    ]
    assert written == [True, False, True]


def test_two_thousand_tensors_take_a_tenth_of_the_space(tmp_path, monkeypatch):
    baseline = baseline_of(many(2000))
    size = baseline_files.write(tmp_path, baseline)[0].stat().st_size
    monkeypatch.setattr(baseline_files.packing, "pack", lambda baseline: baseline)
    (tmp_path / "plain").mkdir()
    assert size * 10 < baseline_files.write(tmp_path / "plain", baseline)[0].stat().st_size


def test_packed_summaries_tell_the_same_bits_from_rounding_and_from_nothing_measured(packed):
    record, baseline, floor = packed
    rng = random.Random(1)
    assert drift.check(record, baseline)[0].brief == "identical"
    noisy = changed(record, lambda label, each: scaled(each, 1 + rng.uniform(-0.2, 0.2) * floor))
    assert drift.check(noisy, baseline)[0].brief == "rounding only"
    faint = changed(record, lambda label, each: scaled(each, 1 + floor / 100 * (label == "gradient blocks.7.weight")))
    assert drift.check(faint, baseline)[0].brief == "rounding only"
    assert drift.check(changed(record, lambda label, each: each), baseline)[0].status == "fail"


@settings(max_examples=8)
@given(st.sampled_from(KINDS), st.integers(0, 89), st.sampled_from(STEPS), st.booleans())
def test_one_packed_tensor_that_moves_a_little_is_named_at_its_step(packed, kind, number, step, turns):
    record, baseline, floor = packed
    by, step = floor * (50 if kind == "update" else 8), step if baseline.trace.loss_envelope or not turns else 0

    def change(label, each):
        if (label, each.step) != (f"{kind} blocks.{number}.weight", step):
            return each
        return each._replace(first=each.first + by * each.norm) if turns else scaled(each, 1 + by)

    moved = changed(record, change)
    moved = replace(moved, trace=replace(moved.trace, digests=record.trace.digests[:step] + ["other"] * (10 - step)))
    (finding,) = drift.check(moved, baseline)
    assert (finding.status, finding.step, finding.tensor) == ("fail", step, f"blocks.{number}.weight")


def test_a_factor_that_packed_tensors_share_is_named(packed):
    record, baseline, _ = packed
    halved = changed(record, lambda label, each: scaled(each, 0.5))
    assert "every gradient is 0.5 times what it was" in drift.check(halved, baseline)[0].message


def test_a_packed_file_of_format_2_is_read_as_it_was_written():
    """It holds the record of format 1, so this fixes the encoding."""
    formats = REPOSITORY / "tests/schema"
    record, baseline = CaseFolder(formats / "1").record(), baseline_files.read(formats / "2/baseline.json")
    assert drift.check(record, baseline)[0].brief == "identical"
    rounded = changed(record, lambda label, each: scaled(each, 1 + 1e-7))
    assert drift.check(rounded, baseline)[0].brief == "rounding only"
    unpacked = baseline_files.packing.unpack(baseline, rounded.trace).summaries
    for label, rows in record.trace.summaries.items():
        assert [each.norm for each in unpacked[label]] == pytest.approx([each.norm for each in rows], rel=3e-6, abs=0)
