"""A worker's life: call the controller, do one task, and say how it ended."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import re
import signal
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from suite import callers
from suite.devices import room
from suite.devices.kinds import VIRTUAL
from suite.devices.virtual import errors
from suite.runtime.sandbox import entering
from suite.runtime.worker import listening, prepared, reaping, shortage
from suite.runtime.worker.boot import mount
from suite.schema.messages import REPEATING, WORKER_VARIABLE, Ended, Hello, Progress, Task
from suite.schema.record import BEFORE_TRAINING
from suite.trace.channel import Address, Channel
from suite.vcs import git

PEER_GONE = re.compile(r"Connection (closed|reset) by peer|Timed out waiting|Broken pipe|Socket (closed|unexpectedly)")


def main() -> NoReturn:
    reaping.die_with_parent()
    given = json.loads(os.environ.pop(WORKER_VARIABLE))
    address, role = Address(**given["address"]), given["role"]
    rank = int(os.environ["PADDLE_TRAINER_ID"]) if role == "rank" else given["number"]
    _send_output(Channel.connect(address), Hello(role, rank, given["node"], os.getpid(), log=True))
    control = Channel.connect(address)
    control.send(Hello(role, rank, given["node"], os.getpid()))
    worker = os.getpid()
    scratch = tempfile.tempdir = os.environ["TMPDIR"] = given["scratch"]

    def leave(ended: Ended) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        if os.getpid() == worker:
            control.send(ended)
            # Rank 0 hosts the store, and a peer may still be reading: the controller says when all may go.
            control.reader.read()
        os._exit(0)

    try:
        root = entering.enter(control.receive(), scratch)  # before Paddle's import starts any thread
        from suite.runtime.worker import rehearsal, roles

        listening.confine(*given["network"])
        importlib.import_module("numpy.random").seed()  # as in a new interpreter, and not as in every other fork
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        task: Task = control.receive()
        control.send(Progress(BEFORE_TRAINING, 0))
        task = replace(task, case=entering.moved(task.case, root))
        if role in REPEATING and task.case.verify.device == "cpu":
            task = replace(task, case=replace(task.case, device="cpu"))
        _enter(task)
        if task.case.started and task.mode != "resumed":
            prepared.lay_out(task.case, Path(scratch, f"prepared-{role if role == 'rank' else worker}"))
        assignment = roles.Assignment(
            task, rank, control, Path(scratch), lambda *how, **more: leave(Ended(*how, **more))
        )
        if role == "rank" and task.caches:
            rehearsal.fill_caches(assignment)
        roles.ROLES[role](assignment)
        ended = Ended()
    except SystemExit as leaving:
        ended = Ended(f"left early with status {leaving.code or 0}")
    except BaseException as error:
        print(_traceback(error), file=sys.stderr)
        ended = replace(_ending(error), wanting=shortage.behind(error, role, scratch))
    leave(ended)


def _ending(error: BaseException) -> Ended:
    whole = "".join(traceback.format_exception(error))  # a toolkit may have wrapped it in an error of its own
    if calls := errors.disagreement(whole):
        return Ended(f"found that ranks disagree on a collective: {calls}")
    if full := room.FULL.search(whole):
        return Ended(f"ran out of memory on its device: {full[0]}")
    if hazard := errors.hazard(whole):
        return Ended(hazard)
    lack = errors.lack(whole) if os.environ.get("PADDLE_XCCL_BACKEND") == VIRTUAL else ""
    if lack and (lines := callers.raisers(error)):
        lack += f" It is called at {', from '.join(map(str, lines))}."
    return Ended(f"raised {_last_line(error)}", secondary=bool(PEER_GONE.search(str(error))), unsupported=lack)


def _send_output(log: Channel, hello: Hello) -> None:
    log.send(hello)
    for stream in sys.stdout, sys.stderr:
        stream.flush()
        os.dup2(log.socket.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _enter(task: Task) -> None:
    """Make the case's version of the models, and of the user's own code, the one that is imported."""
    tree = task.case.tree
    sys.dont_write_bytecode = True
    os.chdir(tree.workdir)
    os.environ["PWD"] = tree.workdir
    if tree.home:
        sys.path[:] = git.relocated(sys.path, Path(tree.home), Path(tree.root))
        if entries := os.environ.get("PYTHONPATH"):  # for the processes that a script starts
            moved = git.relocated(entries.split(os.pathsep), Path(tree.home), Path(tree.root))
            os.environ["PYTHONPATH"] = os.pathsep.join(moved)
        for name in task.case.environment.keys() - {"PYTHONPATH"}:
            os.environ[name] = ":".join(git.relocated(os.environ[name].split(":"), Path(tree.home), Path(tree.root)))
    sys.path[:0] = dict.fromkeys([tree.workdir, tree.root, f"{tree.root}/src"])
    mount("suite.models", Path(tree.models))
    callers.name_from(tree.models, tree.root, Path.cwd() / os.path.relpath(tree.root, tree.workdir))


def _traceback(error: BaseException) -> str:
    """From the first frame that is neither the suite's nor Python's own, if there is one."""
    report = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in report.stack if callers.owner(frame.filename) != callers.SUITE]
    users = [number for number, frame in enumerate(theirs) if callers.owner(frame.filename) <= callers.LIBRARY]
    if users:
        report.stack = traceback.StackSummary.from_list(theirs[users[0] :])
    return "".join(report.format())


def _last_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Paddle's errors put a C++ traceback first, and the cause in a line like "(InvalidArgument) ...".
    cause = next((line for line in lines if re.match(r"(\w+Error: |\(\w+\) )", line)), lines[0] if lines else "")
    return f"{type(error).__name__}: {cause}" if cause else type(error).__name__
