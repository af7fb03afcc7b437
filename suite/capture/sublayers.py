"""A tap on every sublayer, for the steps that a red case repeats. Ranks and references install the same one."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import paddle
from paddle import nn

from suite import callers
from suite.capture import layers
from suite.capture.inventory import Inventory
from suite.capture.taps import Hooks
from suite.patches import Patches
from suite.schema.messages import Progress
from suite.trace import nests
from suite.trace.activations import Call, Crossing, Operator, Recording, Sublayer
from suite.trace.marginals import Marginals
from suite.trace.mesh import Position

CONSTRUCTED = "_suite_constructed"
MOST_BYTES = 128 * 2**20
"""What a recording may take. Calls that begin after that are left out."""
LARGEST_BUFFER = 2**16
"""Running statistics are small. Anything larger is a frozen weight, which a call leaves as it was."""
HALF = {paddle.float16: "fp16", paddle.bfloat16: "bf16"}
_RESHAPE = paddle._C_ops.reshape
"""`paddle.reshape` would return its input as it is, and the name in `_C_ops` may come to be watched."""
NamedLayers = list[tuple[str, nn.Layer]]
"""The networks, each with the name that goes before those of its sublayers. That of the model is empty."""


@dataclass
class _Open:
    """A call whose layer has no name yet: a script's are settled by its first update."""

    layer: nn.Layer
    call: Call
    outermost: Call
    buffers: dict[int, Marginals] = field(default_factory=dict)


def _readable(leaf: Any) -> bool:
    if not isinstance(leaf, paddle.Tensor) or not leaf._is_initialized():
        return False
    return (leaf.is_dense() or leaf.is_dist()) and not leaf.is_complex() and math.prod(leaf.shape) > 0


class StepRecorder:
    def __init__(self, send: Callable[[Any], None], step: int) -> None:
        self._send, self._step = send, step
        self._calls: list[_Open] = []
        self._stack: list[int] = []
        self._weights: dict[int, Marginals] = {}
        self._gradients: dict[int, Marginals] = {}
        self.hooks = contextlib.ExitStack()
        self._by_inputs: dict[Any, _Open] = {}
        self._backward: int | None = None
        self._bytes, self._spoke, self._complete = 0, time.monotonic(), True
        self._precision: str | None = None
        self._whole = False
        """A distributed tensor is read whole, so its rank has seen the global batch."""
        self.scope: list[nn.Layer] = []
        """The layers that are being called, the outermost first."""
        self.operators: list[tuple[list[nn.Layer], Operator]] = []

    @property
    def in_backward(self) -> bool:
        return self._backward is not None

    def has_room(self) -> bool:
        self._complete = self._bytes <= MOST_BYTES
        return self._complete

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        outer = self._backward
        self._backward = outer or time.time_ns()
        try:
            yield
        finally:
            self._backward = outer

    def call(self, layer: nn.Layer, given: Any, forward: Callable[[], Any]) -> Any:
        self.scope.append(layer)
        try:
            if self._backward:
                return self._recomputed(layer, given, forward)
            return self._first_pass(layer, given, forward) if self.has_room() else forward()
        finally:
            self.scope.pop()

    def _first_pass(self, layer: nn.Layer, given: Any, forward: Callable[[], Any]) -> Any:
        call = Call("", self._stack[-1] if self._stack else None, callers.line(), trains=paddle.is_grad_enabled())
        opened = _Open(layer, call, self._calls[self._stack[0]].call if self._stack else call)
        self._meet(layer.parameters(include_sublayers=not self._stack))
        call.inputs = self._crossing(given, opened)
        self._by_inputs[(id(layer), *call.inputs.values)] = opened
        self._stack.append(len(self._calls))
        self._calls.append(opened)
        try:
            output = forward()
        finally:
            self._stack.pop()
        call.outputs = self._crossing(output, opened)
        kept = [each for each in (*layer.parameters(False), *layer.buffers(False)) if each.stop_gradient]
        opened.buffers = {id(b): self.measure(b) for b in kept if _readable(b) and b.size <= LARGEST_BUFFER}
        return output

    def _recomputed(self, layer: nn.Layer, given: Any, forward: Callable[[], Any]) -> Any:
        """A first pass that was made without gradients gets those of the pass that repeats it."""
        first = self._by_inputs.get((id(layer), *(Marginals.of(layers.array(each)) for each in tensors_in(given))))
        if first is None or first.call.outputs.gradients:
            return forward()
        self._follow(given, first.call.inputs, first)
        output = forward()
        self._follow(output, first.call.outputs, first)
        return output

    def _meet(self, parameters: list[paddle.Tensor]) -> None:
        for weight in parameters:
            if id(weight) not in self._weights and _readable(weight):
                self._weights[id(weight)] = self.measure(weight)
                if not weight.stop_gradient:
                    self._sum_up(weight, self._gradients, id(weight), self._weights[id(weight)])

    def _crossing(self, nest: Any, opened: _Open) -> Crossing:
        crossing = Crossing(time.time_ns(), [self.measure(each) for each in tensors_in(nest)])
        self._follow(nest, crossing, opened)
        return crossing

    def _follow(self, nest: Any, crossing: Crossing, opened: _Open) -> None:
        for position, (tensor, value) in enumerate(zip(tensors_in(nest), crossing.values, strict=False)):
            if not tensor.stop_gradient and paddle.is_grad_enabled():
                self._sum_up(tensor, crossing.gradients, position, value, opened.outermost)

    def _sum_up(
        self, tensor: paddle.Tensor, sums: dict[int, Marginals], key: int, like: Marginals, call: Call | None = None
    ) -> None:
        """Add up the gradients that come to a tensor. One that cannot be read leaves no entry."""

        def arrived(gradient: paddle.Tensor | None) -> None:
            if call and not call.backward:
                call.backward = self._backward or time.time_ns()
            if gradient is None or key not in sums:
                return
            if _readable(gradient) and (measured := self.measure(gradient)).shape == like.shape:
                sums[key] += measured
            elif call is None or gradient._is_initialized():  # an output that nothing uses is given an empty one
                del sums[key]

        sums[key] = replace(like * 0, non_finite=0)
        self.hooks.callback(tensor.register_hook(arrived).remove)

    def measure(self, tensor: paddle.Tensor) -> Marginals:
        measured = Marginals.of(layers.array(tensor))
        self._bytes += sum(map(len, measured.sums))
        self._whole |= tensor.is_dist()
        self._precision = HALF.get(tensor.dtype, self._precision)
        if time.monotonic() - self._spoke > 1:  # a large model's step would otherwise be taken for a hang
            self._spoke = time.monotonic()
            self._send(Progress(self._step, 0))
        return measured

    def finish(self, networks: NamedLayers, position: Position, loss_scale: float) -> Recording:
        self.hooks.close()
        named, names = _names(networks)
        numbers: dict[int | None, int | None] = {None: None}
        calls: list[Call] = []
        for number, each in enumerate(self._calls):
            parent = numbers[each.call.parent]
            numbers[number] = len(calls) if id(each.layer) in names else parent  # a wrapper is passed over
            if id(each.layer) in names:
                buffers = {names[key]: value for key, value in each.buffers.items() if key in names}
                call = replace(each.call, layer=names[id(each.layer)], parent=parent, buffers=buffers)
                backward = each.outermost.backward
                calls.append(replace(call, backward=backward, trains=each.outermost.trains or bool(backward)))
        sublayers = {
            name: Sublayer(type(layer).__name__, callers.definition(type(layer)), vars(layer).get(CONSTRUCTED))
            for name, layer in named.items()
        }
        lines = [line for each in sublayers.values() for line in (each.defined, each.constructed)]
        weights, gradients = (
            {names[key]: value for key, value in held.items() if key in names}
            for held in (self._weights, self._gradients)
        )
        about = loss_scale, self._precision, self._complete, callers.sources(lines + [c.called for c in calls])
        operators = [
            each._replace(layer=next((names[id(layer)] for layer in scope[::-1] if id(layer) in names), None))
            for scope, each in self.operators
        ]
        position = Position() if self._whole else position
        return Recording(self._step, position, calls, sublayers, weights, gradients, *about, operators)


def tensors_in(nest: Any) -> list[paddle.Tensor]:
    return [leaf for leaf in nests.leaves(nest) if _readable(leaf)]


def _names(networks: NamedLayers) -> tuple[dict[str, nn.Layer], dict[int, str]]:
    """The sublayers by name, and the names of sublayers and tensors by identity."""
    named: dict[str, nn.Layer] = {}
    names: dict[int, str] = {}
    for prefix, network in networks:
        for name, layer in network.named_sublayers(prefix, include_self=True):
            named.setdefault(names.setdefault(id(layer), name), layer)
        for name, tensor in layers.parameters(network).items():
            names.setdefault(id(tensor), f"{prefix}.{name}".lstrip("."))
    return named, names


class SublayerTap(Hooks):
    """Made before the model is, so that it sees where layers are constructed. With no steps, it does nothing."""

    def __init__(self, steps: tuple[int, ...], send: Callable[[Any], None], inventory: Inventory | None = None) -> None:
        """With an inventory, calls count once it has an optimizer: a script may first try its network out."""
        super().__init__()
        self._steps, self.send, self._inventory = steps, send, inventory
        self._recorder: StepRecorder | None = None
        self._taken: set[tuple[int, int]] = set()
        if steps:
            self._install(Patches("watching sublayers"))

    def start(self, step: int) -> None:
        self._recorder = StepRecorder(self.send, step) if step in self._steps else None

    def finish(self, names: Callable[[], NamedLayers], position: Position, loss_scale: float) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            self.send(recorder.finish(names(), position, loss_scale))

    @contextlib.contextmanager
    def watching(self, step: int, network: nn.Layer, shard: int, loss_scale: float) -> Iterator[None]:
        """For a reference, which may take a step again from nudged weights. Only the first time is recorded."""
        if (step, shard) not in self._taken:
            self._taken.add((step, shard))
            self.start(step)
        yield
        self.finish(lambda: [("", network)], Position(shard), loss_scale)

    def active(self) -> StepRecorder | None:
        return self._recorder if self.listening and (self._inventory is None or self._inventory.optimizers) else None

    def _install(self, patches: Patches) -> None:
        @patches.around(nn.Layer, "__init__")
        def _(construct: Any, layer: nn.Layer, /, *arguments: Any, **options: Any) -> None:
            construct(layer, *arguments, **options)
            vars(layer)[CONSTRUCTED] = callers.line(layer)  # on the layer, so that its copies have it too

        @patches.around(nn.Layer, "__call__")
        def _(call: Any, layer: nn.Layer, /, *arguments: Any, **options: Any) -> Any:
            if (recorder := self.active()) is None:
                return call(layer, *arguments, **options)
            views: dict[int, paddle.Tensor] = {}
            arguments = tuple(own_view(each, views) for each in arguments)
            options = {key: own_view(each, views) for key, each in options.items()}
            return recorder.call(layer, [arguments, options], lambda: call(layer, *arguments, **options))

        for owner in paddle.Tensor, paddle.autograd:

            @patches.around(owner, "backward")
            def _(backward: Any, /, *arguments: Any, **options: Any) -> Any:
                recorder = self.active()
                with recorder.backward() if recorder else contextlib.nullcontext():
                    return backward(*arguments, **options)


def own_view(given: Any, views: dict[int, paddle.Tensor], weights: bool = False) -> Any:
    """A tensor's gradient is the sum over all that use it. That of a view is what this one call gives back."""
    wanted = isinstance(given, paddle.Tensor) if weights else type(given) is paddle.Tensor
    if not wanted or given.stop_gradient or not paddle.is_grad_enabled() or given.is_sparse():
        return given
    if id(given) not in views:
        with paddle.amp.auto_cast(enable=False):
            views[id(given)] = _RESHAPE(given, given.shape)
    return views[id(given)]
