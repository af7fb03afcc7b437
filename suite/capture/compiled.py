"""Reading the tensors of a model that `dist.to_static` has compiled."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from suite.capture import groups, layers
from suite.trace.kinds import Key, Kind
from suite.trace.placements import Placements
from suite.trace.steps import Local

UPDATES = {"pd_op.sgd_": 2, "pd_op.momentum_": 1, "pd_op.adam_": 1, "pd_op.adamw_": 1}
"""The operators that update a weight, which is their first operand, each with the number of its gradient."""


class Compiled:
    def __init__(self, model: Any, named: layers.Parameters) -> None:
        self._model = model
        self._kinds = {name: layers.kind(each) for name, each in named.items()}
        self._names = {each.name: name for name, each in named.items()}
        self._fetched: list[str] = []
        self._placements: dict[str, Placements] = {}

    def held(self) -> Local:
        """Weights come under the model's names, and optimizer state as `VARIABLE_SLOT_0`."""
        local = Local()
        for saved, tensor in self._model.state_dict().items():
            if key := self._key(saved):
                part, placements = groups.local(tensor)
                local.add(key, layers.array(part), placements)
                if key.kind is Kind.WEIGHT:
                    self._placements[key.name] = placements
        return local

    def _key(self, saved: str) -> Key | None:
        # A tied weight is saved under the last of its names, and known by the first.
        if name := self._names.get(self._model._structured_to_parameter_name.get(saved)):
            return Key(self._kinds[name], name)
        for variable, name in self._names.items():
            if state := re.fullmatch(rf"{re.escape(variable)}_(\w+)_\d+", saved):
                return Key(Kind.STATE, name, state[1])
        return None

    def fetch_gradients(self, clipped: bool) -> None:
        """Have each step give them too, as they are before clipping multiplies them."""
        for operator in self._model._engine.main_program.global_block().ops:
            if (number := UPDATES.get(operator.name())) is not None:
                gradient = operator.operand_source(number)
                self._fetched.append(self._names[operator.operand_source(0).name])
                source = gradient.get_defining_op().operand_source(0) if clipped else gradient
                self._model._fetch_value(source, f"gradient {self._fetched[-1]}")

    def gradients(self) -> Local:
        """Of the last step. Each lies as its weight does."""
        local = Local()
        for name in self._fetched:
            local.add(Key(Kind.GRADIENT, name), np.array(self._model.outs[f"gradient {name}"]), self._placements[name])
        return local
