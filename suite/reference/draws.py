"""Hands the ranks' random draws to the same calls in a process that is alone.

A pipeline names its layers otherwise than the whole model does, so calls are matched by their order.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle

from suite.capture import layers
from suite.capture.random_kernels import Dropout, Fused, RandomTaps
from suite.devices import generator
from suite.devices.attention import Attention
from suite.patches import Patches
from suite.reference import joining, ties
from suite.reference.base import PASSES
from suite.reference.joining import Shape
from suite.schema.record import Effect, Note
from suite.trace.arrays import Array
from suite.trace.steps import OUTSIDE, Draw, RankStep, Snapshot

DrawParts = tuple[Draw, ...]
Lane = list[DrawParts]
"""What one micro-batch of one shard drew, in the order of the whole model."""
UNEQUAL = Note(
    Effect.REMARK,
    "Tensor-parallel ranks drew different random numbers for a tensor that each holds whole: seed them alike.",
    (*PASSES, "replicas"),
)


def _lanes(ranks: Iterable[RankStep]) -> list[Lane]:
    """Of one shard. Without a pipeline there is one, since the reference takes the same passes in the same order."""
    stages: defaultdict[int, dict[int, RankStep]] = defaultdict(dict)
    for rank in ranks:
        stages[rank.position["pp"]].setdefault(rank.position["mp"], rank)
    found = []
    for stage, group in stages.items():
        for slices in itertools.zip_longest(*(group[number].draws for number in sorted(group))):
            if (first := slices[0]) and (first.chunk != OUTSIDE or stage == 0):
                alike = all(each and each.kernel == first.kernel for each in slices)
                found.append(((first.micro_batch, first.chunk, stage), slices if alike else (first,)))
    ordered = sorted(found, key=lambda pair: pair[0])
    return [[slices for _, slices in lane] for _, lane in itertools.groupby(ordered, lambda pair: pair[0][0])]


class DrawPlayer(RandomTaps[Array | Draw | None]):
    """`load` it before each repeat of a step. While it is not loaded, Paddle draws as usual."""

    def __init__(self) -> None:
        super().__init__()
        self._shards: list[list[Lane]] | None = None
        self._notes: dict[Note, None] = {}
        self._served: defaultdict[int, int] = defaultdict(int)
        self.rounds_otherwise = False
        """It has put plain operators in the place of a fused kernel."""

    def load(self, step: Snapshot, shard: int | None) -> None:
        """With no shard, the process takes the global batch: the shards' batches joined in their order."""
        numbers = sorted({rank.position.shard for rank in step.ranks}) if shard is None else [shard]
        self._shards = [_lanes(rank for rank in step.ranks if rank.position.shard == each) for each in numbers]
        self._notes, self._served = {}, defaultdict(int)

    def unload(self) -> list[Note]:
        """What went amiss since `load`. A draw that was not served excuses a difference, and other notes explain it."""
        lanes = self._shards[0] if self._shards else []
        if len({self._served[number] for number, lane in enumerate(lanes) if self._served[number] or lane}) > 1:
            self._miss("random numbers", "each micro-batch drew its own")
        self._shards = None
        return list(self._notes)

    @property
    def listening(self) -> bool:
        return self._shards is not None and super().listening

    def dropout(self, call: Dropout) -> Any:
        mask = self.item(lambda: self._next("dropout", tuple(call.x.shape)))
        if mask is None:
            return call.run(call.x)
        x = call.cast()
        with paddle.amp.auto_cast(False):
            wide = x.astype("float32") if x.dtype in layers.HALF else x
            kept = wide * layers.like(np.asarray(mask, np.uint8), wide)
            if call.upscales and call.rate < 1:  # the kernel's own arithmetic, so that the bits agree
                kept = kept / layers.like(np.array(np.float32(1) - np.float32(call.rate)), wide)
            kept = kept.astype(x.dtype)
        with generator.kept():
            ones = paddle.ones([1])
            usual = call.run(ones)
        if usual is ones:
            return paddle.assign(kept, call.x)
        return (kept, *usual[1:]) if isinstance(usual, tuple | list) else kept

    def drawn(self, kernel: str, run: Callable[[], paddle.Tensor]) -> paddle.Tensor:
        with generator.kept():
            result = run()
        values = self.item(lambda: self._next(kernel, tuple(result.shape)))
        if not isinstance(values, np.ndarray):
            return run()
        with paddle.no_grad():
            paddle.assign(layers.like(values.copy(), result), result)
        return result

    def fused(self, call: Fused) -> Any:
        draw = self.item(lambda: self._state(call.name, call.shape))
        if not isinstance(draw, Draw):
            return call.run()
        if (result := call.repeated(draw.content)) is None:
            self._miss(call.name, "another kind of device draws other ones. Set verify.device=shared")
        return call.run() if result is None else result

    def attended(self, call: Attention) -> Any:
        mask = self.item(lambda: self._next("dropout", call.shape))
        if not isinstance(mask, np.ndarray):
            return call.run()
        with generator.kept(), paddle.no_grad():
            usual, *rest = call.run()  # in the type that mixed precision gives it
        self.rounds_otherwise = True
        return call.cast(usual.dtype).by_formula(mask)[0], *rest

    def idle(self, run: Callable[[], Any]) -> Any:
        """A generator that has moved is taken to show a draw that was not the ranks'."""
        with generator.kept():
            return run()

    def chosen(self, scores: paddle.Tensor, axis: int, best: Any) -> Any:
        notes = dict(self._notes)
        theirs = self.item(lambda: self._next("topk", tuple(best[1].shape)))
        self._notes = notes  # without the ranks' choices it makes its own, and nothing is excused
        return ties.settled(scores, axis, best, theirs) if isinstance(theirs, np.ndarray) else best

    def _heads(self, kernel: str) -> list[list[tuple[int, Lane, DrawParts]]]:
        """For each shard, the next draw of this kernel in each lane that has one."""

        def head(lane: Lane) -> DrawParts | None:
            return next((slices for slices in lane if slices[0].kernel == kernel), None)

        return [
            [(number, lane, slices) for number, lane in enumerate(lanes) if (slices := head(lane))]
            for lanes in self._shards or []
        ]

    def _next(self, kernel: str, shape: Shape) -> Array | None:
        heads = self._heads(kernel)
        available = min(map(len, heads), default=0)
        # Most programs that run alone take a pipeline's micro-batches one by one, or all at once.
        counts = dict.fromkeys([1, available, *range(2, available)] if available else [])
        for way, count in itertools.product(joining.WAYS, counts):
            taken = [head for shard in heads for head in shard[:count]]
            batches = [[draw.values() for draw in slices] for _, _, slices in taken]
            cut = taken[0][2][0].cut
            if joined := (cut is not None and joining.along(cut, batches, shape)) or way(batches, shape):
                self._consume(taken)
                if joined.doubt or (kernel == "randperm" and joined.values.shape != batches[0][0].shape):
                    self._miss(f"{kernel} of shape {list(shape)}", joined.doubt or "permutations cannot be joined")
                if joined.unequal:
                    self._notes[UNEQUAL] = None
                return joined.values
        self._consume([shard[0] for shard in heads if shard])
        self._miss(f"{kernel} of shape {list(shape)}", "no draw of the ranks fits it")
        return None

    def _state(self, kernel: str, shape: Shape) -> Draw | None:
        taken = [shard[0] for shard in self._heads(kernel) if shard]
        self._consume(taken)
        if len(taken) == 1 and (draw := taken[0][2][0]).shape == shape:
            return draw
        self._miss(kernel, "that kernel draws inside itself, so only the very same call can repeat it")
        return None

    def _consume(self, taken: list[tuple[int, Lane, DrawParts]]) -> None:
        for _, lane, slices in taken:
            lane.remove(slices)
        for number in {number for number, _, slices in taken if slices[0].chunk != OUTSIDE}:
            self._served[number] += 1

    def _miss(self, what: str, why: str) -> None:
        text = f"the model draws random numbers that the reference cannot repeat: {what}, since {why}"
        self._notes[Note(Effect.UNVERIFIED, text, PASSES)] = None


@functools.cache
def player() -> DrawPlayer:
    """This process's."""
    made = DrawPlayer()
    made.install(Patches("the ranks' draws"))
    return made
