"""The rules for habits, on facts that are made up as a rank would note them."""

import random
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from suite.checks import habits, outcome
from suite.schema.habits import (
    Accumulation,
    Conduct,
    EvalMode,
    Fetch,
    FileWrite,
    Noise,
    NormPass,
    Overwrite,
    Shuffle,
    Traversal,
)
from suite.store import baseline_files
from suite.trace.mesh import Position
from tests.records import baseline_of, healthy

RECORD, LINE = healthy(), "train.py:7"
seeds = st.integers(0, 2**32)


def having(*conducts, shards=(0, 1)):
    """With one conduct, both ranks have it."""
    ranks = [
        replace(rank, position=Position(shard), conduct=replace(conduct, local_rank=number))
        for number, (rank, conduct, shard) in enumerate(zip(RECORD.ranks, conducts * 2, shards, strict=False))
    ]
    return replace(RECORD, ranks=ranks)


def kinds(*conducts, **options):
    return sorted(habit.kind for habit in habits.found(having(*conducts, **options)))


def epoch(number, indices=(), fetches=(), source="train", trains=True):
    return Traversal(3 * number, LINE, source, 64, list(indices), list(fetches), trains)


@given(st.booleans(), st.booleans(), st.booleans(), st.sampled_from(["dropout", "batch norm"]))
def test_a_frozen_part_is_not_left_in_eval_mode(was_training, evaluated, frozen, what):
    def warned(whole):
        return bool(kinds(Conduct(eval_modes=[EvalMode(3, LINE, what, whole, was_training, evaluated, frozen)])))

    assert warned(whole=False) == (was_training and evaluated)
    assert warned(whole=True) == (was_training or (not frozen and (evaluated or what == "dropout")))


@given(seeds, st.integers(2, 6), st.sampled_from(["advances", "stuck", "stuck after the first", "never shuffles"]))
def test_only_a_shuffle_that_repeats_gives_the_same_order(seed, epochs, how):
    states = [{"advances": n, "stuck after the first": min(n, 1)}.get(how, 0) for n in range(epochs)]
    orders = [random.Random(f"{seed} {state}").sample(range(64), 16) for state in states]
    shuffles = [Shuffle(3 * n, LINE, str(state), 64, 64) for n, state in enumerate(states) if how != "never shuffles"]
    shuffles += [Shuffle(3 * n, "test.py:1", "same", 20, 20) for n in range(epochs)]
    found = kinds(Conduct(shuffles=shuffles, traversals=list(map(epoch, range(epochs), orders))))
    assert found == ["same order"] * (how == "stuck" or (how == "stuck after the first" and epochs > 2))


@given(st.integers(1, 6), st.integers(2, 4), st.floats(0, 1))
def test_what_follows_every_update_is_part_of_training(period, times, changed):
    updates = [period * (1 + each) for each in range(times)]
    overwrites = [Overwrite(each, LINE, each, changed) for each in updates]
    passes = [NormPass(each, LINE, each, None) for each in updates]
    expected = ["moved norms", *["replaced weights"] * (changed > 0.5)] if period > 1 else []
    assert kinds(Conduct(optimizers=1, overwrites=overwrites, norm_passes=passes)) == expected
    assert kinds(Conduct(optimizers=2, norm_passes=passes)) == []


def test_statistics_may_be_moved_on_the_training_set():
    def over(source):
        traversals = [epoch(0), epoch(1, source=source, trains=False)]
        return kinds(
            Conduct(optimizers=1, traversals=traversals, norm_passes=[NormPass(3, LINE, 3, n) for n in (1, None)])
        )

    assert (over("train"), over("test")) == ([], ["moved norms"])


@given(st.integers(2, 8), st.integers(2, 4), st.integers(0, 7), st.sampled_from(["flushed", "carried", "reweighted"]))
def test_an_update_holds_as_many_micro_batches_as_its_divisor(divisor, full, rest, how):
    rest %= divisor
    last = {"flushed": (divisor, rest), "carried": (divisor, divisor + rest), "reweighted": (rest, rest)}[how]
    facts = [Accumulation(0, LINE, divisor, divisor), *[Accumulation(full, LINE, *last)] * bool(rest)]
    facts.append(Accumulation(0, "other.py:1", divisor, 1))
    assert kinds(Conduct(accumulations=facts)) == ["micro-batches"] * (rest > 0 and how != "reweighted")


@given(seeds, st.integers(16, 64), st.sampled_from(["divided", "whole", "shuffled", "drawn from a few"]))
def test_workers_that_divide_or_draw_their_samples_do_not_repeat_each_other(seed, count, how):
    def samples(worker):
        rng, whole = random.Random(f"{seed} {worker}"), range(count)
        own = {"divided": whole[worker::2], "whole": whole, "shuffled": rng.sample(whole, count)}
        return tuple(map(str, own.get(how) or rng.choices(range(count // 2), k=count)))

    fetches = [Fetch(worker, samples=samples(worker)) for worker in range(2)]
    assert kinds(Conduct(traversals=[epoch(0, fetches=fetches)])) == ["same samples"] * (how in ("whole", "shuffled"))


@given(st.sets(st.sampled_from(["rank", "worker", "epoch"])), st.booleans())
def test_augmentation_repeats_along_whatever_its_seed_leaves_out(seeded_by, one_model):
    def conduct(rank):
        def fetch(number, worker, turn):
            given = {"rank": rank, "worker": worker, "epoch": number}
            return Fetch(worker, {1: f"{[given[each] for each in sorted(seeded_by)]} {turn}"}, LINE)

        loaded = [[fetch(number, turn % 2, turn // 2) for turn in range(4)] for number in range(3)]
        return Conduct(traversals=[epoch(number, [rank, 2 + rank], each) for number, each in enumerate(loaded)])

    names = {"rank": "ranks augment alike", "worker": "workers draw alike", "epoch": "epochs draw alike"}
    expected = sorted(names[each] for each in names.keys() - seeded_by - ({"rank"} if one_model else set()))
    assert kinds(conduct(0), conduct(1), shards=(0, 0) if one_model else (0, 1)) == expected


def test_what_the_model_draws_while_a_thread_loads_is_no_augmentation():
    fetches = [Fetch(0, {1: "same"}), Fetch(0, {})]
    assert kinds(*(Conduct(traversals=[epoch(0, [rank], fetches)]) for rank in range(2))) == []


@given(st.booleans(), st.booleans())
def test_masks_may_be_common_to_the_ranks_and_not_to_the_steps(per_sample, reseeded):
    noises = [Noise(step, LINE, str(step % 2 if reseeded else step), per_sample) for step in range(4)]
    expected = ["ranks draw alike"] * per_sample + ["steps draw alike"] * reseeded
    assert kinds(Conduct(noises=noises, traversals=[epoch(0)])) == expected


def writing(*places):
    """Each a step, a line and its code."""
    writes = [FileWrite(step, line, "last.pdparams") for step, line, _ in places]
    return having(Conduct(writes=writes, code={line: code for _, line, code in places}))


def test_the_first_rank_of_each_node_may_write_the_same_file():
    record = writing((3, LINE, "save"))
    ranks = [replace(rank, conduct=replace(rank.conduct, local_rank=0)) for rank in record.ranks]
    assert habits.found(record) and not habits.found(replace(record, ranks=ranks))


@given(st.integers(0, 50), st.integers(1, 500), st.sampled_from(["train.py", "moved.py", "edited"]), st.booleans())
def test_only_what_is_new_is_a_warning(step, line, change, in_miniature):
    old = (step, f"train.py:{line}", "other") if change == "edited" else (step, f"{change}:{line}", "save")
    record = writing(old) if change == "edited" else writing((0, "train.py:999", "new"), old)
    record = replace(RECORD, miniature=record) if in_miniature else record
    new, folded = habits.told(record, baseline_of(writing((3, LINE, "save"))))
    assert ["train.py:999" in each for each in new] == [True] * (change != "edited")
    assert [f"At step {step}{' of the miniature' * in_miniature}, " in each for each in folded] == [True]


def test_a_habit_passes_with_a_warning_until_a_baseline_file_holds_it(tmp_path):
    record = writing((3, LINE, "save"))
    warning = "At step 3, several ranks write last.pdparams at train.py:7, which can corrupt it. Let one rank write."
    path, _ = baseline_files.write(tmp_path, baseline_of(RECORD))
    verdict = outcome.decide(record, baseline_files.read(path))
    assert (verdict.status, verdict.warnings) == ("pass", [warning])
    assert baseline_files.write(tmp_path, baseline_of(record)) == (path, True)
    verdict = outcome.decide(record, baseline_files.read(path))
    assert verdict.warnings == []
    assert f"The baseline does this too. {warning}" in verdict.notes
