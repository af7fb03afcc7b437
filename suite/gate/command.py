"""From `model.command` to a script's case: the command is run until it starts training, and its place is then taken."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import re
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from suite.config.command_line import Invocation, LauncherLine
from suite.config.composer import Composer
from suite.config.overrides import key_of
from suite.errors import CannotJudgeError, UsageError
from suite.gate import writes
from suite.redaction import concealed
from suite.runtime.launch.scratch import scratch
from suite.runtime.launch.servers import BOOT, RANK_VARIABLES
from suite.runtime.launch.worker import Log
from suite.schema.case import Case, Started
from suite.schema.messages import Discovery, Process, Sighting

LEAST_PATIENCE = 30
"""Seconds for which a command may start nothing new, if `timeout` is shorter."""
MOST_NAMED = 6
_found: dict[object, tuple[Process, Sighting]] = {}


def composed(composer: Composer, typed: list[str]) -> tuple[Case, str]:
    """As `Composer.case`, with the script, ranks, interpreter and variables of any command."""
    case, config = composer.case(typed)
    if not (line := case.model.options.get("command")):
        return case, config
    if (key := (line, case.tree, *case.environment.items())) not in _found:
        _found[key] = _search(case, line)
    process, sighting = _found[key]
    script, launcher = Invocation.of(process.argv), None
    try:
        launcher = LauncherLine.of(script.arguments, os.environ | process.variables) if script.launches else None
        if not (script.file or script.module):
            raise UsageError("it trains in code that Python is given as text. Put that in a file")
    except UsageError as error:
        raise UsageError(f"`{line}` cannot be verified: {error}.") from None
    if launcher and launcher.ranks and "world_size" not in map(key_of, typed):
        case, config = composer.case([*typed, f"world_size={launcher.ranks}"])
    script, devices = (launcher.script, launcher.devices) if launcher else (script, ())
    options, settings = _options(case, script, Path(process.directory))
    variables = {name: value for name, value in process.variables.items() if not RANK_VARIABLES.match(name)}
    if len(devices) >= case.ranks_per_node and devices != tuple(map(str, range(len(devices)))):
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    return replace(
        case,
        model=replace(case.model, options=case.model.options | options),
        started=Started(settings, devices, sighting.prepared, sighting.removed),
        python=case.python or _unless_ours(process.python),
        environment=case.environment | variables,
        overrides=typed,
    ), config


def prepared(case: Case, file: str) -> bool:
    """Whether the case's command writes that file of the repository."""
    path = (case.tree.top / file).relative_to("/")
    return bool(case.started and (case.started.prepared / path).is_file())


def _unless_ours(python: str) -> str | None:
    """`python3` beside our `python` can share its fork server."""
    same = Path(python).parent == Path(sys.executable).parent and Path(python).samefile(sys.executable)
    return None if same else python


@functools.cache
def _lasting() -> contextlib.ExitStack:
    """What a command has prepared is needed for as long as any of its cases."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack


def _search(case: Case, line: str) -> tuple[Process, Sighting]:
    folder, log = _lasting().enter_context(scratch()), Log()
    # The last resort of a command that says `python` where no environment is active.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(case.python or sys.executable).parent)])
    environment = os.environ | {"PATH": path} | case.environment
    home = replace(case, tree=replace(case.tree, root=str(case.tree.top)), discard_writes=True)
    with writes.kept_apart(home) as sandboxes, (folder / "output").open("w+b") as output:
        assert sandboxes
        with sandboxes.for_helper(case) as sandbox:
            search = pickle.dumps(Discovery(case, line, sandbox, folder, max(case.timeout, LEAST_PATIENCE)))
            watcher = [sys.executable, "-I", str(BOOT), "wrapper"]
            subprocess.run(watcher, input=search, env=environment, stdout=output, stderr=output, start_new_session=True)
        output.seek(0)
        log.drain(output)
    if not (folder / "answer").exists():
        raise CannotJudgeError(f"`{line}` could not be followed.\n{log.last(10)}")
    sighting: Sighting = pickle.loads((folder / "answer").read_bytes())
    concealed([[each.argv, each.variables] for each in sighting.started])  # a wrapper may hold secrets of its own
    if process := sighting.training or _broken_script(line, sighting):
        return process, sighting
    raise UsageError(_no_training(line, sighting, log))


def _broken_script(line: str, sighting: Sighting) -> Process | None:
    """`python FILE` that fails or hangs by itself may need its ranks, or may be the regression. The ranks will tell."""
    pythons = [each for each in sighting.started if each.python]
    script = Invocation.of(pythons[0].argv) if len(pythons) == 1 and sighting.status != 0 else Invocation()
    named = re.search(rf"python[\d.]*['\"]?\s(.*[\s'\"])?{re.escape(script.file or script.module or chr(0))}", line)
    return pythons[0] if named else None


def _no_training(line: str, sighting: Sighting, log: Log) -> str:
    others = [each.argv for each in sighting.started if each.argv[1:] != ("-c", line)]
    started = [shlex.join(concealed(argv))[:200] for argv in others] or [line]
    ending = f"exited with status {sighting.status}"
    if sighting.status is None:
        ending = "was stopped. If it needs longer to prepare, raise timeout"
    output = "".join(f"\n  | {each}" for each in log.last(10).splitlines())
    listed = ", ".join(f"`{each}`" for each in started[-MOST_NAMED:])
    return f"`{line}` starts no training, and not Paddle's launcher. It started {listed}, and {ending}.{output}"


def _options(case: Case, script: Invocation, directory: Path) -> tuple[dict[str, object], dict[str, str | None]]:
    """The script's options, and the settings on which its baselines match."""
    home = case.tree.top

    def from_top(path: Path) -> str:
        return str(path.relative_to(home) if path.is_relative_to(home) else path)

    file = script.file and from_top(Path(os.path.normpath(directory / script.file)))
    usual = directory == case.tree.workdir_in(home)
    options = {"file": file, "module": script.module, "directory": None if usual else from_top(directory)}
    settings = {key: value and portable(value, home) for key, value in options.items()}
    arguments = portable(shlex.join(script.arguments), home) or None
    return {**options, "args": list(script.arguments)}, settings | {"args": arguments, "command": None}


def portable(text: str, home: Path) -> str:
    """Without what differs from one machine or moment to the next: places, temporary names, ports and today's date."""
    start, part = r"(?<![^\s=,'\"\[])", r"[^\s/,'\"\]]"
    today = "|".join(time.strftime(form) for form in ("%Y[-_.]?%m[-_.]?%d", "%m%d_%H"))
    rules = {
        rf"{re.escape(str(home))}/": "",
        rf"{re.escape(str(home))}(?!{part})": ".",
        rf"{start}/({part}+/)*(site|dist)-packages/": "",
        rf"{start}/({part}+/)*suite-\w+/tmp/{part}+": "TMPDIR",
        rf"{start}/({part}+/)+(?={part})": ".../",
        r"((?<=\W)tmp\.?)\w{8,10}(?!\w)": r"\1",
        r"(?i)((?<![a-z])port[= ]|(?:localhost|\d\.\d+\.\d+\.\d+):)\d+": r"\1PORT",
        rf"(?<!\d)(({today})([-_T:.]?\d\d)*|{str(int(time.time()))[:5]}\d{{5}})(?!\d)": "NOW",
    }
    for pattern, replacement in rules.items():
        text = re.sub(pattern, replacement, text)
    return text
