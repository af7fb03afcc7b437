"""The check `evaluation`, and what `drift` makes of printed results, from lines of text alone."""

import random
import statistics
from dataclasses import replace

import pytest

from suite.checks import drift, evaluation, outcome
from suite.schema.evaluation import Evaluation
from suite.schema.record import Effect, Note, Setup, Traits
from suite.trace.reported import in_text
from tests.records import baseline_of, healthy


def read(text):
    return [replace(each, line=f"train.py:{n}") for n, line in enumerate(text.split("\n")) for each in in_text(line)]


def evaluated(ranks, alone, step=3, **facts):
    facts = {"samples": 21, "shares": [11, 11], "twice": 1, "collectives": ["all_gather"]} | facts
    return Evaluation(step, [*map(read, ranks)] + [[]] * (2 - len(ranks)), [*map(read, alone)], **facts)


def record(*evaluations, overrides=(), **changes):
    found = healthy(*overrides, setup=Setup(traits=Traits(script=True)), evaluations=list(evaluations), **changes)
    return replace(found, trace=replace(found.trace, printed=evaluation.printed(found)))


def judged(*arguments, **facts):
    return evaluation.check(record(evaluated(*arguments, **facts)))[0]


def line(rng, name, value, places):
    """With numbers that differ in every process, or with the number of ranks."""
    others = f"loss {rng.uniform(0.5, 0.53):.2f} lr {rng.choice([0.1, 0.2]):.5f} ({rng.choice([0.1, 0.2])}) seen 2.5"
    return f"epoch 1: {others} {name} {value:.{places}f}, {rng.random():.3f} s"


@pytest.mark.parametrize("seed", range(100))
def test_any_order_of_summing_passes_and_any_visible_error_fails(seed):
    rng = random.Random(seed)
    name, places = rng.choice(["val_loss", "test accuracy", "eval/ppl", "mIoU"]), rng.randint(2, 9)
    true = statistics.fmean(rng.choices([0.0, 0.5, 1.0], k=16)) * rng.choice([1, 100])  # often a tie when rounded
    alone = [line(rng, name, true, places) for _ in range(rng.randint(1, 2))]

    def status(value):
        return judged([line(rng, name, value, places) for _ in range(rng.randint(1, 2))], alone).status

    assert status(true * (1 + rng.uniform(-1e-6, 1e-6))) == "pass"
    assert status(true + rng.choice([-1, 1]) * (2.1 * 10**-places + 2e-4 * true + 2e-6)) == "fail"


def test_a_failure_gives_both_numbers_the_line_and_the_step():
    found = judged(["val_acc 0.8182"], ["val_acc 0.8095"] * 2)
    assert found.message.startswith("val_acc is 0.8182 at train.py:0, and 0.8095 alone: one sample of 21 was counted")
    assert (found.step, found.rank) == (3, 0) and found.observed > found.limit


@pytest.mark.parametrize(
    ("ranks", "alone", "status"),
    [
        (["quality 0.81818"], ["quality 0.80952"] * 2, "fail"),
        (["val_acc nan"], ["val_acc 0.8095"], "fail"),
        (["val_acc 2.0"], ["val_acc 1.0"], "fail"),
        (["acc 0.80 val_loss 0.51", "acc 0.80 val_loss 0.58"], ["acc 0.80 val_loss 0.55"], "fail"),
        (["quality 0.81818"], ["quality 0.80952"], "skipped"),  # one copy cannot tell it from a time
        (["quality 0.3"], ["quality 0.1"] * 2, "skipped"),
        (["loss 0.51234"], ["loss 0.41234", "loss 0.61234"], "skipped"),
        (["train acc 0.75"], ["train acc 0.50"] * 2, "skipped"),
        (["0.66667"], ["0.33333"] * 2, "skipped"),  # a multiple of the number of ranks
        (["correct 18.0000"], ["correct 17.0000"] * 2, "skipped"),
        (["acc 0.50 val_acc 0.80"], ["acc 0.75 val_acc 0.80"], "pass"),
        (["gamma 0.99123 val_acc 0.80"], ["gamma 0.99567 val_acc 0.80"] * 2, "pass"),
        (["local acc 0.70\nacc 0.80"], ["local acc 0.80\nacc 0.80"], "pass"),
        (["acc 0.70\nacc 80.0%", "acc 0.90"], ["acc 0.80\nacc 80.0%"], "pass"),
        (["acc 0.80", "acc 0.00"], ["acc 0.80"], "pass"),  # reduced to rank 0
    ],
)
def test_which_numbers_are_held_to_a_copys(ranks, alone, status):
    assert judged(ranks, alone).status == status


def test_other_outputs_excuse_only_the_results_that_they_can_reach():
    lines = ["val_acc 0.70"], ["val_acc 0.80"]
    assert judged(*lines, unlike=[1]).status == judged(*lines, unlike=[0], collectives=[]).status == "skipped"
    assert "bn._mean" in judged(*lines, buffer="bn._mean").message
    assert "one rank only" in judged(*lines, unlike=[1], buffer="bn._mean", collectives=[]).message


def test_other_batches_excuse_a_small_difference_and_no_sum():
    assert judged(["val_loss 0.51"], ["val_loss 0.55"], regrouped=True).status == "skipped"
    assert "summed" in judged(["val_loss 1.08"], ["val_loss 0.55"], regrouped=True).message


def test_a_best_result_is_not_blamed_for_an_earlier_evaluation():
    first = evaluated(["best_acc 0.90"], ["best_acc 0.80"], unlike=[0])
    later = evaluated(["best_acc 0.90"], ["best_acc 0.80"], step=5)
    assert evaluation.check(record(first, later))[0].status == "skipped"


def test_a_result_that_no_copy_could_reach_is_unverified():
    lost = record(evaluated(["val_acc 0.8"], []), notes=[Note(Effect.UNVERIFIED, "it cannot run alone", ("loss",))])
    assert evaluation.check(lost)[0].status == "inconclusive"


def test_turning_it_off_is_a_matter_of_policy():
    overrides = "model=script", "model.file=examples/evaluation/train.py", "verify.evaluation=false"
    off = outcome.decide(record(evaluated(["val_acc 0.7000"], ["val_acc 0.8000"]), overrides=overrides), None)
    assert off.finding("evaluation").status == "skipped"
    assert "verify.evaluation=false turns evaluation off" in " ".join(off.warnings)


@pytest.mark.parametrize(
    ("now", "status"),
    [
        ("val_acc 0.7143 in 0.5 s", "fail"),
        ("val_acc 0.8095 in 9.9 s, quality 0.12345", "pass"),
        ("val_acc 0.8096", "pass"),
        ("val_acc 0.81", "pass"),
        ("val_acc 0.5000\nval_acc 0.8095", "pass"),
        ("nothing", "pass"),
    ],
)
def test_drift_sees_a_printed_result_change_and_not_its_wording(now, status):
    then = baseline_of(record(evaluated(["val_acc 0.8095 in 0.5 s, quality 0.54321"], [])))
    found = drift.check(record(evaluated([now], [])), then)[0]
    assert found.status == status
    assert status == "pass" or "val_acc is 0.7143, and was 0.8095" in found.message


def test_a_baseline_without_printed_results_still_serves():
    now, then = record(evaluated(["val_acc 0.8095"], [])), baseline_of(record())
    assert drift.check(now, then)[0].brief == "identical" and "logged numbers" in drift.uncompared(now, then)
