"""A script as a case's program."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle.distributed as dist

from suite.capture.reporter import Reporter
from suite.capture.script_watch import ScriptWatch
from suite.case import Case
from suite.errors import UnsupportedError
from suite.patches import Patches
from suite.problems import seeding
from suite.programs import user_file
from suite.programs.program import Program
from suite.programs.script.ending import Ending
from suite.record import Effect, Method, Note, Setup, Traits
from suite.reference.base import Bench, Reference
from suite.reference.own import OwnReference

STRATEGIES = "data_parallel", "sync_batch_norm", "single"
Arguments = str | list[Any] | None


def _split(arguments: Arguments) -> list[str]:
    return list(map(str, arguments)) if isinstance(arguments, list) else shlex.split(str(arguments or ""))


class Script:
    """What `model=script` names."""

    def __init__(self, file: str, args: Arguments = None) -> None:
        self._file, self._arguments = file, _split(args)

    def program(self, case: Case) -> Program:
        return ScriptProgram(case, user_file.locate(case, self._file), self._arguments)


@dataclass
class ScriptProgram(Program):
    case: Case
    path: Path
    arguments: list[str]

    def inspect(self) -> Setup:
        case = self.case
        if case.strategy.name not in STRATEGIES:
            raise UnsupportedError(f"A script distributes itself: choose a strategy from {', '.join(STRATEGIES)}.")
        if case.precision != "fp32" or case.accumulate > 1 or case.recompute or case.loss_factor != 1:
            raise UnsupportedError("A script settles its own precision, accumulation, recomputation and loss.")
        mode: Any = "per_shard" if case.verify.reference == "auto" else case.verify.reference
        shims = "sync_batch_norm", "gloo_groups", "gloo_p2p", "tensor_parallel"
        return Setup(Method(mode, twins=False), traits=Traits(exchanges_unaided=True), shims=shims)

    def run(self, reporter: Reporter) -> None:
        ending = Ending(reporter)
        watch = ScriptWatch(reporter, ending.enough)
        taps = watch.install()
        if reporter.verifying:
            ending.look_out(taps, watch.inventory)
        reporter.note(Note(Effect.SKIPS, "a script keeps its own checkpoints", ("resume",)))
        if self.case.world_size == 1:
            reporter.note(Note(Effect.SKIPS, "one rank exchanges nothing", ("reduction",)))
        try:
            try:
                self._execute(self.arguments, reporter.rank)
            except SystemExit as leaving:
                if leaving.code:
                    raise
            watch.close_if_updated()
        except BaseException as error:
            if ending.stopped:  # whatever the script made of being stopped
                return
            if isinstance(error, SystemExit) and isinstance(error.code, str):
                reporter.note(Note(Effect.EXPLAINS, error.code, ("completion",)))
            ending.raised()
            raise
        if reporter.verifying and watch.taken < len(reporter.steps):
            ending.fell_short(watch.taken, watch.inventory)

    def _execute(self, arguments: list[str], rank: int) -> None:
        # The ranks that it would start are running.
        Patches("start-up").set(dist, "spawn", lambda func, args=(), *_, **__: func(*args))
        # Apart, as the generators of a plain launch are. A script that wants them alike seeds them itself.
        seeding.seed_all(self.case.seed, rank)
        user_file.run_as_main(self.path, arguments)

    def reference(self, bench: Bench) -> Reference:
        return OwnReference(bench)
