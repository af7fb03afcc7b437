"""The work of the busiest process of the reference with 8 data-parallel ranks, over that with 2.

Each rank has the same batch in both. Work is the processor time between a process's first and last forward pass.
"""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks import common
from tests.support import Project

SAMPLES_EACH = 512
CLOCKED = """
import time

from deep import Deep


class Clocked(Deep):
    def loss(self, output, label):
        print("clock", time.process_time())
        return super().loss(output, label)
"""


def busiest(project: Project, ranks: int) -> float:
    sizes = f"world_size={ranks}", f"batch_size={ranks * SAMPLES_EACH}"
    done = project.suite("run", "model=clocked", *sizes, "steps=8", "device=cpu", "timing.enabled=false")
    assert done.status == 0, done
    logs = [log for log in done.out.glob("sweeps/*/*/logs/*.log") if re.fullmatch(r"reference|copy\d+", log.stem)]
    clocks = {log.stem: list(map(float, re.findall(r"clock (\S+)", log.read_text()))) for log in logs}
    work = {name: round(times[-1] - times[0], 1) for name, times in sorted(clocks.items())}
    print(f"{ranks} ranks: {work}")
    return max(work.values())


if __name__ == "__main__":
    with common.folder() as path:
        project = Project(path / "work")
        project.write("deep.py", Path(__file__).with_name("deep.py").read_text())
        project.write("clocked.py", CLOCKED)
        project.write("suite_conf/model/clocked.yaml", "_target_: clocked.Clocked\nmillions: 8\n")
        two, eight = (busiest(project, ranks) for ranks in (2, 8))
        print(f"the busiest process does {eight / two:.2f} times the work")
