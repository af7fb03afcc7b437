"""Which mode a script's layers are in: when they train, and when they do not."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import nn

from suite.capture import layers
from suite.capture.script.habits.journal import Journal
from suite.patches import Function
from suite.schema.habits import EvalMode, NormPass
from suite.trace.digests import digest

NORMS = nn.layer.norm._BatchNormBase, nn.BatchNorm
RATES = "p", "dropout", "drop_prob", "dropout_rate", "dropout_prob"


def _is_norm(layer: nn.Layer) -> bool:
    return isinstance(layer, NORMS) and not layer._use_global_stats and layer._momentum < 1


def _changed_by_mode(layer: nn.Layer) -> str:
    rates = (vars(layer).get(name) for name in RATES)
    asks = "training" in getattr(getattr(type(layer).forward, "__code__", None), "co_names", ())
    drops = asks and any(isinstance(rate, float) and 0 < rate < 1 for rate in rates)
    return "dropout" if drops else "batch norm" * _is_norm(layer)


@dataclass
class Switch:
    """A call of `eval`."""

    line: str
    layers: int
    evaluated: bool = False


class LayerModes:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._switches: WeakKeyDictionary[nn.Layer, Switch] = WeakKeyDictionary()
        self._ran: WeakKeyDictionary[nn.Layer, bool] = WeakKeyDictionary()
        """Those called with gradients since their last update, and whether ever in train mode."""
        self._trained: WeakKeyDictionary[nn.Layer, bool] = WeakKeyDictionary()
        """The same for that update."""
        self._updates: WeakKeyDictionary[nn.Layer, int] = WeakKeyDictionary()
        self._noisy: WeakKeyDictionary[nn.Layer, bool] = WeakKeyDictionary()
        """By network, whether the passes of its last update drew random numbers."""
        self._passes: list[tuple[NormPass, bool]] = []
        """Since the last batch or backward pass, each with whether it kept gradients."""

    def install(self) -> None:
        @self._journal.patches.around(nn.Layer, "eval")
        @self._journal.patches.around(nn.Layer, "train")
        def _(switch: Function, layer: nn.Layer, /, *arguments: Any, **options: Any) -> Any:
            if not self._journal.listening:
                return switch(layer, *arguments, **options)
            before = {each: each.training for each in layer.sublayers(True)}
            result = switch(layer, *arguments, **options)
            if not layer.training:
                self._switched(before, Switch(self._journal.here()[1], len(before)))
            return result

    def _switched(self, was_training: dict[nn.Layer, bool], switch: Switch) -> None:
        for layer, training in was_training.items():
            earlier = self._switches.pop(layer, None)
            if training or (earlier and earlier.layers >= switch.layers):  # else it is a part that was frozen
                self._switches[layer] = switch

    def is_trained(self, layer: nn.Layer) -> bool:
        return any(each in self._updates for each in (layer, *layer.children()))

    @contextlib.contextmanager
    def forward(self, layer: nn.Layer, may_evaluate: bool) -> Iterator[None]:
        """A pass that keeps gradients `may_evaluate` if its batch is from a loader that has not trained."""
        parts, gradients = layer.sublayers(True), paddle.is_grad_enabled()
        for each in parts:
            if gradients:
                self._ran[each] = each.training or self._ran.get(each, False)
            elif each in self._switches:
                self._switches[each].evaluated = True
        norms = [each for each in parts if each.training and _is_norm(each)] if may_evaluate or not gradients else []
        before = self._statistics(norms)
        yield
        if self._statistics(norms) != before:
            fact = NormPass(*self._journal.here(), self._updates.get(norms[0], 0), None)
            self._journal.add(self._passes, (fact, gradients))

    def _statistics(self, norms: list[nn.Layer]) -> str:
        means = [each._mean for each in norms if each._mean.is_dense() and each._mean._is_initialized()]
        with self._journal.clock.paused() if means else contextlib.nullcontext():
            return digest(*map(layers.array, means))

    def settle(self, traversal: int | None = None) -> None:
        """`traversal` has given another batch, with no backward pass since its last."""
        passes, self._passes = self._passes, []
        idle = (fact for fact, gradients in passes if traversal is not None or not gradients)
        self._journal.add(self._journal.conduct.norm_passes, *(replace(each, traversal=traversal) for each in idle))

    def update(self, network: nn.Layer, drew: bool) -> None:
        for each in network.sublayers(True):
            self._updates[each] = self._updates.get(each, 0) + 1
        ran = {each: self._ran.pop(each) for each in network.sublayers(True) if each in self._ran}
        newly = [each for each in ran if not ran[each] and self._trained.get(each, True) and each in self._switches]
        changed = [(each, what) for each in newly if (what := _changed_by_mode(each))]
        whole = not any(ran.values())
        if newly and whole and not changed and self._noisy.get(network) and not drew:
            changed = [(newly[0], "noise")]
        sizes = (math.prod(each.shape) * (-1) ** layers.is_trained(each) for each in network.parameters())
        frozen = bool(changed) and sum(sizes) > 0
        for layer, what in changed:
            switch, was_training = self._switches[layer], layer in self._trained
            fact = EvalMode(self._journal.step(), switch.line, what, whole, was_training, switch.evaluated, frozen)
            self._journal.add(self._journal.conduct.eval_modes, fact)
        self._trained.update(ran)
        self._noisy[network] = drew
