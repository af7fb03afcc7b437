"""Lets a process train a model that its device cannot hold: large tensors live on the host, and visit the device.

Every operator still runs on the device, so the numbers are the same. What lives on the host is each weight, its
gradient, what a forward pass saves for the backward pass, and whatever is made between passes, such as optimizer state.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import paddle
from paddle import nn
from paddle.autograd import saved_tensors_hooks
from paddle.base.framework import EagerParamBase

from suite.capture import layers, operators
from suite.capture.taps import Taps
from suite.devices import local
from suite.patches import Function, Patches
from suite.schema.messages import Task
from suite.trace import nests

SMALLEST = 16 * 2**10
"""Bytes. A smaller tensor stays on the device."""
PADDING = 1024
"""Bytes by which an allocator may round up. A tensor with more room than that is part of another."""
UNSCALE = "_legacy_C_ops.check_finite_and_unscale"
LIKE_OPERATORS = (
    *((paddle, "to_tensor"), (paddle.Tensor, "set_value")),
    *((nn.Layer, "create_parameter"), (nn.Layer, "_transform")),
)


def _large(nest: Any) -> list[paddle.Tensor]:
    """Each once, and only those that can move without their neighbours."""
    tensors = {id(each): each for each in nests.leaves(nest) if isinstance(each, paddle.Tensor)}
    whole = [each for each in tensors.values() if each.is_dense() and each._is_initialized() and each.is_contiguous()]
    return [each for each in whole if _size(each) >= SMALLEST and _has_own_memory(each)]


def _has_own_memory(tensor: paddle.Tensor) -> bool:
    room = tensor._holder_size() if hasattr(tensor, "_holder_size") else 0  # Paddle 2 does not say
    return not tensor._offset() and room < _size(tensor) + PADDING


def _size(tensor: paddle.Tensor) -> int:
    return math.prod(tensor.shape) * tensor.element_size()


def _move(tensor: paddle.Tensor, place: Any) -> None:
    tensor._copy_to(place, True)._share_buffer_to(tensor)


def _send_home(tensors: Iterable[paddle.Tensor]) -> None:
    for tensor in tensors:
        if not tensor.place.is_cpu_place():
            _move(tensor, paddle.CPUPlace())


class Offloader:
    def __init__(self, place: Any, weights_only: bool = False) -> None:
        self._place, self._weights_only, self._taps = place, weights_only, Taps()
        self.patches = self._taps.patches = Patches("offloading")
        self._hooked: weakref.WeakValueDictionary[int, paddle.Tensor] = weakref.WeakValueDictionary()
        self._others_save = False
        """Hooks on saved tensors do not nest, and recomputation has its own."""

    def install(self) -> None:
        def also(owner: Any, name: str) -> None:
            self.patches.around(owner, name)(lambda call, /, *given, **options: self._call(name, call, given, options))

        def others_save(whether: bool) -> None:
            self._others_save = whether and not self._taps.is_in("operator")

        operators.intercept(self.patches, self._call)
        for owner, name in LIKE_OPERATORS:
            also(owner, name)
        for owner, name in (nn.Layer, "__call__"), (paddle.Tensor, "backward"), (paddle.autograd, "backward"):
            self._taps.surround(owner, name, "pass", self._pass)
        self.patches.before(saved_tensors_hooks, "__enter__")(lambda: others_save(True))
        self.patches.before(saved_tensors_hooks, "__exit__")(lambda: others_save(False))

    def bring_back(self, nest: Any) -> None:
        for tensor in _large(nest):
            _move(tensor, self._place)

    @contextlib.contextmanager
    def _pass(self, *arguments: Any, **options: Any) -> Iterator[None]:
        yield
        local.empty_cache()  # another process may have the next turn

    def _call(self, path: str, function: Function, given: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._taps.is_in("operator") or not self._taps.listening:
            return function(*given, **options)
        if path == UNSCALE:
            return self._unscale_singly(function, *given)
        with self._taps.inside("operator"):
            inputs = _large([given, options])
            visitors = [(each, self._fetch(each)) for each in inputs if each.place.is_cpu_place()]
            records = paddle.is_grad_enabled() and not self._others_save
            with saved_tensors_hooks(self._saved, self._restored) if records else contextlib.nullcontext():
                output = function(*given, **options)
            if self._put_away(inputs, visitors, output) and not self._taps.is_in("pass"):
                local.empty_cache()
        return output

    def _fetch(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """Gives its memory on the host, which other tensors may share."""
        home = paddle.Tensor()
        home.get_tensor()._share_data_with(tensor.get_tensor())
        _move(tensor, self._place)
        return home

    def _put_away(self, inputs: list[Any], visitors: list[tuple[paddle.Tensor, paddle.Tensor]], output: Any) -> bool:
        """A tensor stays for a view that may be written to, since the two would part."""
        leaves = [each for each in nests.leaves(output) if isinstance(each, paddle.Tensor) and each.is_leaf]
        results = [r for r in leaves if r.is_dense() and not any(map(r._is_shared_underline_tensor_with, inputs))]
        viewed = {id(each) for r in results for i in inputs if r._is_shared_buffer_with(i) for each in (r, i)}
        for tensor, home in visitors:
            if id(tensor) not in viewed and (tensor.shape, tensor.dtype) == (home.shape, home.dtype):
                home.copy_(tensor.detach(), True)
                home._share_buffer_to(tensor)
        weights = [each for each in inputs if isinstance(each, EagerParamBase)]
        lasting = not (self._weights_only or self._taps.is_in("pass"))
        made = _large([each for each in results if lasting or isinstance(each, EagerParamBase)])
        _send_home(each for each in [*weights, *made] if id(each) not in viewed)
        for weight in weights if paddle.is_grad_enabled() and not self._weights_only else ():
            self._follow_gradient(weight)
        return bool(inputs or made)

    def _follow_gradient(self, weight: paddle.Tensor) -> None:
        """It is on the device while another is added to it."""
        if weight.stop_gradient or id(weight) in self._hooked:
            return
        self._hooked[id(weight)], held = weight, weakref.ref(weight)
        weight.register_hook(lambda arriving: self.bring_back(getattr(held(), "grad", None)))
        weight._register_backward_hook(lambda: _send_home(_large(layers.gradient_of(held()))))

    @staticmethod
    def _saved(tensor: paddle.Tensor) -> tuple[Any, ...]:
        """Paddle reads what is restored with the strides that were saved, so a view takes its memory as it lies."""
        shape, strides, offset = tensor.shape, tensor.strides, tensor._offset()
        if not offset and tensor.is_contiguous():
            return tensor.detach()._copy_to(paddle.CPUPlace(), True), tensor.place
        last = offset // tensor.element_size() + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        memory = paddle.as_strided(tensor.detach(), [last + 1], [1])
        return memory._copy_to(paddle.CPUPlace(), True), tensor.place, shape, strides, offset

    def _restored(self, saved: tuple[Any, ...]) -> paddle.Tensor:
        memory, place, *view = saved
        with self._taps.inside("operator"):
            return paddle.as_strided(memory._copy_to(place, True), *view) if view else memory._copy_to(place, True)

    def _unscale_singly(self, unscale: Function, gradients: list[Any], scale: Any, _: Any, found: Any) -> None:
        """A loss scaler's one call takes every gradient."""

        def one(gradient: paddle.Tensor) -> bool:
            alias = gradient.detach()  # the operator would rebind the tensor itself, and its weight's would stay
            unscale([alias], scale, [alias], found)
            return bool(found)

        found.fill_(any([self._call("unscale", one, (each,), {}) for each in gradients]))  # noqa: C419 - all of them


@contextlib.contextmanager
def building(task: Task) -> Iterator[list[Any]]:
    """For a rank that builds the whole model to keep a part. What it adds to the list ends up on the device."""
    kept: list[Any] = []
    if not task.offloads or task.case.device == "cpu":
        yield kept
        return
    offloader = Offloader(local.place(task.case), weights_only=True)
    with offloader.patches:
        offloader.install()
        yield kept
    offloader.bring_back(kept)
