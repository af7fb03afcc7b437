"""Notes what a rank draws, so that the reference can be given the same. The rank's own numbers stay as they were."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import paddle
from paddle.distributed.fleet import meta_parallel

from suite.capture import layers
from suite.capture.random_kernels import Dropout, Fused, RandomTaps, output
from suite.devices import generator
from suite.devices.attention import Attention
from suite.patches import Function, Patches
from suite.schema.record import Effect, Note
from suite.trace.steps import OUTSIDE, Draw

REDRAWN = Note(
    Effect.REMARK,
    "A recomputed pass drew other random numbers than its first pass: is preserve_rng_state off?",
    ("gradients",),
)


class DrawRecorder(RandomTaps[Draw]):
    def __init__(self, note: Callable[[Note], None]) -> None:
        super().__init__()
        self._note = note
        self._draws: list[Draw] = []
        self._passes: Counter[int] = Counter()
        """How many micro-batches each chunk of a pipeline has begun."""
        self._chunk = OUTSIDE
        self.cut: int | None = None
        """For a program that knows along which axis its activations are cut. Shapes alone may not tell."""

    def take(self) -> tuple[Draw, ...]:
        """Those made since the last call, in order."""
        taken, self._draws, self._passes, self._chunk = tuple(self._draws), [], Counter(), OUTSIDE
        return taken

    def install(self, patches: Patches) -> None:
        super().install(patches)

        @patches.around(meta_parallel.PipelineLayer, "forward")
        def _(forward: Function, /, layer: Any, input: Any, chunk_id: int | None = None, **options: Any) -> Any:
            # The mark outlasts the call, since the loss that follows belongs to the same micro-batch.
            self._chunk = chunk_id or 0
            self._passes[self._chunk] += 1
            return forward(layer, input, chunk_id, **options)

        patches.after(paddle.autograd, "backward")(lambda: setattr(self, "_chunk", OUTSIDE))

    def dropout(self, call: Dropout) -> Any:
        # The kernel keeps its mask to itself, and its output hides it wherever the input is zero.
        if not call.x.is_dist():
            with generator.kept():
                self._add(Draw.of("dropout", layers.array(output(call.run(paddle.ones_like(call.x)))) != 0))
        return call.run(call.x)

    def drawn(self, kernel: str, run: Callable[[], paddle.Tensor]) -> paddle.Tensor:
        result = run()
        if not result.is_dist():
            self._add(Draw.of(kernel, layers.array(result)))
        return result

    def fused(self, call: Fused) -> Any:
        if source := call.source():
            self._add(Draw(call.name, call.shape, "state", source))
        return call.run()

    def attended(self, call: Attention) -> Any:
        self._add(Draw.of("dropout", call.kept()))
        return call.run()

    def chosen(self, scores: paddle.Tensor, axis: int, best: Any) -> Any:
        self._add(Draw.of("topk", layers.array(best[1])))
        return best

    def _add(self, draw: Draw) -> None:
        def first_time() -> Draw:
            micro_batch = self._passes[0] if self._chunk == OUTSIDE else self._passes[self._chunk] - 1
            self._draws.append(replace(draw, micro_batch=micro_batch, chunk=self._chunk, cut=self.cut))
            return draw

        if self.item(first_time) != draw:
            self._note(REDRAWN)
