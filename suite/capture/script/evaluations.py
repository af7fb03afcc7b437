"""Follows a script's evaluations, on a rank and in a copy alike: what its model gave, and what it then reported.

An evaluation lasts from a forward pass that trains nothing until the next that does.
"""

from __future__ import annotations

import contextlib
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import nn

from suite import callers, redaction
from suite.capture import flight_recorder
from suite.capture.holdings import Holdings
from suite.capture.inventory import Inventory
from suite.capture.script.loaders import ITERATORS
from suite.capture.script.observations import arrays, holders, output_hook
from suite.capture.script.outlets import OutletListener, plain_numbers
from suite.capture.script.sources import LOSSES
from suite.capture.taps import Taps
from suite.devices import generator
from suite.patches import Function
from suite.trace import nests, reported
from suite.trace.arrays import Array
from suite.trace.reported import Reported
from suite.trace.steps import Evaluated

MOST_NUMBERS, MOST_WEIGHTS = 100, 4
"""Between two updates: the numbers that are kept, and the sets of weights, such as the model's and their average."""
CORNER = 4
MESSENGERS = re.compile(r"(^|/)(\w*log(ger|ging)?s?|tqdm|progress\w*|rich|colorama|loguru|visualdl|mlflow)(/|\.py)")
"""Code that only passes on what another line reports."""


def trains(layer: nn.Layer | None) -> bool:
    return paddle.is_grad_enabled() and (layer is None or layer.training)


class EvaluationWatch(OutletListener):
    def __init__(self, inventory: Inventory, at_weights: Callable[[int], None], at_result: Callable[[], None]) -> None:
        """`at_weights` is called, with its number, before the first pass with each set of weights."""
        self._inventory, self._at_weights, self._at_result = inventory, at_weights, at_result
        self._trained_on: Array | None = None
        self._trained: frozenset[str] = frozenset()
        self._next_step()

    def _next_step(self) -> None:
        self._found, self._rows = Evaluated(), dict[int, list[Array]]()
        self._reported: dict[int, int] | None = None
        """By layer, how many of its passes came before the last number."""
        self._open = self._has_trained = self._awaits_backward = False
        self._weights: list[bytes] = []
        self._loader: weakref.ref[Any] | None = None
        """The iterator that last gave a batch."""
        self._loop: object = None
        """What brought the last pass about: that iterator, or else the lines that led to the pass."""
        self._pending: list[Reported] = []
        """What has been reported since. If the loop goes on, it was only progress."""
        self._running: set[str] = set()
        """The names of such numbers."""
        self._totals: dict[int, list[Reported]] = {}
        """By the id of each metric that the evaluation has updated, what it last gave."""
        self._scores: dict[object, list[Any]] = {}
        """By line, the last two values of a loss function."""
        self._with_gradients, self._collectives = False, Counter[str]()

    def install(self, taps: Taps) -> None:
        def advance(take: Function, iterator: Any) -> Any:
            if not taps.listening:
                return take(iterator)
            self._settle(progress=self._loop == weakref.ref(iterator))
            self._loader = None
            batch = take(iterator)
            self._loader = weakref.ref(iterator)
            return batch

        def score(original: Function, /, *arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            if self._open and taps.listening and not taps.is_in("backward"):
                self._scored(result)
            return result

        for kind in ITERATORS:
            taps.patches.around(kind, "__next__")(advance)
        for name in filter(LOSSES.search, list(vars(nn.functional))):
            taps.patches.around(nn.functional, name)(score)

    @contextlib.contextmanager
    def forward(self, layer: nn.Layer, inputs: Any) -> Iterator[None]:
        if not (self._inventory.optimizers and next(iter(layer.parameters()), None) is not None):  # such as a loss
            yield
            return
        given = _by_sample(next((each for each in arrays(inputs) if each.ndim and len(each)), None))
        if trains(layer):
            self._close()
            self._trained_on, self._has_trained, self._awaits_backward = given, True, True
        # A teacher's pass within a step, or a second look at the batch that has just trained, is no evaluation.
        if self._awaits_backward or (given is not None and np.array_equal(given, self._trained_on)):  # type: ignore[arg-type]
            yield
            return
        self._begin_pass()
        rows, state = self._rows.setdefault(id(layer), []), generator.position()

        def look(output: Any) -> None:
            if given is not None:
                own = _corner(output, len(given))
                rows.append(own if own is not None else given if generator.position() == state else given * np.nan)

        with output_hook(layer, look):
            yield

    def _begin_pass(self) -> None:
        loop = self._loader or callers.places()
        self._settle(progress=loop == self._loop and not self._loader)
        if not self._open:
            self._open, self._collectives = True, flight_recorder.begun.copy()
        self._loop, self._with_gradients = loop, paddle.is_grad_enabled()
        if not self._has_trained and len(self._weights) < MOST_WEIGHTS and self._weights[-1:] != [self._sign()]:
            self._at_weights(len(self._weights))
            self._weights.append(self._sign())
            self._trained = frozenset(self._inventory.trained())

    def _sign(self) -> bytes:
        """The smallest weight stands for all: it changes when an average is swapped in."""
        named = sorted(self._inventory.trained().items(), key=lambda pair: math.prod(pair[1].shape))
        return b"".join(each.tobytes() for each in Holdings(self._inventory).values(dict(named[:1])).arrays.values())

    def backward(self) -> None:
        if self._with_gradients:  # it trains in evaluation mode
            self._pending.clear()
        self._close()
        self._has_trained, self._awaits_backward = True, False

    def _close(self) -> None:
        if self._open:
            self._settle(progress=False)
            self._found.numbers += (number for total in self._totals.values() for number in total)
            self._found.collectives |= set(flight_recorder.begun - self._collectives)
        self._open = self._with_gradients = False
        self._loader, self._loop, self._totals, self._scores = None, None, {}, {}

    def _settle(self, progress: bool) -> None:
        pending, self._pending = self._pending, []
        self._found.numbers += [] if progress else pending
        self._running |= {each.name for each in pending if progress}
        del self._found.numbers[MOST_NUMBERS:]

    def _scored(self, result: Any) -> None:
        """`paddle.Model` gives its last batch's loss, however many there are."""
        for values in filter(np.size, arrays(result)):
            scores = self._scores.setdefault(callers.line(), [])
            by_batch = any(frame.f_code.co_name == "eval_batch" for frame in callers.stack())
            scores[:] = math.inf if by_batch else scores[-1] if scores else None, float(values.mean())

    def _is_something_else(self, number: Reported) -> bool:
        """The last batch's loss, or a learning rate that is not called one."""
        others = [last for earlier, last in self._scores.values() if earlier not in (None, last)]
        if number.kind == "other":
            others += [each.get_lr() for each in self._inventory.optimizers if hasattr(each, "_learning_rate")]
        return any(math.isclose(number.value, each, rel_tol=1e-6, abs_tol=number.unit * 0.51) for each in others)

    def _placed(self, numbers: list[Reported]) -> list[Reported]:
        if not (numbers := [each for each in numbers if not self._is_something_else(each)]):
            return []
        self._reported = {layer: len(rows) for layer, rows in self._rows.items()}
        self._at_result()
        frames = list(callers.stack())
        own = (each for each in frames if not MESSENGERS.search(each.f_code.co_filename[-60:]))
        line = callers.place(next(own, frames[0])) if frames else ""
        return [replace(each, line=line) for each in numbers]

    def _report(self, numbers: list[Reported]) -> None:
        if self._open:
            for each in self._placed(numbers):  # a bar is drawn once more when its loop has ended
                runs = each.drawn and each.name in self._running
                self._pending.append(replace(each, partial="named") if runs else each)
            del self._pending[:-MOST_NUMBERS]

    def wrote(self, text: str) -> None:
        if any(self._open or each.kind == "measure" for each in reported.in_text(text)):
            numbers = list(reported.in_text(redaction.redacted(text)))
            self._report(numbers)
            self._found.aside += [each for each in numbers if each.kind == "measure" and not self._open]
            del self._found.aside[MOST_NUMBERS:]

    def logged(self, name: str, value: Any) -> None:
        self._report(list(reported.under(name, value)))

    def saved(self, obj: Any, path: Any) -> None:
        self._report([each for key, value in plain_numbers(obj) for each in reported.under(key, value)])

    def updated(self, metric: Any, given: Any) -> None:
        if self._open:
            self._totals.setdefault(id(metric), [])

    def measured(self, label: str, result: Any, metric: Any) -> None:
        """A rank's metric may be a part that the script goes on to reduce."""
        if not self._open or (metric is not None and id(metric) not in self._totals):
            return
        values = [each for each in (*nests.leaves(result),) if isinstance(each, float | np.floating)]
        values += [float(each.item()) for each in arrays(result) if each.size == 1]
        numbers = [Reported(label, float(each), 0.0, "measure", "heading", "likely") for each in values]
        if metric is None:
            self._scored(result)
            self._report(numbers)
        else:
            self._totals[id(metric)] = self._placed(numbers[:MOST_NUMBERS])

    def take_step(self) -> Evaluated:
        self._close()
        found, counts = self._found, self._reported if self._found.numbers else None
        kept = [own for layer, rows in self._rows.items() if (own := rows[: counts.get(layer, 0) if counts else None])]
        found.rows, found.batches = list(map(np.concatenate, kept)), len(kept[0]) if kept else 0
        found.weights, found.trained = len(self._weights), self._trained

        self._next_step()
        return found


def _by_sample(values: Array | None) -> Array | None:
    if values is None or values.dtype.kind not in "biuf":
        return None
    return values.reshape(len(values), -1).sum(1, dtype=np.float64)


def _corner(output: Any, samples: int) -> Array | None:
    """One number for each sample, from the start of each axis, which padding does not reach."""
    fitting = [each for each in holders(output) if tuple(each.shape[:1]) == (samples,)]
    if (values := next((each for each in arrays(fitting) if each.dtype.kind == "f"), None)) is None:
        return None
    corner = values[(slice(None), *[slice(CORNER)] * (values.ndim - 1))].reshape(samples, -1)
    return corner.astype(np.float64) @ np.cos(np.arange(corner.shape[1]))
