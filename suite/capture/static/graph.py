"""What a program trains, read off the clone of it that an executor is about to compile.

A run leaves only persistable variables behind. So operators are added that keep the loss, the gradients and dropout's
masks in such variables and, in a copy of the script, that take the ranks' from others.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, ...]
UPDATED = "suite.updated"
COLLECTIVE = re.compile(r"all_?(reduce|gather|to_?all)|reduce_?scatter|sync_batch_norm")
RANDOM = re.compile(r"rand(om|int|perm)|^uniform|gaussian|bernoulli|multinomial|poisson|rrelu|gumbel|dropout$|^rnn_?$")
PIECES = "the program updates {}, which is no whole weight, as when it fuses or shards them. Turn that off"
SPARSE = "the gradient of {} is sparse, which a static program does not show. Make it dense"
TWICE = "one run of the program updates {} twice. Give each update a run of its own"


def kept(name: str) -> str:
    return f"suite.kept.{name}"


def given(name: str) -> str:
    return f"suite.given.{name}"


@dataclass
class Port:
    """A value of the program, as one operator finds or leaves it."""

    operator: Any
    value: Any


@dataclass
class Update:
    gradient: Port
    """As the optimizer receives it, before it clips or decays."""
    operands: list[str]
    """The persistable variables of the operator that updates."""


@dataclass
class Graph(ABC):
    """A subclass fills in the fields from a program of its IR."""

    updates: dict[str, Update] = field(default_factory=dict)
    """By weight."""
    tensors: list[str] = field(default_factory=list)
    """The model's variables, trained or not."""
    rates: list[str] = field(default_factory=list)
    fed: dict[str, Shape] = field(default_factory=dict)
    """As they are declared: -1 is any length."""
    unused: set[str] = field(default_factory=set)
    """Of those. The Engine feeds every stage everything."""
    backward: bool = False
    losses: dict[str, Port] = field(default_factory=dict)
    """Those that are computed: pruning drops one that is not fetched."""
    masks: dict[str, Port] = field(default_factory=dict)
    forward: list[str] = field(default_factory=list)
    """The kinds of the operators ahead of the backward pass, except those in `masks`."""
    conditional: bool = False
    """Only some runs update, as under gradient merge."""
    micro_batches: int = 1
    """How many the executor cuts each feed into. `fed` has the shapes of one."""
    wire: str | None = None
    obstacle: str = ""
    """Why no copy of the script can take its step."""
    added: dict[str, str] = field(default_factory=dict)
    """The variables that were added, with their dtypes."""

    @property
    def collective(self) -> str:
        return next(filter(COLLECTIVE.search, self.forward), "")

    @property
    def draws(self) -> bool:
        """Other random numbers than those of `masks`."""
        return any(map(RANDOM.search, self.forward))

    def state(self, weight: str) -> dict[str, str]:
        """By slot. Paddle calls each `WEIGHT_SLOT_0`."""
        found = (re.fullmatch(rf"{re.escape(weight)}_(\w+)_\d+", name) for name in self.updates[weight].operands)
        return {each[1]: each[0] for each in found if each}

    def add_update(self, weight: str, update: Update, whole: bool, sparse: bool) -> None:
        if whole and not sparse and weight not in self.updates:
            self.updates[weight] = update
        else:
            self.obstacle = (PIECES if not whole else SPARSE if sparse else TWICE).format(weight)

    def instrument(self, verifying: bool, steered: bool) -> None:
        """A launch that is only timed needs to know no more than which runs update."""
        if self.conditional:
            self._mark(next(iter(self.updates.values())).gradient)
        if not verifying:
            return
        for name, port in self.losses.items():
            self._keep(port, kept(name))
        for name, port in self.masks.items():
            self._mask(port, given(name)) if steered else self._keep(port, kept(name), after=True)
        for name, update in self.updates.items():
            self._keep(update.gradient, kept(name), instead=given(name) if steered else None)

    @abstractmethod
    def _mark(self, port: Port) -> None:
        """Set `UPDATED` to one there."""

    @abstractmethod
    def _keep(self, port: Port, name: str, after: bool = False, instead: str | None = None) -> None:
        """Copy the value to a variable. With `instead`, the program goes on with that variable's."""

    @abstractmethod
    def _mask(self, port: Port, name: str) -> None:
        """Have this dropout use that variable as its mask."""


def survivors(probability: float, mode: str) -> float:
    """What dropout multiplies by, beside its mask."""
    return 1 / (1 - probability) if mode == "upscale_in_train" and probability < 1 else 1.0
