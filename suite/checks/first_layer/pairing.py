"""Which of the reference's recordings each rank's is held against, and under which names."""

from __future__ import annotations

from dataclasses import replace

from suite.checks.first_layer.gaps import Pair
from suite.trace.activations import Recording


def with_reference(ranks: dict[int, Recording], by_shard: dict[int, Recording]) -> list[Pair]:
    """A reference that has one recording took the global batch."""
    shards = len({each.position.shard for each in ranks.values()}) if len(by_shard) == 1 else 1
    paired = ((rank, each, by_shard[each.position.shard if len(by_shard) > 1 else 0]) for rank, each in ranks.items())
    return [Pair(rank, _renamed(ours, theirs.aliases), theirs, True, shards) for rank, ours, theirs in paired]


def _renamed(recording: Recording, aliases: dict[str, str]) -> Recording:
    """A script's pipeline numbers its layers. Each takes the name of the layer that has its weights when alone."""
    if all(name == alias for name, alias in aliases.items()):
        return recording
    known = {"": ""}
    for name, alias in aliases.items():
        while (name := name.rpartition(".")[0]) and (alias := alias.rpartition(".")[0]):
            known.setdefault(name, alias)

    def renamed(name: str) -> str:
        if name in aliases or name in known:
            return aliases.get(name, known.get(name, name))
        outer, _, last = name.rpartition(".")
        return f"{renamed(outer)}.{last}" if outer else f"{name} of the ranks"

    calls = [
        replace(call, layer=renamed(call.layer), buffers={renamed(name): each for name, each in call.buffers.items()})
        for call in recording.calls
    ]
    return replace(
        recording,
        calls=calls,
        sublayers={renamed(name): each for name, each in recording.sublayers.items()},
        weights={renamed(name): each for name, each in recording.weights.items()},
        gradients={renamed(name): each for name, each in recording.gradients.items()},
    )
