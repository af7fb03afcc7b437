"""A long run's record and its checks, from the messages of made-up ranks."""

import io
import json
import math
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suite.checks import drift, integrity, memory
from suite.checks.drift import curves, long_runs
from suite.gate.long_runs import Alarm
from suite.gate.version import Version
from suite.runtime.launch.recorder import Recorder
from suite.runtime.launch.worker import Worker
from suite.schema import storage
from suite.schema.messages import Afterwards, Checked, Digests, Inspected, Task, Tick
from suite.schema.record import Build, Method, Setup, Traits
from suite.store import baseline_files
from suite.trace.mesh import Position
from tests import records

BUILD, SETUP = Build("3.3.1", "3.11.7", "a processor", 4), Setup(Method("none"), traits=Traits(script=True))


def case_of(*overrides):
    return records.composed("model=script", "model.file=a.py", "steps=all", "verify.steps=3", *overrides)


def heard(steps=(1000, 1000), seed=0, loss=None, numbers=None, bits=None, held=None, every=100, file=None, **more):
    """Each function is given the rank and the step. With another `seed`, the run rounds differently."""
    case, noise = more.get("case") or case_of(f"verify.every={every}"), random.Random(seed)
    recorder, workers = Recorder(Task(case, SETUP), file), [Worker("rank", rank) for rank in range(2)]
    for step in range(max(steps)):
        for rank, worker in enumerate(workers):
            if step >= steps[rank]:
                continue
            value = (1 + 100 / (step + 100)) * (1 + min(0.05, 1e-8 * 1.2 ** min(step, 100)) * noise.gauss(0, 1))
            value *= loss(rank, step) if loss else 1
            recorder(worker, Tick(step, 1e9, 0.01, value, 4, False, numbers(rank, step) if numbers else {}))
            tensors = {("weight", "w"): ("()", bits(rank, step) if bits else "same")}
            if step < case.detailed_steps:
                recorder(worker, replace(records.step(step, rank), loss=value))
            elif (step + 1) % every == 0 or step + 1 == steps[rank]:
                sketches = {"buffer b": (more.get("buffer", 1.0), 0.5, 0.5)}
                recorder(worker, Checked(step, 2**30, held(rank, step) if held else 2**20, (), sketches))
            else:
                continue
            recorder(worker, Digests(step, Position(rank, {"dp": rank}), tensors))
    for worker in workers:
        recorder(worker, Afterwards({}))
    return recorder


def run(**options):
    record = heard(**options).record(None, BUILD, case_of().numerics())
    return replace(record, ranks=[replace(rank, finished=True) for rank in record.ranks])


def with_spread(**options):
    runs = [run(seed=seed, **options) for seed in range(1 + curves.PERTURBED_RUNS)]
    curve = replace(runs[0].trace.curve, spread=curves.spread([each.trace.curve for each in runs]))
    return records.baseline_of(replace(runs[0], trace=replace(runs[0].trace, curve=curve)))


def accuracy(value):
    return lambda rank, step: {"metric Accuracy": (value, value, value)} if step % 250 == 249 else {}


@pytest.fixture(scope="module")
def baseline():
    return with_spread(numbers=accuracy(0.9))


def test_the_record_and_the_baseline_file_stay_flat_while_every_step_is_logged(tmp_path):
    file = io.StringIO()
    short, long = run(steps=(4000, 4000)), run(steps=(32_000, 32_000), file=file)
    assert len(storage.as_json(long)) < 1.15 * len(storage.as_json(short))
    assert integrity.completion(long)[0].message == "every rank took 32000 steps"
    lines = list(map(json.loads, file.getvalue().splitlines()))
    assert [step for step, _, row in lines if {"rank1/loss", "rank1/step_time"} <= row.keys()] == list(range(32_000))
    path, _ = baseline_files.write(tmp_path, records.baseline_of(long))
    assert path.stat().st_size < 20_000
    assert drift.check(long, baseline_files.read(path))[0].brief == "identical"


def test_a_flipped_bit_is_reported_with_its_interval_and_stops_the_run():
    recorder = heard(bits=lambda rank, step: "other" if rank and step >= 437 else "same")
    first = integrity.replicas(recorder.record(None, BUILD, {}))[0]
    assert (first.status, first.step, first.rank, first.tensor) == ("fail", 499, 1, "w")
    assert first.message.endswith("it happened in steps 400 to 499")
    version = Version(case_of(), BUILD, Inspected(SETUP), {})
    assert Alarm(version)(recorder)
    assert not Alarm(version)(heard())


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_each_loss_must_be_finite(poison):
    first = integrity.finite(run(loss=lambda *where: poison if where == (1, 433) else 1))[0]
    assert (first.status, first.step, first.rank) == ("fail", 433, 1)


@pytest.mark.parametrize("steps", [(300, 299), (2, 300)])
def test_ranks_that_end_at_different_steps_fail(steps):
    (found,) = integrity.completion(run(steps=steps))
    assert (found.status, found.step, found.rank) == ("fail", min(steps), steps.index(min(steps)))


def test_a_leak_shows_between_the_steps_that_are_checked():
    found = memory.check(run(held=lambda rank, step: 2**17 * step * rank), None)[0]
    assert (found.status, found.rank, found.observed) == ("fail", 1, 2**17)


@pytest.mark.parametrize("steps", [999, 50, 1001])
def test_a_run_of_another_length_is_a_change(baseline, steps):
    first = drift.check(run(steps=(steps, steps)), baseline)[0]
    assert (first.status, first.step) == ("fail", min(steps, 1000))
    assert f"it ended after {steps} steps, and took 1000" in first.message


def test_the_verify_keys_do_not_matter_to_a_baseline(baseline):
    other = run(numbers=accuracy(0.9), every=7, case=case_of("verify.every=7", "verify.steps=5"))
    assert drift.check(other, baseline)[0].brief == "identical"


def test_runs_that_only_round_differently_pass_although_their_steps_part(baseline):
    briefs = {drift.check(run(seed=seed, numbers=accuracy(0.9)), baseline)[0].brief for seed in range(10, 20)}
    assert briefs == {"within spread"}


def test_a_higher_final_loss_fails(baseline):
    first = drift.check(run(seed=9, numbers=accuracy(0.9), loss=lambda _, step: 1 + 0.06 * (step > 870)), baseline)[0]
    assert (first.status, first.step) == ("fail", 876)
    assert "the loss is 1.1" in first.message


@pytest.mark.parametrize(("seed", "numbers"), [(9, accuracy(0.8)), (0, accuracy(0.899)), (0, None)])
def test_another_evaluation_fails_and_with_the_same_losses_the_least_change_does(baseline, seed, numbers):
    first = drift.check(run(seed=seed, numbers=numbers), baseline)[0]
    assert first.status == "fail"
    assert "Accuracy" in first.message


def test_a_buffer_that_changes_late_is_named(baseline):
    changed = run(numbers=accuracy(0.9), buffer=1.001, bits=lambda _, step: "other" if step > 500 else "same")
    first = drift.check(changed, baseline)[0]
    assert (first.status, first.tensor) == ("fail", "b")


def test_a_run_cannot_pass_by_its_own_spread():
    own, plain = with_spread().trace, records.baseline_of(run(seed=9))
    assert drift.check(replace(run(), trace=own), plain)[0].brief == long_runs.NO_SPREAD
    higher = with_spread(loss=lambda _, step: 1 + 0.1 * (step > 500)).trace
    assert drift.check(replace(run(), trace=higher), plain)[0].status == "fail"


@settings(max_examples=25)
@given(st.integers(1, 3000), st.data())
def test_a_curve_tells_the_block_of_any_changed_loss(steps, data):
    changed, (one, other) = data.draw(st.integers(0, steps - 1)), (curves.Folding(), curves.Folding())
    for step in range(steps):
        one.add([step], {})
        other.add([step + 1e-9 * (step == changed)], {})
    curve = one.curve()
    assert len(curve.losses) == len(curve.digests) == math.ceil(steps / curve.width) <= curves.MOST_BLOCKS
    assert 0 <= changed - curves.first_difference(other.curve(), curve) < curve.width
    starts = [each.step for each in curve.series["loss"]]
    means = [(first + end - 1) / 2 for first, end in zip(starts, [*starts[1:], steps], strict=True)]
    assert [each.mean for each in curve.series["loss"]] == pytest.approx(means)
