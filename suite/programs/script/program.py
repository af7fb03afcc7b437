"""A script as a case's program."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import paddle.distributed as dist

from suite.capture import collectives
from suite.capture.reporter import Reporter
from suite.capture.script.shortening import Shortener
from suite.errors import UnsupportedError, UsageError
from suite.patches import Patches
from suite.programs import user_file
from suite.programs.program import Program
from suite.programs.script import flags
from suite.programs.script.entropy import Entropy
from suite.programs.script.resuming import ResumeRun
from suite.programs.script.running import ScriptRun
from suite.reference.base import Connections
from suite.reference.script import alone
from suite.reference.script.reference import ScriptReference
from suite.reference.script.static import StaticCopy
from suite.schema.case import Case, words
from suite.schema.course import Shortening
from suite.schema.messages import Leg, Task
from suite.schema.record import Effect, Method, Note, Setup, Traits
from suite.trace.channel import Channel

STRATEGIES = "data_parallel", "sync_batch_norm", "single"
SHIMS = (
    *("gloo_groups", "gloo_p2p", "gloo_all_to_all", "sync_batch_norm", "tensor_parallel", "scaler_overflow"),
    *("moe_routing", "reshard_partial", "checkpoint_place"),
    *("gpu_names", "fused_rms_norm", "flashmask", "fused_buffers"),
    *("static_gloo", "gloo_fp16_sum", "old_ir_operators", "mesh_coordinates"),
    *("engine_gloo", "engine_p2p", "engine_iterable", "engine_barrier"),
)
"""Those that only supply what is missing. One that steers round a fault would hide it: a script really meets it."""
ALONE = {
    **dict.fromkeys(["PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE", "PADDLE_NNODES"], "1"),
    **dict.fromkeys(["PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"], "0"),
}
Typed = str | list[Any] | None


def _what_was_started(case: Case) -> str:
    assert case.started
    said = f"The command starts {case.started.settings['file'] or case.started.settings['module']}."
    if case.started.devices and case.on_host:
        device = "the CPU" if case.device == "cpu" else "the virtual device"
        said += f" It names the GPUs {','.join(case.started.devices)}, and ran on {device} instead."
    return said


@dataclass
class Script:
    """What `model=script` names. By now, a command has been followed to its file or module, arguments and directory."""

    file: str | None = None
    args: Typed = None
    reference_args: Typed = None
    resume_args: Typed = None
    miniature_args: Typed = None
    command: str | None = None
    module: str | None = None
    directory: str | None = None

    def __post_init__(self) -> None:
        self.arguments, self.further = words(self.args), words(self.miniature_args)
        self.alone = self.arguments if self.reference_args is None else words(self.reference_args)
        self.resuming = None if self.resume_args is None else words(self.resume_args)

    def program(self, case: Case) -> Program:
        return ScriptProgram(case, self, self.module or user_file.locate(case, self.file or ""))


@dataclass
class ScriptProgram(Program):
    case: Case
    script: Script
    main: Path | str
    """A file, or the name of a module."""

    def inspect(self) -> Setup:
        case = self.case
        if case.strategy.name not in STRATEGIES:
            raise UnsupportedError(f"A script distributes itself: choose a strategy from {', '.join(STRATEGIES)}.")
        if case.precision != "fp32" or case.accumulate > 1 or case.recompute or case.loss_factor != 1:
            raise UnsupportedError("A script settles its own precision, accumulation, recomputation and loss.")
        if case.verify.device == "cpu":
            raise UsageError("A script chooses its own kind of device, also when it runs alone. Try verify.device=own.")
        mode: Any = "per_shard" if case.verify.reference == "auto" else case.verify.reference
        traits = Traits(script=True, shims_on_offer=True)
        return Setup(Method(mode, perturbs=False, draws="recorded"), traits=traits, shims=SHIMS)

    def run(self, reporter: Reporter) -> None:
        if reporter.task.leg:
            self._run_leg(reporter, reporter.task.leg)
        else:
            self._run_watched(reporter)

    def _run_watched(self, reporter: Reporter) -> None:
        run, plan = ScriptRun(reporter), reporter.task.setup.shortening
        run.install()
        if is_alone := bool(plan and plan.alone):
            collectives.alone()
            alone.install(Patches("a world of one"))
        if self.script.resuming is None:
            reporter.note(
                Note(Effect.UNVERIFIED, "give the arguments that resume the script as model.resume_args", ("resume",))
            )
        if self.case.started:
            reporter.note(Note(Effect.REMARK, _what_was_started(self.case)))
        if self.case.world_size == 1:
            reporter.note(Note(Effect.NOT_APPLICABLE, "one rank exchanges nothing", ("reduction",)))
        try:
            self._execute(self.script.alone if is_alone else self.script.arguments, run.entropy, plan)
            if run.watching:
                run.watch.cutter.close_if_updated()
        except BaseException as error:
            if not run.ending.stopped:  # what it makes of being stopped is its own affair
                if isinstance(error, SystemExit) and isinstance(error.code, str):
                    reporter.note(Note(Effect.REMARK, error.code, ("completion",)))
                run.ending.raised(error)
                raise
        run.returned()
        run.conclude()

    def _run_leg(self, reporter: Reporter, leg: Leg) -> None:
        run = ResumeRun(reporter, leg)
        run.install()
        arguments = (self.script.resuming or []) if reporter.task.mode == "resumed" else self.script.arguments
        if plan := reporter.task.setup.shortening:
            Shortener(plan, reporter.rank).install()
        self._execute(arguments, Entropy(self.case.seed, reporter.rank), plan)
        run.ended()

    def run_alone(self, reference: Channel, leave: Callable[[], NoReturn], task: Task) -> NoReturn:
        """As a copy, which the reference steers."""
        os.environ.update(ALONE)
        if plan := task.setup.shortening:
            Shortener(plan.for_one_process(only_by_hand=True), 0).install()
        copy = StaticCopy(reference, leave, task.watched)
        copy.run(lambda rank: self._execute(self.script.alone, Entropy(self.case.seed, rank), plan))

    def _execute(self, arguments: list[str], entropy: Entropy, plan: Shortening | None) -> None:
        arguments = [*arguments, *self.script.further] if plan else arguments
        # The ranks that it would start are running.
        Patches("start-up").set(dist, "spawn", lambda func, args=(), *_, **__: func(*args))
        entropy.install(Patches("pinned seeds"))
        flags.at_import()
        if self.script.directory:
            os.environ["PWD"] = str(Path(self.case.tree.root, self.script.directory))
            os.chdir(os.environ["PWD"])
        try:
            if isinstance(self.main, str):
                user_file.run_module(self.main, arguments)
            else:
                user_file.run_as_main(self.main, arguments)
        except SystemExit as leaving:
            if leaving.code:
                raise

    def reference(self, connections: Connections) -> ScriptReference:
        return ScriptReference(connections)
