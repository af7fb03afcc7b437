"""Which part of which weight each of a rank's tensors is.

An optimizer may update a weight, a flat shard of one, or a buffer into which several are fused. Its gradients and
state have the shape of what it updates, so they are cut up in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from suite.capture import groups, layers
from suite.capture.inventory import Inventory
from suite.trace.arrays import Array
from suite.trace.kinds import MASTER, Key, Kind
from suite.trace.placements import FlatShard, Placements
from suite.trace.steps import Local

Pairs = list[tuple[paddle.Tensor, paddle.Tensor | None]]
"""What an optimizer updates, each with its gradient."""


@dataclass(frozen=True)
class Part:
    """A stretch of a tensor that belongs to one weight."""

    name: str
    placements: Placements
    span: slice | None = None
    """Within the flattened tensor; None for all of it, in its own shape."""
    shape: tuple[int, ...] = (-1,)

    def of(self, values: Array) -> Array:
        return values if self.span is None else values.reshape(-1)[self.span].reshape(self.shape)

    @property
    def is_empty(self) -> bool:
        return self.span is not None and self.span.start >= self.span.stop


def _stretch(name: str, weight: paddle.Tensor, start: int, stop: int, at: int) -> Part:
    """Elements `start` to `stop` of a weight, found from `at` on. What lies past the weight's end is padding."""
    shape, cut = tuple(weight.shape), groups.placements(weight)
    flat = FlatShard("sharding", start, min(stop, math.prod(shape)), shape)
    span = slice(at, at + flat.stop - flat.start)
    return Part(name, cut, span, shape) if flat.is_whole else Part(name, (*cut, flat), span)


def _read(tensor: paddle.Tensor) -> tuple[Array, Placements]:
    """A distributed tensor says which part this rank has, and a gradient or a state need not lie as its weight does."""
    part, placements = groups.local(tensor) if tensor.is_dist() else (tensor, ())
    return layers.array(part), placements


def _is_counter(slot: str, values: Array) -> bool:
    """Optimizer state that is one number for a whole weight: Adam's powers of beta, or ASGD's step."""
    return values.size == 1 and ("pow" in slot or slot == "m")


class Holdings:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._updated: dict[str, list[Part]] = {}
        """By the name of the tensor that the optimizer was given, under which it files its state."""

    def _stored(self, named: layers.Parameters) -> Iterator[tuple[paddle.Tensor, paddle.Tensor, Part]]:
        """Each weight, the tensor that has its values, and which. Sharding's stage 3 keeps only a flat, padded part."""
        wrappers = self._inventory.layers(GroupShardedStage3)
        ranges = {name: spans[each._rank] for each in wrappers for name, spans in each._param2buffer.items()}
        for name, weight in named.items():
            if weight.name in ranges and weight.fw_storage is not None:
                start, stop = ranges[weight.name]
                yield weight, weight.fw_storage, _stretch(name, weight, start, stop, at=0)
            else:
                yield weight, weight, Part(name, groups.placements(weight))

    def values(self, named: layers.Parameters, old: bool = False, into: Local | None = None) -> Local:
        local = into or Local()
        for weight, stored, part in self._stored(named):
            if not part.is_empty:
                values, cuts = _read(stored)
                local.add(Key(layers.kind(weight), part.name, old=old), part.of(values), cuts or part.placements)
        return local

    def gradients(self, pairs: Pairs, into: Local | None = None) -> tuple[Local, list[str]]:
        """Also the names of the tensors that are no part of any weight."""
        local = into or Local()
        for each in self.each_gradient(pairs):
            local.add(*each)
        return local, [tensor.name for tensor, _ in pairs if self._updated.get(tensor.name) == []]

    def each_gradient(self, pairs: Pairs) -> Iterator[tuple[Key, Array, Placements]]:
        named = self._inventory.tensors()
        known = {id(stored): part for _, stored, part in self._stored(named)}
        for tensor, gradient in pairs:
            if gradient is None or not tensor._is_initialized():
                continue
            parts = [known[id(tensor)]] if id(tensor) in known else list(_overlapping(tensor, named))
            self._updated[tensor.name] = parts
            values, cuts = _read(gradient) if gradient.is_dist() else (layers.dense(gradient, tensor.shape), ())
            for part in parts:
                if not part.is_empty:
                    yield Key(Kind.GRADIENT, part.name), part.of(values), cuts or part.placements

    def state(self, optimizer: Any, old: bool = False, into: Local | None = None) -> Local:
        whole = {weight.name: [part] for weight, _, part in self._stored(self._inventory.trained(optimizer))}
        filed, masters = whole | self._updated, vars(optimizer).get("_master_weights") or {}
        filed |= {master.name: filed[name] for name, master in masters.items() if name in filed}
        local = into or Local()
        for slot, tensors in {**vars(optimizer).get("_accumulators", {}), MASTER: masters}.items():
            for name in (name for name in tensors if name in filed):
                values, cuts = _read(tensors[name])
                for part in filed[name]:
                    key = Key(Kind.STATE, part.name, slot, old)
                    if _is_counter(slot, values):
                        local.add(key, values)
                    elif not part.is_empty:
                        local.add(key, part.of(values), cuts or part.placements)
        return local


def _overlapping(tensor: paddle.Tensor, named: layers.Parameters) -> Iterator[Part]:
    """The weights whose memory a slice or a fused buffer shares."""
    size = math.prod(tensor.shape)
    for name, weight in named.items():
        if weight.dtype == tensor.dtype and weight._is_initialized():
            offset = (weight.data_ptr() - tensor.data_ptr()) // tensor.element_size()
            if -math.prod(weight.shape) < offset < size:
                yield _stretch(name, weight, max(0, -offset), size - offset, at=max(0, offset))
