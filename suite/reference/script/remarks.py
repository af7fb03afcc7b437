"""What a script does that may be a mistake, and that some do on purpose."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from suite.reference.script.protocol import Repeated
from suite.reference.script.repetition import RankSteps


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


class Remarks:
    def __init__(self) -> None:
        self._made: set[str] = set()
        self._schedules: dict[str, tuple[int, int]] = {}
        self._readers: defaultdict[tuple[object, ...], dict[int, int]] = defaultdict(dict)
        self._shared = 0

    def _first(self, topic: str) -> bool:
        new = topic not in self._made
        self._made.add(topic)
        return new

    def on_rates(self, step: RankSteps, copy: Repeated) -> Iterator[str]:
        for name, position in step.now.ranks[0].script.schedules.items():
            now = position, copy.schedules.get(name, 0)
            then, self._schedules[name] = self._schedules.get(name, now), now
            ran, alone = now[0] - then[0], now[1] - then[1]
            if ran != alone and self._first("schedule"):
                self._made.add("rate")
                yield f"The schedule moves {_times(ran)} for each update, and {_times(alone)} when alone."
        for name, rate in step.rates.items():
            if not math.isclose(rate, copy.rates.get(name, rate), rel_tol=1e-9) and self._first("rate"):
                yield (
                    f"At step {step.now.step} the learning rate is {rate:.6g} on the ranks, and {copy.rates[name]:.6g} "
                    "when the script runs alone. The ranks' was used."
                )

    def on_samples(self, step: RankSteps) -> Iterator[str]:
        """Within one epoch. A distributed sampler pads the last batches with fewer samples than there are shards."""
        for shard, reader in enumerate(step.readers if "samples" not in self._made else ()):
            for name, batches in () if reader.script.takes_share else reader.script.batches.items():
                for batch in (each for each in batches if each and each.data_set):
                    readers = self._readers[name, batch.data_set, batch.epoch]
                    self._shared += sum(readers.setdefault(index, shard) != shard for index in batch.indices or ())
                    if self._shared > -batch.length % len(step.readers) * (batch.epoch + 1) and self._first("samples"):
                        yield "Ranks read some of the same samples within an epoch: does each shuffle all of the data?"
