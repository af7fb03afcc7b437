"""What a run that resumed on another layout must share with the unbroken one, though it rounds otherwise."""

from __future__ import annotations

from collections.abc import Iterator

from suite.runtime.launch.recorder import Recorder
from suite.schema.record import Record

Difference = tuple[int, int, str, str]


def differences(unbroken: Recorder, resumed: Recorder, record: Record) -> list[Difference]:
    """What was loaded wrongly or else, at the first step that has any, what went astray. `record` is `resumed`'s."""
    start = record.case.resume_step
    found = [(start, rank, *tensor) for rank, tensors in sorted(resumed.lost.items()) for tensor in tensors]
    found += sorted(_astray(unbroken, resumed, record), key=lambda difference: difference[0])
    return [difference for difference in found if difference[0] == found[0][0]][:20]


def _astray(unbroken: Recorder, resumed: Recorder, record: Record) -> Iterator[Difference]:
    for by_rank in zip(*resumed.steps, strict=True):
        step, rate = by_rank[0].step, ("learning rate", "")
        unread = {sample for steps in unbroken.steps for sample in steps[step].samples or ()}
        leaders = {rank.position.shard: number for number, rank in reversed(list(enumerate(record.ranks)))}
        for rank in sorted(leaders.values()):
            read = set(by_rank[rank].samples or ())
            yield from [] if read <= unread else [(step, rank, "place in the data", "")]
            unread -= read
        yield from [(step, 0, "place in the data", "")] if unread else []
        for rank, digests in sorted(resumed.digests[step].items()):
            if digests.tensors.get(rate) != unbroken.digests[step][0].tensors.get(rate):
                yield step, rank, rate[0], rate[1]
            if not by_rank[rank].overflow:
                yield from ((step, rank, kind, name) for kind, name in by_rank[rank].non_finite)
    yield from ((each.step, each.groups[-1][0], each.kind, each.tensor) for each in record.divergences)
