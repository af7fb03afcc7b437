"""The layers and optimizers that a script has made, and names for their tensors."""

from __future__ import annotations

import weakref
from typing import Any

import paddle
from paddle import nn

from suite.training import layers
from suite.training.recipes import Arguments
from suite.training.tensors import Tensors


class Inventory:
    """It keeps no layer or optimizer alive, so that one which the script drops is forgotten."""

    def __init__(self) -> None:
        self._layers: weakref.WeakValueDictionary[int, nn.Layer] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Any, Arguments] = weakref.WeakKeyDictionary()
        self._names: dict[int, str] = {}
        self._named: layers.Parameters = {}

    def add_layer(self, layer: nn.Layer) -> None:
        self._layers[id(layer)] = layer

    def add_optimizer(self, optimizer: Any, arguments: Arguments) -> None:
        self._optimizers[optimizer] = arguments

    def arguments(self, optimizer: Any) -> Arguments:
        return self._optimizers[optimizer]

    def wrappers(self) -> list[paddle.DataParallel]:
        return [layer for layer in self._layers.values() if isinstance(layer, paddle.DataParallel)]

    def trained(self, *optimizers: Any) -> layers.Parameters:
        """What these optimizers update; with none given, what any does."""
        entries = [
            entry for each in optimizers or self._optimizers for entry in vars(each).get("_parameter_list") or ()
        ]
        held = [p for entry in entries for p in (entry["params"] if isinstance(entry, dict) else [entry])]
        if unnamed := [parameter for parameter in held if id(parameter) not in self._names]:
            self._name(unnamed)
        return {self._names[id(parameter)]: parameter for parameter in held if not parameter.stop_gradient}

    def tensors(self) -> Tensors:
        trained = self.trained()
        tensors = layers.values(trained | {name: each for name, each in self._named.items() if each.stop_gradient})
        for optimizer in self._optimizers:
            tensors |= layers.state(optimizer, trained) if hasattr(optimizer, "_accumulators") else {}
        return tensors

    def _name(self, parameters: list[paddle.Tensor]) -> None:
        """As `state_dict` would. A network whose names are taken puts its class and a number before them."""
        wanted = set(map(id, parameters))
        for number, network in enumerate(n for n in self._networks() if wanted & set(map(id, n.parameters()))):
            named = {name: each for name, each in layers.parameters(network).items() if id(each) not in self._names}
            prefix = f"{type(network).__name__}{number}." if named.keys() & self._named.keys() else ""
            for name, tensor in named.items():
                self._add(prefix + name, tensor)
        for parameter in parameters:
            self._add(parameter.name, parameter)

    def _add(self, name: str, tensor: paddle.Tensor) -> None:
        if id(tensor) not in self._names:
            name = tensor.name if name in self._named else name
            self._names[id(tensor)], self._named[name] = name, tensor

    def _networks(self) -> list[nn.Layer]:
        """The layers that are part of no other, wrappers aside."""
        plain = [layer for layer in self._layers.values() if not isinstance(layer, paddle.DataParallel)]
        parts = {id(child) for layer in plain for child in layer.children()}
        return [layer for layer in plain if id(layer) not in parts]
