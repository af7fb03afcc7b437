"""The names that a rank's layers have in the whole model, where Paddle numbers them afresh on each rank."""

from __future__ import annotations

from collections.abc import Iterator

from paddle import nn
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import PipelineLayerChunk
from paddle.incubate.distributed.models.moe import MoELayer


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
