"""The layers and optimizers that a script has made, and the names that their tensors have in the whole model."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import PipelineLayerChunk
from paddle.incubate.distributed.models.moe import MoELayer

from suite.capture.layers import Parameters, is_trained
from suite.capture.layers import parameters as named_tensors
from suite.capture.recipes import Arguments


def _prefixes(network: nn.Layer) -> Iterator[tuple[str, str]]:
    """Pairs of a sublayer's name here and in the whole, the innermost first."""
    for name, layer in reversed(list(network.named_sublayers(include_self=True))):
        if isinstance(layer, MoELayer) and layer.world_size > 1:
            experts, first = f"{name}.experts".lstrip("."), layer.group.rank * layer.num_expert
            yield from ((f"{experts}.{n}.", f"{experts}.{first + n}.") for n in reversed(range(layer.num_expert)))
        elif isinstance(layer, PipelineLayerChunk):
            # A chunk is named for the number of its first layer. Without chunks, each layer is named for its own.
            start = name.rpartition(".")[2]
            for own in filter(str.isdigit, layer._sub_layers if start.isdigit() else ()):
                yield f"{name}.{own}.", f"{name.removesuffix(start)}{int(start) + int(own)}."


def in_whole(network: nn.Layer, names: dict[int, str]) -> dict[int, str]:
    renamed = dict(names)
    for here, there in _prefixes(network):
        renamed |= {key: there + name.removeprefix(here) for key, name in renamed.items() if name.startswith(here)}
    return renamed


@dataclass
class Made:
    """An optimizer as it was constructed. Sharding later swaps its parameters for parts of them."""

    arguments: Arguments
    parameters: list[paddle.Tensor]


def listed(optimizer: Any) -> list[paddle.Tensor]:
    """The tensors that an optimizer updates now."""
    entries = vars(optimizer).get("_parameter_list") or ()
    return [each for entry in entries for each in (entry["params"] if isinstance(entry, dict) else [entry])]


def is_wrapper(layer: nn.Layer) -> bool:
    """One of Paddle's, which distributes the network inside it."""
    ours = any(kind.__module__.startswith("paddle.distributed.") for kind in type(layer).__mro__)
    return ours and not {"_layers", "_layer"}.isdisjoint(layer._sub_layers)


def _has_values(tensor: paddle.Tensor) -> bool:
    return tensor._is_initialized() or getattr(tensor, "fw_storage", None) is not None


class Inventory:
    """It keeps no layer or optimizer alive, so that one which the program drops is forgotten."""

    def __init__(self) -> None:
        self._layers: weakref.WeakValueDictionary[int, nn.Layer] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakKeyDictionary[Any, Made] = weakref.WeakKeyDictionary()
        self._names: dict[int, str] = {}
        self._named: Parameters = {}
        self._optimizer_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._stated = False

    def add_layer(self, layer: nn.Layer) -> None:
        self._layers[id(layer)] = layer

    def add_optimizer(self, optimizer: Any, arguments: Arguments) -> None:
        self.optimizers[optimizer] = Made(arguments, listed(optimizer))

    def state_names(self, named: Parameters) -> None:
        """For a program that knows what the one-rank model calls this rank's tensors."""
        self._names, self._named, self._stated = {id(each): name for name, each in named.items()}, named, True

    def layers(self, kind: type = nn.Layer) -> list[Any]:
        return [layer for layer in self._layers.values() if isinstance(layer, kind)]

    def networks(self) -> list[nn.Layer]:
        """The layers that are part of no other, wrappers aside."""
        plain = [layer for layer in self._layers.values() if not is_wrapper(layer)]
        parts = {id(child) for layer in plain for child in layer.children()}
        return [layer for layer in plain if id(layer) not in parts]

    def named_networks(self) -> list[tuple[str, nn.Layer]]:
        """Each by what the names of its weights begin with. One that a script never trains goes by its class."""
        found: list[tuple[str, nn.Layer]] = []
        for network in self.networks():
            own = [(name, self.name_of(each)) for name, each in network.named_parameters()]
            known = [(name, full) for name, full in own if full]
            if prefixes := [full.removesuffix(name) for name, full in known if f".{full}".endswith(f".{name}")]:
                found.append((prefixes[0].rstrip("."), network))
            elif own and not known and not self._stated:
                found.append((type(network).__name__, network))
        return found

    def arguments(self, optimizer: Any) -> Arguments:
        return self.optimizers[optimizer].arguments if optimizer in self.optimizers else ((), {})

    def optimizer_name(self, optimizer: Any) -> str | None:
        """None for one that has no learning rate."""
        if optimizer not in self.optimizers or not hasattr(optimizer, "_learning_rate"):
            return None
        return self._optimizer_names.setdefault(optimizer, f"optimizer {len(self._optimizer_names)}")

    def everything(self) -> Parameters:
        """In the networks' order, with those that no optimizer owns, such as a teacher or a weight average."""
        found, counts = dict[str, paddle.Tensor](), Counter[str]()
        trained, named = self.trained(), dict(self._names)
        for network in self.networks():
            held, kind = named_tensors(network), type(network).__name__
            for name, tensor in held.items():
                found.setdefault(named.setdefault(id(tensor), f"{kind}{counts[kind]}.{name}"), tensor)
            counts[kind] += bool(held)
        return {name: each for name, each in (found | trained).items() if _has_values(each)}

    def name_of(self, tensor: paddle.Tensor) -> str | None:
        return self._names.get(id(tensor))

    def trained(self, *optimizers: Any) -> Parameters:
        """The weights that these optimizers update; with none given, that any does."""
        chosen = [each for each in optimizers or self.optimizers if each in self.optimizers]
        for optimizer in chosen:
            if any(parameter.is_dist() for parameter in listed(optimizer)):  # `parallelize` has replaced them
                self.optimizers[optimizer].parameters = listed(optimizer)
        held = [parameter for each in chosen for parameter in self.optimizers[each].parameters]
        if not self._stated and (unnamed := [parameter for parameter in held if id(parameter) not in self._names]):
            self._name(unnamed)
        held += [parameter for each in chosen for parameter in listed(each)]  # a group may have been added since
        return {self._names[id(each)]: each for each in held if id(each) in self._names and is_trained(each)}

    def tensors(self) -> Parameters:
        """The trained weights, and the buffers of their networks."""
        if self._stated:
            return self._named
        return self.trained() | {name: each for name, each in self._named.items() if not is_trained(each)}

    def _name(self, parameters: list[paddle.Tensor]) -> None:
        """As a checkpoint would. A network whose names are taken puts its class and a number before them."""
        wanted = set(map(id, parameters))
        for number, network in enumerate(n for n in self.networks() if wanted & set(map(id, n.parameters()))):
            saved = {id(each): name for name, each in reversed(network.state_dict().items())}
            saved = in_whole(network, saved)
            own = {saved.get(id(each), name): each for name, each in named_tensors(network).items()}
            named = {name: each for name, each in own.items() if id(each) not in self._names}
            prefix = f"{type(network).__name__}{number}." if named.keys() & self._named.keys() else ""
            for name, tensor in named.items():
                self._add(prefix + name, tensor)
        for parameter in parameters:
            self._add(parameter.name, parameter)

    def _add(self, name: str, tensor: paddle.Tensor) -> None:
        if id(tensor) not in self._names:
            name = tensor.name if name in self._named else name
            self._names[id(tensor)], self._named[name] = name, tensor
