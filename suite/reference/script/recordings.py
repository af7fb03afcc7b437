"""What a script's copies recorded of their sublayers, made ready to be held against the ranks' recordings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from suite.reference.script.matching import Matching
from suite.reference.script.repetition import RankSteps, Replayed
from suite.trace.activations import Crossing, Recording
from suite.trace.mesh import Position


def of_copies(step: RankSteps, outcome: Replayed, matching: Matching, loss_agrees: bool) -> Iterator[Recording]:
    """A loss may agree and still be divided by the ranks that then sum their gradients. So are all of its gradients."""
    losses, expected = [rank.loss for rank in step.now.ranks if rank.loss is not None], outcome.expected.mean_loss
    factor = sum(losses) / len(losses) / expected if loss_agrees and losses and expected else 1.0
    aliases = {theirs: own for own, theirs in matching.names.items()}
    fused = {aliases[name] for name in matching.layout if name in aliases}
    for shard, copy in enumerate(outcome.copies):
        if copy.recording:
            recording = _without(copy.recording, fused)
            # Going round the batches again splits each one's gradient among the rounds, and leaves the weights' as is.
            gradients = {name: each * (1 / copy.rounds) for name, each in recording.gradients.items()}
            loss_scale = recording.loss_scale / (factor or 1.0) / copy.rounds
            yield replace(
                recording, position=Position(shard), aliases=aliases, gradients=gradients, loss_scale=loss_scale
            )


def _without(recording: Recording, fused: set[str]) -> Recording:
    """A rank holds a slice of each part of a fused weight, and of what it gives. That is no slice of the whole."""
    owners = {name.rpartition(".")[0] for name in fused}
    calls = [replace(call, outputs=Crossing()) if call.layer in owners else call for call in recording.calls]
    weights, gradients = (
        {n: held[n] for n in held if n not in fused} for held in (recording.weights, recording.gradients)
    )
    return replace(recording, calls=calls, weights=weights, gradients=gradients)
