"""The least memory that a case needs, so that one which cannot fit is refused before it trains."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import paddle
from paddle import nn

from suite.capture import layers
from suite.devices.room import Room
from suite.errors import UsageError
from suite.patches import Function, Patches
from suite.schema.case import Case
from suite.trace.mesh import Mesh

GIB = 2**30
IDLE = GIB // 2
"""The command and its fork server."""
STATES = {"SGD": 0, "Adam": 2, "AdamW": 2, "Adamax": 2, "Lamb": 2, "Adadelta": 2, "RMSProp": 2, "NAdam": 2, "RAdam": 2}
"""Tensors that an optimizer keeps for each weight. Any other keeps at least one."""
MARGIN = 1.35
"""Of what a run takes over the least. A setting is suggested only if it leaves room for that."""


class Size(NamedTuple):
    weights: int
    trained: int
    """Those of them that take a dense gradient."""
    scripted: bool = False
    """Each shard then has a copy, and no setting of the suite's changes the layout or the optimizer."""


class _Outgrown(BaseException):
    """Not an Exception, which the model's own code might catch."""


def built_within(room: Room, case: Case, build: Callable[[], nn.Layer]) -> nn.Layer:
    """The network, or a refusal. One that is far too large is stopped before building it exhausts the memory."""
    weights = 0
    with contextlib.suppress(_Outgrown), Patches("counting weights") as patches:

        @patches.around(nn.Layer, "create_parameter")
        def _(create: Function, /, layer: nn.Layer, shape: list[int], *rest: Any, **options: Any) -> Any:
            nonlocal weights
            weights += math.prod(map(int, shape))
            if least(case, Size(weights, 0)) > room.size:
                raise _Outgrown
            return create(layer, shape, *rest, **options)

        network = build()
        require_room(case, size_of(network), room)
        return network
    try:
        with paddle.LazyGuard():  # allocates nothing
            whole = size_of(build())
    except Exception:  # the model reads its weights as it builds
        whole = Size(weights, 0)
    require_room(case, whole, room)
    return build()  # many of the weights that it made were thrown away


def size_of(network: nn.Layer) -> Size:
    sparse = layers.sparse_weights(network)
    counts = [(math.prod(each.shape), each.stop_gradient or id(each) in sparse) for each in network.parameters()]
    return Size(sum(count for count, _ in counts), sum(count for count, left_out in counts if not left_out))


def least(case: Case, size: Size) -> float:
    """Bytes on the first node for weights, gradients and optimizer state. Activations come on top."""
    width = 8 if case.precision == "fp64" else 4
    parts = size.weights, size.trained, size.trained * STATES.get(case.optimizer.name, 1)
    stage, shards = case.strategy.options.get("stage", 1 if case.mesh["sharding"] > 1 else 0), case.mesh.shards
    shared = (part / (shards if stage >= since else 1) for part, since in zip(parts, (3, 2, 1), strict=True))
    rank = sum(shared) * shards / case.mesh.size
    copies = shards if size.scripted and case.verify.reference != "global_batch" else 1
    state = parts[2] if size.scripted and stage else 0  # any other update is repeated in portions
    reference = 0 if case.verify.reference == "none" else copies * sum(parts[:2]) + state
    # Whatever its part, a rank first builds the whole model.
    return IDLE + width * max(case.ranks_per_node * rank + reference, size.weights)


def require_room(case: Case, size: Size, room: Room) -> None:
    if (needed := least(case, size)) <= room.size:
        return
    first = "first " if size.scripted and not size.trained else ""  # it was stopped as it built them
    each = (needed - IDLE) / size.weights
    ways = [f"{keys} ({least(other, size) / GIB:.1f} GiB)" for keys, other in _fitting(case, size, room)]
    ways.append(f"a model of at most {max(0, room.size / MARGIN - IDLE) / each / 1e6:,.0f} million weights")
    raise UsageError(
        f"{case.title} cannot fit in memory: its {first}{size.weights / 1e6:,.0f} million weights need at least "
        f"{needed / GIB:.1f} GiB, and {room.owner} {room.size / GIB:.1f} GiB. "
        f"Activations aside, it would fit with: {'; or '.join(ways)}."
    )


def _fitting(case: Case, size: Size, room: Room) -> Iterator[tuple[str, Case]]:
    """Each smaller case that fits, and that is not merely a fitting one with more given up."""
    found: list[set[str]] = []
    for keys, other in sorted(_smaller(case, size.scripted), key=lambda pair: len(pair[0])):
        whole = IDLE + other.ranks_per_node * size.weights * 4
        if max(MARGIN * least(other, size), whole) <= room.size and not any(each <= set(keys) for each in found):
            found.append(set(keys))
            yield " ".join(keys), other


def _smaller(case: Case, scripted: bool) -> list[tuple[list[str], Case]]:
    cases: list[tuple[list[str], Case]] = [([], case)]
    if case.strategy.name == "data_parallel" and case.mesh["dp"] == case.world_size > 2 and case.nodes == 1:
        cases.append((["world_size=2"], replace(case, world_size=2, mesh=Mesh({"dp": 2}))))
    if not scripted and case.strategy.name in ("data_parallel", "sharding") and case.strategy.options.get("stage") != 3:
        sharded = replace(case.strategy, options={"stage": 3})
        cases += [([*keys, "strategy=sharding strategy.stage=3"], replace(c, strategy=sharded)) for keys, c in cases]
    if not scripted and case.optimizer.name != "SGD":
        plain = replace(case.optimizer, name="SGD")
        cases += [([*keys, "optimizer=sgd"], replace(each, optimizer=plain)) for keys, each in cases]
    if case.verify.reference != "none":
        alone = replace(case.verify, reference="none")
        cases += [([*keys, "verify.reference=none"], replace(each, verify=alone)) for keys, each in cases]
    return cases[1:]
