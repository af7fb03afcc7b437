"""The calls, beside its loaders, through which a script takes in data: seeds, host arrays and a tensor's rows.

A rank writes down what passes through them, and a copy is given that. Both know a call by the lines that led to it,
and by its turn among the step's calls from there.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import pickle
import re
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from suite import callers
from suite.capture import layers
from suite.capture.clock import Clock
from suite.capture.script import generators
from suite.capture.taps import Taps
from suite.patches import Function
from suite.trace import nests
from suite.trace.arrays import Array
from suite.trace.steps import CallSite, Intake, Route

MOST_BYTES, MOST_CALLS = 2**28, 4096
"""Of one site in one step. More than that is a whole data set, a checkpoint or an evaluation, and no batch."""
DRAWING = "rand", "randn", "randint", "randperm", "uniform", "normal", "standard_normal"
CONVERTING = "to_tensor", "as_tensor", "asarray", "from_numpy", "assign"
LOSSES = re.compile("cross_entropy|.+_loss$|kl_div|square_error")
PICKING = "gather", "index_select", "slice"


class DataSources(ABC):
    def install(self, taps: Taps) -> None:
        self._taps = taps

        def tap(owner: Any, names: tuple[str, ...], handle: Function, *fixed: Any) -> None:
            for name in filter(vars(owner).__contains__, names):
                taps.patches.around(owner, name)(functools.partial(self._if_asked, functools.partial(handle, *fixed)))

        tap(paddle, CONVERTING, self._convert, 0)
        tap(paddle.Tensor, ("__init__", "set_value"), self._convert, 1)
        tap(paddle, PICKING, self._pick, False)
        tap(paddle.Tensor, ("__getitem__",), self._pick, True)
        for owner in paddle, paddle.Tensor:
            tap(owner, ("split", "chunk"), self._share)
        for name in filter(LOSSES.search, list(vars(nn.functional))):
            taps.patches.around(nn.functional, name)(self._score)
        tap(paddle, DRAWING, self._draw)
        tap(paddle.Tensor, ("__mul__", "__rmul__", "__truediv__"), self._scale)
        generators.tap_seeds(taps.patches, self._seed)

    @abstractmethod
    def passing(self, site: CallSite, own: Callable[[], Intake]) -> Any:
        """The value to use in place of the script's own, or None."""

    def _offer(self, route: Route, own: Callable[[], Intake]) -> Any:
        return self.passing(CallSite(route, callers.places()), own)

    def _if_asked(self, handle: Function, call: Function, /, *arguments: Any, **options: Any) -> Any:
        taps = self._taps
        if callers.is_users(sys._getframe(2)) and taps.listening and not taps.is_in("backward", "update"):
            return handle(call, *arguments, **options)
        # To the constructor of Paddle 2's tensors, an empty dict is keywords.
        return call(*arguments, **options) if options else call(*arguments)

    def _seed(self, seed: Any) -> Any:
        plain = isinstance(seed, numbers.Real | str | list | tuple | np.ndarray | np.random.SeedSequence)
        if not (plain and self._taps.listening and callers.nearest("random")):
            return None
        given = self._offer("seed", lambda: Intake(np.frombuffer(pickle.dumps(seed), np.uint8)))
        return None if given is None else pickle.loads(given.tobytes())

    def _convert(self, at: int, call: Function, /, *arguments: Any, **options: Any) -> Any:
        key = next((name for name in ("data", "value", "x") if name in options), None)
        data = options[key] if key else arguments[at] if len(arguments) > at else None
        if isinstance(next(nests.leaves(data), None), numbers.Number | np.bool_ | np.ndarray):
            values = np.asarray(data)
            if values.dtype != object:
                route: Route = "array" if values.size > 1 or (isinstance(data, np.ndarray) and data.ndim) else "number"
                given = self._offer(route, lambda: Intake(values.copy(), generators.save()))
                if given is not None:
                    given = given.copy() if isinstance(data, np.ndarray) else given.tolist()
                    options |= {key: given} if key else {}
                    arguments = arguments if key else (*arguments[:at], given, *arguments[at + 1 :])
        return call(*arguments, **options)

    def _pick(self, indexing: bool, call: Function, /, *arguments: Any, **options: Any) -> Any:
        """Inside a model, a part of a tensor is no batch: it may be a rank's share of the heads or of the sequence."""
        picked, whole = call(*arguments, **options), arguments[0] if arguments else options.get("x", ())
        if self._taps.is_in("forward") or not (_is_data(whole) and picked._is_initialized()):
            return picked
        rows = _rows(arguments[1], len(whole)) if indexing else np.zeros(0, int)
        if rows is None:
            return picked
        given = self._offer("rows", lambda: Intake(layers.array(picked), rows=rows, length=len(whole)))
        if isinstance(given, list):  # other rows
            return call(whole, (given, *arguments[1][1:]) if isinstance(arguments[1], tuple) else given)
        return picked if given is None else layers.like(given.copy(), picked)

    def _share(self, call: Function, /, *arguments: Any, **options: Any) -> Any:
        """Of as many pieces as there are ranks, each takes its own."""
        pieces = call(*arguments, **options)
        if len(pieces) != dist.get_world_size() or self._taps.is_in("forward") or not _is_data(pieces[0]):
            return pieces
        own = pieces[dist.get_rank()]
        given = self._offer("rows", lambda: Intake(layers.array(own), rows=np.zeros(0, int)))
        return pieces if given is None else [layers.like(given.copy(), own)]

    def _score(self, call: Function, /, *arguments: Any, **options: Any) -> Any:
        """The last resort, for labels that came by no other way."""

        def labels(leaf: Any) -> Any:
            given = self._offer("labels", lambda: Intake(layers.array(leaf))) if _is_data(leaf) else None
            return leaf if given is None else layers.like(given.copy(), leaf)

        if self._taps.listening and paddle.is_grad_enabled() and not self._taps.is_in("backward"):
            arguments, options = tuple(map(labels, arguments)), {key: labels(each) for key, each in options.items()}
        return call(*arguments, **options)

    def _draw(self, call: Function, /, *arguments: Any, **options: Any) -> Any:
        if not self._taps.is_in("forward"):
            self._offer("draw", lambda: Intake(np.zeros(0), generators.save()))
        return call(*arguments, **options)

    def _scale(self, call: Function, /, tensor: paddle.Tensor, factor: Any) -> Any:
        if isinstance(factor, numbers.Real) and not (tensor.stop_gradient or self._taps.is_in("forward")):
            self._offer("number", lambda: Intake(np.array(factor)))
        return call(tensor, factor)


def _is_data(value: Any) -> bool:
    plain = isinstance(value, paddle.Tensor) and value.stop_gradient and value.is_dense()
    return plain and value.ndim > 0 and value._is_initialized()


def _rows(index: Any, length: int) -> Array | None:
    """Those that an index picks along the first axis. None for all of them, or for a mask."""
    first = index[0] if isinstance(index, tuple) and index else index
    if isinstance(first, slice):
        return None if first == slice(None) else np.arange(*first.indices(length))
    with contextlib.suppress(ValueError, TypeError):  # such as a list of slices
        if (rows := np.asarray(first)).dtype.kind in "iu":
            return rows.reshape(-1)
    return None


class SourceRecorder(DataSources):
    def __init__(self, clock: Clock) -> None:
        self._clock, self._bytes = clock, Counter[CallSite]()
        self._taken: dict[CallSite, list[Intake]] = {}
        self._at_result: Counter[CallSite] | None = None
        self._has_stepped = False
        self._training: set[CallSite] = set()
        """The sites of the steps that followed no evaluation, if there has been one."""

    def passing(self, site: CallSite, own: Callable[[], Intake]) -> None:
        if self._bytes[site] <= MOST_BYTES:
            with self._clock.paused():
                self._taken.setdefault(site, []).append(intake := own())
            self._bytes[site] += max(intake.values.nbytes, MOST_BYTES // MOST_CALLS)
            if self._bytes[site] > MOST_BYTES:
                del self._taken[site]

    def note_result(self) -> None:
        self._at_result = self._bytes.copy()

    def evaluations_own(self, reported: bool) -> frozenset[CallSite]:
        """The step's sites that are new, and that it was done with when an evaluation reported its last number."""
        then, self._at_result = self._at_result, None
        if then is None or not reported:
            self._training |= self._bytes.keys()
            self._has_stepped = True
        done = {site for site, taken in (then or {}).items() if taken == self._bytes[site]}
        return frozenset(done - self._training if self._has_stepped else ())

    def take_step(self) -> dict[CallSite, list[Intake]]:
        taken, self._taken, self._bytes = self._taken, {}, Counter()
        return taken
