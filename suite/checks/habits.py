"""Habits that are wrong on one rank too. Some are meant, so each is a warning, and a doubt counts for the script.

- Eval mode spares a part that is frozen on purpose, and a model with no dropout, noise or batch norm.
- The same order spares data that is not shuffled, or only once. Paddle's samplers need no `set_epoch`.
- One file spares a file for each rank or node, and `dist.save_state_dict`.
- Replaced weights spare an average that is swapped back, a load before the first update, and clipping after each.
- Micro-batches spare a last group that is divided by its own size, or whose gradients are cleared.
- Moved statistics spare passes over the training set, and a pass without gradients in every step.
- Repeated samples and draws spare a stream that draws at random, a sample that seeds its own, and collating.
- Repeated noise spares the ranks of one tensor or pipeline group, noise for the global batch of which a rank takes its
  share, and masks that are the same on every rank.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from suite.checks.common import grouped
from suite.schema.baseline import Baseline
from suite.schema.habits import Conduct, Fact, Habit, Shuffle, Traversal
from suite.schema.record import Rank, Record

Some = TypeVar("Some")
LEAST_SHARED = 8
"""Samples that two workers must have in common, unless they give them in the same order."""
STOPPED = {"dropout": "dropout is off", "batch norm": "batch norm is frozen", "noise": "noise is off"}


class Spotted(NamedTuple):
    kind: str
    step: int
    line: str
    text: str
    """Follows "At step 3, "."""


def found(record: Record) -> dict[Habit, str]:
    """Each with its warning. The verified launch speaks first, since its steps are the real job's."""
    habits: dict[Habit, str] = {}
    for launch, where in (record, ""), (record.miniature, " of the miniature"):
        ranks = launch.ranks if launch else []
        code = {line: text for rank in ranks for line, text in rank.conduct.code.items()}
        for each in sorted(spotted(ranks), key=lambda each: each.step):
            habit = Habit(each.kind, each.line.rpartition(":")[0], code.get(each.line, ""))
            habits.setdefault(habit, f"At step {each.step}{where}, {each.text}")
    return habits


def told(record: Record, baseline: Baseline | None) -> tuple[list[str], list[str]]:
    """Warnings of those that are new, and notes of those that the baseline has too: at the same code, which may have
    moved, or else in the same file, where it may have been edited.
    """
    ours, theirs = found(record), list(baseline.habits if baseline else ())
    new = list(ours)
    for same in "code", "file":
        for habit in list(new):
            alike = (each for each in theirs if (each.kind, getattr(each, same)) == (habit.kind, getattr(habit, same)))
            if known := next(alike, None):
                theirs.remove(known)
                new.remove(habit)
    whose = "The other version" if baseline and baseline.origin.source == "version" else "The baseline"
    return [ours[each] for each in new], [f"{whose} does this too. {ours[each]}" for each in ours if each not in new]


def spotted(ranks: list[Rank]) -> Iterator[Spotted]:
    for rank in ranks:
        for rule in _eval_mode, _moved_norms, _replaced, _uneven, _same_samples, _same_augmentation:
            yield from rule(rank.conduct)
        yield from _same_order(rank)
        yield from _same_noise(rank)
    for one, other in itertools.combinations(ranks, 2):
        yield from _one_file(one.conduct, other.conduct)
    readers = list({rank.position.shard: rank for rank in reversed(ranks)}.values())
    if len(readers) > 1:
        yield from _alike_on_ranks(*readers[-2:])


def _grouped(items: Iterable[Some], key: Callable[[Some], Hashable]) -> Iterable[list[Some]]:
    return grouped(items, key).values()


def _spot(kind: str, fact: Fact | Traversal, text: str, line: str = "") -> Spotted:
    line = line or fact.line
    return Spotted(kind, fact.step, line, text.format(line or "the script"))


def _occasional(updates: Iterable[int]) -> set[int]:
    """Of what happened after so many updates. What follows every update is a part of training."""
    counts = set(updates)
    return {each for each in counts if each > 1 and counts.isdisjoint([each - 1, each + 1])}


def _eval_mode(conduct: Conduct) -> Iterator[Spotted]:
    """A part may be frozen at any time, and all of the network from the start, if no evaluation left it so."""
    for each in conduct.eval_modes:
        from_the_start = each.whole and not each.frozen and (each.evaluated or each.what == "dropout")
        if (each.whole or each.evaluated) if each.was_training else from_the_start:
            text = f"training goes on in eval mode, so {STOPPED[each.what]}. {{}} called eval: call train after it."
            yield _spot("eval mode", each, text)


def _moved_norms(conduct: Conduct) -> Iterator[Spotted]:
    """Passes over training data may be meant to: for precise statistics, a teacher's, or a generator's."""
    training = {each.source for each in conduct.traversals if each.trains}
    for passes in _grouped(conduct.norm_passes, lambda each: each.line):
        loaded = [each for each in passes if each.traversal is not None]
        if training & {conduct.traversals[each.traversal or 0].source for each in loaded}:
            continue
        rare = _occasional(each.updates for each in passes) if conduct.optimizers == 1 else ()
        for each in loaded if loaded and training else (each for each in passes if each.updates in rare):
            yield _spot("moved norms", each, "the evaluation at {} moves batch norm's statistics. Call eval first.")


def _replaced(conduct: Conduct) -> Iterator[Spotted]:
    for writes in _grouped(conduct.overwrites, lambda each: each.line):
        rare = _occasional(each.updates for each in writes)
        for each in (each for each in writes if each.updates in rare and each.changed > 0.5):
            text = "training goes on from other weights: {} replaced them, and nothing put them back."
            yield _spot("replaced weights", each, text)


def _uneven(conduct: Conduct) -> Iterator[Spotted]:
    """The divisor is known to count micro-batches if some update holds as many."""
    for updates in _grouped(conduct.accumulations, lambda each: (each.line, each.divisor)):
        if any(each.passes == each.divisor for each in updates):
            for each in (each for each in updates if each.passes != each.divisor):
                held = f"{each.passes} micro-batch{'es' * (each.passes > 1)}"
                text = f"an update holds {held}, though {{}} divides each loss by {each.divisor}."
                yield _spot("micro-batches", each, text)


def _one_file(one: Conduct, other: Conduct) -> Iterator[Spotted]:
    """The first rank of each node may write to that node's own disk."""
    theirs = {each.file for each in other.writes} if one.local_rank != other.local_rank else ()
    for each in (each for each in one.writes if each.file in theirs):
        text = f"several ranks write {each.file} at {each.line}, which can corrupt it. Let one rank write."
        yield Spotted("one file", each.step, each.line, text)


def _epochs(conduct: Conduct) -> Iterable[list[Traversal]]:
    """By data set. Of those that begin in one step, all but the last were only a look at the data."""
    by_start = {(each.source, each.step): each for each in conduct.traversals if each.trains}
    return _grouped(by_start.values(), lambda each: each.source)


def _repeat(items: list[Some], same: Callable[[Some, Some], object]) -> tuple[Some, Some] | None:
    """The first two that are the same, if all later ones are too. An evaluation that seeds leaves the first apart."""
    pairs = list(itertools.pairwise(items))
    if not pairs or not all(same(*pair) for pair in pairs[1:]):
        return None
    return next((pair for pair in pairs if same(*pair)), None)


def _same_order(rank: Rank) -> Iterator[Spotted]:
    """A shuffle from the same state, and data that comes in the same order. Either alone is common."""
    conduct, inputs = rank.conduct, {step.step: step.inputs for step in rank.steps}

    def same_indices(one: Traversal, other: Traversal) -> bool:
        order = one.indices[: len(other.indices)]
        return order == other.indices[: len(order)] and order[:-1] != sorted(order[:-1])  # the last may be padding

    def same_inputs(one: Shuffle, other: Shuffle) -> bool:
        pairs = [(inputs.get(one.step + later), inputs.get(other.step + later)) for later in (0, 1)]
        return all(first and first == second for first, second in pairs) and pairs[0] != pairs[1]

    text = "the data comes in the same order as in the epoch before, though {} shuffles it. Seed each epoch anew."
    repeats, fresh = [], 0
    for shuffles in _grouped(conduct.shuffles, lambda each: (each.line, each.size, each.sampling)):
        if repeat := _repeat(shuffles, lambda one, other: one.state == other.state):
            repeats.append(repeat)
        elif shuffles[-1].step and not shuffles[0].sampling:  # a data set may shuffle itself
            fresh = max(fresh, shuffles[0].size)
    for epochs in _epochs(conduct):
        shuffled = any(each.sampling in (0, epochs[0].length) for each, _ in repeats)
        if shuffled and fresh < epochs[0].length and (pair := _repeat(epochs, same_indices)):
            yield _spot("same order", pair[1], text)
            return
    followed = {each.length for each in conduct.traversals if each.length}
    for first, second in repeats:  # with no loader, a stream, or a loader in a thread
        if second.sampling not in followed and same_inputs(first, second):
            yield _spot("same order", second, text)


def _streams(traversal: Traversal) -> dict[int, set[str]]:
    """By worker, how the generators began from which every batch drew. The model may draw while a thread loads."""
    return {
        own[0].worker: {state for key, state in own[0].drawn.items() if all(key in each.drawn for each in own)}
        for own in _grouped(traversal.fetches if traversal.fetches[1:] else (), lambda each: each.worker)
    }


def _same_augmentation(conduct: Conduct) -> Iterator[Spotted]:
    def everyones(traversal: Traversal) -> set[str]:
        return set().union(*_streams(traversal).values())

    for epochs in _epochs(conduct):
        streams = list(_streams(epochs[0]).values())
        if len(streams) > 1 and set.intersection(*streams):
            text = "every loader worker draws the same random numbers for its samples at {}. Seed each worker."
            yield _spot("workers draw alike", epochs[0], text, epochs[0].fetches[0].line)
        if pair := _repeat(epochs, lambda one, other: everyones(one) & everyones(other)):
            text = "the samples at {} draw the same random numbers as in the epoch before. Seed each epoch anew."
            yield _spot("epochs draw alike", pair[1], text, pair[1].fetches[0].line)


def _same_samples(conduct: Conduct) -> Iterator[Spotted]:
    """A stream that draws from few samples repeats them within each worker too."""
    for traversal in (each for each in conduct.traversals if each.trains):
        by_worker = _grouped(traversal.fetches, lambda each: each.worker)
        samples = [[sample for each in own for sample in each.samples] for own in by_worker]
        for one, other in itertools.pairwise(samples[:2]):
            count = min(len(one), len(other))
            in_order = one[:count] == other[:count] and len(set(one[:count])) > 3
            distinct = len(set(one)) + len(set(other)) == len(one) + len(other)
            if in_order or (distinct and len(set(one) & set(other)) >= max(LEAST_SHARED, count / 2)):
                text = "every loader worker yields the same samples from {}. Divide them by get_worker_info."
                yield _spot("same samples", traversal, text, traversal.fetches[0].line)


def _same_noise(rank: Rank) -> Iterator[Spotted]:
    """A script with no loader may make its data from a seed, which is then the same in each epoch too."""
    inputs, loads = {step.step: step.inputs for step in rank.steps}, any(_epochs(rank.conduct))
    for first, *later in _grouped(rank.conduct.noises, lambda each: each.digest):
        for each in (each for each in later if each.step != first.step):
            if not each.per_sample or loads or inputs.get(each.step) != inputs.get(first.step):
                text = f"the model is trained with the same random numbers as at step {first.step}: see {{}}."
                yield _spot("steps draw alike", each, f"{text} Seed once, and not in each epoch or evaluation.")
                return


def _alike_on_ranks(one: Rank, other: Rank) -> Iterator[Spotted]:
    """Of two that read different data. Dropout's masks are left out: they fall on other values in any case."""
    remedy = "Add the data-parallel rank to the seed, once the weights are made."
    for ours, theirs in zip(*([each[0] for each in _epochs(rank.conduct)] for rank in (one, other)), strict=False):
        mine, yours = _streams(ours), _streams(theirs)
        apart = ours.indices != theirs.indices or ours.source != theirs.source
        if apart and any(mine[worker] & yours.get(worker, set()) for worker in mine):
            text = f"the samples at {{}} draw the same random numbers on every rank. {remedy}"
            yield _spot("ranks augment alike", ours, text, ours.fetches[0].line)
    if any(ours.inputs != theirs.inputs for ours, theirs in zip(one.steps, other.steps, strict=False)):
        for noises in _grouped((each for each in one.conduct.noises if each.per_sample), lambda each: each.line):
            if len(set(noises) & set(other.conduct.noises)) >= max(2, len(noises) - 1):
                yield _spot("ranks draw alike", noises[0], f"{{}} draws the same noise on every rank. {remedy}")
