"""What verifying costs at real sizes, as ratios measured in one run. Name parts to run only those.

A part's name may be followed by its size: `script=10` in millions of weights, `resnet=112` in pixels.
"""

from __future__ import annotations

import functools
import statistics
import sys

from benchmarks import common, harness, memory
from benchmarks.deep import WIDTH, Deep
from benchmarks.usage import Usage, of
from suite.checks.common import complete
from suite.gate import verify
from tests.support import Project

MIB = 2**20


def _bare(model: str, steps: int) -> Usage:
    """One step of two ranks with no suite."""
    with harness.ranks(model, 2) as ranks:
        harness.take(ranks, 2)
        times: list[float] = []
        used = of(lambda: times.extend(harness.take(ranks, steps)[1]))
    return Usage(seconds=statistics.median(times), cpu=used.cpu / steps)


def _say(title: str, bare: Usage, runs: dict[int, Usage]) -> None:
    """A step's cost is what the longer run took beyond the shorter."""
    (few, short), (many, long) = runs.items()
    seconds, cpu = (long.seconds - short.seconds) / (many - few), (long.cpu - short.cpu) / (many - few)
    print(f"{title}: a bare step {bare.seconds:.2f} s, a verified one {seconds:.2f} s")
    print(f"{title}: {seconds / bare.seconds:.2f} bare steps; {cpu / bare.cpu:.2f} in CPU seconds")


def script(project: Project, millions: int = 50) -> None:
    """A verified step of a script, with a batch of 8 on each of two ranks, and its temporary files."""
    chosen = ["model=script", "model.file=deep_script.py", f"model.args={millions}"]
    memory.verified(project, ["model=script", "model.file=deep_script.py", "model.args=4"], 1)  # creates the store
    bare = _bare(f"deep {millions}", 6)
    runs = {steps: of(functools.partial(memory.verified, project, chosen, steps)) for steps in (3, 11)}
    _say(title := f"a script of {millions} million weights", bare, runs)
    disk, state = max(run.disk for run in runs.values()), 16 * Deep(millions).layers * WIDTH**2
    print(f"{title}: {disk / MIB:.0f} MiB of temporary files, or {disk / state:.2f} times its training state")


def resnet(project: Project, size: int = 224) -> None:
    """A verified step of ResNet-50, with the reference and every comparison. Its perturbed run has ended by then."""
    bare, streamed = _bare(f"resnet50 {size}", 3), {}
    with common.machine() as machine:

        def verified(steps: int) -> None:
            version = common.version(machine, "model=resnet50", f"model.size={size}", f"steps={steps}")
            record = verify.with_perturbed_runs(*verify.verified(version, machine), machine)
            assert complete(record)
            streamed[steps] = record.streamed

        common.version(machine)  # starts the fork server
        runs = {steps: of(functools.partial(verified, steps)) for steps in (3, 7)}
    _say("ResNet-50", bare, runs)
    print(f"ResNet-50: {(streamed[7] - streamed[3]) / 4 / MIB:.0f} MiB streamed per step")


def clipping(project: Project, millions: int = 250) -> None:
    """The peak memory of a script that clips. At its own size, it needs 16 GiB."""
    chosen = ["model=script", "model.file=deep_script.py", f"model.args={millions} clip"]
    memory.compare(project, f"{millions} clip", {"a script": chosen})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (script, resnet, clipping)}
    with common.folder() as path:
        work = memory.project_in(path)
        for name, *size in (each.split("=") for each in sys.argv[1:] or parts):
            parts[name](work, *map(int, size))
