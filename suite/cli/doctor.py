"""`suite doctor`."""

from __future__ import annotations

import contextlib
import platform
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from suite.cli.main import Parser
from suite.config import tree
from suite.config.composer import Composer
from suite.devices import kinds
from suite.errors import CannotJudgeError, UsageError
from suite.gate import devices
from suite.redaction import redacted
from suite.report import terminal
from suite.runtime.launch.servers import Servers
from suite.store import location
from suite.store.tracker import Tracker
from suite.tools import doctor

NO_GPU = (
    "This Paddle sees no GPU, so there is none to try. Check nvidia-smi, CUDA_VISIBLE_DEVICES, and that it is a GPU "
    "build, or name one with python=. `suite doctor device=virtual` makes the same trials with no GPU."
)


def main(arguments: list[str]) -> int:
    parser = Parser("doctor")
    parser.add_argument("overrides", nargs="*", help="such as python=PATH or device=virtual")
    typed = parser.parse_args(arguments).overrides
    composer = Composer(tree.working(Path.cwd())).for_built_in_cases()
    screen, tracker = terminal.console(), Tracker.here()
    case, _ = composer.case([*typed, "strategy=data_parallel", "world_size=2"])
    with contextlib.closing(Servers()) as servers:
        build = servers.local(case).build
        screen.print(f"Suite:   {metadata.version('paddle-regression-suite')}, on {platform.platform()}")
        screen.print(f"Paddle:  {build.paddle}, under Python {build.python} ({case.python or sys.executable})")
        screen.print(f"CPU:     {build.hardware('cpu')}")
        screen.print(f"GPUs:    {', '.join(build.gpus) or 'none'}")
        for kind, labels in build.accelerators.items():
            screen.print(f"Devices: {len(labels)} of the kind {kind}")
        with contextlib.suppress(CannotJudgeError):
            tracker.opened.result()
        screen.print(f"Store:   {location.redacted(tracker.uri)}, {'unusable' if tracker.problem else 'ready'}\n")

        if case.device == "gpu" and not build.gpus:
            raise UsageError(NO_GPU)
        alone = len(build.devices(case.device)) == case.nodes == 1
        case = devices.settled(replace(case, world_size=1) if alone else case, build)
        report = devices.trial(case, servers)
        if report.conformance:
            terminal.table(["conformance of the virtual device", "result"], map(list, report.conformance.items()))
            screen.print()
            devices.require_conformance(report)
        if answers := report.collectives:
            backend = kinds.backend(case.device).upper().replace("GLOO", "Gloo")
            rows = ([name, *by_dtype.values()] for name, by_dtype in answers.items())
            terminal.table([f"collective over {backend}", *answers["all_reduce"]], rows)
            screen.print()
        tried = doctor.assumptions(case, report.assumptions, servers) if case.device != "cpu" else []
        for each in tried:
            detail = f"\n{'':11}{redacted(each.detail)}" if each.detail else ""
            screen.print(f"{each.result:<11}{each.assumed.claim}{detail}", end="\n\n" if each is tried[-1] else "\n")
        found = doctor.strategies(composer, typed, servers)
        rows = ([s.strategy, s.unsupported or f"on {s.device.upper()}", ", ".join(s.shims) or "-"] for s in found)
        terminal.table(["strategy", "runs", "shims"], rows)
    screen.print()
    for line in doctor.advice(case.device, build, answers):
        screen.print(line)
    if tracker.problem:
        raise CannotJudgeError(f"{tracker.problem} Check MLFLOW_TRACKING_URI, or unset it to use ./mlruns.")
    if broken := [each.assumed.name for each in tried if each.result == "BROKEN"]:
        raise CannotJudgeError(
            f"device={case.device} does not do all that the suite assumes ({', '.join(broken)}), so verdicts that rest "
            "on that may be wrong here. Please paste all of the above into a bug report."
        )
    return 0
