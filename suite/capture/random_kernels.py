"""Taps on the kernels that draw random numbers, and on the passes that are recomputed."""

from __future__ import annotations

import functools
import importlib
import itertools
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import paddle

from suite import callers
from suite.capture.taps import Hooks
from suite.devices import attention, cuda, generator
from suite.devices.attention import Attention
from suite.patches import Function, Patches

VALUES = (
    *("gaussian", "uniform", "randint", "bernoulli", "randperm", "multinomial", "poisson", "binomial", "dirichlet"),
    *("standard_gamma", "gaussian_inplace_", "uniform_inplace_", "exponential_"),
)
"""Their result is the draw."""


def _drops(rate: int, testing: int) -> Callable[..., bool]:
    """From the positions of those two arguments."""
    return lambda *arguments: arguments[rate] > 0 and not arguments[testing]


FUSED: dict[str, Callable[..., bool]] = {
    "rnn": lambda *arguments: arguments[5] > 0 and arguments[9] > 1 and not arguments[12],
    "rrelu": lambda *arguments: not arguments[3],
    "gumbel_softmax": lambda *arguments: True,
    "flash_attn_qkvpacked": _drops(3, 6),
    "flash_attn_unpadded": _drops(10, 13),
    "flash_attn_varlen_qkvpacked": _drops(8, 11),
    "fused_bias_dropout_residual_layer_norm": _drops(5, 6),
    "fused_dot_product_attention": lambda *arguments: arguments[7] > 0 and arguments[8],
    "fused_dropout_add": _drops(3, 4),
}
"""They use their draw without showing it. Each with the test of whether a call draws."""
RNN_SEED = 11
T = TypeVar("T")


@dataclass(frozen=True)
class Fused:
    """One call of such a kernel."""

    name: str
    kernel: Function
    arguments: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.arguments[0].shape)

    def source(self) -> bytes | None:
        """What its draw will follow from. None if that cannot be saved."""
        place = self.arguments[0].place
        with generator.kept():  # cuDNN's seed comes from a part of the generator that Paddle 2 does not pickle
            seed = cuda.rnn_seed(place) if self.name == "rnn" else None
        whole = generator.IS_SAVED_WHOLE or place.is_gpu_place()
        return pickle.dumps((_kind_of_device(), seed, generator.state())) if whole else None

    def run(self) -> Any:
        return self.kernel(*self.arguments)

    def repeated(self, source: bytes) -> Any:
        """None on another kind of device, which would draw other numbers."""
        kind, seed, state = pickle.loads(source)
        if kind != _kind_of_device():
            return None
        arguments = list(self.arguments)
        with generator.kept():
            if seed:
                arguments[RNN_SEED] = arguments[RNN_SEED] or seed
            else:
                generator.restore(state)
            return self.kernel(*arguments)


def _kind_of_device() -> str:
    return paddle.get_device().partition(":")[0]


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


class RandomTaps(Hooks, ABC, Generic[T]):
    """A subclass says what becomes of each draw, and leaves a `T` for the pass that recomputes it."""

    def __init__(self) -> None:
        super().__init__()
        self._first_passes: list[list[T]] = []
        self._repeating: Iterator[T] | None = None

    @abstractmethod
    def dropout(self, call: Dropout) -> Any: ...

    @abstractmethod
    def drawn(self, kernel: str, run: Callable[[], paddle.Tensor]) -> paddle.Tensor: ...

    @abstractmethod
    def fused(self, call: Fused) -> Any: ...

    @abstractmethod
    def attended(self, call: Attention) -> Any:
        """Its mask counts as a dropout's, which it is wherever Paddle does not fuse attention."""

    def idle(self, run: Callable[[], Any]) -> Any:
        with generator.idling():
            return run()

    @abstractmethod
    def chosen(self, scores: paddle.Tensor, axis: int, best: Any) -> Any:
        """`best` is the values and indices that `topk` gave. They are not random, but rounding decides a tie."""

    def item(self, fresh: Callable[[], T]) -> T:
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
        attention.tap(patches, self._attended)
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
        call = Fused(name, kernel, arguments)
        if not self.listening:
            return call.run()
        return self.fused(call) if FUSED[name](*arguments) else self.idle(call.run)

    def _attended(self, call: Attention) -> Any:
        if not self.listening:
            return call.run()
        if not call.rate:
            return self.idle(call.run)
        if call.is_plain:
            return self.attended(call)
        return self.fused(Fused(call.name, call.kernel, tuple(call.given.values())))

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
        first_pass: list[T] | None = None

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
