"""A costly perturbed run ends once it has parted from the run, and the limits go on growing without it."""

from dataclasses import replace

import pytest

from suite.checks import baselines
from suite.checks.drift.differences import Allowance
from suite.runtime.launch.envelopes import Envelopes
from suite.schema.messages import PerturbedStep
from suite.schema.results import CaseFolder
from tests.gate.test_upgrades import OTHER_ROUNDING
from tests.records import STEPS, baseline_of, healthy
from tests.support import finding


def followed(parts_at, costly=True):
    """The loss strays by 0.0001. The buffer strays by 0.001, and by 0.02 once the gradients before it have parted."""
    envelopes, record = Envelopes(), healthy()
    envelopes.sketches = {step: {"gradient w": (1, 1, 1), "buffer b": (1, 1, 1)} for step in range(STEPS)}
    for step, loss in enumerate(record.mean_losses()):
        sketches = {"gradient w": (1, 0, 0) if step >= parts_at else (1, 1, 0.9)}
        sketches["buffer b"] = 1.02 if step > parts_at else 1.001, 1, 1
        envelopes.add(PerturbedStep(step, [], loss + 1e-4, sketches, costly=costly))
    trace = replace(record.trace, loss_envelope=envelopes.of_losses(record), summaries=envelopes.summaries(record))
    return envelopes, replace(record, trace=trace, single_losses=envelopes.single_losses())


@pytest.mark.parametrize(("parts_at", "costly"), [(STEPS, True), (2, False)])
def test_a_run_that_stays_near_or_costs_little_is_followed_to_its_end(parts_at, costly):
    envelopes, record = followed(parts_at, costly)
    assert envelopes.parted is None
    assert record.trace.loss_envelope == [1e-4] * STEPS


def test_it_ends_a_step_after_its_gradients_part_and_the_earlier_steps_stay_tight():
    envelopes, record = followed(1)
    assert (envelopes.parted, len(record.single_losses)) == (2, 3)
    assert record.trace.loss_envelope[:5] == [1e-4, 1e-4, 1e-4, 0.068, 0.14]
    assert [each.envelope for each in record.trace.summaries["buffer b"]][:5] == [0.001, 0.001, 0.02, 0.078, 0.31]
    assert max(Allowance(record.trace, "fp32").losses(0)) < 2 * 0.8
    assert Allowance(record.trace, "fp32", onset=7).losses(0)[9] < 0.002


def test_an_identical_run_borrows_what_a_parted_one_measured():
    _, record = followed(2)
    bare = replace(record, single_losses=[], trace=replace(record.trace, loss_envelope=[]))
    assert baselines.borrowed(bare, baseline_of(record)) == record


@pytest.mark.long
def test_resnet_parts_early_and_drift_still_tells_rounding_from_a_change(project):
    case = "run", "model=resnet50", "model.size=32", "batch_size=4", "steps=6", "device=cpu", "timing.enabled=false"
    first = project.suite(*case, "baseline.missing=record")
    record = CaseFolder(next(first.out.glob("sweeps/*/000"))).record()
    assert len(record.single_losses) <= 3
    assert len(record.trace.loss_envelope) == 6
    late = project.suite(*case, "fault=skipped_update", "fault.step=4")
    assert (finding(late.case, "drift")["status"], finding(late.case, "drift")["step"]) == ("fail", 5), late
    project.patch_paddle(OTHER_ROUNDING)
    rounded = project.suite(*case)
    assert rounded.status == 0, rounded
    assert "rounding only" in finding(rounded.case, "drift")["message"]
