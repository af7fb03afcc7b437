"""A launch that starts again from a checkpoint, and how it differs from the unbroken one."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from dataclasses import replace

from suite.checks.common import complete
from suite.checks.drift import ATOMICS
from suite.checks.resumption import MOST_LISTED, Mismatch
from suite.config.resizing import resized
from suite.errors import UsageError
from suite.gate import repeats, resume_script
from suite.gate.resume_script import NotResumableError
from suite.gate.verify import Finished, launched
from suite.gate.version import Machine, inspect
from suite.runtime.launch.recorder import Recorder
from suite.schema.record import Effect, Note, Record, Resumed


def resumed(record: Record, unbroken: Finished | None, miniature: Finished | None, machine: Machine) -> Record:
    if not (unbroken and record.case.verify.resume and complete(record)):
        return record
    try:
        if any(unbroken.recorder.checkpoints.values()):
            return (_on_other_ranks if record.case.verify.resume_world_size else _of_model)(record, unbroken, machine)
        if record.setup.traits.script and not record.noted(Effect.UNVERIFIED, "resume"):
            small = miniature.version if miniature and record.miniature and complete(record.miniature) else None
            return resume_script.resumed(record, unbroken.version, small, machine)
    except NotResumableError as error:
        return record.with_notes(Note(Effect.UNVERIFIED, str(error), ("resume",)))
    return record


def _of_model(record: Record, unbroken: Finished, machine: Machine) -> Record:
    """It must go on with the same bits."""
    start, order = record.case.resume_step, {"learning rate": 0, "gradient": 1, "weight": 3}
    again = launched(unbroken.version, machine, "resumed", ["rank"], unbroken.recorder.checkpoints)
    found: list[Mismatch] = []
    for step in range(start, record.case.steps) if not again.launch.failure else ():
        for rank, digests in sorted(unbroken.recorder.digests[step].items()):
            then, now = digests.tensors, again.recorder.digests[step][rank].tensors
            found += [(step, rank, *key) for key in then | now if then.get(key) != now.get(key)]
        if found:
            break
    found.sort(key=lambda difference: order.get(difference[2], 2))
    if found and repeats.is_unsteady(record, unbroken.version, machine):
        raise NotResumableError(f"its {found[0][2]} has other bits once resumed, but {ATOMICS}. Try device=cpu")
    return replace(record, resumed=Resumed(start, found[:MOST_LISTED], again.launch.failure))


def _on_other_ranks(record: Record, unbroken: Finished, machine: Machine) -> Record:
    """It rounds otherwise, so it must load the same bits, and then only keep its data and its schedule."""
    case, start = resized(record.case), record.case.resume_step
    try:
        version = inspect(case, machine.servers, machine.sandboxes, machine.devices)
        obstacle = version.failure.message if version.failure else version.inspected.unsupported
    except UsageError as error:
        obstacle = str(error)
    if obstacle:
        raise NotResumableError(f"the case cannot run on {case.world_size} ranks. {obstacle}")
    everything = dict.fromkeys(range(case.world_size), pickle.dumps(list(unbroken.recorder.checkpoints.values())))
    again = launched(version, machine, "resumed", ["rank"], everything)
    if again.launch.failure:
        return replace(record, resumed=Resumed(start, failure=again.launch.failure))
    found = [(start, rank, *tensor) for rank, tensors in sorted(again.recorder.lost.items()) for tensor in tensors]
    found += sorted(_astray(unbroken.recorder, again.recorder, again.record()), key=lambda difference: difference[0])
    return replace(record, resumed=Resumed(start, [each for each in found if each[0] == found[0][0]][:MOST_LISTED]))


def _astray(unbroken: Recorder, resumed: Recorder, record: Record) -> Iterator[Mismatch]:
    for by_rank in zip(*resumed.steps, strict=True):
        step, rate = by_rank[0].step, ("learning rate", "")
        unread = {sample for steps in unbroken.steps for sample in steps[step].samples or ()}
        for rank in record.leaders().values():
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
