"""Finding the sublayers that a model's plan names."""

from __future__ import annotations

import fnmatch

from paddle import nn

from suite.errors import UsageError, suggestion
from suite.schema.case import Plan


def select(network: nn.Layer, patterns: list[str], key: str) -> dict[str, nn.Layer]:
    """The sublayers that a plan's entries name, in the entries' order. `*` stands for one level."""
    layers = dict(network.named_sublayers())
    found: dict[str, nn.Layer] = {}
    for pattern in patterns:
        names = [name for name in fnmatch.filter(layers, pattern) if name.count(".") == pattern.count(".")]
        if not names:
            raise UsageError(f"model.plan.{key} names {pattern}, which is no sublayer.{suggestion(pattern, layers)}")
        found |= {name: layers[name] for name in names}
    return found


def stages(network: nn.Layer, plan: Plan) -> list[nn.Layer]:
    """The planned stages, or with no plan the network's own children."""
    return list(select(network, plan.stages, "stages").values()) or list(network.children())
