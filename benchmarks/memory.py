"""The peak memory of all of a run's processes, over that of the same two ranks with no suite.

Arguments are sizes in millions of weights, by default 50 and 250, and any overrides for the suite's run.
"""

from __future__ import annotations

import functools
import sys
from pathlib import Path

from benchmarks import common, harness, usage
from tests.support import Project

STEPS = 3
GIB = 2**30


def project_in(path: Path) -> Project:
    project = Project(path / "work")
    for name in "deep.py", "deep_script.py":
        project.write(name, Path(__file__).with_name(name).read_text())
    project.write("suite_conf/model/deep.yaml", "_target_: deep.Deep\nmillions: 50\n")
    return project


def verified(project: Project, chosen: list[str], steps: int = STEPS) -> None:
    done = project.suite("run", "device=cpu", f"steps={steps}", "timeout=600", "timing.enabled=false", *chosen)
    assert done.status == 0, done
    checked = {each["check"] for each in done.case["findings"] if each["status"] == "pass"}
    assert "verify.reference=none" in chosen or checked >= {"gradients", "update"}, done


def compare(project: Project, model: str, forms: dict[str, list[str]]) -> None:
    """`model` is the millions of weights, and then `clip` if the optimizer does."""

    def bare() -> None:
        with harness.ranks(f"deep {model}", 2) as ranks:
            harness.take(ranks, STEPS)

    alone = usage.of(bare, memory=True).memory / GIB
    for form, chosen in forms.items():
        used = usage.of(functools.partial(verified, project, chosen), memory=True)
        ours, title = used.memory / GIB, f"{model.split()[0]} million weights, as {form}"
        print(f"{title}: bare {alone:.2f} GiB, verified {ours:.2f} GiB, {ours / alone:.2f} times")
        print(f"{title}: {used.disk / GIB:.1f} GiB of temporary disk, {used.seconds:.0f} s")


if __name__ == "__main__":
    overrides = [each for each in sys.argv[1:] if not each.isdecimal()]
    with common.folder() as path:
        work = project_in(path)
        for size in [each for each in sys.argv[1:] if each.isdecimal()] or ["50", "250"]:
            workload = ["model=deep", f"model.millions={size}", *overrides]
            script = ["model=script", "model.file=deep_script.py", f"model.args={size}", *overrides]
            compare(work, size, {"a workload": workload, "a script": script})
