"""Taking the processes that a worker starts into its sandbox. A fork is there already."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from suite.patches import Function, Patches
from suite.runtime.sandbox import redirects
from suite.runtime.sandbox.calls import Diversion, PathArgument
from suite.runtime.sandbox.files import Files, Use
from suite.runtime.sandbox.sandbox import Sandbox

VARIABLE = "SUITE_SANDBOX"
STARTUP = Path(__file__).resolve().with_name("startup")
"""Holds the `sitecustomize` by which a new interpreter enters."""
TOOLS = {
    # What each does with its last path, and with the others. Scripts often call these where Python has a function.
    "chmod": (Use.CHANGE, Use.CHANGE),
    "cp": (Use.CHANGE, Use.READ),
    "ln": (Use.REMOVE, None),
    "mkdir": (Use.ADD, Use.ADD),
    "mv": (Use.REMOVE, Use.REMOVE),
    "rm": (Use.REMOVE, Use.REMOVE),
    "rmdir": (Use.REMOVE, Use.REMOVE),
    "tee": (Use.CHANGE, Use.CHANGE),
    "touch": (Use.CHANGE, Use.CHANGE),
}


def inherited() -> Files:
    (base, folder, home), in_place, scratch, caches = json.loads(os.environ[VARIABLE])
    return Files(Sandbox(Path(base), Path(folder), Path(home), in_place), scratch, caches)


def wrap_tools(files: Files) -> None:
    """Put a command before each of `TOOLS` on the PATH, which leads its arguments into the sandbox."""
    folder = files.sandbox.aside / "bin"
    with files.sandbox.alone(), contextlib.suppress(FileExistsError):
        folder.mkdir()
        for tool in filter(None, map(shutil.which, TOOLS)):
            command = shlex.join([sys.executable, "-IS", str(STARTUP / "sitecustomize.py"), tool])
            (wrapper := folder / Path(tool).name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            wrapper.chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def run_tool(tool: str, *given: str) -> NoReturn:
    files, arguments, name = inherited(), list(given), Path(tool).name
    paths = [number for number, argument in enumerate(arguments) if argument and not argument.startswith("-")]
    for number in paths:
        use, path = TOOLS[name][number != paths[-1]], os.path.join(Path.cwd(), arguments[number])  # noqa: PTH118
        if use and ("/" in arguments[number] or os.path.lexists(path)):  # or it is new here, or no path at all
            end = re.search(r"(/\.?)?$", path)[0]  # type: ignore[index]
            arguments[number] = files.lead(path.removesuffix(end), use, bool(end) or use is Use.CHANGE, False) + end
            if name == "cp" and use is Use.CHANGE and os.path.isdir(arguments[number]):  # noqa: PTH112
                for source in paths[:-1]:
                    files.lead(f"{path}/{Path(arguments[source]).name}", Use.CHANGE, may_last=False)
    files.note_move()
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and the tool would too
        signal.signal(number, signal.SIG_DFL)
    os.execv(tool, [name, *arguments])


def without_ours(environment: Mapping[str, str]) -> dict[str, str]:
    """A process's variables, as they would be outside its sandbox."""
    found, ours = dict(environment), (str(STARTUP), str(inherited().sandbox.aside / "bin"))
    for name in found.keys() & {"PATH", "PYTHONPATH"}:
        found[name] = os.pathsep.join(entry for entry in found[name].split(os.pathsep) if entry not in ours)
    return found


def take_along(diversion: Diversion) -> None:
    files, sandbox = diversion.files, diversion.files.sandbox
    places = [str(place) for place in (sandbox.base, sandbox.folder, sandbox.home)]
    described = json.dumps([places, sandbox.in_place, files.scratch, files.caches])

    def added(environment: Mapping[Any, Any]) -> dict[str, str]:
        entries = os.fsdecode(environment.get("PYTHONPATH", "")).split(os.pathsep)
        return {
            VARIABLE: described,
            "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, [str(STARTUP), *entries]))),
        }

    os.environ.update(added(os.environ))

    patches, starter = Patches("sandbox"), None
    if not sandbox.in_place:
        starter = redirects.Starter(files)

        @patches.around(os, "system")
        def _(_: Function, command: str) -> int:
            status = subprocess.call(command, shell=True, close_fds=False)
            return status << 8 if status >= 0 else -status

    @patches.around(subprocess.Popen, "__init__")
    def _(start: Function, /, *arguments: Any, **options: Any) -> None:
        if len(arguments) <= 11:  # or `env` is among them
            environment = os.environ if options.get("env") is None else options["env"]
            options["env"] = {**environment, **added(environment)}
        start = functools.partial(starter.run, start) if starter else start
        diversion.call(start, [PathArgument(Use.ENTER, position=10, keyword="cwd")], *arguments, **options)
