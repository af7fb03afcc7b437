"""A copy of a script that trains static programs. Each run of one is given the ranks' weights, feed and masks."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from suite.capture import taps
from suite.capture.script import generators
from suite.capture.static import executor
from suite.capture.static.executor import Run
from suite.capture.static.graph import Shape, given
from suite.patches import Patches
from suite.reference.script.copy import Copy
from suite.reference.script.protocol import ARGUMENTS, Anchor, CannotRepeatError, Feed, Own, Received, Shapes
from suite.trace import spill
from suite.trace.arrays import Array
from suite.trace.kinds import Kind
from suite.trace.steps import ProgramRun, Snapshot

Shards = list[list[ProgramRun]]
"""One run, as each rank of each shard took it."""
OTHER = "alone, the script runs another program than its ranks do: only one of them has {}"
MISFIT = "the ranks' {} cannot be put together in the shape {}, which the program has alone"
FILLED = "alone, the program takes a larger batch, and its loss is no mean. Declare the batch's size as None"
NUMBER = "the script feeds {} a number that is {:g} on the ranks, and {:g} when it runs alone"


def feeds(now: Snapshot, whole_batch: bool) -> list[Feed]:
    """One for each copy."""
    if len({len(rank.script.runs) for rank in now.ranks}) > 1:
        raise CannotRepeatError("the ranks run their programs different numbers of times for one update")
    shards = sorted({rank.position.shard for rank in now.ranks})
    runs = [
        [[rank.script.runs[number] for rank in now.ranks if rank.position.shard == shard] for shard in shards]
        for number in range(len(now.ranks[0].script.runs))
    ]
    firsts = [rank.script.runs[0].fed for rank in now.ranks]
    single = {name: array for name, array in firsts[0].items() if array.shape in ((), (1,))}
    numbers = frozenset(name for name in single if all(np.array_equal(fed.get(name), single[name]) for fed in firsts))
    eager: dict[str, Any] = {"loaders": [], "batches": {}, "intakes": {}, "forwards": [], "unexchanged": []}
    blank = Feed(0, len(now.ranks), in_stages=False, loss_scale=1.0, overflow=False, numbers=numbers, **eager)
    shares = [runs] if whole_batch else [[[run[number]] for run in runs] for number in range(len(shards))]
    return [replace(blank, runs=share) for share in shares]


def remarks(now: Snapshot) -> Iterator[str]:
    """A stage that is fed what only a later one reads shows whether both have the same samples."""
    runs = [(rank.position.shard, rank.script.runs[0]) for rank in now.ranks if rank.script.runs and not now.step]
    for (shard, early), (other, late) in itertools.product(runs, runs):
        passed_on = shard == other and early.stage < late.stage
        for name in (early.unused & late.fed.keys()) - late.unused if passed_on else ():
            if not np.array_equal(early.fed[name], late.fed[name]):
                yield f"The stages are fed different values of {name}: do they read the same samples?"


class StaticCopy(Copy):
    """It is an eager script's copy too."""

    def run(self, script: Callable[[int], None]) -> NoReturn:
        executor.install(Patches("capture"), self._running, self.give_up, verifying=True, steered=True)
        super().run(script)

    def _next_step(self) -> None:
        super()._next_step()
        self._run_losses: list[float] = []

    def forward(self, layer: Any, inputs: Any) -> taps.Scope:  # type: ignore[override]
        static = self.inventory.optimizers and self._fed().runs
        return contextlib.nullcontext() if static else super().forward(layer, inputs)

    @contextlib.contextmanager
    def _running(self, run: Run) -> Iterator[None]:
        self._send(None)  # a sign of life
        if not run.graph.updates:
            yield
            return
        if run.graph.obstacle or not (runs := self._fed().runs):
            self.give_up(run.graph.obstacle or OTHER.format("a static update"))
        anchor, own_rates = self._anchor or self._anchored_at(run), run.rates()
        if self._run_losses and not len(self._run_losses) % len(runs):
            self._result.rewound = True  # another round of the step's batches, and only one may move the buffers
            for key, own in run.held().items():
                if key.kind is Kind.BUFFER:
                    run.write(key.name, anchor.start.get(key.name, own).astype(own.dtype, copy=False))
        self._take_inputs(run, runs[len(self._run_losses) % len(runs)])
        for name, rate in own_rates.items():
            run.write(name, np.full_like(run.read(name), anchor.rates.get(name, rate)))
        yield
        for name, rate in own_rates.items():
            run.write(name, np.full_like(run.read(name), rate))
        self._run_losses.append(run.loss() or 0.0)
        if run.updated:
            self._conclude(run, anchor)

    def _anchored_at(self, run: Run) -> Anchor:
        """The optimizer is given the run's gradients, and the copy's own are only kept."""
        held = {key: array for key, array in run.held().items() if not key.slot}
        kinds = Kind.WEIGHT, Kind.BUFFER
        trained, others = ({key.name: a.shape for key, a in held.items() if key.kind is kind} for kind in kinds)
        self._send(Shapes(trained, others))
        self._anchor = anchor = self._receive()
        for key, own in held.items():
            run.write(key.name, anchor.start.get(key.name, own).astype(own.dtype, copy=False))
            if key.kind is Kind.WEIGHT:
                run.write(given(key.name), anchor.gradients[key.name].astype(own.dtype, copy=False))
        return anchor

    def _take_inputs(self, run: Run, shards: Shards) -> None:
        graph, feed, parts = run.graph, dict(run.feed), list(map(_by_name, shards))
        declared = graph.fed | {name: tuple(site.value.shape) for name, site in graph.masks.items()}
        for odd in declared.keys() ^ parts[0].keys():
            self.give_up(f"{OTHER.format(odd)}. {ARGUMENTS}")
        filled = False
        for name, shape in declared.items():
            if name in self._fed().numbers and -1 not in shape:
                self._leave_number(name, parts[0][name][0].item(), np.array(feed[name]).item())
                continue
            try:
                array, repeats = _in_turns([each[name] for each in parts], shape, graph.micro_batches)
            except ValueError:
                self.give_up(MISFIT.format(name, list(shape)))
            filled |= repeats > 1
            if name in graph.masks:
                run.write(given(name), array)
            else:  # the executor gives Python's numbers the variable's dtype
                feed[name] = array.tolist() if isinstance(feed[name], list | tuple | int | float) else array
        run.feed_again(feed)
        generators.restore(shards[0][0].generators)
        self._result.drew |= graph.draws and (filled or len(shards) > 1 or len(shards[0]) > 1)
        if filled and not any("mean" in kind for kind in graph.forward):
            self._result.doubt = FILLED

    def _leave_number(self, name: str, theirs: float, own: float) -> None:
        """It may be the mistake. A whole multiple or share of the copy's own counts ranks, and excuses nothing."""
        ratio = max(abs(theirs), abs(own)) / (min(abs(theirs), abs(own)) or math.nan)
        if theirs != own and not (math.isfinite(ratio) and math.isclose(ratio, round(ratio), rel_tol=1e-6)):
            self._result.doubt = NUMBER.format(name, theirs, own)

    def _conclude(self, run: Run, anchor: Anchor) -> None:
        result, held, losses = self._result, run.held(), self._run_losses
        gradients = run.gradients()
        if not anchor.alone:
            self._show(Own, gradients.items)
            gradients = {name: spill.kept(mean) for name, mean in self._receive_singly()}
        result.loss, result.rounds = sum(losses) / len(losses), len(losses) / len(self._fed().runs)
        result.buffers = {key.name: array for key, array in held.items() if key.kind is Kind.BUFFER}
        if anchor.reports:
            self._show(Received, gradients.items)
            result.rates = {name: rate.item() for name, rate in run.rates().items()}
            result.weights = {key.name: array for key, array in held.items() if key.kind is Kind.WEIGHT}
            result.state = {key: array for key, array in held.items() if key.kind is Kind.STATE}
        self._send(result)
        self._next_step()


def _by_name(ranks: list[ProgramRun]) -> dict[str, list[Array]]:
    """A shard's inputs, each in the parts of the first stage that reads it. Masks are counted through the stages."""
    read = {name for rank in ranks for name in rank.fed.keys() - rank.unused}
    parts, before = defaultdict[str, list[Array]](list), 0
    for stage in sorted({rank.stage for rank in ranks}):
        own, earlier = [rank for rank in ranks if rank.stage == stage], set(parts)
        for rank in own:
            masks = {f"mask {number}": mask for number, mask in enumerate(rank.masks, before)}
            for name, array in (rank.fed | masks).items():
                if name not in earlier and name not in read & rank.unused:
                    parts[name].append(array)
        before += len(own[0].masks)
    return parts


def _in_turns(shards: list[list[Array]], shape: Shape, count: int) -> tuple[Array, int]:
    """Each micro-batch is made of that micro-batch of every shard."""
    if count == 1:
        return _fitted(shards, shape)
    turns = [_fitted([[np.split(part, count)[n] for part in parts] for parts in shards], shape) for n in range(count)]
    return np.concatenate([array for array, _ in turns]), turns[0][1]


def _fitted(shards: list[list[Array]], shape: Shape) -> tuple[Array, int]:
    """One array of the declared shape, and how often it holds the batch: that leaves a mean as it is."""

    def short(array: Array) -> list[int]:
        return [dim for dim, (has, wants) in enumerate(zip(array.shape, shape, strict=True)) if 0 <= wants != has]

    def whole(parts: list[Array]) -> Array:
        cut = [dim for dim in short(parts[0]) if parts[0].shape[dim] * len(parts) == shape[dim]]
        return np.concatenate(parts, cut[-1]) if cut else parts[0]

    batches = list(map(whole, shards))
    dims = short(batches[0]) or [dim for dim, wants in enumerate(shape) if wants < 0]
    if not dims and all(np.array_equal(each, batches[0]) for each in batches):
        return batches[0], 1
    dim = dims[0] if dims else 0
    batch = np.concatenate(batches, dim)
    repeats = max(shape[dim] // batch.shape[dim], 1)
    if short(batch := np.concatenate([batch] * repeats, dim)):
        raise ValueError
    return batch, repeats
