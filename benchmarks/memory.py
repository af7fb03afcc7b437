"""The peak memory of all of a run's processes, over that of the same two ranks with no suite.

Arguments are sizes in millions of weights, by default 50 and 250, and any overrides for the suite's run.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks import common, harness
from tests.support import Project

STEPS = 3
GIB = 2**30


def _unnamed_files(process: psutil.Process) -> dict[int, int]:
    """The bytes of each temporary file in which tensors wait."""
    found = (path.stat() for path in Path(f"/proc/{process.pid}/fd").iterdir())
    return {each.st_ino: each.st_blocks * 512 for each in found if not each.st_nlink}


def peak(work: Callable[[], object]) -> tuple[float, float, float]:
    """GiB of memory and of temporary disk that this process's descendants held at once, and seconds.

    Memory is the proportional set size, which counts a page once however many processes share it.
    """
    samples, done, started = [(0, 0)], threading.Event(), time.perf_counter()

    def sample() -> None:
        while not done.wait(0.1):
            memory, files = 0, {}
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    memory += process.memory_full_info().pss
                    files |= _unnamed_files(process)
            samples.append((memory, sum(files.values())))

    threading.Thread(target=sample, daemon=True).start()
    work()
    done.set()
    memory, disk = map(max, zip(*samples, strict=True))
    return memory / GIB, disk / GIB, time.perf_counter() - started


def compare(project: Project, millions: str, overrides: list[str]) -> None:
    def bare() -> None:
        with harness.ranks(f"deep {millions}", 2) as ranks:
            harness.take(ranks, STEPS)

    def verified(chosen: list[str]) -> None:
        done = project.suite("run", "device=cpu", f"steps={STEPS}", "timeout=600", "timing.enabled=false", *chosen)
        assert done.status == 0, done
        checked = {each["check"] for each in done.case["findings"] if each["status"] == "pass"}
        assert overrides or checked >= {"gradients", "update"}, done

    forms = {
        "a workload": ["model=deep", f"model.millions={millions}"],
        "a script": ["model=script", "model.file=deep_script.py", f"model.args={millions}"],
    }
    alone = peak(bare)[0]
    for form, chosen in forms.items():
        ours, disk, seconds = peak(functools.partial(verified, [*chosen, *overrides]))
        title = f"{millions} million weights, as {form}"
        print(f"{title}: bare {alone:.2f} GiB, verified {ours:.2f} GiB, {ours / alone:.2f} times")
        print(f"{title}: {disk:.1f} GiB of temporary disk, {seconds:.0f} s")


if __name__ == "__main__":
    with common.folder() as path:
        work = Project(path / "work")
        for name in "deep.py", "deep_script.py":
            work.write(name, Path(__file__).with_name(name).read_text())
        work.write("suite_conf/model/deep.yaml", "_target_: deep.Deep\nmillions: 50\n")
        for size in [each for each in sys.argv[1:] if each.isdecimal()] or ["50", "250"]:
            compare(work, size, [each for each in sys.argv[1:] if not each.isdecimal()])
