"""Weighs a script's model as it is built, and stops a script that could not fit in memory beside its copies."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from paddle import nn

from suite.capture import groups, layers
from suite.capture.script.steps import ScriptWatch
from suite.capture.taps import Taps
from suite.devices import room
from suite.errors import UsageError
from suite.patches import Function
from suite.schema.case import Case
from suite.workloads import footprint


class MemoryGuard:
    def __init__(self, case: Case, watch: ScriptWatch, refuse: Callable[[str], NoReturn]) -> None:
        self._case, self._watch, self._refuse, self._room = case, watch, refuse, room.host()
        self._weights, self._training = 0, False

    def install(self, taps: Taps) -> None:
        @taps.patches.around(nn.Layer, "create_parameter")
        def _(create: Function, /, layer: nn.Layer, shape: list[int], *rest: Any, **options: Any) -> Any:
            if not taps.listening or self._training:
                return create(layer, shape, *rest, **options)
            count = math.prod(map(int, shape))
            self._require(self._case, self._weights + count, trained=0)
            if (made := create(layer, shape, *rest, **options)) is not None:
                self._add(count)
                weakref.finalize(made, self._add, -count)
            return made

    def _add(self, count: int) -> None:
        self._weights += count

    def backward(self) -> None:
        """By the first pass, the optimizers are known, and neither gradients nor their state take room yet."""
        if self._training or not (optimizers := dict(self._watch.inventory.optimizers)):
            return
        self._training, case = True, self._case
        owned = {id(each): each for made in optimizers.values() for each in made.parameters if layers.is_trained(each)}
        leanest = min((type(each).__name__ for each in optimizers), key=lambda name: footprint.STATES.get(name, 1))
        stage = 0 if self._watch.replicates_whole else 3  # any other wrapper may share everything out
        optimizer, strategy = replace(case.optimizer, name=leanest), replace(case.strategy, options={"stage": stage})
        trained = min(self._weights, sum(math.prod(each.shape) for each in owned.values()))
        self._require(replace(case, optimizer=optimizer, strategy=strategy), self._weights, trained)

    def _require(self, case: Case, weights: int, trained: int) -> None:
        """The counts are this rank's. Every other part of the model is taken to be as large."""
        mesh = groups.mesh()
        parts = mesh.size // mesh.shards
        size = footprint.Size(parts * weights, parts * trained, scripted=True)
        try:
            footprint.require_room(replace(case, mesh=mesh), size, self._room)
        except UsageError as error:
            self._refuse(str(error))
