"""When a run may take its envelope from its baseline, and needs no perturbed runs."""

from dataclasses import replace

import pytest

from suite import checks
from suite.checks import baselines
from suite.checks.drift import packing
from suite.store import baseline_files
from tests.records import STEPS, baseline_of, healthy
from tests.store.baselines.test_files import many
from tests.support import finding

SINGLE = [2.0001 - step / 10 for step in range(STEPS)]


def unperturbed(record):
    summaries = {label: [s._replace(envelope=0.0) for s in rows] for label, rows in record.trace.summaries.items()}
    return replace(record, single_losses=[], trace=replace(record.trace, loss_envelope=[], summaries=summaries))


def test_an_identical_run_ends_as_if_it_had_trained_its_own_perturbed_runs():
    measured = healthy(single_losses=SINGLE)
    served = baselines.borrowed(unperturbed(measured), baseline_of(measured))
    assert served == measured
    assert checks.loss_gap(served) == pytest.approx(1e-4)


def test_envelopes_do_not_creep_as_they_pass_from_one_packed_file_to_the_next():
    measured = replace(many(90), single_losses=SINGLE)
    first = packing.pack(baseline_of(measured))
    second = packing.pack(baseline_of(baselines.borrowed(unperturbed(measured), first)))
    third = packing.pack(baseline_of(baselines.borrowed(unperturbed(measured), second)))
    assert first.packed and second.packed == third.packed


@pytest.mark.parametrize(
    "change",
    [
        {"digests": [*healthy().trace.digests[:-1], "other"]},
        {"losses": {0: [1.0] * STEPS, 1: [1.0] * STEPS}},
        {"loss_envelope": []},
        {"summaries": {}},
        {"summaries": {"gradient w": healthy().trace.summaries["gradient w"][:2]}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_baseline_that_differs_or_lacks_an_envelope_does_not_serve(change):
    measured = healthy(single_losses=SINGLE)
    baseline = baseline_of(measured, trace=replace(measured.trace, **change))
    assert baselines.borrowed(unperturbed(measured), baseline) is None


def test_a_baseline_without_the_perturbed_runs_losses_does_not_serve():
    assert baselines.borrowed(unperturbed(healthy()), baseline_of(healthy())) is None


@pytest.mark.slow
def test_a_run_without_perturbed_runs_is_promoted_with_the_same_envelope(project):
    def perturbed_runs(done):
        return sorted(path.stem for path in done.out.rglob("*.log") if path.stem in ("perturbed", "mirrored"))

    def exported(done, folder):
        assert project.suite("baseline", "promote", done.case["run_id"], "--reason", "a test").status == 0
        assert project.suite("baseline", "export", folder).status == 0
        return baseline_files.read(next((project.path / folder).glob("*.json")))

    first = project.suite("run", "steps=3", "timing.enabled=false")
    own = exported(first, "own")
    second = project.suite("run", "steps=3", "timing.enabled=false")
    assert (perturbed_runs(first), perturbed_runs(second)) == (["mirrored", "perturbed"], [])
    assert finding(second.case, "drift")["brief"] == "identical"
    assert second.case["loss_gap"] == first.case["loss_gap"] is not None
    taken = exported(second, "taken")
    assert taken.origin.run_id == second.case["run_id"]
    assert taken.trace == own.trace and any(own.trace.loss_envelope)
