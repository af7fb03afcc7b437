"""Taps on the kernels that draw random numbers, and on the passes that are recomputed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import paddle

from suite import callers
from suite.capture.taps import Hooks
from suite.patches import Function, Patches

VALUES = (
    *("gaussian", "uniform", "randint", "bernoulli", "randperm", "multinomial", "poisson", "binomial", "dirichlet"),
    *("standard_gamma", "gaussian_inplace_", "uniform_inplace_", "exponential_"),
)
"""Their result is the draw."""
FUSED: dict[str, Callable[..., bool]] = {
    "rnn": lambda *arguments: arguments[5] > 0 and arguments[9] > 1 and not arguments[12],
    "rrelu": lambda *arguments: not arguments[3],
    "gumbel_softmax": lambda *arguments: True,
}
"""They use their draw without showing it. Each with the test of whether a call draws."""
Item = TypeVar("Item")


@contextlib.contextmanager
def generator_kept() -> Iterator[None]:
    state = paddle.get_rng_state()
    try:
        yield
    finally:
        paddle.set_rng_state(state)


@dataclass(frozen=True)
class Dropout:
    """One call of the kernel, through either of Paddle's two interfaces."""

    x: paddle.Tensor
    rate: float
    upscales: bool
    run: Callable[[paddle.Tensor], Any]
    """The same call on another input. Some interfaces give the output first in a tuple."""
    cast: Callable[[], paddle.Tensor]
    """`x` in the precision in which mixed precision gives it to the kernel."""


def output(result: Any) -> paddle.Tensor:
    return result[0] if isinstance(result, tuple | list) else result


def _initialising() -> bool:
    """Such draws only make weights, and the reference is given those."""
    return any(
        callers.module_of(frame).startswith("paddle.nn.initializer")
        or (frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), paddle.nn.Layer))
        for frame in callers.outwards()
    )


class RandomTaps(Hooks, ABC, Generic[Item]):
    """A subclass says what becomes of each draw, and leaves an `Item` for the pass that recomputes it."""

    def __init__(self) -> None:
        super().__init__()
        self._first_passes: list[list[Item]] = []
        self._repeating: Iterator[Item] | None = None

    @abstractmethod
    def dropout(self, call: Dropout) -> Any: ...

    @abstractmethod
    def drawn(self, kernel: str, run: Callable[[], paddle.Tensor]) -> paddle.Tensor: ...

    @abstractmethod
    def fused(self, kernel: str, x: paddle.Tensor, run: Callable[[], Any]) -> Any: ...

    @abstractmethod
    def chosen(self, scores: paddle.Tensor, axis: int, best: Any) -> Any:
        """`best` is the values and indices that `topk` gave. They are not random, but rounding decides a tie."""

    def item(self, fresh: Callable[[], Item]) -> Item:
        """That of this draw: a fresh one or, in a recomputed pass, the one that the first pass had."""
        earlier = [] if self._repeating is None else list(itertools.islice(self._repeating, 1))
        item = earlier[0] if earlier else fresh()
        for first_pass in self._first_passes:
            first_pass.append(item)
        return item

    def install(self, patches: Patches) -> None:
        kernels = paddle._C_ops
        for name in filter(vars(kernels).__contains__, VALUES):
            patches.around(kernels, name)(functools.partial(self._drawn, name))
        for name in filter(vars(kernels).__contains__, FUSED):
            patches.around(kernels, name)(functools.partial(self._fused, name))
        patches.around(kernels, "topk")(self._chosen)
        kernel = kernels.dropout
        for name in filter(vars(kernels).__contains__, ["dropout", "dropout_"]):
            patches.around(kernels, name)(functools.partial(self._dropout, kernel))
        if hasattr(paddle._legacy_C_ops, "dropout"):
            patches.around(paddle._legacy_C_ops, "dropout")(functools.partial(self._legacy_dropout, kernel))
        plain, hybrid = (
            importlib.import_module(f"paddle.distributed.fleet.recompute.{name}")
            for name in ("recompute", "recompute_hybrid")
        )
        patches.around(plain, "_recompute_without_reentrant")(self._recompute)
        for layer in plain.RecomputeFunction, hybrid._HPRecomputeFunction:
            patches.around(layer, "apply")(self._recompute)

    def _drawn(self, name: str, kernel: Function, /, *arguments: Any, **options: Any) -> Any:
        run = functools.partial(kernel, *arguments, **options)
        return self.drawn(name, run) if self.listening and not _initialising() else run()

    def _chosen(self, kernel: Function, /, scores: Any, k: Any, axis: int, *rest: Any, **options: Any) -> Any:
        best = kernel(scores, k, axis, *rest, **options)
        watched = self.listening and scores.ndim and scores.is_floating_point() and not scores.is_dist()
        return self.chosen(scores, axis, best) if watched and options.get("out") is None else best

    def _fused(self, name: str, kernel: Function, /, *arguments: Any) -> Any:
        run = functools.partial(kernel, *arguments)
        return self.fused(name, arguments[0], run) if self.listening and FUSED[name](*arguments) else run()

    def _dropout(self, plain: Function, kernel: Function, /, x: Any, *rest: Any) -> Any:
        _, rate, is_test, mode = rest[:4]
        return self._masked(plain, x, rate, is_test, mode, lambda given: kernel(given, *rest))

    def _legacy_dropout(self, plain: Function, kernel: Function, /, x: Any, *rest: Any) -> Any:
        named = dict(zip(rest[::2], rest[1::2], strict=True))
        rate, is_test, mode = named["dropout_prob"], named["is_test"], named["dropout_implementation"]
        return self._masked(plain, x, rate, is_test, mode, lambda given: kernel(given, *rest))

    def _masked(self, plain: Function, x: Any, rate: Any, is_test: bool, mode: str, run: Function) -> Any:
        if is_test or not self.listening:
            return run(x)

        def cast() -> paddle.Tensor:
            return output(plain(x, None, 0.0, True, "upscale_in_train", 0, False))

        return self.dropout(Dropout(x, float(rate), mode == "upscale_in_train", run, cast))

    def _recompute(self, recompute: Function, /, function: Function, *arguments: Any, **options: Any) -> Any:
        first_pass: list[Item] | None = None

        def repeatable(*inputs: Any, **keywords: Any) -> Any:
            nonlocal first_pass
            outer = self._first_passes, self._repeating
            if first_pass is None:
                first_pass = []
                self._first_passes = [*self._first_passes, first_pass]
            else:
                self._first_passes, self._repeating = [], iter(first_pass)
            try:
                return function(*inputs, **keywords)
            finally:
                self._first_passes, self._repeating = outer

        return recompute(repeatable if self.listening else function, *arguments, **options)
